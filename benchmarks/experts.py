"""Times `grouped_matmul` with both gradients beside torch's `grouped_mm`, as the number of experts grows."""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import numpy as np
import torch

import flaxbridge as fb


def milliseconds(step: Callable[[], Any], wait: Callable[[Any], Any], calls: int) -> float:
    wait(step())
    times = []
    for _ in range(3):
        start = time.perf_counter()
        wait([step() for _ in range(calls)][-1])
        times.append((time.perf_counter() - start) / calls * 1e3)
    return min(times)


@jax.jit
def ours(x: jax.Array, weights: jax.Array, sizes: jax.Array, dy: jax.Array) -> Any:
    y, pull = jax.vjp(lambda *xs: fb.kernels.grouped_matmul(*xs, sizes), x, weights)
    return y, pull(dy)


def in_torch(x: torch.Tensor, weights: torch.Tensor, sizes: torch.Tensor, dy: torch.Tensor) -> Any:
    y = torch.nn.functional.grouped_mm(x, weights, offs=sizes.cumsum(0, dtype=torch.int32))
    return y, torch.autograd.grad(y, (x, weights), dy)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    on_gpu, generator = torch.cuda.is_available(), np.random.default_rng(0)
    rows, width, calls = (32768, 1024, 10) if on_gpu else (16384, 256, 1)
    like = {"device": "cuda", "dtype": torch.bfloat16} if on_gpu else {}
    print(f"{rows} x {width} x {width}\n| experts | ms | TFLOP/s | torch, ms |\n" + "| --- " * 4 + "|")
    for experts in (4, 32, 128):
        sizes = torch.tensor(generator.multinomial(rows, generator.dirichlet([5] * experts)))
        x, weights, dy = (
            torch.randn(*first, width, **like) for first in ((rows,), (experts, width), (rows,))
        )
        given = x.requires_grad_(), weights.requires_grad_(), sizes.to(x.device), dy
        own = milliseconds(functools.partial(ours, *fb.to_jax(given)), jax.block_until_ready, calls)
        peer = milliseconds(
            functools.partial(in_torch, *given), lambda found: found[1][1][0, 0, 0].item(), calls
        )
        print(f"| {experts} | {own:.2f} | {6 * rows * width**2 / own / 1e9:.3g} | {peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
