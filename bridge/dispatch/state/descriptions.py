"""Describes a value, so that a change to it shows later, without keeping the value alive."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from flaxbridge.dispatch.state import places
from flaxbridge.dispatch.state.classes import follows_attributes

_CONTAINERS = list, tuple, set, collections.deque, dict
_WRAPPERS = types.MethodType, property, staticmethod, classmethod
_COMPARED_BYTES, _SAMPLES = 2**20, 2**10
ONLY_LENGTH = {len}
Keys = Mapping[int, Collection[Any] | None]
"""By a container's id, the keys that count, or None if all do. What the traced code itself changes has none."""


class Description:
    """Only its `outline` may be kept. The other attributes are the parts of the value."""

    def __init__(self, value: Any, keys: Keys, serial: Callable[[Any], int]) -> None:
        """`serial` numbers an object for as long as it lives."""
        self._keys, self._serial = keys, serial
        self.containers: list[Any] = []
        self.skipped: list[Any] = []
        """The containers that may hold other objects than those described."""
        self.objects: list[Any] = []
        """Those of which only the identity counts."""
        self.is_elusive = False
        """It can change while its containers stay as they are."""
        self.outline = self._of(value, ())

    def _of(self, x: Any, outer: tuple[int, ...]) -> Any:
        cls, counted = type(x), self._keys.get(id(x))
        if issubclass(cls, places.ATOMS):
            return cls, repr(x) if issubclass(cls, float | complex | slice | np.inexact) else x
        if counted == ONLY_LENGTH:
            self.skipped.append(x)
            self.is_elusive = True
            return cls, id(x), len(x)
        if counted == () or id(x) in outer:
            self.skipped.append(x)
            return cls
        if issubclass(cls, np.ndarray):
            self.is_elusive = True
            sample = x if x.nbytes <= _COMPARED_BYTES else x.flat[:: x.size // _SAMPLES | 1]
            return self._serial(x), x.shape, hash(sample.tobytes())
        if issubclass(cls, _CONTAINERS):
            self.containers.append(x)
            self.skipped += [x] * (counted is not None and not is_data(x))
            held = _items(x, counted) if issubclass(cls, dict) else list(x)
        elif cls in _WRAPPERS or cls in places.VIEWS:
            held = [part for part in gc.get_referents(x) if type(part) is not dict or cls in places.VIEWS]
        elif not cls.__weakrefoffset__ and (cls in (types.CellType, bytearray) or follows_attributes(cls)):
            self.is_elusive = True
            kind = (
                places.MEMORY
                if cls is bytearray
                else places.ATTRIBUTES
                if cls.__dictoffset__
                else places.SLOTS
            )
            held = gc.get_referents(x) if cls is types.CellType else _items(kind.read(x), None)
        else:  # What has weak references can be watched by itself.
            self.objects.append(x)
            return self._serial(x) if cls.__weakrefoffset__ else (cls, id(x))
        return cls, *[self._of(part, (*outer, id(x))) for part in held]


def _items(table: dict[Any, Any], counted: Collection[Any] | None) -> list[Any]:
    return [
        part for item in list(dict.items(table)) if counted is None or item[0] in counted for part in item
    ]


def is_data(x: Any, depth: int = 4) -> bool:
    """Whether holding it keeps nothing alive but numbers, strings and the containers around them."""
    if type(x) in (*_CONTAINERS, types.CellType):
        return depth > 0 and all(is_data(part, depth - 1) for part in gc.get_referents(x))
    return issubclass(type(x), places.ATOMS)
