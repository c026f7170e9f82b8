"""Writes the measured part of docs/operators.md."""

import collections
from pathlib import Path

from tests.conformance import known_failures
from tests.conformance.results import CHECKS, DTYPES

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- Everything below is written by `python -m tests.conformance --write-docs`. -->"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _share(outcomes):
    if not outcomes:
        return ""
    passing = sum(not outcome.failed for outcome in outcomes)
    samples = sum(outcome.samples for outcome in outcomes)
    return f"{passing}/{len(outcomes)} ({passing / len(outcomes):.1%}), {samples:,} samples"


def _summary(outcomes):
    groups = collections.defaultdict(list)
    for key, outcome in outcomes.items():
        groups[key.dtype, key.mode, key.check].append(outcome)
    checks = [check for check in CHECKS if any(key.check == check for key in outcomes)]
    settings = [
        (d, m) for d in DTYPES for m in ("accuracy", "default") if any(groups[d, m, c] for c in checks)
    ]
    rows = ([d, m, *(_share(groups[d, m, check]) for check in checks)] for d, m in settings)
    return _table(["dtype", "mode", *(f"`{check}`" for check in checks)], rows)


def _failures(outcomes):
    groups = collections.defaultdict(lambda: collections.defaultdict(set))
    for key, outcome in outcomes.items():
        if outcome.failed:
            known = known_failures.find(key)
            reason = known.reason if known and known.status == outcome.status else "Not yet explained."
            for field, word in key._asdict().items():
                groups[outcome.status, reason, "" if known else key.name][field].add(word)
    rows = (
        [
            ", ".join(f"`{name}`" for name in sorted(fields["name"])),
            ", ".join(check for check in CHECKS if check in fields["check"]),
            ", ".join(sorted(fields["dtype"])),
            status,
            reason,
        ]
        for (status, reason, _), fields in sorted(groups.items())
    )
    return _table(["entries", "checks", "dtypes", "failure", "reason"], rows)


def _run(settings):
    limit = settings["max_samples"]
    samples = "every sample" if limit is None else f"a seeded choice of at most {limit} samples an entry"
    return f"torch {settings['torch']} and jax {settings['jax']}, on {samples}"


def write(outcomes, settings):
    failing = {key.name for key, outcome in outcomes.items() if outcome.failed}
    passing = sorted({key.name for key in outcomes} - failing)
    total, by_float64 = (
        sum(getattr(o, field) for o in outcomes.values()) for field in ("samples", "by_float64")
    )
    parts = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "## Results",
        f"Measured with {'; and with '.join(map(_run, settings))}. A cell gives the entries that pass every "
        "sample that was run, out of those to which the check applies. An empty cell was not measured or "
        f"does not apply. Of {total:,} comparisons, {by_float64:,} passed only by the float64 rule.",
        _summary(outcomes),
        "## Entries that fail",
        _failures(outcomes),
        "## Entries that pass every check that was run",
        ", ".join(f"`{name}`" for name in passing),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n")
