"""Single operators on the CPU through `fb.compile`, beside plain torch on the same tensors.

A time is the least of interleaved rounds, so that a busy machine changes the ratios little. On a very busy one,
`--one-core` runs both sides on a single core and counts the process's CPU time.

    python benchmarks/operators.py [part of a case's name ...] [--rounds 15] [--one-core]
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import flaxbridge as fb

Up1, Up2, Up3 = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d

# The function or module, and the shape of its input.
CASES: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "2d k4 s1, 100 to 512": (Up2(100, 512, 4), (64, 100, 1, 1)),
    "2d k4 s2 p1, 512 to 256": (Up2(512, 256, 4, 2, 1), (32, 512, 4, 4)),
    "2d k4 s2 p1, 128 to 64": (Up2(128, 64, 4, 2, 1), (16, 128, 16, 16)),
    "2d k4 s2 p1, 64 to 3": (Up2(64, 3, 4, 2, 1), (32, 64, 32, 32)),
    "2d k2 s2, 128 to 64": (Up2(128, 64, 2, 2), (2, 128, 64, 64)),
    "2d k3 s2 p1, output padding, 128 to 64": (Up2(128, 64, 3, 2, 1, 1), (2, 128, 64, 64)),
    "2d k5 s2 p2, output padding, 256 to 128": (Up2(256, 128, 5, 2, 2, 1), (16, 256, 8, 8)),
    "2d k3 s1 p1, 64 to 64": (Up2(64, 64, 3, 1, 1), (8, 64, 32, 32)),
    "2d k16 s8 p4, 21 to 21": (Up2(21, 21, 16, 8, 4), (1, 21, 32, 32)),
    "2d k4 s2 p1, 4 groups": (Up2(128, 128, 4, 2, 1, groups=4), (4, 128, 32, 32)),
    "2d k4 s2 p1, depthwise": (Up2(64, 64, 4, 2, 1, groups=64), (4, 64, 64, 64)),
    "2d k3 s2 p1, depthwise": (Up2(64, 64, 3, 2, 1, 1, groups=64), (4, 64, 64, 64)),
    "1d k16 s8 p4, 256 to 128": (Up1(256, 128, 16, 8, 4), (2, 256, 512)),
    "1d k4 s2 p1, 64 to 32": (Up1(64, 32, 4, 2, 1), (2, 64, 16384)),
    "1d k1024 s256, 514 to 1": (Up1(514, 1, 1024, 256), (2, 514, 200)),
    "3d k2 s2, 64 to 32": (Up3(64, 32, 2, 2), (2, 64, 16, 16, 16)),
    "3d k4 s2 p1, 64 to 32": (Up3(64, 32, 4, 2, 1), (4, 64, 8, 8, 8)),
    "3d k3 s2 p1, output padding, 32 to 16": (Up3(32, 16, 3, 2, 1, 1), (1, 32, 24, 24, 24)),
    "3d k7 s1 p3, 8 to 8": (Up3(8, 8, 7, 1, 3), (1, 8, 16, 16, 16)),
    "2d k15 s1 p7, 16 to 16": (Up2(16, 16, 15, 1, 7), (2, 16, 48, 48)),
    "2d k7 s1 p3, 16 to 16": (Up2(16, 16, 7, 1, 3), (2, 16, 48, 48)),
    "3d k3 s1 p1, 16 to 16": (Up3(16, 16, 3, 1, 1), (1, 16, 24, 24, 24)),
    "pdist, few rows": (F.pdist, (256, 128)),
    "pdist": (F.pdist, (1024, 128)),
    "pdist, long rows": (F.pdist, (512, 1024)),
    "pdist, short rows": (F.pdist, (2000, 3)),
    "pdist p=1": (functools.partial(F.pdist, p=1), (1024, 128)),
    "pdist p=inf": (functools.partial(F.pdist, p=torch.inf), (1024, 128)),
    "pdist p=3": (functools.partial(F.pdist, p=3), (512, 64)),
}


def fastest(calls: list[Callable[[], Any]], rounds: int, clock: Callable[[], float]) -> list[float]:
    """Each call's least time in ms. A round runs it twice, since the other side's threads spin on for a while."""

    def milliseconds(call: Callable[[], Any]) -> float:
        start = clock()
        call()
        return 1e3 * (clock() - start)

    times = [[min(milliseconds(call), milliseconds(call)) for call in calls] for _ in range(rounds)]
    return list(map(min, zip(*times, strict=True)))


def measure(fn: Callable[..., Any], shape: tuple[int, ...], *timing: Any) -> list[str]:
    x = torch.randn(shape, requires_grad=True)
    leaves, cotangent = [x, *(fn.parameters() if isinstance(fn, nn.Module) else ())], torch.randn_like(fn(x))

    @torch.no_grad()
    def forward(fn: Callable[..., Any]) -> Any:
        return [fn(x)]

    def both(fn: Callable[..., Any]) -> Any:
        return torch.autograd.grad(fn(x), leaves, cotangent)

    cells, compiled = [], fb.compile(fn)
    for run in (forward, both):
        for ours, theirs in zip(run(compiled), run(fn), strict=True):
            assert (ours - theirs).norm() < 1e-4 * theirs.norm()
        ours, theirs = fastest([functools.partial(run, compiled), functools.partial(run, fn)], *timing)
        cells += [f"{ours:.1f} ({theirs:.1f})", f"{ours / theirs:.2f}"]
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--one-core", action="store_true")
    options = parser.parse_args()
    clock = time.process_time if options.one_core else time.perf_counter
    if options.one_core:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        torch.set_num_threads(1)
    print("| case | input | forward, ms | ratio | with backward, ms | ratio |\n" + "| --- " * 6 + "|")
    for name, (fn, shape) in CASES.items():
        if any(part in name for part in options.names):
            cells = name, " x ".join(map(str, shape)), *measure(fn, shape, options.rounds, clock)
            print(f"| {' | '.join(cells)} |", flush=True)
