"""Rebuilds a state that Orbax or `torch.distributed.checkpoint` stored as a list of paths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from flaxbridge.checkpoint import limits

_MOST_GAPS = 10_000


class _Level(dict[Any, Any]):
    """Tells the levels made here from a dict that is a value."""


def nest(entries: Iterable[tuple[Sequence[str | int], Any]]) -> Any:
    """In a path, a string is a dict's key and an integer is a position in a list."""
    root = _Level()
    for path, value in entries:
        if len(path) > limits.MAX_DEPTH:
            raise ValueError(limits.TOO_DEEP)
        if not all(type(key) in (str, int) for key in path):
            raise ValueError("a path in its index is not made of names and positions")
        level = root
        for key in path[:-1]:
            level = level.setdefault(key, _Level())
        if not isinstance(level, _Level) or path[-1] in level:
            raise ValueError(f"its index has two entries at {list(path)}")
        level[path[-1]] = value
    return _plain(root)


def _plain(level: Any) -> Any:
    if not isinstance(level, _Level):
        return level
    items = {key: _plain(child) for key, child in level.items()}
    if not items or any(isinstance(key, str) for key in items):
        return _with_parameter_numbers(items)
    if not 0 <= min(items) <= max(items) < len(items) + _MOST_GAPS:
        raise ValueError(f"a list in its index is past the limit of {_MOST_GAPS} gaps")
    return [items.get(position) for position in range(max(items) + 1)]


def _with_parameter_numbers(items: dict[Any, Any]) -> dict[Any, Any]:
    """Both formats turn a torch optimizer's keys into strings, and it would then ignore its state."""
    state, groups = items.get("state"), items.get("param_groups")
    if not (isinstance(state, dict) and isinstance(groups, list)):
        return items
    lists = [group.get("params") for group in groups if isinstance(group, dict)]
    numbers = {str(n): n for params in lists if isinstance(params, list) for n in params if type(n) is int}
    if state.keys() <= numbers.keys():
        items["state"] = {number: state[name] for name, number in numbers.items() if name in state}
    return items
