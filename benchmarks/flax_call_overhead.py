"""Times what `FlaxNNModule` adds to a forward and backward pass on plain CPU tensors.

    python benchmarks/flax_call_overhead.py

The peer is the wrapper that one would write by hand: an `autograd.Function` that sends each tensor through
`from_dlpack` to a jitted forward and a jitted backward. Both are measured above those two functions called on
JAX arrays. The three take turns, and each keeps its best time. It exits with 1 if the target is missed.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from flax import linen

import flaxbridge as fb

MAX_SHARE = 1 / 3
BATCH, WIDTH, CALLS_PER_SAMPLE = 8, 16, 20


class MLP(linen.Module):
    layers: int

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layers):
            x = linen.tanh(linen.Dense(WIDTH)(x))
        return x


def peers(layers: int) -> dict[str, Callable[[], Any]]:
    """For each, a call that gives the gradients of the weights and of the input."""
    x, cotangent = torch.randn(BATCH, WIDTH, requires_grad=True), torch.randn(BATCH, WIDTH)
    module = fb.FlaxNNModule(fb.default_env(), MLP(layers), (x,))
    tensors, structure = (*module.parameters(), x), jax.tree.structure(module.to_flax())
    arrays, cotangent_array = fb.to_jax((tensors, cotangent))

    def apply(*inputs: jax.Array) -> Any:
        return MLP(layers).apply(structure.unflatten(inputs[:-1]), inputs[-1])

    forward = jax.jit(lambda *inputs: jax.vjp(apply, *inputs))
    backward = jax.jit(lambda pullback, gradient: pullback(gradient))

    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
            result, ctx.pullback = forward(*(jnp.from_dlpack(t.detach()) for t in inputs))
            return torch.from_dlpack(result)

        @staticmethod
        def backward(ctx: Any, gradient: torch.Tensor) -> Any:
            return tuple(map(torch.from_dlpack, backward(ctx.pullback, jnp.from_dlpack(gradient))))

    def in_jax() -> Any:
        gradients = backward(forward(*arrays)[1], cotangent_array)
        gradients[0].block_until_ready()
        return gradients

    return {
        "JAX": in_jax,
        "from_dlpack": lambda: torch.autograd.grad(ByHand.apply(*tensors), tensors, cotangent),
        "FlaxNNModule": lambda: torch.autograd.grad(module(x), tensors, cotangent),
    }


def best_times(calls: dict[str, Callable[[], Any]], samples: int) -> dict[str, float]:
    """In microseconds."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(samples):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(CALLS_PER_SAMPLE):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / CALLS_PER_SAMPLE * 1e6)
    return best


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 3, 12])
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"torch {torch.__version__}, jax {jax.__version__}")
    print("| layers | JAX, µs | `from_dlpack` adds, µs | `FlaxNNModule` adds, µs | share |")
    print("| --- " * 5 + "|")
    shares = []
    for layers in options.layers:
        calls = peers(layers)
        torch.testing.assert_close(calls["FlaxNNModule"](), calls["from_dlpack"]())
        base, by_hand, ours = best_times(calls, options.samples).values()
        shares.append((ours - base) / (by_hand - base))
        print(f"| {layers} | {base:.0f} | {by_hand - base:.0f} | {ours - base:.0f} | {shares[-1]:.2f} |")
    print("met:   " if max(shares) < MAX_SHARE else "MISSED:", "under a third of what from_dlpack adds")
    return int(max(shares) >= MAX_SHARE)


if __name__ == "__main__":
    sys.exit(main())
