"""The globals, closures and classes that the user's JAX code has read, in a program that we keep."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from flaxbridge.base import trees
from flaxbridge.dispatch.state import jit_cache, lines
from flaxbridge.dispatch.state.effects import Effects
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.dispatch.state.surroundings import Surroundings
from flaxbridge.tensor.context import context

T = TypeVar("T")


class Outside:
    def __init__(self) -> None:
        held: dict[int, Any] = {}  # So that no later object gets the same id.
        self._held, self._read = held, Surroundings(lambda x: id(held.setdefault(id(x), x)))
        self._version, self._lock = 0, threading.RLock()
        self._first: int | None = None
        """Once the code has called torch code: the number of `jit_cache` at that time."""

    def must_be_seen(self) -> bool:
        """Whether the code has to run, so that whoever is tracing torch code around it learns what it reads.

        A guard asks `poll`, which knows all but what torch code inside reads. The user's `jax.jit` does not ask.
        """
        under_jit = any(x.handles_effects and not x.exact for x in lines.listeners())
        return under_jit or (self._first is not None and context.scope is not None)

    def poll(self) -> int:
        """A number that is another when one of them changes, or a torch module that the code calls."""
        with self._lock:
            if self._read and self._read.change():
                self._version += 1
                self._held.clear()
            # The modules' number comes back when they are changed back, and the old programs with it.
            return self._version + (0 if self._first is None else (jit_cache.number() - self._first) * 2**32)

    def watched(self, roots: Iterable[Any], arguments: trees.Spec, run: Callable[[], T]) -> tuple[T, Effects]:
        """`run()`, which traces the code that the `roots` lead to, and what it changed."""
        reads = Reads(handles_effects=False)
        reads.visit_arguments(arguments)
        scopes = context.scopes_entered
        with jit_cache.in_sight(reads), reads.watching(*roots):
            result = run()
        effects = Effects(reads)
        with self._lock:
            self._read.add(reads, [(x.place, x.key) for x in effects.changes], is_whole=True)
            if self._first is None and context.scopes_entered != scopes:
                self._first = jit_cache.number()
            self.poll()
        return result, effects
