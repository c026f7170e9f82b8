"""The error for a checkpoint that can't be used, and the names that errors give to entries."""

from __future__ import annotations

import contextlib
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The keys and positions that lead from the root of a state to one entry.
KeyPath = tuple[Any, ...]
# What parsing raises on a file of the wrong form.
_MALFORMED = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError),
    *(pickle.UnpicklingError, struct.error, zipfile.BadZipFile, zlib.error),
)


class CheckpointError(ValueError):
    """A checkpoint is damaged, is in a format that this version can't read, or does not fit `like`."""


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} is damaged: {problem}. Copy it again from its source, or load another step."
    )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a reader's complaint, or its stumbling over nonsense, into an error that names the file."""
    try:
        yield
    except CheckpointError:
        raise
    except _MALFORMED as error:
        reason = error if type(error) is ValueError else f"it is malformed ({type(error).__name__}: {error})"
        raise CheckpointError(f"{path} is refused: {str(reason).rstrip('.')}.") from error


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
