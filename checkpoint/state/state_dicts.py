"""Torch's dotted names to nested dicts and back. The leaves are passed on as they are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from flaxbridge.checkpoint.errors import KeyPath, entry_name
from flaxbridge.checkpoint.state import containers, leaves, values

# What a module's `get_extra_state` returns is one entry of its state dict, even if it is a dict itself.
_EXTRA_STATE = "_extra_state"


def state_dict_to_pytree(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Nests a state dict at its dots. Every key stays a string.

    Example:
        state_dict_to_pytree({"layers.0.weight": w})  # {"layers": {"0": {"weight": w}}}
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state dict, not a {type(state_dict).__name__}. Call its state_dict().")
    root: dict[str, Any] = {}
    for name, value in state_dict.items():
        if not isinstance(name, str):
            raise TypeError(f"A state dict's keys are strings, and {name!r} is not.")
        *parents, last = name.split(".")
        level = root
        for depth, parent in enumerate(parents, 1):
            if (above := ".".join(parents[:depth])) in state_dict:
                raise ValueError(
                    f"{above!r} can't be both a value and the parent of {name!r}. Rename one of them."
                )
            level = level.setdefault(parent, {})
        level[last] = value
    return root


def pytree_to_state_dict(tree: Any) -> dict[str, Any]:
    """Names each leaf by its keys, fields and positions, joined with dots. Flax variables are unboxed.

    Example:
        pytree_to_state_dict({"layers": [{"weight": w}]})  # {"layers.0.weight": w}
    """
    state_dict: dict[str, Any] = {}
    sources: dict[str, KeyPath] = {}
    for path, leaf in leaves_in(tree):
        if not path:
            raise TypeError(f"Expected a tree of named entries, not a lone {type(leaf).__name__}.")
        name = ".".join(map(str, path))
        if name in sources:
            raise ValueError(
                f"{entry_name(sources[name])} and {entry_name(path)} would both be named {name!r}. "
                "Rename one of them."
            )
        state_dict[name], sources[name] = leaf, path
    return state_dict


def leaves_in(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    is_extra_state = bool(path) and str(path[-1]).rpartition(".")[2] == _EXTRA_STATE
    parts = (
        None
        if is_extra_state or leaves.is_array(node) or values.is_value(node)
        else containers.take_apart(node)
    )
    if parts is None or parts.kind in containers.SETS:
        yield path, node
        return
    for child_path, child in parts.entries(path):
        yield from leaves_in(child, child_path)
