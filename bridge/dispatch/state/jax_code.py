"""The globals, closures and classes that the user's JAX code has read, in a program that we keep."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from flaxbridge.base import trees
from flaxbridge.dispatch.state.effects import Effects
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.dispatch.state.surroundings import Surroundings

T = TypeVar("T")


class Outside:
    def __init__(self) -> None:
        held: dict[int, Any] = {}  # So that no later object gets the same id.
        self._held, self._read = held, Surroundings(lambda x: id(held.setdefault(id(x), x)))
        self._version, self._lock = 0, threading.RLock()

    def poll(self) -> int:
        """A number that grows when one of them changes."""
        with self._lock:
            if self._read and self._read.change():
                self._version += 1
                self._held.clear()
            return self._version

    def watched(self, roots: Iterable[Any], arguments: trees.Spec, run: Callable[[], T]) -> tuple[T, Effects]:
        """`run()`, which traces the code that the `roots` lead to, and what it changed."""
        reads = Reads()
        reads.handles_effects = False
        reads.visit_arguments(arguments)
        with reads.watching(*roots):
            result = run()
        effects = Effects(reads)
        with self._lock:
            self._read.add(reads, [(x.place, x.key) for x in effects.changes])
            self.poll()
        return result, effects
