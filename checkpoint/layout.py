"""Gives each array a place in the nested tree that plain Orbax sees."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

# Orbax joins keys with dots, makes paths of them and parses brackets and backslashes.
_UNSAFE = re.compile(r"[^\w\- :@+=]")
_LONGEST_NAME = 200
_DEEPEST = 100


class Position(int):
    """An index into a list or tuple, as opposed to an integer key."""


@dataclasses.dataclass
class _Branch:
    is_list: bool = False
    children: dict[str, Any] = dataclasses.field(default_factory=dict)
    clashes: int = 1


def _names(key: Any) -> list[tuple[str, bool]]:
    if isinstance(key, int):
        return [(str(int(key)) if abs(key) < 2**64 else "_", isinstance(key, Position))]
    return [(_UNSAFE.sub("_", part)[:_LONGEST_NAME] or "_", False) for part in str(key).split(".")]


class Layout:
    """Dotted keys become nesting, and keys that would clash or confuse Orbax get other names."""

    def __init__(self) -> None:
        self._root = _Branch()

    def place(self, keys: Sequence[Any], leaf: Any) -> tuple[str, ...]:
        """Puts `leaf` as near to `keys` as possible, and returns where."""
        wanted = [name for key in keys for name in _names(key)][:_DEEPEST] or [("value", False)]
        branch, path = self._root, []
        for depth, (name, is_position) in enumerate(wanted, 1):
            is_last = depth == len(wanted)
            taken = name in branch.children and (is_last or not isinstance(branch.children[name], _Branch))
            if taken:
                # No key of the user's keeps a tilde, so this name is free.
                branch.clashes += 1
                name = f"{name}~{branch.clashes}"
            branch.is_list = is_position and not taken and (branch.is_list or not branch.children)
            path.append(name)
            branch = branch.children.setdefault(name, leaf if is_last else _Branch())
        return tuple(path)

    def tree(self) -> Any:
        """Dicts and lists of the leaves. In a list, None stands for an entry that holds no array."""
        return _plain(self._root)


def _plain(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    children = {name: _plain(child) for name, child in node.children.items()}
    if node.is_list:
        return [children.get(str(index)) for index in range(max(map(int, children)) + 1)]
    return children
