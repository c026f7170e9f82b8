"""Times a training step of unedited Hugging Face models through flaxbridge, beside torch and hand-written Flax.

    python benchmarks/training_steps.py [--workloads gpt2 bert] [--peers flaxbridge flax] [--plot steps.png]

Each peer runs each workload in a process of its own, from the same weights and batch. Only GPT-2 without dropout has
a Flax version, and torchax must be installed by hand. It exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import torch
from peers import PEERS, peak_bytes
from workloads import WORKLOADS

WARM_UP, STEPS_PER_SAMPLE = 3, 5
MAX_WARM_FIRST_STEP = 5
CACHES = ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# torchax does not import beside every torch, nor run every model.
OPTIONAL = ("torchax",)
Reports = dict[str, dict[str, Any]]


def measure(workload: str, peer: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    model, batch = WORKLOADS[workload].build(options.tiny)
    report: dict[str, Any] = {}
    start = time.perf_counter()
    step = PEERS[peer](model.train(), batch, report)
    losses = [float(step())]
    first_step = time.perf_counter() - start
    losses += [float(step()) for _ in range(WARM_UP)]
    times = []
    for _ in range(options.samples):
        start = time.perf_counter()
        float([step() for _ in range(STEPS_PER_SAMPLE)][-1])
        times.append((time.perf_counter() - start) / STEPS_PER_SAMPLE * 1e3)
    return report | {
        "ms": statistics.median(times),
        "range": (min(times), max(times)),
        "gib": peak_bytes(peer) / 2**30,
        "first step": first_step,
        "losses": losses,
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
    }


def run_apart(workload: str, peer: str) -> dict[str, Any] | None:
    """Each peer starts with empty caches. One of `OPTIONAL` that fails is reported, and the run goes on."""
    label = f"| {WORKLOADS[workload].label} | {peer} "
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: os.path.join(folder, name) for name in CACHES}

        def run(*options: str) -> dict[str, Any]:
            command = [sys.executable, *sys.argv, *options, "--only", workload, peer]
            printed = subprocess.check_output(command, env=os.environ | caches)
            return json.loads(printed.splitlines()[-1])

        try:
            r = run()
        except subprocess.CalledProcessError:
            if peer not in OPTIONAL:
                raise
            print(f"{label}| failed, with the error above | | | | |", flush=True)
            return None
        if (workload, peer) == ("gpt2", "flaxbridge"):
            r["warm first step"] = run("--samples", "1")["first step"]
    print(
        f"{label}| {r['ms']:.1f} | {r['range'][0]:.1f} to {r['range'][1]:.1f} "
        f"| {r['gib']:.1f} | {r['first step']:.0f} | {r['losses'][0]:.3f}, {r['losses'][-1]:.3f} |",
        flush=True,
    )
    return r


def targets(name: str, reports: Reports) -> dict[str, bool]:
    workload, first = WORKLOADS[name], next(iter(reports.values()))
    gaps = [abs(a - b) for r in reports.values() for a, b in zip(r["losses"], first["losses"], strict=True)]
    met = {f"the losses agree to {workload.loss_gap}": all(gap < workload.loss_gap for gap in gaps)}
    if (ours := reports.get("flaxbridge")) is None:
        return met
    if name != "resnet":
        met[f"attention is fused ({ours['fused attention calls']} calls)"] = ours["fused attention calls"] > 0
    if warm := ours.get("warm first step"):
        met[f"with a warm cache, a first step under {MAX_WARM_FIRST_STEP} s ({warm:.1f})"] = (
            warm < MAX_WARM_FIRST_STEP
        )
    limits = [("flax", "ms", 1.0), ("flax", "gib", 1.0), ("torch-compile", "ms", workload.bound)]
    limits += [("torch-compile", "first step", 1.0)] * (name == "gpt2")
    for peer, figure, limit in limits:
        if peer in reports:
            ratio = ours[figure] / reports[peer][figure]
            met[f"{figure} at most {limit} times {peer}'s ({ratio:.2f})"] = ratio <= limit
    return met


def plot(results: dict[str, Reports], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.6 + 1.5 * len(results)), layout="constrained")
    for (axes,), (name, reports) in zip(
        figure.subplots(len(results), squeeze=False), results.items(), strict=True
    ):
        colours = ["tab:blue" if peer.startswith("flaxbridge") else "tab:gray" for peer in reports]
        bars = axes.barh(list(reports), [r["ms"] for r in reports.values()], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set(title=WORKLOADS[name].label, xlabel="ms a step")
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script")
    parser.add_argument("--plot", help="an image file to draw the times in; needs matplotlib")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(*options.only, options)))
        return 0

    print("| workload | peer | median ms | range | peak GiB | first step, s | losses, steps 1 and 4 |")
    print("| --- " * 7 + "|", flush=True)
    results: dict[str, Reports] = {}
    for name, peer in itertools.product(options.workloads, options.peers):
        if (peer != "flax" or name == "gpt2") and (report := run_apart(name, peer)):
            results.setdefault(name, {})[peer] = report
    devices = {r["device"] for reports in results.values() for r in reports.values()}
    print(f"\n{', '.join(devices)}, torch {torch.__version__}, jax {jax.__version__}")
    met = {f"{name}: {target}": ok for name in results for target, ok in targets(name, results[name]).items()}
    for target, ok in met.items():
        print("met:   " if ok else "MISSED:", target)
    if options.plot:
        plot(results, options.plot)
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
