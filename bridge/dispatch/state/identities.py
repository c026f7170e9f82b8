"""Finds the older tensors that traced code recognises by `is`, by `id()` or as keys. No stand-in passes for one."""

from __future__ import annotations

import itertools
import types
from collections.abc import Collection
from typing import Any

import torch

from flaxbridge.dispatch.state import places
from flaxbridge.dispatch.state.bytecode import Line
from flaxbridge.dispatch.state.search import Search
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import is_traced

_CONTAINERS = places.ITEMS, places.MEMBERS, places.SEQUENCE


def _is_older_tensor(x: Any) -> bool:
    is_exports = type(x).__module__.startswith("torch._")
    return issubclass(type(x), torch.Tensor) and not (is_exports or is_traced(x))


class Identities:
    def __init__(self) -> None:
        self.of_an_argument = False
        """The code compares one with something that the search can't name."""
        self._variables: dict[int, Any] = {}
        self._attributes: set[str] = set()

    def before_line(self, line: Line, frame: types.FrameType) -> None:
        for name, is_attribute in line.identified:
            if is_attribute:
                self._attributes.add(name)
            elif _is_older_tensor(x := frame.f_locals.get(name, frame.f_globals.get(name))):
                self._variables[id(x)] = x
            elif line.identifies_a_result and context.scope and id(x) in context.scope.arguments:
                self.of_an_argument = True

    def found(self, search: Search, used: Collection[str]) -> tuple[set[int], set[int]]:
        """The tensors' ids, and the numbers that may be ids, for code that has `used` these names."""
        found, numbers = [*self._variables.values()], set[int]()
        for name in self._attributes:
            for key in search.by_name.get(name, ()):
                # A module's own dicts hold stand-ins by now.
                holders = (x for x, under in search.edges[key].values() if x is not None and under == name)
                found += [search.seen[key]] * any(x.kind is not places.ITEMS for x in holders)
        for key, group in search.places.items():
            is_named = any(type(name) is str and name in used for _, name in search.edges[key].values())
            for place in (x for x in group if is_named and x.kind in _CONTAINERS):
                found += place.before
                held = itertools.chain(*place.before.items()) if "id" in used else ()
                numbers.update(x for x in held if type(x) is int)
        return set(map(id, filter(_is_older_tensor, found))), numbers
