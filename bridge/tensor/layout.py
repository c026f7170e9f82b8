"""What torch sees of a bridge tensor: its device, shape, strides and dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from flaxbridge.base import dtypes, wide
from flaxbridge.tensor import symbols

# Torch takes bridge tensors for host tensors. This index tells them apart, and `device=x.device` passes it on.
MARKER = torch.device("cpu", 7)


class Layout(NamedTuple):
    """What torch knows of a tensor. Its strides decide what aliases, though the array has none."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> Layout:
        shape = symbols.for_torch(shape)
        strides = [math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]
        return cls(tuple(shape), tuple(strides), 0, dtype)

    def memory_order(self) -> list[int] | None:
        """The dimensions from outermost to innermost, or None if elements overlap or leave gaps."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])
        expected = 1
        for dim in reversed(order):
            if self.shape[dim] > 1 and self.strides[dim] != expected and 0 not in self.shape:
                return None
            expected *= self.shape[dim]
        return order

    def of_copy(self) -> Layout:
        """The layout that `clone()` would give."""
        if self.memory_order() is None:
            return Layout.contiguous(self.shape, self.dtype)
        return self._replace(offset=0)

    def overlaps(self, other: Layout) -> bool:
        """Whether their spans of one storage meet."""
        return self.offset < other.end() and other.offset < self.end()

    def shares_elements(self, other: Layout) -> bool:
        """Unlike `overlaps`, it is False of two columns of one table."""
        start = np.empty(0, np.uint8)  # Only the addresses count.

        def spread(x: Layout) -> np.ndarray:
            size = x.dtype.itemsize
            memory = as_strided(start, (x.end() * size,), (1,))[x.offset * size :]
            return as_strided(memory, (*x.shape, size), (*(step * size for step in x.strides), 1))

        return np.shares_memory(spread(self), spread(other))

    def end(self) -> int:
        """One past the last position in storage."""
        if 0 in self.shape:
            return 0
        return self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def struct(self) -> jax.ShapeDtypeStruct:
        with wide.allowing(dtype := dtypes.jax_dtype(self.dtype)):
            return jax.ShapeDtypeStruct(symbols.for_jax(self.shape), dtype)

    def meta(self) -> torch.Tensor:
        storage = torch.empty(max(self.end(), self.offset), dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)
