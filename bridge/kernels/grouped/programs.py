"""The two GPU programs of a grouped matmul, in Triton. Each copy makes one tile of the result."""

import triton
import triton.language as tl


@triton.jit
def _inside(start: tl.tensor, size: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """Where tiles divide the size, the compiler sees that no load needs a mask."""
    return tl.full([tile], True, tl.int1) if size % tile == 0 else start + tl.arange(0, tile) < size


@triton.jit
def by_rows(x: tl.tensor, weights: tl.tensor, bounds: tl.tensor, out: tl.tensor, spec: tl.constexpr) -> None:
    """`bounds` has one more group at each end, whose rows get zeros. A tile starts where its group does."""
    across: tl.constexpr = (spec.n + spec.tile_n - 1) // spec.tile_n
    tile, column = tl.program_id(0) // across, tl.program_id(0) % across * spec.tile_n
    slots = tl.arange(0, spec.slots)
    starts = tl.load(bounds + slots, slots < spec.groups + 2, 0)
    ends = tl.load(bounds + slots + 1, slots < spec.groups + 2, 0)
    counts = (ends - starts + spec.tile_m - 1) // spec.tile_m
    after = tl.cumsum(counts, 0)
    slot = tl.sum((after <= tile).to(tl.int32))
    if slot < spec.groups + 2:
        first = tl.sum(tl.where(slots == slot, starts + (tile - after + counts) * spec.tile_m, 0))
        length = tl.load(bounds + slot + 1) - first
        rows, inner, columns = tl.arange(0, spec.tile_m), tl.arange(0, spec.tile_k), tl.arange(0, spec.tile_n)
        wanted = _inside(column, spec.n, spec.tile_n)[None, :]
        # Past the group's end the last row is read again, which is cheaper than a mask.
        lefts = (
            x
            + first.to(tl.int64) * spec.k
            + (tl.minimum(rows, length - 1)[:, None] * spec.k + inner[None, :])
        )
        k_stride: tl.constexpr = 1 if spec.transposed else spec.n
        n_stride: tl.constexpr = spec.k if spec.transposed else 1
        rights = weights + (slot - 1).to(tl.int64) * (spec.k * spec.n)
        rights += inner[:, None] * k_stride + (column + columns)[None, :] * n_stride
        sums = tl.zeros([spec.tile_m, spec.tile_n], tl.float32)
        for start in range(0, tl.where((slot > 0) & (slot <= spec.groups), spec.k, 0), spec.tile_k):
            present = _inside(start, spec.k, spec.tile_k)
            left = tl.load(lefts + start, present[None, :], 0)
            right = tl.load(rights + start * k_stride, present[:, None] & wanted, 0)
            sums = tl.dot(left, right, sums, input_precision=spec.precision)
        results = out + first.to(tl.int64) * spec.n + (rows[:, None] * spec.n + (column + columns)[None, :])
        tl.store(results, sums.to(out.dtype.element_ty), (rows < length)[:, None] & wanted)


@triton.jit
def _locate(offsets: tl.tensor, spec: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This copy's group, that group's first and last row, and the tile's corner in its matrix."""
    down: tl.constexpr = (spec.k + spec.tile_k - 1) // spec.tile_k
    across: tl.constexpr = (spec.n + spec.tile_n - 1) // spec.tile_n
    group, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first, end = tl.load(offsets + group), tl.load(offsets + group + 1)
    return group, first, end, tile // across * spec.tile_k, tile % across * spec.tile_n


@triton.jit
def _store(
    out: tl.tensor, sums: tl.tensor, group: tl.tensor, top: tl.tensor, column: tl.tensor, spec: tl.constexpr
) -> None:
    inner, columns = top + tl.arange(0, spec.tile_k), column + tl.arange(0, spec.tile_n)
    present, wanted = _inside(top, spec.k, spec.tile_k), _inside(column, spec.n, spec.tile_n)
    out += group.to(tl.int64) * (spec.k * spec.n) + (inner[:, None] * spec.n + columns[None, :])
    tl.store(out, sums.to(out.dtype.element_ty), present[:, None] & wanted[None, :])


@triton.jit
def by_sums(a: tl.tensor, b: tl.tensor, offsets: tl.tensor, out: tl.tensor, spec: tl.constexpr) -> None:
    group, first, end, top, column = _locate(offsets, spec)
    rows = tl.arange(0, spec.tile_m)[:, None]
    present, wanted = _inside(top, spec.k, spec.tile_k), _inside(column, spec.n, spec.tile_n)
    a += first.to(tl.int64) * spec.k + (rows * spec.k + (top + tl.arange(0, spec.tile_k))[None, :])
    b += first.to(tl.int64) * spec.n + (rows * spec.n + (column + tl.arange(0, spec.tile_n))[None, :])
    sums = tl.zeros([spec.tile_k, spec.tile_n], tl.float32)
    for start in range(first, end, spec.tile_m):
        left = tl.load(a, (rows < end - start) & present[None, :], 0)
        right = tl.load(b, (rows < end - start) & wanted[None, :], 0)
        sums = tl.dot(tl.trans(left), right, sums, input_precision=spec.precision)
        a += spec.tile_m * spec.k
        b += spec.tile_m * spec.n
    _store(out, sums, group, top, column, spec)


@triton.jit
def by_turned_sums(
    a: tl.tensor, b: tl.tensor, offsets: tl.tensor, out: tl.tensor, spec: tl.constexpr
) -> None:
    """Each block of `tile_m` rows of the operands is stored transposed. A group may start or end within a block."""
    group, first, end, top, column = _locate(offsets, spec)
    rows = tl.arange(0, spec.tile_m)
    inner = tl.minimum(top + tl.arange(0, spec.tile_k), spec.k - 1)
    columns = tl.minimum(column + tl.arange(0, spec.tile_n), spec.n - 1)
    a += inner[:, None] * spec.tile_m + rows[None, :]
    b += columns[None, :] * spec.tile_m + rows[:, None]
    low, high = (first + spec.tile_m - 1) // spec.tile_m, end // spec.tile_m
    sums = tl.zeros([spec.tile_k, spec.tile_n], tl.float32)
    for block in range(low.to(tl.int64), high.to(tl.int64)):
        left, right = tl.load(a + block * (spec.k * spec.tile_m)), tl.load(b + block * (spec.n * spec.tile_m))
        sums = tl.dot(left, right, sums, input_precision=spec.precision)
    head_end = tl.minimum(end, low * spec.tile_m)
    for edge in tl.range(2, num_stages=1):
        start = tl.where(edge == 0, first, tl.maximum(head_end, high * spec.tile_m))
        stop = tl.where(edge == 0, head_end, end)
        own = start // spec.tile_m * spec.tile_m + rows
        kept, at = (own >= start) & (own < stop), tl.where(start < stop, start // spec.tile_m, 0).to(tl.int64)
        left = tl.where(kept[None, :], tl.load(a + at * (spec.k * spec.tile_m)), 0)
        right = tl.where(kept[:, None], tl.load(b + at * (spec.n * spec.tile_m)), 0)
        sums = tl.dot(left, right, sums, input_precision=spec.precision)
    _store(out, sums, group, top, column, spec)
