"""Times a training step of a Flax GPT-2 124M under `torch.optim.AdamW`, beside its pure Flax step.

    python benchmarks/flax_in_torch_step.py

Batch 16 x 1024, bf16 compute and float32 weights. The peers start from the same weights, see the same batches
and take turns. Torch's token ids are int64, as from a tokenizer. It exits with 1 if a target is missed.
"""

import argparse
import copy
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import flax_gpt2
import jax
import jax.numpy as jnp
import optax
import torch

import flaxbridge as fb

MAX_RATIO, MAX_LOSS_GAP = 1.1, 0.02
LEARNING_RATE, WEIGHT_DECAY, WARM_UP, STEPS_PER_SAMPLE = 1e-4, 0.01, 4, 10
Step = Callable[[], Any]


def initial_variables(model: Any, ids: torch.Tensor) -> Any:
    def make(path: Any, like: Any) -> torch.Tensor:
        if like.ndim > 1:
            return torch.randn(like.shape, device=ids.device) * 0.02
        return torch.full(like.shape, float(path[-1].key == "scale"), device=ids.device)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros(ids.shape, jnp.int32))
    return fb.to_jax(jax.tree.map_with_path(make, shapes))


def flax_step(model: Any, variables: Any, batches: list[torch.Tensor]) -> Step:
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state, arrays = (variables, optimizer.init(variables)), itertools.cycle(fb.to_jax(batches))

    def update(state: Any, ids: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(model.apply)(state[0], ids)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    compiled = jax.jit(update, donate_argnums=0).lower(state, fb.to_jax(batches[0])).compile()

    def step() -> jax.Array:
        nonlocal state
        state, loss = compiled(state, next(arrays))
        return loss

    return step


class TorchStep:
    def __init__(self, module: torch.nn.Module, batches: list[torch.Tensor], fused: bool | None) -> None:
        self.module, self.batches = module, itertools.cycle(batches)
        self.optimizer = torch.optim.AdamW(
            module.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=fused
        )

    def __call__(self, mark: Step = lambda: None) -> torch.Tensor:
        mark()
        loss = self.module(next(self.batches))
        mark()
        loss.backward()
        mark()
        self.optimizer.step()
        self.optimizer.zero_grad()
        mark()
        return loss.detach()

    def phases(self) -> str:
        """The card's time in the forward pass, the backward pass and the optimizer, in a step of a running loop."""
        events: list[Any] = []
        for _ in range(3):
            self(
                lambda: events.append(
                    torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
                )
            )
        torch.cuda.synchronize()
        return " + ".join(f"{a.elapsed_time(b):.1f}" for a, b in itertools.pairwise(events[-4:]))


def milliseconds(step: Step) -> float:
    start = time.perf_counter()
    float([step() for _ in range(STEPS_PER_SAMPLE)][-1])
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS_PER_SAMPLE * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sizes = {"batch": 16, "length": 1024, "layers": 12, "width": 768, "vocabulary": 50257, "samples": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    torch.manual_seed(0)
    on_cuda = torch.cuda.is_available()
    device = "cuda" if on_cuda else "cpu"
    batches = list(torch.randint(options.vocabulary, (3, options.batch, options.length), device=device))
    model = flax_gpt2.GPT2(
        options.vocabulary, options.length, options.width, options.layers, options.width // 64
    )
    variables = initial_variables(model, batches[0])
    module = fb.FlaxNNModule(fb.default_env(), model, variables=variables).to(device)
    ours = {
        "`AdamW(fused=True)`": TorchStep(copy.deepcopy(module), batches, True),
        "`AdamW`": TorchStep(module, batches, None),
    }
    steps: dict[str, Step] = {"pure Flax": flax_step(model, variables, batches), **ours}
    losses = {name: [float(step()) for _ in range(WARM_UP)] for name, step in steps.items()}
    rounds = [{name: milliseconds(step) for name, step in steps.items()} for _ in range(options.samples)]

    print(
        f"{torch.cuda.get_device_name() if on_cuda else 'CPU'}, torch {torch.__version__}, jax {jax.__version__}"
    )
    print(
        "| peer | median ms | range | x Flax | forward + backward + optimizer, ms | losses, steps 1 and 4 |"
    )
    print("| --- " * 6 + "|")
    targets, base = {}, statistics.median(r["pure Flax"] for r in rounds)
    for name in steps:
        times = [r[name] for r in rounds]
        ratio = statistics.median(times) / base
        print(
            f"| {name} | {statistics.median(times):.1f} | {min(times):.1f} to {max(times):.1f} | {ratio:.3f} "
            f"| {ours[name].phases() if on_cuda and name in ours else ''} "
            f"| {losses[name][0]:.3f}, {losses[name][-1]:.3f} |"
        )
        if name in ours:
            gaps = (abs(a - b) for a, b in zip(losses[name], losses["pure Flax"], strict=True))
            targets[f"{name} takes at most {MAX_RATIO} times Flax's time"] = ratio <= MAX_RATIO
            targets[f"{name} has Flax's losses to {MAX_LOSS_GAP}"] = all(gap < MAX_LOSS_GAP for gap in gaps)
    for target, met in targets.items():
        print("met:   " if met else "MISSED:", target)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
