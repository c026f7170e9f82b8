"""Arrays that stay in their files until they are read, and the stretches of files that hold them."""

from __future__ import annotations

import dataclasses
import io
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flaxbridge.checkpoint.state import element_types
from flaxbridge.checkpoint.store.records import Box, Traits

_ALIGNMENT = 64
_SCAN_BYTES = 16 * 2**20
BAD_CHECKSUM = "its values do not match their checksum"


@dataclasses.dataclass(frozen=True, eq=False)
class FileArray:
    """What the reader of any format gives for an array. Those that share a `read` are tied.

    `read` returns the row-major bytes in memory from `allocate`, or raises ValueError if they are damaged.
    `read_boxes`, where a format has it, does the same but may leave zeros outside the given boxes.
    """

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    traits: Traits = dataclasses.field(default_factory=lambda: Traits("jax"))
    read_boxes: Callable[[Sequence[Box]], np.ndarray] | None = None

    def __post_init__(self) -> None:
        if len(self.shape) > 64 or not all(type(size) is int and size >= 0 for size in self.shape):
            raise ValueError(f"{self.shape[:8]} is not the shape of an array")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * element_types.item_size(self.dtype)

    def to_numpy(self) -> np.ndarray:
        return self.read().view(np.dtype(element_types.numpy_type(self.dtype))).reshape(self.shape)


def allocate(nbytes: int, *, zeroed: bool = False) -> np.ndarray:
    """Bytes that are aligned so that torch and JAX can adopt them.

    NumPy's allocator asks for huge pages, which fill several times faster than torch's memory does.
    """
    block = (np.zeros if zeroed else np.empty)(nbytes + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + nbytes]


def row_major(view: np.ndarray) -> np.ndarray:
    """A copy of an array's bytes, as `FileArray.read` gives them."""
    out = allocate(view.nbytes)
    out.view(view.dtype).reshape(view.shape)[...] = view
    return out


class Span(io.RawIOBase):
    """A stretch of a file, which can also be read as a file of its own. It keeps nothing open."""

    def __init__(self, file: Path, start: int = 0, size: int | None = None) -> None:
        self.file, self._start, self._position = file, start, 0
        self.size = file.stat().st_size if size is None else size

    def part(self, start: int, size: int) -> Span:
        if not 0 <= start <= start + size <= self.size:
            raise ValueError(f"{self.file.name} is cut short: {start + size} bytes are needed of {self.size}")
        return Span(self.file, self._start + start, size)

    def fill(self, out: Any) -> None:
        """Copies the whole stretch into a buffer of its size."""
        with self.file.open("rb") as stream:
            stream.seek(self._start)
            if stream.readinto(out) != self.size:
                raise ValueError(f"{self.file.name} is cut short")

    def load(self) -> np.ndarray:
        out = allocate(self.size)
        self.fill(out)
        return out

    def crc32(self) -> int:
        checksum = 0
        for start in range(0, self.size, _SCAN_BYTES):
            checksum = zlib.crc32(self.part(start, min(_SCAN_BYTES, self.size - start)).load().data, checksum)
        return checksum

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self._position))
        if count:
            self.part(self._position, count).fill(memoryview(buffer)[:count])
            self._position += count
        return count
