"""Checks every model of the catalogues against plain torch, and writes the table in docs/models.md."""

import argparse
import collections
import concurrent.futures
import importlib.metadata
import json
import multiprocessing
import platform
import sys
import time
import traceback
from pathlib import Path

import tests.conftest  # noqa: F401 - Sets XLA's flags before JAX starts.

# isort: split
import transformers

from flaxbridge.base.errors import StateError, TracedValueError
from tests.models.catalogue import ARCHITECTURES, PRETRAINED
from tests.models.checks import GRADIENT_BOUND, OUTPUT_BOUND, STEPS, compiled, errors
from tests.models.diffusion import DIFFUSION
from tests.models.graphs import GRAPHS
from tests.models.more_transformers import MORE_TRANSFORMERS
from tests.vision.catalogue import VISION

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "build" / "models"
CASES = ARCHITECTURES | MORE_TRANSFORMERS | DIFFUSION | GRAPHS | VISION | PRETRAINED
COLUMNS = {"training": CASES, "jit": CASES, "eager": ARCHITECTURES | PRETRAINED}
BOUNDS = OUTPUT_BOUND, GRADIENT_BOUND, OUTPUT_BOUND
LIBRARIES = "torch", "jax", "transformers", "diffusers", "timm", "torchvision", "torch_geometric"
PAGE = """# Models

{passed} of {total} models match plain torch in each figure below. None is edited. {small} are built small, with
random weights, and the {pretrained} with a publisher's name are pretrained. All run in float32, and those that take
a mask get a padded batch.

`make models` measured this on an {machine} CPU, with
{versions}.

- **Training** is `fb.compile(model)` in training mode with `backward()`, on {steps} different batches. Dropout,
  stochastic depth, layer drop and other noise are set to 0, and weights that start at zero are made random.
- **Runs as** says how the last of those calls ran. A break is a place where Python reads a tensor's value.
{ways}
- **Jit** is eval mode under `jax.jit` with `jax.grad`. A model whose Python code needs a tensor's value, or
  changes the model, is refused there with an error. Its cell says "compile", and is for `fb.compile(model)` in
  eval mode.
- **Eager** is eval mode on the "jax" device with `backward()`. It compiles each operator by itself, which is slow, so
  it is not run for the models with a dash.

Each cell has the largest relative L2 error of an output or loss, then of a parameter's gradient, and with
`fb.compile`, of a buffer. A gradient's error is taken over its norm, or over a thousandth of the largest gradient's
norm if that is more. The bound is {gradient:g} for gradients, and {output:g} for the others.

| model | family | training | runs as | jit | eager |
| --- | --- | --- | --- | --- | --- |
{rows}
"""


def measure(case, column):
    if column != "training":
        try:
            return {"errors": errors(case, column)}
        except (TracedValueError, StateError) as error:
            if column != "jit":
                raise
            refusal = str(error)
    found, (way, reasons) = compiled(case, training=column == "training")
    result = {"errors": found, "way": way, "reasons": reasons}
    return result if column == "training" else result | {"refusal": refusal}


def passed(result):
    return "errors" in result and all(x < bound for x, bound in zip(result["errors"], BOUNDS, strict=False))


def cell(result):
    if "errors" not in result:
        return result["raised"]
    figures = ", ".join(f"{x:.0e}" if x else "0" for x in result["errors"])
    return "compile: " * ("refusal" in result) + figures + " **differs**" * (not passed(result))


def path_of(name, column):
    return RESULTS / column / f"{name.replace('/', '--')}.json"


def check(name, column):
    transformers.logging.set_verbosity_error()
    start = time.process_time()
    try:
        result = measure(CASES[name], column)
    except Exception as error:  # noqa: BLE001 - It goes into the table, and fails the run.
        message = str(error).partition("\n")[0][:80]
        result = {"raised": f"**{type(error).__name__}**: {message}", "traceback": traceback.format_exc()}
    path_of(name, column).parent.mkdir(parents=True, exist_ok=True)
    path_of(name, column).write_text(json.dumps(result, indent=1))
    seconds = time.process_time() - start
    print(f"{name} | {column} | {cell(result)} | {result.get('way', '')} | {seconds:.0f} CPU s", flush=True)


def page(results):
    families = list(dict.fromkeys(case.family for case in CASES.values()))
    rows = []
    for name in sorted(CASES, key=lambda name: families.index(CASES[name].family)):
        cells = [cell(results[name, column]) if (name, column) in results else "-" for column in COLUMNS]
        cells.insert(1, results[name, "training"].get("way", "-"))
        rows.append(f"| {name} | {CASES[name].family} | {' | '.join(cells)} |")
    ways = collections.Counter(results[name, "training"].get("way") for name in CASES)
    return PAGE.format(
        passed=len(CASES) - len({name for (name, _), result in results.items() if not passed(result)}),
        total=len(CASES),
        small=len(CASES) - len(PRETRAINED),
        pretrained=len(PRETRAINED),
        machine=platform.machine(),
        versions=", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES),
        steps=STEPS,
        ways="\n".join(f"    - {count} ran as {way}." for way, count in ways.most_common() if way),
        output=OUTPUT_BOUND,
        gradient=GRADIENT_BOUND,
        rows="\n".join(rows),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, without writing the table")
    parser.add_argument("--column", choices=COLUMNS, help="only this one, without writing the table")
    parser.add_argument("--resume", action="store_true", help="keep the results that are in build/models")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no such models: {', '.join(sorted(unknown))}")
    columns = [options.column] if options.column else COLUMNS
    jobs = [
        (name, column) for column in columns for name in options.names or CASES if name in COLUMNS[column]
    ]
    waiting = [job for job in jobs if not (options.resume and path_of(*job).exists())]
    if options.workers == 1:
        for job in waiting:
            check(*job)
    else:
        with concurrent.futures.ProcessPoolExecutor(
            options.workers, multiprocessing.get_context("spawn")
        ) as pool:
            for future in [pool.submit(check, *job) for job in waiting]:
                future.result()
    results = {job: json.loads(path_of(*job).read_text()) for job in jobs}
    if not (options.names or options.column):
        (ROOT / "docs" / "models.md").write_text(page(results))
    return 0 if all(map(passed, results.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
