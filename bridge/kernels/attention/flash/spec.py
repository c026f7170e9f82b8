"""The constants that a flash program is compiled for."""

from __future__ import annotations

import dataclasses
import math

from jax import Array

from flaxbridge.kernels import nvidia
from flaxbridge.kernels.attention import scores
from flaxbridge.kernels.attention.call import Call

_LOG2_E = math.log2(math.e)
_CACHED_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How many queries and keys make a tile, the warps that share it, and how many tiles are loaded ahead."""

    rows: int
    columns: int
    warps: int
    stages: int


@dataclasses.dataclass(frozen=True)
class Side:
    """A (batch, length, heads, size) array, cut into `tiles` tiles of `tile` by `width`."""

    length: int
    heads: int
    size: int
    tile: int
    tiles: int
    width: int


@dataclasses.dataclass(frozen=True)
class Strides:
    """Of an array that broadcasts to the scores: 0 along an axis of size 1."""

    batch: int
    head: int
    row: int
    column: int


@dataclasses.dataclass(frozen=True)
class Spec:
    """An absent operand has no strides. A softmax term is `exp2(unit * (factor * product + bias))`."""

    batch: int
    q: Side
    k: Side
    v: Side
    out: Side
    per_row: Strides
    bias: Strides | None
    mask: Strides | None
    q_ids: Strides | None
    kv_ids: Strides | None
    row_draws: Strides | None
    column_draws: Strides | None
    visits: Strides | None
    has_lengths: bool
    has_edges: bool
    lowest: int | None
    highest: int | None
    scale: float
    softcap: float | None
    rough_tanh: bool
    factor: float | None
    unit: float
    threshold: int
    keep_rate: float
    gain: float
    precision: str
    batch_first: bool
    query_heads_together: int
    key_heads_together: int
    with_bias: bool


def describe(call: Call, tiling: Tiling, counts: Array | None, with_bias: bool) -> Spec:
    batch, heads, q_len, kv_len = call.score_shape
    has_lengths = call.q_lengths is not None or call.kv_lengths is not None
    factor = call.scale if call.softcap is None else call.softcap
    # With nothing added to the scores, a positive factor can wait for the multiplication that exp2 needs anyway.
    waits = call.bias is None and factor > 0
    segmented = call.q_segment_ids is not None
    return Spec(
        batch=batch,
        q=_side(call.q.shape, tiling.rows),
        k=_side(call.k.shape, tiling.columns),
        v=_side(call.v.shape, tiling.columns),
        out=_side((*call.q.shape[:3], call.v.shape[3]), tiling.rows),
        per_row=Strides(heads * q_len, q_len, 1, 0),
        bias=_strides(call.bias),
        mask=_strides(call.mask),
        q_ids=Strides(q_len, 0, 1, 0) if segmented else None,
        kv_ids=Strides(kv_len, 0, 0, 1) if segmented else None,
        row_draws=_strides(call.row_draws),
        column_draws=_strides(call.column_draws),
        visits=_strides(counts),
        has_lengths=has_lengths,
        has_edges=has_lengths or bool(q_len % tiling.rows or kv_len % tiling.columns),
        lowest=call.lowest,
        highest=call.highest,
        scale=call.scale,
        softcap=call.softcap,
        # The hardware's tanh is good to 11 bits, which only bfloat16 can't tell.
        rough_tanh=call.q.dtype.name == "bfloat16",
        factor=None if waits else factor,
        unit=factor * _LOG2_E if waits else _LOG2_E,
        threshold=scores.dropout_threshold(call),
        keep_rate=1 - call.dropout_rate,
        gain=scores.dropout_gain(call),
        precision="tf32x3" if nvidia.is_exact(call.q.dtype, call.precision) else "tf32",
        # Programs that run together should read the same part of a shared bias, which then stays in the cache.
        batch_first=call.bias is not None and call.bias.shape[0] == 1,
        query_heads_together=_together(call, heads, call.k.size // (batch * heads)),
        key_heads_together=_together(call, call.k.shape[2], call.q.size // (batch * call.k.shape[2])),
        with_bias=with_bias,
    )


def _together(call: Call, heads: int, elements: int) -> int:
    """How many heads take turns tile by tile, if the programs of each read two arrays of so many elements.

    Under a causal mask the longest programs of all these heads then start first, and none is left to run alone at
    the end. What they read must stay in the cache.
    """
    if call.highest is None or call.bias is not None:
        return 1
    count = len(call.q) * heads
    most = min(count, _CACHED_BYTES // max(1, 2 * elements * call.q.dtype.itemsize))
    return max((n for n in range(1, most + 1) if count % n == 0), default=1)


def width(size: int) -> int:
    """A head size as the matrix units take it: a power of two from 16 up."""
    return max(16, 1 << (size - 1).bit_length())


def _side(shape: tuple[int, ...], tile: int) -> Side:
    _, length, heads, size = shape
    return Side(length, heads, size, tile, -(-length // tile), width(size))


def _strides(array: Array | None) -> Strides | None:
    if array is None:
        return None
    shape = array.shape
    return Strides(*(0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)))
