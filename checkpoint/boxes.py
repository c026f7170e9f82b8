"""A box is a range along each axis of an array. Shards, chunks and what is read at a time are all boxes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Box = tuple[range, ...]

# Small enough to be checksummed while it is in the processor's cache, and to be read for one shard alone.
CHUNK_BYTES = 8 * 2**20


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def of_index(index: Any, shape: Sequence[int]) -> Box:
    """From the slices by which JAX names a shard."""
    return tuple(range(size)[part] for size, part in zip(shape, index, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def size(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(ours: Box, theirs: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(ours, theirs, strict=True))


def within(box: Box, outer: Box) -> Box:
    """The box, counted from the corner of another."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def index(box: Box) -> tuple[Any, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def cut(array: np.ndarray, box: Box, held: Box) -> np.ndarray:
    """A view of `box` in an array that holds the box `held`. The ellipsis keeps a 0-d array an array."""
    return array[(*index(within(box, held)), ...)]


def chunk_shape(shape: Sequence[int], item_size: int, exact: Sequence[int] = ()) -> tuple[int, ...]:
    """Cuts a shape into runs of memory of about `CHUNK_BYTES`. Along the axes in `exact` they divide it."""
    chunk = list(shape)
    for axis, length in enumerate(shape):
        wanted = max(1, math.ceil(math.prod(chunk) * item_size / CHUNK_BYTES))
        if wanted < length:
            counts = [*range(wanted, 16 * wanted), *(range(wanted, 0, -1) if axis in exact else ())]
            chunk[axis] = -(-length // next((count for count in counts if length % count == 0), wanted))
            break
        chunk[axis] = 1
    return tuple(chunk)


def split(box: Box, chunk: Sequence[int]) -> list[Box]:
    sides = ([side[i : i + n] for i in range(0, len(side), n)] for side, n in zip(box, chunk, strict=True))
    return list(itertools.product(*sides))


def tile(shape: Sequence[int], boxes: Iterable[Box]) -> bool:
    """Whether each element lies in exactly one box.

    Their volumes must add up even when every axis is stretched at random, which a gap and an overlap don't survive.
    """

    def volume(box: Box) -> int:
        ends = ((side.start, max(side.start, side.stop)) for side in box)
        return math.prod(hash(f"{axis} {b}") - hash(f"{axis} {a}") for axis, (a, b) in enumerate(ends))

    boxes = list(boxes)
    return all(len(box) == len(shape) for box in boxes) and sum(map(volume, boxes)) == volume(whole(shape))
