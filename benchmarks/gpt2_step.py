"""Times a GPT-2 124M training step: Hugging Face's model through flaxbridge, beside hand-written Flax.

    python benchmarks/gpt2_step.py

Batch 16 x 1024, bf16 compute, float32 weights, AdamW, no dropout and no attention mask. Each peer runs in a
process of its own, from the same weights and batches. It exits with 1 if a target is missed.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import flax_gpt2
import jax
import jax.numpy as jnp
import optax
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import flaxbridge as fb

PEERS = ("flax", "flaxbridge", "flaxbridge-autocast", "torch")
MAX_RATIO, MAX_LOSS_GAP = 1.15, 0.02
LEARNING_RATE, WEIGHT_DECAY, WARM_UP, STEPS_PER_SAMPLE = 1e-4, 0.01, 3, 5


def make_model(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(n_layer=options.layers, use_cache=False, **no_dropout)).train()


def jax_loss(peer: str, model: Any) -> tuple[Callable[..., jax.Array], Any]:
    jm = fb.JittableModule(model)
    params, buffers = jm.jax_state()
    if peer == "flax":
        c = model.config
        module = flax_gpt2.GPT2(c.vocab_size, c.n_positions, c.n_embd, c.n_layer, c.n_head)
        return lambda p, ids: module.apply({"params": p}, ids), flax_gpt2.params_from_hugging_face(params)

    def with_cast_weights(params: Any, ids: jax.Array) -> jax.Array:
        half = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
        return jm.jax_call(half, buffers, ids, labels=ids)[0].loss

    def with_autocast(params: Any, ids: jax.Array) -> jax.Array:
        with torch.autocast("cpu", torch.bfloat16):  # Traced tensors look like host tensors to torch.
            return jm.jax_call(params, buffers, ids, labels=ids)[0].loss

    return with_cast_weights if peer == "flaxbridge" else with_autocast, params


def jax_runner(peer: str, model: Any, ids: torch.Tensor, report: dict[str, Any]) -> Callable[[], Any]:
    loss_fn, params = jax_loss(peer, model)
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state, batch = (params, optimizer.init(params)), fb.default_env().t2j_copy(ids)

    def step(state: Any, ids: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(state[0], ids)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    compiled = jax.jit(step, donate_argnums=0).lower(state, batch).compile()
    text = compiled.as_text() or ""
    report["fused_calls"] = len(re.findall(r'custom_call_target="(__cudnn\$fmha|__gpu\$xla.gpu.ptx)', text))
    report["score_matrices"] = count_score_matrices(text, *ids.shape, model.config.n_head)

    def run() -> jax.Array:
        nonlocal state
        state, loss = compiled(state, batch)
        return loss

    return run


def count_score_matrices(program: str, batch: int, length: int, heads: int) -> int:
    """How many of a compiled program's values have a score for every head and pair of positions."""
    shapes = ([int(n) for n in found.split(",")] for found in re.findall(r"= \(?\w+\[([\d,]+)\]", program))
    return sum(shape.count(length) >= 2 and math.prod(shape) == batch * heads * length**2 for shape in shapes)


def torch_runner(model: Any, ids: torch.Tensor) -> Callable[[], Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids = model.to(device), ids.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def run() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run


def measure(peer: str, options: argparse.Namespace) -> dict[str, Any]:
    model, report = make_model(options), {"peer": peer}
    ids = torch.randint(model.config.vocab_size, (options.batch, options.length))
    start = time.perf_counter()
    run = torch_runner(model, ids) if peer == "torch" else jax_runner(peer, model, ids, report)
    losses = [float(run())]
    first_step = time.perf_counter() - start
    losses += [float(run()) for _ in range(WARM_UP)]
    times = []
    for _ in range(options.samples):
        start = time.perf_counter()
        float([run() for _ in range(STEPS_PER_SAMPLE)][-1])
        times.append((time.perf_counter() - start) / STEPS_PER_SAMPLE * 1e3)
    if peer == "torch":
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else math.nan
    else:
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", math.nan)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return report | {
        "ms": times,
        "gib": peak / 2**30,
        "first_step": first_step,
        "losses": losses,
        "device": device,
    }


def summarise(reports: dict[str, Any]) -> bool:
    """Prints the table, and tells whether every target is met."""
    peer, ours = reports["flax"], reports["flaxbridge"]
    print(f"\n{peer['device']}, torch {torch.__version__}, jax {jax.__version__}")
    print("| peer | median ms | range | x Flax | peak GiB | first step, s | losses, steps 1 and 4 |")
    print("| --- " * 7 + "|")
    ratios = {name: statistics.median(r["ms"]) / statistics.median(peer["ms"]) for name, r in reports.items()}
    for name, r in reports.items():
        print(
            f"| {name} | {statistics.median(r['ms']):.1f} | {min(r['ms']):.1f} to {max(r['ms']):.1f} "
            f"| {ratios[name]:.2f} | {r['gib']:.1f} | {r['first_step']:.0f} "
            f"| {r['losses'][0]:.3f}, {r['losses'][-1]:.3f} |"
        )
    gaps = [abs(a - b) for r in reports.values() for a, b in zip(r["losses"], peer["losses"], strict=True)]
    targets = {
        f"at most {MAX_RATIO} times Flax's time": ratios["flaxbridge"] <= MAX_RATIO,
        f"attention is fused ({ours['fused_calls']} calls)": ours["fused_calls"] > 0,
        f"no score matrix ({ours['score_matrices']} found)": ours["score_matrices"] == 0,
        f"losses agree to {MAX_LOSS_GAP}": all(gap < MAX_LOSS_GAP for gap in gaps),
    }
    for target, met in targets.items():
        print("met:   " if met else "MISSED:", target)
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--also", nargs="*", choices=PEERS[2:], default=PEERS[2:], help="the optional peers")
    parser.add_argument("--only", choices=PEERS, help="run one peer in this process and print its figures")
    for name, default in (("batch", 16), ("length", 1024), ("layers", 12), ("samples", 10)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options)))
        return 0
    reports = {}
    for peer in (*PEERS[:2], *options.also):
        print(f"running {peer}", flush=True)
        child = subprocess.run(
            [sys.executable, *sys.argv, "--only", peer], stdout=subprocess.PIPE, check=True
        )
        reports[peer] = json.loads(child.stdout.splitlines()[-1])
    return 0 if summarise(reports) else 1


if __name__ == "__main__":
    sys.exit(main())
