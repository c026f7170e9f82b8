"""Fine-tunes a Hugging Face language model, unedited, on a text file with optax under `jax.jit`.

    python examples/finetune_gpt2.py notes.txt --steps 100 --output tuned

The trained weights go back into the torch model, which then writes a sample in plain torch.
"""

import argparse
import codecs
from pathlib import Path
from typing import Any

import jax
import optax
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import flaxbridge as fb

BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with any byte order mark removed and Windows line ends made plain."""
    raw = path.read_bytes()
    encoding = encoding or next(
        (name for name, marks in BYTE_ORDER_MARKS.items() if raw.startswith(marks)), None
    )
    if encoding is None and b"\0" in raw:
        raise ValueError(f"{path} holds NUL bytes, so it is not text, or it needs --encoding utf-16.")
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        # Mostly valid UTF-8 is a damaged file, not Windows text, and must not be read as such.
        if encoding or not raw.decode("utf-8", "ignore").isascii():
            raise ValueError(
                f"{path} is not valid {encoding or 'UTF-8'}. Name its encoding with --encoding."
            ) from None
        print(f"{path} is not UTF-8, so it is read as Windows-1252. --encoding names another.")
        text = raw.decode("cp1252")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} holds no text.")
    return text


def finetune(
    model: Any, tokens: torch.Tensor, steps: int, batch_size: int, length: int, learning_rate: float
) -> None:
    """Trains `model` in place on random windows of `tokens`."""
    jm = fb.JittableModule(model)
    params, buffers = jm.jax_state()
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))
    opt_state, key = optimizer.init(params), jax.random.key(torch.initial_seed() % 2**31)

    def loss_fn(params: Any, buffers: Any, ids: jax.Array, key: jax.Array) -> Any:
        out, buffers = jm.jax_call(params, buffers, ids, labels=ids, use_cache=False, rng=key, training=True)
        return out.loss, buffers

    @jax.jit(donate_argnums=(0, 1, 2))
    def step(params: Any, buffers: Any, opt_state: Any, ids: jax.Array, key: jax.Array) -> Any:
        (loss, buffers), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, buffers, ids, key)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), buffers, opt_state, loss

    windows = tokens.unfold(0, length, 1)
    for i in (progress := trange(steps, desc="fine-tuning", unit="step")):
        ids = fb.default_env().t2j_copy(windows[torch.randint(len(windows), (batch_size,))])
        params, buffers, opt_state, loss = step(params, buffers, opt_state, ids, jax.random.fold_in(key, i))
        progress.set_postfix(loss=f"{loss:.3f}")
    jm.load_jax_state(params, buffers)


@torch.no_grad()
def loss_in_torch(model: Any, ids: torch.Tensor) -> float:
    return float(model.eval()(ids, labels=ids).loss)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="the text file to train on")
    parser.add_argument("--encoding", help="the file's encoding, if not UTF-8, marked UTF-16 or Windows-1252")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model name or folder")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=64, help="tokens in each window")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a new or empty folder to save the tuned model in")
    options = parser.parse_args()

    output = options.output and options.output.expanduser()
    if output and output.exists() and (output.is_file() or any(output.iterdir())):
        parser.error(f"{output} already holds something. Name a new or empty folder.")
    try:
        text = read_text(options.text.expanduser(), options.encoding)
    except (OSError, ValueError, LookupError) as error:
        parser.error(str(error))

    torch.manual_seed(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # "<|endoftext|>" in the user's text is text, not a control token.
    tokens = torch.tensor(tokenizer(text, split_special_tokens=True, verbose=False).input_ids)
    length = min(options.length, len(tokens))
    if length < 2:
        parser.error(f"Training needs windows of at least 2 tokens of text; {options.text} gives {length}.")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if length > (limit := model.config.max_position_embeddings):
        parser.error(f"--length {length} is more than the {limit} positions of {options.model}.")

    opening = tokens[None, :length]
    before = loss_in_torch(model, opening)
    finetune(model, tokens, options.steps, options.batch_size, length, options.learning_rate)
    print(
        f"Loss on the first {length} tokens, in plain torch: {before:.3f} -> {loss_in_torch(model, opening):.3f}"
    )
    if output:
        model.save_pretrained(output)
        tokenizer.save_pretrained(output)
        print(f"Saved to {output}")
    prompt = opening[:, :8]
    sample = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=32, pad_token_id=tokenizer.eos_token_id
    )
    print(f"Sample: {tokenizer.decode(sample[0])}")


if __name__ == "__main__":
    main()
