"""The error for a checkpoint that can't be used, and the names that errors give to entries."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

# The keys and positions that lead from the root of a state to one entry.
KeyPath = tuple[Any, ...]


class CheckpointError(ValueError):
    """A checkpoint is damaged, is in a format that this version can't read, or does not fit `like`."""


def entry_name(path: KeyPath) -> str:
    """`state['model']['fc.weight']`: unlike a dotted name, it tells `0` from `'0'` and dots from nesting."""
    return "state" + "".join(f"[{key!r}]" for key in path)


@contextlib.contextmanager
def naming(path: KeyPath) -> Iterator[None]:
    """Adds the entry's name to an error that torch or JAX raises about it."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        kind = next(k for k in (TypeError, ValueError, OverflowError, RuntimeError) if isinstance(error, k))
        raise kind(f"{entry_name(path)}: {error}") from error
