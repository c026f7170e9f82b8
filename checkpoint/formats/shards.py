"""Reads a Hugging Face index, which says in which of several files each weight lies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from flaxbridge.checkpoint import contents, limits
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.errors import damaged
from flaxbridge.checkpoint.state import structure


def files_in(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """The shards that an index names. One error lists all that are missing."""
    files = {name: limits.inside(folder, name) for name in dict.fromkeys(names)}
    if missing := [name for name, file in files.items() if not file.is_file()]:
        raise damaged(folder, "; ".join(f"the shard {name} is missing" for name in missing))
    return files


def read(index: Path, open_shard: Callable[[Path], Contents]) -> Contents:
    weight_map = limits.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError("it is JSON, but no index of shards, which would have a `weight_map`")
    files = files_in(index.parent, weight_map.values())
    shards = {name: open_shard(file) for name, file in files.items()}
    # Flax's shards are nested, and its index joins their keys with slashes. Like Hugging Face's loader, this
    # keeps weights that the index forgot, and takes one that is in two shards from the last by name.
    held = {
        "/".join(map(str, array.path)): array
        for name in sorted(shards)
        for array in structure.arrays_in(shards[name].tree)
    }
    if missing := [f"{key!r} is not in {name}" for key, name in weight_map.items() if key not in held]:
        raise damaged(index, "; ".join(missing))
    state: dict[Any, Any] = {}
    for key in weight_map | held:
        *parents, last = held[key].path
        functools.reduce(lambda level, name: level.setdefault(name, {}), parents, state)[last] = held[key]
    formats = " and ".join(sorted({shard.format for shard in shards.values()}))
    has_checksums = all(shard.has_checksums for shard in shards.values())
    description = f"{formats}, in {len(shards)} shards"
    return Contents(index, description, contents.describe(state), has_checksums, shards=(*files.values(),))
