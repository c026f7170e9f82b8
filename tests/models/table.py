"""Checks every model of the catalogue against plain torch, and writes the table in docs/models.md."""

import argparse
import concurrent.futures
import multiprocessing
import platform
import sys
from pathlib import Path

import tests.conftest  # noqa: F401 - Sets XLA's flags before JAX starts.

# isort: split
import jax
import torch
import transformers

from tests.models.catalogue import ARCHITECTURES, PRETRAINED
from tests.models.checks import GRADIENT_BOUND, OUTPUT_BOUND, WAYS, errors

CASES = ARCHITECTURES | PRETRAINED
PAGE = """# Models

{passed} of {total} Hugging Face models match plain torch in outputs and in every gradient, eagerly on the "jax"
device with `backward()`, and under `jax.jit` with `jax.grad`. None is edited. {small} are built small from their
configs, and the {pretrained} with a publisher's name are pretrained. All run in float32 and in eval mode, and
those that take a mask get a padded batch.

`make models` measured this on an {machine} CPU, with torch {torch}, jax {jax} and transformers {transformers}.

Each cell has the largest relative L2 error of an output, then of a gradient. A gradient's error is taken over its
norm, or over a thousandth of the largest gradient's norm if that is more. The bounds are {output:g} and {gradient:g}.

| model | family | eager | jit |
| --- | --- | --- | --- |
{rows}
"""


def check(name):
    transformers.logging.set_verbosity_error()
    cells, passed = [], True
    for way in WAYS:
        try:
            output, gradient = errors(CASES[name], way)
        except Exception as error:  # noqa: BLE001 - It goes into the table, and fails the run.
            cells.append(f"**{type(error).__name__}**: {str(error).splitlines()[0][:80]}")
            passed = False
        else:
            within = output < OUTPUT_BOUND and gradient < GRADIENT_BOUND
            cells.append(f"{output:.0e}, {gradient:.0e}" + ("" if within else " **differs**"))
            passed &= within
    row = f"| {name} | {CASES[name].family} | {' | '.join(cells)} |"
    print(row, flush=True)
    return row, passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, without writing the table")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(
        options.workers, multiprocessing.get_context("spawn")
    ) as pool:
        rows, verdicts = zip(*pool.map(check, options.names or CASES), strict=True)
    if not options.names:
        counts = {
            "passed": sum(verdicts),
            "total": len(CASES),
            "small": len(ARCHITECTURES),
            "pretrained": len(PRETRAINED),
        }
        versions = {library.__name__: library.__version__ for library in (torch, jax, transformers)}
        page = PAGE.format(
            **counts,
            **versions,
            machine=platform.machine(),
            output=OUTPUT_BOUND,
            gradient=GRADIENT_BOUND,
            rows="\n".join(rows),
        )
        (Path(__file__).parents[2] / "docs" / "models.md").write_text(page)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
