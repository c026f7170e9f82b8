"""Copies a checkpoint into another format, one array at a time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flaxbridge.checkpoint import saving
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.errors import entry_name
from flaxbridge.checkpoint.file_arrays import allocate
from flaxbridge.checkpoint.formats import safetensors_files, torch_writer
from flaxbridge.checkpoint.state import element_types, placement, structure
from flaxbridge.checkpoint.state.containers import Container
from flaxbridge.checkpoint.state.structure import SavedArray
from flaxbridge.checkpoint.store import steps
from flaxbridge.checkpoint.store.syncing import sync

SUFFIXES = {".safetensors": "safetensors"} | dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch")
_CAST_ELEMENTS = 2**21


def select(contents: Contents, name: str) -> Contents:
    """The part of a checkpoint under one of its top keys."""
    tree = contents.tree
    has_keys = isinstance(tree, Container) and tree.keys is not None
    entries = {str(key): child for key, child in tree.items()} if has_keys else {}
    if name not in entries:
        raise ValueError(f"{contents.path} has no entry {name!r}. Its top keys are {list(entries)[:20]}.")
    return dataclasses.replace(contents, tree=entries[name])


def convert(
    contents: Contents,
    destination: Path,
    target: str,
    *,
    step: int,
    dtype: str | None,
    overwrite: bool,
    progress: Callable[[int], Any],
) -> Path:
    """Writes "orbax", "safetensors" or "torch", whole or not at all, and returns where.

    `progress` is given the size of each array that has been read.
    """
    replaced = steps.places(destination, step) if target == "orbax" else [destination]
    _check_source_is_spared(contents, [path for path in replaced if path.exists()])
    sources = {}
    for index, (array, *_) in contents.mentions.items():
        new_type = dtype if dtype is not None and _is_weight(array) else array.source.dtype
        read = functools.partial(_read, contents, array, new_type, progress)
        sources[index] = dataclasses.replace(array.source, dtype=new_type, read=read)
    tree = structure.map_arrays(contents.tree, lambda a: dataclasses.replace(a, source=sources[a.index]))
    if target == "orbax":
        if destination.is_file():
            raise FileExistsError(f"{destination} already exists. Give a folder.")
        saving.save_alone(tree, destination, step, overwrite=overwrite)
        return destination / str(step)
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Give the name of a file.")
    if destination.exists() and not destination.is_file():
        raise FileExistsError(f"{destination} is not a regular file. Give another name.")
    if os.path.lexists(destination) and not overwrite:
        raise FileExistsError(f"{destination} already exists. Pass --overwrite to replace it.")
    with steps.workspace(destination.parent) as work:
        file = work / "converted"
        with file.open("wb") as stream:
            if destination.exists():
                steps.copy_permissions(destination, file)
            if target == "torch":
                torch_writer.write(tree, stream)
            else:
                safetensors_files.write(tree, stream, contents.notes)
        sync(file)
        file.replace(destination)
    sync(destination.parent)
    return destination


def _check_source_is_spared(contents: Contents, replaced: list[Path]) -> None:
    """Compares what the file system says of each, so that no link or spelling of a path gets past."""
    source = contents.path.resolve()
    # A checkpoint's folder has no such file of its own: it is an earlier conversion.
    inside = [path for path in source.rglob("*") if path.suffix not in SUFFIXES and path.exists()]
    for path, part in itertools.product(replaced, (source, *source.parents, *inside, *contents.shards)):
        if path.samefile(part):
            raise ValueError(
                f"Writing {path} would destroy the source {contents.path}, which --overwrite never does. "
                "Give another destination."
            )


def _is_weight(array: SavedArray) -> bool:
    """Floats, except the step count of torch's optimizers, which bfloat16 could not count past 256."""
    dtype = element_types.torch_type(array.dtype) if array.dtype in element_types.ORBAX_TYPES else None
    is_count = not array.shape and array.path[-1:] == ("step",)
    return dtype is not None and dtype.is_floating_point and not is_count


def _read(contents: Contents, array: SavedArray, dtype: str, progress: Callable[[int], Any]) -> np.ndarray:
    data = contents.read(array)
    progress(data.nbytes)
    if dtype == array.source.dtype:
        return data
    count = data.nbytes // element_types.item_size(array.dtype)
    out = allocate(count * element_types.item_size(dtype))
    old, new = placement.as_tensor(data, array.dtype, (count,)), placement.as_tensor(out, dtype, (count,))
    for before, after in zip(old.split(_CAST_ELEMENTS), new.split(_CAST_ELEMENTS), strict=True):
        after.copy_(before)
        if (infinite := after.isinf()).any() and torch.isfinite(before.double()[infinite]).any():
            raise OverflowError(
                f"{entry_name(array.path)} has values too large for {dtype}. Choose a dtype with more range."
            )
    return out
