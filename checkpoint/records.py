"""What a manifest says about one stored array, and the checksums that guard its bytes."""

from __future__ import annotations

import dataclasses
import math
import zlib
from typing import Any

import numpy as np

from flaxbridge.checkpoint import element_types


@dataclasses.dataclass(frozen=True)
class Block:
    """The CRC-32 of a box of the stored array, in row-major order.

    Boxes let a writer that holds only some shards of an array vouch for just those.
    """

    start: list[int]
    stop: list[int]
    crc32: int

    def cut_from(self, stored: np.ndarray) -> np.ndarray:
        box: Any = (*map(slice, self.start, self.stop), ...)
        return stored[box]


@dataclasses.dataclass(frozen=True)
class Record:
    """`path` is the array's place in the Orbax tree; an empty array has none, since Orbax refuses it."""

    dtype: str
    shape: tuple[int, ...]
    as_bytes: bool
    path: tuple[str, ...] | None
    blocks: tuple[Block, ...] = ()

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape, element_types.item_size(self.dtype)) if self.as_bytes else self.shape

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.as_bytes else element_types.numpy_type(self.dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * element_types.item_size(self.dtype)

    def with_checksums(self, stored: np.ndarray) -> Record:
        whole = Block([0] * stored.ndim, list(stored.shape), _crc32(stored))
        return dataclasses.replace(self, blocks=(whole,) if stored.size else ())

    def matches(self, stored: np.ndarray) -> bool:
        return all(_crc32(block.cut_from(stored)) == block.crc32 for block in self.blocks)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The elements' bytes in row-major order, in one dimension."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _crc32(array: np.ndarray) -> int:
    return zlib.crc32(as_bytes(array).data)


def parse(written: dict[str, Any]) -> Record:
    """A record from its JSON. Raises ValueError, TypeError or KeyError if that makes no sense."""
    path = None if written["path"] is None else tuple(written["path"])
    blocks = tuple(Block(b["start"], b["stop"], b["crc32"]) for b in written["blocks"])
    record = Record(written["dtype"], tuple(written["shape"]), written["as_bytes"], path, blocks)
    numbers = [*record.shape, *(bound for block in blocks for bound in (*block.start, *block.stop))]
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError(f"the shape or blocks of {path} are not counts")
    if (path is None) != (record.nbytes == 0) or any(
        not name or set(name) & set("./\\") for name in path or ()
    ):
        raise ValueError(f"{path} is not a place for an array of shape {record.shape}")
    if not record.as_bytes and record.dtype not in element_types.ORBAX_TYPES:
        raise ValueError(f"Orbax can't hold {record.dtype}")
    shape = record.stored_shape
    covered = sum(
        math.prod(len(range(size)[low:high]) for size, low, high in zip(shape, b.start, b.stop, strict=True))
        for b in blocks
    )
    if covered != math.prod(shape):
        raise ValueError(f"the checksums of {path} do not cover it")
    return record
