"""Outcomes of the checks, and their JSON files."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

CHECKS = ("eager", "jit", "backward", "jax_grad", "variants", "errors")
DTYPES = ("float32", "bfloat16", "int64", "bool", "complex64")
SETTINGS = [(dtype, mode) for dtype in DTYPES for mode in ("accuracy", "default")]
# From best to worst.
STATUSES = ("passes", "raises", "crashes", "wrong value")


class Key(NamedTuple):
    name: str
    dtype: str
    mode: str
    check: str


@dataclasses.dataclass
class Outcome:
    """One check of one entry. Its status and message are those of the first failure of the worst kind."""

    samples: int = 0
    failed: int = 0
    by_float64: int = 0
    status: str = "passes"
    message: str = ""
    limit: int | None = None
    """The most samples that the run would take."""

    def fail(self, status, message):
        self.failed += 1
        if STATUSES.index(status) > STATUSES.index(self.status):
            self.status, self.message = status, " ".join(message.split())


def save(path, outcomes, settings):
    rows = [{**key._asdict(), **dataclasses.asdict(outcome)} for key, outcome in sorted(outcomes.items())]
    Path(path).write_text(json.dumps({"settings": settings, "outcomes": rows}, indent=1))


def load(paths):
    """The files' outcomes, of which a later one replaces an earlier, and their distinct settings."""
    outcomes, settings = {}, []
    for path in paths:
        content = json.loads(Path(path).read_text())
        settings += [s for s in content["settings"] if s not in settings]
        for row in content["outcomes"]:
            key = Key(*(row.pop(field) for field in Key._fields))
            outcomes[key] = Outcome(**row)
    return outcomes, settings
