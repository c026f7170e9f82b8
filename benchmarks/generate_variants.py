"""Compares ways to build `fb.generate`'s step on a GPU, and profiles its kernels.

    python benchmarks/generate_variants.py [names]

Each variant compiles in a process of its own, all at once, so the first calls are slower than they would be alone.
Then they are timed one after the other, on the model of `generate.py`.
"""

import collections
import fcntl
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

LAST_START, DEADLINE = 72, 112
# `turn`, `tile` and `warps` set constants of the source. `detail` prints the kernels of one step in their order.
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {"detail": True},
    "xla-only": {"kernels": False},
    "turn-1": {"turn": 1},
    "turn-16": {"turn": 16},
    "while-graph": {"turn": 1, "flags": "--xla_gpu_enable_command_buffer=+WHILE"},
    "concurrent": {"flags": "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"},
    "pdl": {"flags": "--xla_gpu_enable_pdl=true --xla_gpu_enable_pdl_launch=true"},
    "tile-4k-4": {"tile": 2**12, "warps": 4},
    "tile-8k-4": {"tile": 2**13, "warps": 4},
    "tile-8k-8": {"tile": 2**13, "warps": 8},
    "top-p": {"case": "top-p"},
    "batch-32": {"case": "batch-32"},
    "batch-32-triton": {"case": "batch-32", "flags": "--xla_gpu_enable_triton_gemm=true"},
    "prompt-4096": {"case": "prompt-4096"},
    "steps": {"options": {"max_time": 1e6}},
}


def kernels_of(run: Any) -> list[tuple[float, float, str]]:
    """Each one's start and duration in microseconds, and its name."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run().cpu()
    events = [x for x in profile.profiler.kineto_results.events() if x.device_type().name == "CUDA"]
    zero = min((x.start_ns() for x in events), default=0)
    return sorted(((x.start_ns() - zero) / 1e3, x.duration_ns() / 1e3, x.name()[:30]) for x in events)


def describe(kernels: list[tuple[float, float, str]], *, detail: bool) -> None:
    """A step runs from one matmul with the vocabulary to the next, which is its longest kernel."""
    longest = max(kernels[len(kernels) // 2 :], key=lambda x: x[1])
    ends = [i for i, x in enumerate(kernels) if x[2] == longest[2] and x[1] > longest[1] / 2]
    first, last, steps = ends[-17], ends[-1], 16
    groups = collections.defaultdict(list)
    for _, duration, name in kernels[first:last]:
        groups[name if "matvec" in name else name.rstrip("_0123456789")].append(duration)
    print(
        f"  step {(kernels[last][0] - kernels[first][0]) / steps:.0f} us, {(last - first) / steps:.0f} kernels, busy "
        f"{sum(map(sum, groups.values())) / steps:.0f}; first token at {kernels[ends[0]][0]:.0f}: "
        + "; ".join(
            f"{name} {len(x) / steps:.3g}x{statistics.mean(x):.1f}"
            for name, x in sorted(groups.items(), key=lambda x: -sum(x[1]))[:8]
        )
    )
    if detail:
        print("  gap before, duration:")
        for i in range(ends[-2], ends[-2] + 58):
            start, duration, name = kernels[i]
            print(f"  {start - sum(kernels[i - 1][:2]):.1f} {duration:.1f} {name}")


def work(name: str, folder: pathlib.Path) -> None:
    import generate as benchmark
    import jax
    import torch

    from flaxbridge.generation import decoding, programs
    from flaxbridge.kernels.decoding import matvec

    variant, seconds = VARIANTS[name], collections.Counter[str]()
    decoding._TOKENS_PER_TURN = variant.get("turn", decoding._TOKENS_PER_TURN)
    matvec._TILE, matvec._WARPS = variant.get("tile", matvec._TILE), variant.get("warps", matvec._WARPS)
    if not variant.get("kernels", True):
        programs.capability_for = lambda _: ()
    jax.monitoring.register_event_duration_secs_listener(
        lambda x, s, **_: seconds.update({x.split("/")[-1]: s})
    )
    on_gpu, case = torch.cuda.is_available(), benchmark.CASES[variant.get("case", "batch-1")]
    model = benchmark.make_model(*((benchmark.LLAMA_1B, "cuda") if on_gpu else (benchmark.TINY, "cpu")))
    run = benchmark.runner("flaxbridge", model, case, 128, **variant.get("options", {}))
    first, tokens = benchmark.timed(run)
    gap = benchmark.shortfall(model, tokens, 128, case)
    if on_gpu:
        kernels_of(lambda: torch.ones(1, device="cuda"))  # The profiler starts slowly.
    (folder / f"{name}.ready").touch()
    while not (folder / "start").exists():
        time.sleep(0.1)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        best = min(benchmark.timed(run)[0] for _ in range(3))
        print(
            f"{name}: {128 * case.batch / best:.0f} tokens/s, {1e3 * best:.1f} ms, shortfall {gap:.2f}, first call "
            f"{first:.1f} s (XLA {seconds['backend_compile_duration']:.1f})",
            flush=True,
        )
        kernels = kernels_of(run) if on_gpu else []
    if kernels:
        describe(kernels, detail=variant.get("detail", False))


def main(names: list[str], folder: pathlib.Path) -> None:
    start, processes = time.monotonic(), {}
    for name in names:
        flags = f"{os.environ.get('XLA_FLAGS', '')} {VARIANTS[name].get('flags', '')}".strip()
        env = os.environ | {
            "XLA_FLAGS": flags,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "OMP_NUM_THREADS": "1",
        }
        with (folder / f"{name}.out").open("w") as out, (folder / f"{name}.err").open("w") as err:
            command = [sys.executable, "-u", __file__, "--work", name, str(folder)]
            processes[name] = subprocess.Popen(command, env=env, stdout=out, stderr=err)
    while time.monotonic() - start < DEADLINE and (
        busy := [k for k, x in processes.items() if x.poll() is None]
    ):
        if time.monotonic() - start > LAST_START or all((folder / f"{name}.ready").exists() for name in busy):
            (folder / "start").touch()
        time.sleep(0.2)
    shown = set()
    for name, process in processes.items():
        process.kill()
        print((folder / f"{name}.out").read_text(), end="")
        if process.wait():
            error = (folder / f"{name}.err").read_text()
            print(
                f"{name} ended with {process.returncode}: {error[-150 if error[-80:] in shown else -1200 :]}"
            )
            shown.add(error[-80:])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], pathlib.Path(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(sys.argv[1:] or list(VARIANTS), pathlib.Path(temporary))
