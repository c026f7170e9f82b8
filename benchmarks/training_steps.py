"""Times a training step of unedited Hugging Face models through flaxbridge, beside torch and hand-written Flax.

    python benchmarks/training_steps.py [--workloads gpt2 bert] [--peers flaxbridge flax] [--plot steps.png]

Each peer runs each workload in a process of its own, from the same weights and batch. Only GPT-2 without dropout has
a Flax version. Install timm for ConvNeXt, and torchax, Liger and torchao for their peers.
It exits with 1 if a target is missed.

With `--jobs`, several compile at once, and the others are stopped while one is timed. Their first steps are then
slower than they would be alone, since they share the processor.
"""

import argparse
import collections
import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
import torch
from kernel_times import by_kind, kernel_times
from peers import IN_BOTH, IN_TORCH, PEERS, Step, forget_peak, peak_bytes, start_device
from turns import Card, wait_for_turn
from workloads import WORKLOADS

WARM_UP, STEPS_PER_SAMPLE = 3, 5
MAX_WARM_FIRST_STEP = 5
CACHES = ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
FOR_LLAMA = ("liger", "liger-compile", "flaxbridge-autocast-fp8", "torch-compile-fp8")
# torchax does not import beside every torch, nor run every model.
OPTIONAL = ("torchax", *FOR_LLAMA)
# These need up to twice a workload's room.
HUNGRY = ("torch", "torchax")
Reports = dict[str, dict[str, Any]]


def first_step_in_parts(make_step: Callable[[], Step]) -> dict[str, float]:
    start = time.perf_counter()
    step = make_step()
    set_up, events = time.perf_counter() - start, collections.Counter[str]()
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, seconds, **_: events.update({name: seconds})
    )
    float(step())
    parts = {
        "making the state": set_up,
        "lowering": events["/jax/core/compile/jaxpr_to_mlir_module_duration"],
        "loading programs": events["/jax/core/compile/backend_compile_duration"],
    }
    return parts | {"tracing and running": time.perf_counter() - start - sum(parts.values())}


def measure(workload: str, peer: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")  # Autocast leaves the experts' matmuls in float32.
    model, batch = WORKLOADS[workload].build(options.tiny)
    wait_for_turn()
    start_device(peer)
    if options.warm:
        wait_for_turn()
        return {"warm": first_step_in_parts(lambda: PEERS[peer](model.train(), batch))}
    start = time.monotonic()
    step = PEERS[peer](model.train(), batch)
    losses = [float(step())]
    end = time.monotonic()
    first_step = end - start - sum(max(0, min(b, end) - max(a, start)) for a, b in wait_for_turn())
    losses += [float(step()) for _ in range(WARM_UP)]
    forget_peak(peer)
    times = []
    for _ in range(options.samples):
        start = time.perf_counter()
        float([step() for _ in range(STEPS_PER_SAMPLE)][-1])
        times.append((time.perf_counter() - start) / STEPS_PER_SAMPLE * 1e3)
    return {
        "ms": statistics.median(times),
        "range": (min(times), max(times)),
        "gib": peak_bytes(peer) / 2**30,
        "first step": first_step,
        "losses": losses,
        "kernels": kernel_times(step, peer in IN_TORCH + IN_BOTH) if peer in options.profile else {},
    }


def run_apart(workload: str, peer: str, card: Card, gib: float, jobs: int) -> dict[str, Any]:
    """Each peer starts with empty caches."""
    room = min(gib - 2, WORKLOADS[workload].gib * (2 if peer in HUNGRY else 1))
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {name: os.path.join(folder, name) for name in CACHES}
        env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        if jobs > 1 and peer not in IN_BOTH:
            env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{(room - 1) / gib:.3f}"  # CUDA itself takes the rest.
        command = [sys.executable, *sys.argv, "--only", workload, peer]
        report = card.run(command, env, room)
        if (workload, peer) == ("gpt2", "flaxbridge"):
            report |= card.run([*command, "--warm"], env, room)
    return report


def row(workload: str, peer: str, r: dict[str, Any]) -> str:
    kinds = ", ".join(f"{ms:.1f}" for ms in by_kind(r["kernels"]).values()) if r["kernels"] else ""
    return (
        f"| {WORKLOADS[workload].label} | {peer} | {r['ms']:.1f} | {r['range'][0]:.1f} to {r['range'][1]:.1f} "
        f"| {r['gib']:.1f} | {r['first step']:.0f} | {r['losses'][0]:.3f}, {r['losses'][-1]:.3f} | {kinds} |"
    )


def targets(name: str, reports: Reports) -> dict[str, bool]:
    workload, first = WORKLOADS[name], next(iter(reports.values()))
    in_bf16 = {peer: report for peer, report in reports.items() if not peer.endswith("fp8")}
    gaps = [abs(a - b) for r in in_bf16.values() for a, b in zip(r["losses"], first["losses"], strict=True)]
    met = {f"the losses agree to {workload.loss_gap}": all(gap < workload.loss_gap for gap in gaps)}
    for peer in ("flaxbridge", "fb.compile"):
        if name not in ("resnet", "convnext", "lstm") and (kernels := reports.get(peer, {}).get("kernels")):
            met[f"{peer}'s attention is fused"] = by_kind(kernels)["attention"] > 0
    if warm := reports.get("flaxbridge", {}).get("warm"):
        total = sum(warm.values())
        parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in warm.items())
        target = f"with a warm cache, a first step under {MAX_WARM_FIRST_STEP} s ({total:.1f}: {parts})"
        met[target] = total < MAX_WARM_FIRST_STEP
    limits = [("flaxbridge", "flax", "ms", 1.0), ("flaxbridge", "flax", "gib", 1.0)]
    limits += [("flaxbridge", "torch-compile", "first step", 1.0)] * (name == "gpt2")
    limits += [("fb.compile", "torch-compile", "gib", 1.15), ("fb-backend", "fb.compile", "ms", 1.1)]
    limits += [("fb.compile", "torch-compile", "ms", 1.0)] * (name in ("gpt2", "llama", "bert"))
    best = min((peer for peer in in_bf16 if peer in IN_TORCH), key=lambda p: reports[p]["ms"], default="")
    limits += [
        ("flaxbridge-autocast", "flax", "ms", 0.8),
        ("flaxbridge-autocast", best, "ms", workload.bound),
    ]
    limits += [("flaxbridge-autocast", best, "gib", workload.memory_bound)]
    limits += [("flaxbridge-autocast", "flaxbridge-unguarded", "ms", 1.02)]
    limits += [(peer, "flaxbridge", "ms", 1.05) for peer in ("nnx", "nnx-cached")]
    for ours, peer, figure, limit in limits:
        if ours in reports and peer in reports:
            ratio = reports[ours][figure] / reports[peer][figure]
            met[f"{ours}'s {figure} at most {limit} times {peer}'s ({ratio:.2f})"] = ratio <= limit
    return met


def plot(results: dict[str, Reports], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.4 + 1.8 * len(results)), layout="constrained")
    for (axes,), (name, reports) in zip(
        figure.subplots(len(results), squeeze=False), results.items(), strict=True
    ):
        colours = ["tab:blue" if peer.startswith(("flaxbridge", "fb")) else "tab:gray" for peer in reports]
        bars = axes.barh(list(reports), [r["ms"] for r in reports.values()], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set(title=WORKLOADS[name].label, xlabel="ms a step")
    figure.savefig(path, dpi=100)


def applies(workload: str, peer: str) -> bool:
    if peer in ("flax", "fb-backend", "nnx", "nnx-cached"):
        return workload == "gpt2"
    if peer in FOR_LLAMA:
        return workload == "llama"
    return workload != "gpt2-checkpointed" or peer in IN_TORCH + IN_BOTH


def run_all(options: argparse.Namespace, gib: float) -> tuple[dict[str, Reports], bool]:
    """The reports in the table's order, and whether every peer that must run did."""
    print("| workload | peer | median ms | range | peak GiB | first step, s | losses, steps 1 and 4 ", end="")
    print("| attention, products, the rest, ms |\n" + "| --- " * 8 + "|", flush=True)
    found = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    card, complete = Card(gib), True
    for name, reports in found.items():
        print(*(row(name, peer, report) for peer, report in reports.items()), sep="\n")
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(options.jobs)
        stack.callback(pool.shutdown, cancel_futures=True)  # After Ctrl-C, no further peer starts.
        runs = {
            pool.submit(run_apart, name, peer, card, gib, options.jobs): (name, peer)
            for peer in options.peers
            for name in options.workloads
            if peer not in found.get(name, {}) and applies(name, peer)
        }
        for run in as_completed(runs):
            name, peer = runs[run]
            if isinstance(run.exception(), subprocess.CalledProcessError):
                print(f"| {WORKLOADS[name].label} | {peer} | failed, with the error above |", flush=True)
                complete &= peer in OPTIONAL
                continue
            found.setdefault(name, {})[peer] = run.result()
            print(row(name, peer, run.result()), flush=True)
            if options.results:
                options.results.write_text(json.dumps(found))
    ordered = {n: {p: found[n][p] for p in PEERS if p in found[n]} for n in WORKLOADS if n in found}
    return ordered, complete


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script")
    parser.add_argument("--plot", help="an image file to draw the times in; needs matplotlib")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes may prepare at once")
    parser.add_argument("--profile", nargs="+", choices=PEERS, default=[], help="time these peers' kernels")
    parser.add_argument(
        "--results",
        type=pathlib.Path,
        help="a JSON file that keeps the rows. Those in it are not measured again",
    )
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--warm", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.profile and not torch.cuda.is_available():
        parser.error("--profile needs an NVIDIA GPU")
    if options.only:
        print(json.dumps(measure(*options.only, options)), flush=True)
        os._exit(0)  # The others are stopped until this process ends, and tidying up takes seconds.

    gpu = torch.cuda.get_device_properties() if torch.cuda.is_available() else None
    print(f"{gpu.name if gpu else 'CPU'}, torch {torch.__version__}, jax {jax.__version__}\n")
    results, complete = run_all(options, gpu.total_memory // 2**30 if gpu else 80)
    met = {f"{name}: {target}": ok for name in results for target, ok in targets(name, results[name]).items()}
    for target, ok in met.items():
        print("met:   " if ok else "MISSED:", target)
    if options.plot:
        plot(results, options.plot)
    return 0 if complete and all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
