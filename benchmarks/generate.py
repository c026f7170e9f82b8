"""Times greedy decoding of a 1B-parameter Llama: `fb.generate` beside torch and the memory-bandwidth limit.

    python benchmarks/generate.py

The model has Llama 3.2 1B's shape and random bf16 weights, and all peers read the same ones. Batch 1, a prompt
of 32 tokens and 128 new ones. A time covers the whole call. It exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import torch
import transformers

import flaxbridge as fb

PEERS = ("flaxbridge", "eager", "compile")
MIN_SPEEDUP = 3.0
# In standard deviations of the logits. bf16 rounding may swap two tokens that are this close; a fault costs 4.
MAX_SHORTFALL = 0.25
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = LLAMA_1B | {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}


def make_model(sizes: dict[str, int], device: str) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def timed(run: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    result = run().cpu()
    return time.perf_counter() - start, result


def read_bandwidth(size: int, device: str) -> float:
    """Bytes a second at which torch sums a buffer of `size` bytes."""
    buffer, repeats = torch.ones(size // 4, device=device), 20
    seconds = min(timed(lambda: [buffer.sum() for _ in range(repeats)][-1])[0] for _ in range(3))
    return size * repeats / seconds


@torch.no_grad()
def shortfall(model: Any, tokens: torch.Tensor, new: int) -> float:
    """How far the worst new token's logit is below the best one, when torch scores the same text."""
    tokens = tokens.to(model.device)
    logits = model(tokens[:, :-1]).logits[0, -new:].float()
    chosen = logits.gather(1, tokens[0, -new:, None])[:, 0]
    return float((logits.amax(1) - chosen).max() / logits.std())


def runner(peer: str, model: Any, ids: torch.Tensor, new: int) -> Callable[[], torch.Tensor]:
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new, "do_sample": False}
    if peer == "flaxbridge":
        return lambda: fb.generate(model, ids, **options)
    if peer == "compile":
        # On CUDA, transformers then runs each step under torch.compile(mode="reduce-overhead").
        options["cache_implementation"] = "static"
    return lambda: model.generate(ids, **options)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="run in this order")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script")
    for name, default in (("prompt", 32), ("new-tokens", 128), ("samples", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device, new = "cuda" if torch.cuda.is_available() else "cpu", options.new_tokens
    model = make_model(TINY if options.tiny else LLAMA_1B, device)
    ids = torch.randint(model.config.vocab_size, (1, options.prompt), device=device)
    size = sum(p.nbytes for p in model.parameters())
    bandwidth = read_bandwidth(size, device)
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}, "
        f"jax {jax.__version__}, transformers {transformers.__version__}\n"
        f"limit: {bandwidth / size:.0f} tokens/s, for {size / 1e9:.2f} GB of weights at a measured "
        f"{bandwidth / 1e9:.0f} GB/s\n"
        "| peer | median tokens/s | range | of the limit | first call, s | shortfall |\n"
        + "| --- " * 6
        + "|",
        flush=True,
    )
    speeds, targets = {}, {}
    for peer in options.peers:
        run = runner(peer, model, ids, new)
        first, _ = timed(run)
        if peer == "compile":
            timed(run)  # CUDA graphs are recorded in the second call.
        samples = [timed(run) for _ in range(options.samples)]
        rates, tokens = [new / seconds for seconds, _ in samples], samples[-1][1]
        speeds[peer], gap = statistics.median(rates), shortfall(model, tokens, new)
        print(
            f"| {peer} | {speeds[peer]:.0f} | {min(rates):.0f} to {max(rates):.0f} "
            f"| {speeds[peer] * size / bandwidth:.0%} | {first:.1f} | {gap:.3f} |",
            flush=True,
        )
        whole = tokens.shape[1] == options.prompt + new
        targets[f"{peer} gives {new} tokens that torch ranks first"] = whole and gap <= MAX_SHORTFALL
    if {"flaxbridge", "eager"} <= speeds.keys():
        speedup = speeds["flaxbridge"] / speeds["eager"]
        targets[f"at least {MIN_SPEEDUP} times torch eager ({speedup:.1f})"] = speedup >= MIN_SPEEDUP
    for target, met in targets.items():
        print("met:   " if met else "MISSED:", target)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
