"""Reads a Hugging Face index, which says in which of several files each weight lies."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flaxbridge.checkpoint import contents, limits, structure
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.errors import KeyPath, damaged


def read(index: Path, open_shard: Callable[[Path], Contents]) -> Contents:
    weight_map = limits.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError("it is JSON, but no index of shards, which would have a `weight_map`")
    files = {name: limits.inside(index.parent, name) for name in dict.fromkeys(weight_map.values())}
    if missing := [name for name, file in files.items() if not file.is_file()]:
        raise damaged(index, "; ".join(f"the shard {name} is missing" for name in missing))
    shards = {name: open_shard(file) for name, file in files.items()}
    # Flax's shards are nested, and its index joins their keys with slashes.
    held = {
        (name, "/".join(map(str, array.path))): array
        for name, shard in shards.items()
        for array in structure.arrays_in(shard.tree)
    }
    if missing := [
        f"{key!r} is not in {name}" for key, name in weight_map.items() if (name, key) not in held
    ]:
        raise damaged(index, "; ".join(missing))
    state: dict[Any, Any] = {}
    # Weights that the index forgot are kept too, as Hugging Face's loader keeps them.
    unlisted = [(name, key) for name, key in held if key not in weight_map]
    for name, key in [(name, key) for key, name in weight_map.items()] + unlisted:
        _insert(state, held[name, key].path, held[name, key])
    formats = " and ".join(sorted({shard.format for shard in shards.values()}))
    has_checksums = all(shard.has_checksums for shard in shards.values())
    return Contents(index, f"{formats}, in {len(shards)} shards", contents.describe(state), has_checksums)


def _insert(state: dict[Any, Any], path: KeyPath, leaf: Any) -> None:
    for key in path[:-1]:
        state = state.setdefault(key, {})
    if state.setdefault(path[-1], leaf) is not leaf:
        raise ValueError(f"{path[-1]!r} is in two shards, and the index does not say which one counts")
