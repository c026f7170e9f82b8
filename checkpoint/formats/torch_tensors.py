"""Torch's names in a pickle: a tensor becomes a `FileArray` that views the bytes of a storage."""

from __future__ import annotations

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from flaxbridge.checkpoint.file_arrays import BAD_CHECKSUM, FileArray, Span, allocate, row_major
from flaxbridge.checkpoint.formats import pickle_names
from flaxbridge.checkpoint.formats.pickle_names import table
from flaxbridge.checkpoint.formats.pickles import Name, needs_code
from flaxbridge.checkpoint.state import element_types
from flaxbridge.checkpoint.store.records import Traits

# How many bytes `expand` may add to a tensor beyond those that the file holds.
MAX_EXPANSION = 2**30
STORAGE_TYPES = {
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class Bytes:
    """A stretch of a file with its CRC-32, if it has one. A part is read only once the whole has passed."""

    def __init__(self, span: Span, crc32: int | None = None) -> None:
        self.size, self._span, self._crc32 = span.size, span, crc32

    @functools.cached_property
    def _is_intact(self) -> bool:
        return self._span.crc32() == self._crc32

    def read(self, start: int, size: int) -> np.ndarray:
        out = self._span.part(start, size).load()
        if self._crc32 is None or (
            zlib.crc32(out.data) == self._crc32 if size == self.size else self._is_intact
        ):
            return out
        raise ValueError(BAD_CHECKSUM)


@dataclasses.dataclass(eq=False)
class Storage:
    """What a pickle says of a storage. The file's reader then fills in `read`, which takes start and size."""

    dtype: torch.dtype
    nbytes: int
    read: Callable[[int, int], np.ndarray] | None = None
    views: dict[Any, Callable[[], np.ndarray]] = dataclasses.field(default_factory=dict)


class Storages(dict[str, Storage]):
    """The storages of one file, by key."""

    def refer(self, reference: tuple[Any, ...]) -> Storage:
        """The device that it names is ignored, so that a file saved from CUDA opens anywhere."""
        if reference[0] != "storage":
            raise needs_code("holds a whole module")
        _, kind, key, _, count, *view = reference
        if type(key) is not str or type(count) is not int or view not in ([], [None]):
            raise ValueError(
                "it has a storage of a form that torch no longer writes. Save it again with torch"
            )
        name = kind.name.rpartition(".")[2]
        dtype = torch.uint8 if name == "UntypedStorage" else STORAGE_TYPES[name]
        return self.setdefault(key, Storage(dtype, count * dtype.itemsize))


@dataclasses.dataclass(frozen=True)
class _View:
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool
    negated: bool

    @property
    def extent(self) -> int:
        """How many elements lie between its first and its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if all(self.shape) else 0

    def read(self, storage: Storage) -> np.ndarray:
        if not self.extent:
            return allocate(0)
        assert storage.read is not None
        size = self.dtype.itemsize
        data = storage.read(self.offset * size, self.extent * size)
        element = np.dtype(f"u{size}" if size <= 8 else f"V{size}")
        view = np.ndarray(self.shape, element, data, strides=[stride * size for stride in self.strides])
        if not view.flags.c_contiguous:
            data = row_major(view)
        for applies, change in ((self.conjugated, np.conjugate), (self.negated, np.negative)):
            if applies:
                values = data.view(np.dtype(element_types.numpy_type(element_types.name_of(self.dtype))))
                change(values, out=values)
        return data


def _tensor(
    storage: Storage,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    _hooks: Any = None,
    flags: Any = None,
    *,
    dtype: Any = None,
) -> FileArray:
    if not isinstance(storage, Storage):
        raise ValueError("a tensor has no storage")
    if not (isinstance(shape, tuple) and isinstance(strides, tuple) and len(shape) == len(strides) <= 64):
        raise ValueError("a tensor has no shape and strides")
    if not all(type(number) is int and 0 <= number < 2**63 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's offset, shape or strides are not counts")
    conjugated, negated = (bool(flags and flags.get(flag)) for flag in ("conj", "neg"))
    view = _View(dtype or storage.dtype, offset, tuple(shape), strides, conjugated, negated)
    if view.extent and (offset + view.extent) * view.dtype.itemsize > storage.nbytes:
        raise ValueError(f"a tensor of shape {view.shape} reaches outside its storage")
    if (math.prod(shape) - view.extent) * view.dtype.itemsize > MAX_EXPANSION:
        raise ValueError(
            f"a tensor of shape {view.shape} is expanded past the limit of {MAX_EXPANSION} bytes"
        )
    read = storage.views.setdefault(view, functools.partial(view.read, storage))
    traits = Traits("torch", requires_grad=requires_grad is True)
    return FileArray(element_types.name_of(view.dtype), view.shape, read, traits)


def _typed_tensor(*arguments: Any) -> FileArray:
    return _tensor(*arguments[:6], *arguments[7:], dtype=arguments[6])


def _parameter(tensor: FileArray, requires_grad: Any = True, *_: Any) -> FileArray:
    return dataclasses.replace(tensor, traits=Traits("torch", True, requires_grad is True))


def _with_attributes(rebuild: Name, _class: Name, arguments: tuple[Any, ...], _state: Any) -> Any:
    """A tensor that had Python attributes, as buffers do. A subclass's name is refused before this."""
    if rebuild.build not in (_tensor, _typed_tensor):
        raise needs_code(f"calls {rebuild.name}")
    return rebuild.build(*arguments)


def _from_accelerator(data: FileArray, dtype: torch.dtype, _device: Any, requires_grad: Any) -> FileArray:
    """How tensors on XLA devices are saved."""
    if data.dtype != element_types.name_of(dtype):
        raise ValueError(f"it has a tensor of {dtype} stored as {data.dtype}. Save it from the CPU")
    return dataclasses.replace(data, traits=Traits("torch", requires_grad=requires_grad is True))


def _size(sizes: Any) -> torch.Size:
    if not isinstance(sizes, tuple | list) or len(sizes) > 64:
        raise ValueError("a torch.Size is not a short list")
    return torch.Size(sizes)


NAMES: dict[str, Any] = {
    **pickle_names.NAMES,
    **element_types.TORCH_TYPES,
    **table(("torch", "torch.cuda"), dict.fromkeys(STORAGE_TYPES)),
    **table(["torch.storage"], {"UntypedStorage": None}),
    **table(["torch"], {"Tensor": None, "Size": _size, "device": torch.device}),
    **table(["torch.torch_version"], {"TorchVersion": lambda text: "".join([text])}),
    **table(["torch.nn.parameter"], {"Parameter": _parameter}),
    **table(["torch._tensor"], {"_rebuild_from_type_v2": _with_attributes}),
    **table(
        ["torch._utils"],
        {
            "_rebuild_tensor": _tensor,
            "_rebuild_tensor_v2": _tensor,
            "_rebuild_tensor_v3": _typed_tensor,
            "_rebuild_parameter": _parameter,
            "_rebuild_parameter_with_state": _parameter,
            "_rebuild_device_tensor_from_cpu_tensor": _from_accelerator,
            "_rebuild_device_tensor_from_numpy": _from_accelerator,
            "_rebuild_xla_tensor": _from_accelerator,
        },
    ),
}
