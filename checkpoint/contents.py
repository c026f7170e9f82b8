"""An opened checkpoint of any format: its structure is known, and its arrays are still on disk."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from flaxbridge.checkpoint.errors import damaged, entry_name
from flaxbridge.checkpoint.state import structure
from flaxbridge.checkpoint.state.structure import SavedArray

_READ_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Contents:
    """`tree` is made of `Container`s, `SavedArray`s and values. `notes` is safetensors' free text."""

    path: Path
    format: str
    tree: Any
    has_checksums: bool
    notes: dict[str, str] = dataclasses.field(default_factory=dict)
    shards: tuple[Path, ...] = ()

    @functools.cached_property
    def mentions(self) -> dict[int, list[SavedArray]]:
        """For each distinct array, by index, the leaves that hold it."""
        found: dict[int, list[SavedArray]] = {}
        for array in structure.arrays_in(self.tree):
            found.setdefault(array.index, []).append(array)
        return found

    def read_each(
        self, read: Callable[[list[SavedArray]], Any], threads: int = _READ_THREADS
    ) -> dict[int, Any]:
        """Calls `read` on the mentions of each array. One error names all that are damaged."""

        def attempt(leaves: list[SavedArray]) -> tuple[Any, str | None]:
            try:
                return read(leaves), None
            except ValueError as error:
                return None, _unreadable(leaves, error)

        with ThreadPoolExecutor(threads) as pool:
            outcomes = dict(zip(self.mentions, pool.map(attempt, self.mentions.values()), strict=True))
        if problems := [problem for _, problem in outcomes.values() if problem]:
            raise damaged(self.path, "; ".join(problems))
        return {index: result for index, (result, _) in outcomes.items()}

    def read(self, array: SavedArray) -> np.ndarray:
        try:
            return array.source.read()
        except ValueError as error:
            raise damaged(self.path, _unreadable([array], error)) from error


def _unreadable(leaves: list[SavedArray], error: ValueError) -> str:
    return f"{' and '.join(entry_name(leaf.path) for leaf in leaves)} can't be read ({error})"


def describe(state: Any) -> Any:
    """The `tree` of a state that a reader made of Python values and `FileArray`s."""
    encoded = structure.Encoded(state)
    return structure.parse(encoded.tree, encoded.arrays)
