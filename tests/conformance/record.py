"""The latest result of every check of every entry, kept in the repository so that a partial run can update it.

A cell is a letter for the verdict, then the most samples that the run took of an entry, if it had a limit.
"""

import csv
import math
from pathlib import Path
from typing import NamedTuple

from tests.conformance.results import CHECKS, SETTINGS, Key

FILE = Path(__file__).with_name("record.csv")
COLUMNS = [(*setting, check) for setting in SETTINGS for check in CHECKS]
BY_FLOAT64 = "passes only by the float64 rule"
UNRECORDED = "passes, perhaps by the float64 rule"
LETTERS = {"passes": "p", BY_FLOAT64: "f", UNRECORDED: "u", "raises": "r", "crashes": "c", "wrong value": "w"}


class Cell(NamedTuple):
    verdict: str
    limit: float = math.inf

    @property
    def passes(self):
        return self.verdict.startswith("passes")

    def __str__(self):
        return LETTERS[self.verdict] + ("" if self.limit == math.inf else str(self.limit))


def read(path=FILE):
    """The cells by key, and the versions of torch and JAX that they were measured with."""
    verdicts = {letter: verdict for verdict, letter in LETTERS.items()}
    versions, (_, *columns), *rows = csv.reader(path.read_text().splitlines())
    cells = {
        Key(name, *column.split()): Cell(verdicts[text[0]], int(text[1:]) if text[1:] else math.inf)
        for name, *texts in rows
        for column, text in zip(columns, texts, strict=True)
        if text
    }
    return cells, versions


def write(cells, versions, path=FILE):
    names = sorted({key.name for key in cells})
    with path.open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerows([versions, ["entry", *map(" ".join, COLUMNS)]])
        table.writerows([name, *(cells.get(Key(name, *c), "") for c in COLUMNS)] for name in names)


def update(outcomes, versions, path=FILE):
    """New outcomes replace the old, but a pass on fewer samples says nothing of those that it left out."""
    old, old_versions = read(path)
    new = {}
    for key, outcome in outcomes.items():
        by_float64 = outcome.by_float64 and not outcome.failed
        cell = Cell(BY_FLOAT64 if by_float64 else outcome.status, outcome.limit or math.inf)
        if not (cell.passes and key in old and cell.limit < old[key].limit):
            new[key] = cell
    cells, versions = old | new, sorted({*versions, *(old_versions if old.keys() - new.keys() else ())})
    write(cells, versions, path)
    return cells, versions
