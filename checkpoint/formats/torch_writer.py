"""Writes a file for `torch.load` one tensor at a time.

`torch.save` needs every tensor at once. Under `skip_data` it leaves room for them, but writes no checksums.
"""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import IO, Any

import numpy as np
import torch

from flaxbridge.base.compat import torch_tensor
from flaxbridge.checkpoint.file_arrays import FileArray
from flaxbridge.checkpoint.formats.torch_files import ENTRY_HEADER
from flaxbridge.checkpoint.formats.torch_tensors import STORAGE_TYPES
from flaxbridge.checkpoint.state import containers, element_types, structure
from flaxbridge.checkpoint.state.containers import Container
from flaxbridge.checkpoint.state.structure import SavedArray

_ALIGNMENT = 64
# An extra field's own header, and the field that gives an entry's sizes in 64 bits.
_EXTRA_HEADER, _ZIP64_FIELD = struct.Struct("<2sH"), 20
_STORAGE_CLASSES = {dtype: getattr(torch, name) for name, dtype in STORAGE_TYPES.items()}
# Containers whose classes a program without flaxbridge and Flax would not have, and what they become.
_PLAIN_KINDS = {"named_tuple": "dict", "nnx_state": "dict", "frozen_dict": "dict", "partition_spec": "tuple"}


@dataclasses.dataclass(frozen=True)
class _Call:
    """Is pickled as this call."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@dataclasses.dataclass(frozen=True)
class _StorageReference:
    fields: tuple[Any, ...]


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return value.fields if isinstance(value, _StorageReference) else None


def write(tree: Any, stream: IO[bytes]) -> None:
    """Every array becomes a tensor, except one of a dtype that torch lacks, which stays a NumPy array."""
    stored: dict[int, FileArray] = {}

    def stand_in(array: SavedArray) -> Any:
        source, dtype = array.source, element_types.torch_type(array.source.dtype)
        if dtype is None:
            return source.to_numpy()
        stored[array.index] = source
        return _tensor(array, dtype)

    pickled = io.BytesIO()
    _Pickler(pickled, protocol=2).dump(structure.build(_plain(tree), stand_in))
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in (("data.pkl", pickled.getvalue()), ("byteorder", b"little"), ("version", b"3\n")):
            _add(archive, stream, name, data)
        for index, source in stored.items():
            _add(archive, stream, f"data/{index}", source.read().data)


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


def _tensor(array: SavedArray, dtype: torch.dtype) -> _Call:
    shape, traits = array.source.shape, array.traits
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    is_typed = dtype in _STORAGE_CLASSES
    kind, count = (
        (_STORAGE_CLASSES[dtype], math.prod(shape))
        if is_typed
        else (torch.UntypedStorage, array.source.nbytes)
    )
    storage = _StorageReference(("storage", kind, str(array.index), "cpu", count))
    requires_grad = traits.requires_grad and not traits.parameter
    arguments = storage, 0, shape, strides, requires_grad, OrderedDict(), *([] if is_typed else [dtype])
    tensor = _Call(torch_tensor.pickled_tensor_builder(names_dtype=not is_typed), arguments)
    return _Call(torch.nn.Parameter, (tensor, traits.requires_grad)) if traits.parameter else tensor


def _add(archive: zipfile.ZipFile, stream: IO[bytes], name: str, data: Any) -> None:
    """Pads the entry's header as torch does, so that `torch.load(mmap=True)` gets aligned tensors."""
    entry = zipfile.ZipInfo(f"archive/{name}")
    is_large = len(data) >= 2**30
    header = ENTRY_HEADER.size + len(entry.filename) + _EXTRA_HEADER.size + is_large * _ZIP64_FIELD
    padding = -(stream.tell() + header) % _ALIGNMENT
    entry.extra = _EXTRA_HEADER.pack(b"FB", padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=is_large) as member:
        member.write(data)
