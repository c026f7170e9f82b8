"""Notices writes to the older tensors whose values a program under the user's own `jax.jit` has baked in."""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from flaxbridge.base.compat import torch_modes, torch_tensor
from flaxbridge.tensor.tensor import Tensor

_COMPARED_BYTES, _SAMPLES = 2**14, 32
_on_jax = operator.attrgetter("_view.serial", "_view.storage.version")
_written = operator.attrgetter("_version")


class _Baked:
    def __init__(self, tensor: torch.Tensor, gone: Any) -> None:
        self.ref, self.cls = weakref.ref(tensor, gone), type(tensor)
        self.mark: Any = _on_jax if isinstance(tensor, Tensor) else id if tensor.is_inference() else _written
        self.address = torch_tensor.address(tensor)
        # With the storage held, no other tensor can come to have this address.
        self.storage = tensor.untyped_storage() if self.address and tensor.is_cpu else None
        self.window = None if self.storage is None else _window(tensor)
        self.before = self.mark(tensor), self.window and bytes(self.window)

    def holds(self) -> bool:
        if (tensor := self.ref()) is None:
            return True
        # The window may be read only while the tensor's memory is where it was.
        if type(tensor) is not self.cls or (self.address and tensor.data_ptr() != self.address):
            return False
        return self.before == (self.mark(tensor), self.window and bytes(self.window))


def _window(tensor: torch.Tensor) -> memoryview:
    """Its memory, or samples of that. A write through `.data` or NumPy leaves no other mark.

    `numpy()` would do, but it forbids resizing the tensor ever after.
    """
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size()
    memory = memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")
    return (
        memory if size <= _COMPARED_BYTES else memory[: size // 8 * 8].cast("Q")[:: size // 8 // _SAMPLES | 1]
    )


class BakedTensors:
    """It keeps none of them alive."""

    def __init__(self) -> None:
        self._all: dict[int, _Baked] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        with torch_modes.no_torch_functions():
            for tensor in tensors:
                if (key := id(tensor)) not in self._all:
                    self._all[key] = _Baked(tensor, lambda _, key=key: self._all.pop(key, None))

    def hold(self) -> bool:
        with torch_modes.no_torch_functions():
            return all(map(_Baked.holds, list(self._all.values())))
