"""Copies a checkpoint into another format, one array at a time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flaxbridge.checkpoint import saving
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.formats import safetensors_files, torch_writer
from flaxbridge.checkpoint.state import element_types, structure
from flaxbridge.checkpoint.state.containers import Container
from flaxbridge.checkpoint.state.structure import SavedArray
from flaxbridge.checkpoint.store import step_folders, steps
from flaxbridge.checkpoint.store.syncing import sync
from flaxbridge.checkpoint.store.urls import Url

SUFFIXES = {".safetensors": "safetensors"} | dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch")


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
    if step_folders.is_taken(destination) and not overwrite:
        raise FileExistsError(f"{destination} already exists. Pass --overwrite to replace it.")
    write = (
        torch_writer.write
        if target == "torch"
        else functools.partial(safetensors_files.write, contents.notes)
    )
    if isinstance(destination, Url):
        # An object can't be written out of order, and appears only once its upload is complete.
        with tempfile.TemporaryDirectory() as folder:
            write(tree, file := Path(folder, "converted"))
            with destination.client() as files:
                files.put_file(str(file), str(destination.key))
        return destination
    with steps.workspace(destination.parent) as work:
        work.chmod(0o700)
        write(tree, file := work / "converted")
        sync(file)
        if destination.exists():
            steps.copy_permissions(destination, file)
        file.replace(destination)
    sync(destination.parent)
    return destination


def _check_source_is_spared(contents: Contents, replaced: list[Path]) -> None:
    """Compares what the file system says of each, so that no link or spelling of a path gets past."""
    source = contents.path.resolve() if isinstance(contents.path, Path) else contents.path
    # A checkpoint's folder has no such file of its own: it is an earlier conversion.
    parts = [source, *(f for f in step_folders.files_in(source) if f.suffix not in SUFFIXES and f.exists())]
    folders = {folder for part in parts for folder in part.parents}
    for path, part in itertools.product(replaced, (*parts, *folders, *contents.shards)):
        if path.samefile(part) if isinstance(path, Path) and isinstance(part, Path) else path == part:
            raise ValueError(
                f"Writing {path} would destroy the source {contents.path}, which --overwrite never does. "
                "Give another destination."
            )


def _is_weight(array: SavedArray) -> bool:
    """Floats, except the step count of torch's optimizers, which bfloat16 could not count past 256."""
    return element_types.is_float(array.dtype) and (bool(array.shape) or array.path[-1:] != ("step",))


def _read(contents: Contents, array: SavedArray, dtype: str, progress: Callable[[int], Any]) -> np.ndarray:
    data = contents.read(array, dtype)
    progress(array.source.nbytes)
    return data
