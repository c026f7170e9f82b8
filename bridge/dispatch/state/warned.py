"""The warnings of a compiled call. Its trace only notes them, and each run of its program gives them."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from flaxbridge.base import patching
from flaxbridge.dispatch.state import lines

_warn = warnings.warn


class Warned(NamedTuple):
    message: Any
    category: Any
    file: str
    line: int
    table: dict[str, Any]
    """The globals there, in which Python remembers what it has shown."""

    def give(self) -> None:
        if _is_noting():
            _thread.notes.append(self)
            return
        shown = self.table.setdefault("__warningregistry__", {})
        warnings.warn_explicit(*self[:4], self.table.get("__name__", "<string>"), shown)


class _Thread(threading.local):
    notes: list[Warned]
    filters: Any = None


_thread = _Thread()


def _is_noting() -> bool:
    """Code that has set filters of its own deals with its warnings itself."""
    return _thread.filters is warnings.filters and bool(lines.listeners())


def _is_cached() -> bool:
    """Whether the running code is inside an `lru_cache`, and so would not warn again."""
    cached = (getattr(x, "__wrapped__", None) for reads in lines.listeners() for x, _ in reads.caches)
    codes = {id(getattr(fn, "__code__", None)) for fn in cached}
    return any(id(frame.f_code) in codes for frame, _ in traceback.walk_stack(None))


def _noting_warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
    frame, home = sys._getframe(1), str(sys._getframe(1).f_globals.get("__name__"))
    # What JAX and flaxbridge say is about the trace, and not about each call.
    if not _is_noting() or (lines.is_library(home) and not home.startswith("torch.nn.")) or _is_cached():
        _warn(message, category, max(stacklevel, 1) + 1, *args, **kwargs)
        return
    for _ in range(stacklevel - 1):
        frame = frame.f_back or frame
    Warned(message, category or UserWarning, frame.f_code.co_filename, frame.f_lineno, frame.f_globals).give()


_PATCH = patching.Shared(lambda undo: undo.enter_context(patching.replaced(warnings, "warn", _noting_warn)))


@contextlib.contextmanager
def noted_in(notes: list[Warned]) -> Iterator[None]:
    outer = dict(vars(_thread))
    _thread.notes, _thread.filters = notes, warnings.filters
    try:
        with _PATCH:
            yield
    finally:
        vars(_thread).clear()
        vars(_thread).update(outer)
