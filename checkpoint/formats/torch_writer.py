"""Writes a file for `torch.load` one tensor at a time.

`torch.save` needs every tensor at once. So it lays out a draft under `skip_data`, of tensors whose memory is never
touched, and torch's own archive writer copies that with the real bytes.
"""

from __future__ import annotations

import dataclasses
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flaxbridge.checkpoint.file_arrays import FileArray
from flaxbridge.checkpoint.state import containers, element_types, structure
from flaxbridge.checkpoint.state.containers import Container
from flaxbridge.checkpoint.state.structure import SavedArray

# Containers whose classes a program without flaxbridge and Flax would not have, and what they become.
_PLAIN_KINDS = {"named_tuple": "dict", "nnx_state": "dict", "frozen_dict": "dict", "partition_spec": "tuple"}


def write(tree: Any, file: Path) -> None:
    """Every array becomes a tensor, except one of a dtype that torch lacks, which stays a NumPy array."""
    blanks: dict[int, tuple[FileArray, torch.Tensor]] = {}

    def stand_in(array: SavedArray) -> Any:
        source, traits = array.source, array.traits
        if (dtype := element_types.torch_type(source.dtype)) is None:
            return source.to_numpy()
        _, blank = blanks.setdefault(
            array.index, (source, torch.empty(source.shape, dtype=dtype, device="cpu"))
        )
        wrap = torch.nn.Parameter if traits.parameter else torch.Tensor.requires_grad_
        return wrap(blank.detach(), traits.requires_grad)

    state = structure.build(_plain(tree), stand_in)
    # Storages are numbered in the order in which they are met.
    sources = {f"data/{number}": source for number, (source, _) in enumerate(blanks.values())}
    try:
        with file.with_name("draft").open("w+b") as draft, file.open("wb") as stream:
            with torch.serialization.skip_data():
                torch.save(state, draft)
            _copy(zipfile.ZipFile(draft), torch.PyTorchFileWriter(stream), sources)
    except RuntimeError as error:
        # What torch makes of a full disk.
        raise OSError(f"The file could not be written: {error.__context__ or error}") from error


def _copy(draft: zipfile.ZipFile, writer: Any, sources: dict[str, FileArray]) -> None:
    try:
        for entry in draft.infolist():
            if source := sources.get(name := entry.filename.partition("/")[2]):
                writer.write_record(name, torch.from_numpy(source.read()).untyped_storage(), source.nbytes)
            elif name not in ("version", ".data/serialization_id"):
                writer.write_record(name, draft.read(entry), entry.file_size)
    finally:
        # Left to its destructor, this would abort the process once the stream is closed.
        writer.write_end_of_file()


def _plain(saved: Any) -> Any:
    if isinstance(saved, np.number | np.bool_):
        # `weights_only=True` refuses NumPy's.
        return saved.item()
    if not isinstance(saved, Container):
        return saved
    if saved.kind in containers.BOXES:
        return _plain(saved.children[0])
    kind, children = _PLAIN_KINDS.get(saved.kind, saved.kind), list(map(_plain, saved.children))
    return dataclasses.replace(saved, kind=kind, children=children)
