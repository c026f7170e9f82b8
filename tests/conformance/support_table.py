"""Writes the measured part of docs/operators.md."""

import collections
import math
from pathlib import Path

from tests.conformance import known_failures, record
from tests.conformance.results import CHECKS, SETTINGS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- Everything below is written by `python -m tests.conformance --write-docs`. -->"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _names(keys):
    return ", ".join(f"`{name}`" for name in sorted({key.name for key in keys}))


def _share(cells):
    if not cells:
        return ""
    passing, fewest = sum(cell.passes for cell in cells), min(cell.limit for cell in cells)
    return f"{passing}/{len(cells)} ({passing / len(cells):.1%}), {'all' if fewest == math.inf else fewest}"


def _summary(cells):
    groups = collections.defaultdict(list)
    for key, cell in cells.items():
        groups[key[1:]].append(cell)
    checks = [check for check in CHECKS if any(key.check == check for key in cells)]
    rows = ([*setting, *(_share(groups[*setting, check]) for check in checks)] for setting in SETTINGS)
    return _table(["dtype", "mode", *(f"`{check}`" for check in checks)], (r for r in rows if any(r[2:])))


def _failures(cells):
    groups = collections.defaultdict(list)
    for key, cell in cells.items():
        if not cell.passes:
            known = known_failures.find(key)
            reason = known.reason if known and known.status == cell.verdict else "Not yet explained."
            groups[cell.verdict, reason, "" if known else key.name].append(key)
    rows = (
        [
            _names(keys),
            ", ".join(check for check in CHECKS if any(key.check == check for key in keys)),
            ", ".join(sorted({key.dtype for key in keys})),
            ", ".join(sorted({key.mode for key in keys})),
            verdict,
            reason,
        ]
        for (verdict, reason, _), keys in sorted(groups.items())
    )
    return _table(["entries", "checks", "dtypes", "modes", "failure", "reason"], rows)


def _by_float64(cells):
    keys = [key for key, cell in cells.items() if cell.verdict == record.BY_FLOAT64]
    rows = ([*setting, _names(key for key in keys if key[1:3] == setting)] for setting in SETTINGS)
    table = _table(["dtype", "mode", "entries"], (row for row in rows if row[2]))
    unrecorded = sum(cell.verdict == record.UNRECORDED for cell in cells.values())
    caveat = (
        f"\n\nFor {unrecorded:,} of {len(cells):,} checks, it is not on record whether the rule was needed."
    )
    return table + caveat * bool(unrecorded)


def write(cells, versions):
    failing = {key.name for key, cell in cells.items() if not cell.passes}
    parts = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "## Results",
        f"Measured with {'; and with '.join(versions)}. A cell gives the entries that pass every sample that "
        "was run, out of those on which the check was run, and then how many samples of each entry were run: "
        "all, or a seeded choice of that many. An empty cell was not measured or does not apply, and one "
        "with a handful of entries was run on those alone.",
        _summary(cells),
        "## Entries that fail",
        _failures(cells),
        "## Entries with a sample that passes only by the float64 rule",
        _by_float64(cells),
        "## Entries that pass every check that was run",
        _names(key for key in cells if key.name not in failing),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n")
