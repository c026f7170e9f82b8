"""What the Triton programs do to one tile: find it, load it, and apply each option to its scores.

`at` places a tile of scores: `(batch, head, first row, first column, rows, columns)`. The last two count from
zero and lie along the tile's two axes in either order, so that one function serves a tile and its transpose.
"""

from typing import Any

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def locate(q_lengths: tl.tensor, kv_lengths: tl.tensor, spec: tl.constexpr, by_keys: tl.constexpr) -> Any:
    """This program's batch, head and first position, and the two lengths of its example."""
    side: tl.constexpr = spec.k if by_keys else spec.q
    together: tl.constexpr = spec.key_heads_together if by_keys else spec.query_heads_together
    turn, member = tl.program_id(0) // together, tl.program_id(0) % together
    tile, rest = turn % side.tiles, turn // side.tiles * together + member
    if not by_keys:
        tile = side.tiles - 1 - tile  # Under a causal mask the last rows take longest, so they start first.
    if spec.batch_first:
        batch, head = rest % spec.batch, rest // spec.batch
    else:
        batch, head = rest // side.heads, rest % side.heads
    q_len, kv_len = tl.full([], spec.q.length, tl.int32), tl.full([], spec.k.length, tl.int32)
    if spec.has_lengths:
        q_len, kv_len = tl.load(q_lengths + batch), tl.load(kv_lengths + batch)
    return batch, head, tile * side.tile, (q_len, kv_len)


@triton.jit
def walk(
    counts: tl.tensor,
    visits: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    lengths: tl.tuple,
    spec: tl.constexpr,
    by_keys: tl.constexpr,
) -> Any:
    """The range of indices that `step` turns into the tiles to visit, and this program's list of them."""
    side: tl.constexpr = spec.k if by_keys else spec.q
    other: tl.constexpr = spec.q if by_keys else spec.k
    if spec.visits is not None:
        line = batch * spec.visits.batch + head * spec.visits.head + start // side.tile
        return tl.full([], 0, tl.int32), tl.load(counts + line), visits + line.to(tl.int64) * other.tiles
    else:
        before: tl.constexpr = spec.highest if by_keys else spec.lowest
        after: tl.constexpr = spec.lowest if by_keys else spec.highest
        sign: tl.constexpr = -1 if by_keys else 1
        own_length, end = (lengths[1], lengths[0]) if by_keys else (lengths[0], lengths[1])
        begin = tl.full([], 0, tl.int32)
        if before is not None:
            begin = tl.maximum(start + sign * before, 0)
        if after is not None:
            end = tl.minimum(end, tl.minimum(start + side.tile, own_length) + sign * after)
        end = tl.where((start < own_length) & (begin < end), end, 0)
        return begin // other.tile, (end + (other.tile - 1)) // other.tile, visits


@triton.jit
def step(visits: tl.tensor, index: tl.tensor, size: tl.constexpr, spec: tl.constexpr) -> Any:
    """A visited tile's first position, and whether the mask or the segments hide part of it."""
    if spec.visits is not None:
        entry = tl.load(visits + index)
        return (entry >> 1) * size, (entry & 1) != 0
    else:
        return index * size, tl.full([], 0, tl.int1)


@triton.jit
def _vectors(side: tl.constexpr, batch: tl.tensor, head: tl.tensor, start: tl.tensor) -> Any:
    positions, lanes = tl.arange(0, side.tile)[:, None], tl.arange(0, side.width)[None, :]
    base = ((batch.to(tl.int64) * side.length + start) * side.heads + head) * side.size
    inside = tl.full([1, 1], 1, tl.int1)
    if side.length % side.tile != 0:
        inside = inside & (start + positions < side.length)
    if side.size != side.width:
        inside = inside & (lanes < side.size)
    return base, positions * (side.heads * side.size) + lanes, inside


@triton.jit
def load_vectors(
    array: tl.tensor, side: tl.constexpr, batch: tl.tensor, head: tl.tensor, start: tl.tensor
) -> Any:
    """One head's tile of a (batch, length, heads, size) array, with zeros past its ends."""
    base, offsets, inside = _vectors(side, batch, head, start)
    return tl.load(array + base + offsets, inside, 0.0)


@triton.jit
def store_vectors(
    array: tl.tensor, side: tl.constexpr, batch: tl.tensor, head: tl.tensor, start: tl.tensor, tile: tl.tensor
) -> None:
    base, offsets, inside = _vectors(side, batch, head, start)
    tl.store(array + base + offsets, tile.to(array.dtype.element_ty), inside)


@triton.jit
def place(strides: tl.constexpr, at: tl.tuple, spec: tl.constexpr) -> Any:
    """A tile's offsets in an array that broadcasts to the scores, and which of them exist."""
    batch, head, row, column, rows, columns = at
    offsets = (batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head) + tl.zeros(
        [1, 1], tl.int64
    )
    inside = tl.full([1, 1], 1, tl.int1)
    if strides.row != 0:
        offsets = offsets + (row + rows).to(tl.int64) * strides.row
        if spec.q.length % spec.q.tile != 0:
            inside = inside & (row + rows < spec.q.length)
    if strides.column != 0:
        offsets = offsets + (column + columns)
        if spec.k.length % spec.k.tile != 0:
            inside = inside & (column + columns < spec.k.length)
    return offsets, inside


@triton.jit
def load_at(array: tl.tensor, strides: tl.constexpr, at: tl.tuple, spec: tl.constexpr) -> Any:
    offsets, inside = place(strides, at, spec)
    return tl.load(array + offsets, inside, 0)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor, spec: tl.constexpr) -> Any:
    return tl.dot(left, right, sums, input_precision=spec.precision)


@triton.jit
def logits(products: tl.tensor, bias: tl.tensor, at: tl.tuple, spec: tl.constexpr) -> Any:
    """The scores, such that `exp2(scores * spec.unit)` is the softmax's numerator, and the cap's tanh."""
    scores = products
    if spec.softcap is not None:
        scores = products * (spec.scale / spec.softcap)
        if spec.rough_tanh:
            scores = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [scores], tl.float32, True, 1
            )
        else:
            scores = _tanh(scores)
    capped = scores
    if spec.factor is not None:
        scores *= spec.factor
    if spec.bias is not None:
        scores += load_at(bias, spec.bias, at, spec).to(tl.float32)
    return scores, capped


@triton.jit
def _tanh(x: tl.tensor) -> Any:
    # The formula cancels near zero, where a large cap puts every score. The series is exact to float32 there.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(tl.minimum(x, 20.0) * (2 * LOG2_E)) + 1))


@triton.jit
def hide(
    scores: tl.tensor,
    holed: tl.tensor,
    mask: tl.tensor,
    q_ids: tl.tensor,
    kv_ids: tl.tensor,
    lengths: tl.tuple,
    at: tl.tuple,
    spec: tl.constexpr,
) -> Any:
    """The scores, with -inf at hidden keys. Most tiles have none, and pay for one branch."""
    _, _, row, column, rows, columns = at
    if spec.has_edges:
        holed |= (row + spec.q.tile > lengths[0]) | (column + spec.k.tile > lengths[1])
    if spec.lowest is not None:
        holed |= column - row - (spec.q.tile - 1) < spec.lowest
    if spec.highest is not None:
        holed |= column - row + (spec.k.tile - 1) > spec.highest
    if spec.q_ids is not None:
        # Outside the branch, where the loads are issued ahead of time.
        row_ids, column_ids = load_at(q_ids, spec.q_ids, at, spec), load_at(kv_ids, spec.kv_ids, at, spec)
    if holed:
        seen = tl.full([1, 1], 1, tl.int1)
        if spec.has_edges:
            seen = seen & (rows < lengths[0] - row) & (columns < lengths[1] - column)
        if spec.lowest is not None:
            seen = seen & (columns >= rows + (row - column + spec.lowest))
        if spec.highest is not None:
            seen = seen & (columns <= rows + (row - column + spec.highest))
        if spec.q_ids is not None:
            seen = seen & (row_ids == column_ids)
        if spec.mask is not None:
            seen = seen & (load_at(mask, spec.mask, at, spec) != 0)
        scores = tl.where(seen, scores, -float("inf"))
    return scores


@triton.jit
def kept(row_draws: tl.tensor, column_draws: tl.tensor, at: tl.tuple, spec: tl.constexpr) -> Any:
    """Dropout's survivors, as `scores.drop_out` defines them."""
    draws = load_at(row_draws, spec.row_draws, at, spec) * load_at(column_draws, spec.column_draws, at, spec)
    return draws >= spec.threshold


@triton.jit
def weights(scores: tl.tensor, peak: tl.tensor, log_sum: tl.tensor, spec: tl.constexpr) -> Any:
    """The softmax again. Beside a bias, which may be huge, `log_sum` leaves out the peak that would swallow it."""
    if spec.bias is not None:
        scores -= tl.where(peak == -float("inf"), 0.0, peak)
    return tl.exp2(scores * spec.unit - log_sum)
