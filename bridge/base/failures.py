"""Torch's checks of values, as data that a compiled program can compute. Imports no torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxbridge.base import wide

_INT32 = np.iinfo(np.int32)
_MAX_VALUES = 2
# A code is the number of the check that failed, or 0, and then the values for its message.
PASSED = np.zeros(1 + _MAX_VALUES, np.int32)


class Check(NamedTuple):
    """Fails if any of `bad` is true. The message's `{}` are filled from the integer `values` at such a place."""

    bad: Any
    message: str
    values: tuple[Any, ...] = ()
    error: type[Exception] = RuntimeError


Checks = Iterator[Check]


class Cause(NamedTuple):
    """What Python keeps of a check."""

    error: type[Exception]
    message: str
    has_values: bool
    place: str
    at_once: bool = False
    """Torch makes this check in Python, so even on a GPU the call itself raises."""

    def exception(self, values: Sequence[Any]) -> Exception:
        return self.error((self.message.format(*values) if self.has_values else self.message) + self.place)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["code"], meta_fields=["causes"])
@dataclasses.dataclass(frozen=True)
class Outcome:
    """The first failure among some checks."""

    code: Any
    causes: tuple[Cause, ...]

    def of_rows(self) -> Outcome:
        """From a stack of codes, as a loop or a batch gives them."""
        rows = jnp.concatenate([self.code.reshape(-1, PASSED.size), PASSED[None]])
        return Outcome(rows[jnp.argmax(rows[:, 0] != 0)], self.causes)

    def raise_if_failed(self) -> None:
        for number, *values in np.asarray(self.code).reshape(-1, PASSED.size).tolist():
            if number:
                clipped = {_INT32.min: f"{_INT32.min} or less", _INT32.max: f"{_INT32.max} or more"}
                raise self.causes[number - 1].exception([clipped.get(x, x) for x in values])


def then(first: Outcome | None, second: Outcome | None) -> Outcome | None:
    if first is None or second is None:
        return first or second
    later = second.code + (second.code[0] != 0) * (len(first.causes) * np.eye(PASSED.size, dtype=np.int32)[0])
    return Outcome(jnp.where(first.code[0] != 0, first.code, later), first.causes + second.causes)


def raise_first(checks: Iterable[Check]) -> None:
    """For values that are known now."""
    for bad, message, values, error in checks:
        if np.any(bad := np.asarray(bad)):
            found = [np.broadcast_to(np.asarray(x), bad.shape)[bad][0] for x in values]
            raise Cause(error, message, bool(values), "").exception(found)


def outcome_of(checks: Iterable[Check], place: str) -> Outcome | None:
    """For a trace. None if the checks are known to pass."""
    found = None
    for bad, message, values, error in checks:
        if isinstance(bad, jax.Array) or np.any(bad):
            shown = [
                jnp.where(bad, clipped(jnp.asarray(x)), _INT32.min).max(initial=_INT32.min) for x in values
            ]
            code = jnp.array([jnp.any(bad), *shown, *PASSED[1 + len(values) :]], np.int32)
            found = then(found, Outcome(code, (Cause(error, message, bool(values), place),)))
    return found


def clipped(x: jax.Array) -> jax.Array:
    """Integers as int32. A position that doesn't fit is still out of range."""
    if x.dtype != np.int64:
        return wide.astype(x, np.int32)
    return wide.call(lambda x: jnp.clip(x, _INT32.min, _INT32.max).astype(np.int32), x)


def outside(index: Any, low: Any, size: Any) -> Any:
    """Which of these integers are not in `low..size - 1`. Of constants that is known while tracing."""
    if not isinstance(index, jax.core.Tracer) and index.is_fully_addressable:
        index = np.asarray(index)
    index = index.astype(np.int32) if index.dtype.itemsize < 4 else index
    return (index < low) | (index >= size)
