"""Times a 1B-parameter Llama's decoding: `fb.generate` beside `torch.compile` and the memory-bandwidth limit.

    python benchmarks/generate.py

The model has Llama 3.2 1B's shape and random bf16 weights, and all peers read the same ones. Each case decodes 128
tokens, and a time covers the whole call. The compilers' caches start empty. It exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch
import transformers

import flaxbridge as fb


class Case(NamedTuple):
    batch: int = 1
    prompt: int = 32
    top_p: float | None = None


# The long prompt is last, since transformers keeps the largest size of static cache that a model has had.
CASES = {
    "batch-1": Case(),
    "top-p": Case(top_p=0.9),
    "batch-32": Case(batch=32),
    "prompt-4096": Case(prompt=4096),
}
PEERS = ("flaxbridge", "compile", "eager")
MIN_SHARE, AIMED_SHARE, MIN_SPEEDUP, AIMED_SHARE_ELSEWHERE, AIMED_FIRST_CALL = 0.62, 0.8, 1.5, 0.6, 5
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
    config = transformers.LlamaConfig(
        **sizes, tie_word_embeddings=True, eos_token_id=None, max_position_embeddings=2**13
    )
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


def bytes_per_step(model: Any, case: Case, new: int) -> float:
    """The weights, and the filled part of the cache halfway through."""
    config = model.config
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return sum(p.nbytes for p in model.parameters()) + token * case.batch * (case.prompt + new / 2)


@torch.no_grad()
def shortfall(model: Any, tokens: torch.Tensor, new: int, case: Case) -> float:
    """How far the worst new token's logit is below the last that may be chosen, when torch scores the same text."""
    tokens = tokens.to(model.device)
    logits = model(tokens[:, :-1], logits_to_keep=new).logits.float()
    chosen = logits.gather(2, tokens[:, -new:, None])[..., 0]
    allowed = 50 if case.top_p else 1  # Transformers' default `top_k`.
    return float((logits.topk(allowed).values[..., -1] - chosen).max().clamp(min=0) / logits.std())


def runner(peer: str, model: Any, case: Case, new: int, **options: Any) -> Callable[[], torch.Tensor]:
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (case.batch, case.prompt), device=model.device)
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": new, "do_sample": bool(case.top_p)}
    options |= {"top_p": case.top_p} if case.top_p else {}
    if peer == "flaxbridge":
        return lambda: fb.generate(model, ids, **options)
    if peer == "compile":
        # On CUDA, transformers then runs each step under torch.compile(mode="reduce-overhead").
        torch.compiler.reset()
        options["cache_implementation"] = "static"
    return lambda: model.generate(ids, **options)


class Result(NamedTuple):
    share: float
    """Of the limit."""
    first: float
    is_right: bool


def measure(model: Any, name: str, peer: str, bandwidth: float, new: int, samples: int) -> Result:
    case = CASES[name]
    run, limit = runner(peer, model, case, new), case.batch * bandwidth / bytes_per_step(model, case, new)
    first, _ = timed(run)
    if peer == "compile":
        timed(run)  # CUDA graphs are recorded in the second call.
    found = [timed(run) for _ in range(samples)]
    rates, tokens = [case.batch * new / seconds for seconds, _ in found], found[-1][1]
    speed, gap = statistics.median(rates), shortfall(model, tokens, new, case)
    print(
        f"| {name} | {peer} | {speed:.0f} | {min(rates):.0f} to {max(rates):.0f} "
        f"| {speed / limit:.0%} of {limit:.0f} | {first:.1f} | {gap:.3f} |",
        flush=True,
    )
    return Result(speed / limit, first, tokens.shape[1] == case.prompt + new and gap <= MAX_SHORTFALL)


def targets(results: dict[tuple[str, str], Result]) -> list[tuple[bool, str]]:
    """Those whose peers have run."""
    found = [(all(x.is_right for x in results.values()), "each peer gives tokens that torch would choose")]
    for i, (name, ours) in enumerate(
        (name, x) for (name, peer), x in results.items() if peer == "flaxbridge"
    ):
        peer = results.get((name, "compile"))
        if name == "batch-1":
            text = (
                f"{name}: {ours.share:.0%} of the limit (must reach {MIN_SHARE:.0%}, aim {AIMED_SHARE:.0%})"
            )
            found.append((ours.share >= MIN_SHARE, text))
        elif peer:
            text = (
                f"{name}: {ours.share / peer.share:.2f} times torch.compile (must reach {MIN_SPEEDUP}), and "
                f"{ours.share:.0%} of the limit (aim {AIMED_SHARE_ELSEWHERE:.0%})"
            )
            found.append((ours.share >= MIN_SPEEDUP * peer.share, text))
        if peer and i == 0:
            text = f"first call: {ours.first:.1f} s (at most torch.compile's {peer.first:.1f}, aim {AIMED_FIRST_CALL})"
            found.append((ours.first <= peer.first, text))
    return found


def main(folder: str) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:2], help="run in this order")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script")
    for name, default in (("new-tokens", 128), ("samples", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = os.path.join(folder, name)
    jax.config.update("jax_enable_compilation_cache", False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model(TINY if options.tiny else LLAMA_1B, device)
    size = sum(p.nbytes for p in model.parameters())
    bandwidth = read_bandwidth(size, device)
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}, "
        f"jax {jax.__version__}, transformers {transformers.__version__}\n"
        f"The limit is to read {size / 1e9:.2f} GB of weights and the cache at a measured {bandwidth / 1e9:.0f} GB/s.\n"
        "| case | peer | median tokens/s | range | of the limit | first call, s | shortfall |\n"
        + "| --- " * 7
        + "|",
        flush=True,
    )
    results = {
        (name, peer): measure(model, name, peer, bandwidth, options.new_tokens, options.samples)
        for name in options.cases
        for peer in options.peers
    }
    for met, target in (found := targets(results)):
        print("met:   " if met else "MISSED:", target)
    return 0 if all(met for met, _ in found) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        sys.exit(main(caches))
