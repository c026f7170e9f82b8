"""Attention for the few queries that share a key head. It reads only the keys and values that the mask shows."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from flaxbridge.kernels import launch as launcher

MOST_QUERIES, LARGEST_HEAD = 32, 256
# Two programs for each of an H100's processors. With fewer heads than that, the keys are split.
_PROGRAMS = 264
_TILE_BYTES, _WARPS = 2**14, 4


@dataclasses.dataclass(frozen=True)
class _Spec:
    heads: int
    queries: int
    length: int
    size: int
    scale: float
    rows: int
    tile: int
    width: int
    """These three are `queries`, a number of keys and `size` as powers of two."""
    parts: int
    tiles: int
    """Of each part."""


@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    spec: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head, part = program // spec.parts, tl.program_id(0) % spec.parts
    rows, lanes = tl.arange(0, spec.rows), tl.arange(0, spec.width)[None, :]
    places, inside = rows[:, None] * spec.size + lanes, (rows[:, None] < spec.queries) & (lanes < spec.size)
    query = tl.load(q + head * spec.queries * spec.size + places, inside, 0.0)
    peak, total = tl.full([spec.rows], -1e30, tl.float32), tl.zeros([spec.rows], tl.float32)
    result = tl.zeros([spec.rows, spec.width], tl.float32)
    for i in range(spec.tiles):
        # The parts take turns, so that each has its share of a cache that is half full.
        keys = (i * spec.parts + part) * spec.tile + tl.arange(0, spec.tile)
        shown = tl.load(mask + head // spec.heads * spec.length + keys, keys < spec.length, 0) != 0
        at = head * spec.length * spec.size + (keys[:, None] * spec.size + lanes)
        read = shown[:, None] & (lanes < spec.size)
        key, value = tl.load(k + at, read, 0.0), tl.load(v + at, read, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * spec.scale
        scores = tl.where(shown[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        result = result * kept[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak, total = higher, total * kept + tl.sum(weights, 1)
    total = tl.where(total == 0, 1.0, total)
    result = (result / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + program * spec.queries * spec.size + places, result, inside)
    tl.store(totals + program * spec.queries + rows, peak + tl.log(total), rows < spec.queries)


def attend(q: Array, k: Array, v: Array, mask: Array, scale: float, capability: tuple[int, ...]) -> Array:
    """`q` is (batch, heads, queries, size), `k` and `v` are (batch, heads, length, size), `mask` is (batch, length).

    A row of the mask that shows nothing gives zeros.
    """
    (batch, heads, queries, size), length = q.shape, k.shape[2]
    rows, width, whole = (max(16, triton.next_power_of_2(n)) for n in (queries, size, length))
    tile = max(16, _TILE_BYTES // (width * q.dtype.itemsize))
    tile = whole if whole <= 2 * tile else tile  # Joining parts takes a kernel of its own.
    tiles = triton.cdiv(triton.cdiv(length, tile), triton.cdiv(_PROGRAMS, batch * heads))
    parts = triton.cdiv(length, tile * tiles)
    shape = batch, heads, parts, queries
    out, totals = launcher.launch(
        _attend,
        _Spec(heads, queries, length, size, scale, rows, tile, width, parts, tiles),
        (_WARPS, min(tiles, 2)),
        batch * heads * parts,
        capability,
        [q, k, v, mask],
        [
            jax.ShapeDtypeStruct((*shape, size), q.dtype if parts == 1 else jnp.float32),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ],
    )
    if parts == 1:
        return out.reshape(q.shape)
    return (out * jax.nn.softmax(totals, 2)[..., None]).sum(2).astype(q.dtype)
