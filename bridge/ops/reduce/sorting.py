"""Sorting, order statistics and binary search. As in torch, NaN is larger than every number."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.ops.pointwise.elementwise import Operand, Out, is_inexact
from flaxbridge.ops.promotion import cast, result_type
from flaxbridge.ops.reduce.reductions import shared_among_ties
from flaxbridge.ops.table import aten, lowering

Pair = tuple[jax.Array, jax.Array]
Outs = tuple[Out, Out]


def _pick(x: jax.Array, dim: int, out: Outs, choose: Callable[[jax.Array], jax.Array]) -> Pair:
    """The values and indices of the elements that `choose` finds along the last axis."""
    if jnp.iscomplexobj(x):
        raise RuntimeError("Complex tensors have no order. Sort by `abs()` or by `real` instead.")
    if math.prod(out[0].shape) == 0:
        return jnp.zeros(out[0].shape, x.dtype), jnp.zeros(out[1].shape, out[1].dtype)
    rows = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    if rows.shape[-1] == 0:
        raise IndexError(f"Expected reduction dim {dim} to have non-zero size.")
    indices = choose(lax.stop_gradient(rows))
    values = jnp.take_along_axis(rows, indices, -1, mode="promise_in_bounds")
    values, indices = (jnp.moveaxis(y, -1, dim).reshape(out[0].shape) for y in (values, indices))
    return values, indices


@lowering(aten.sort.default, aten.sort.stable)
def sort(x: jax.Array, dim: int, descending: bool, stable: bool | None = None, *, out: Outs) -> Pair:
    return _pick(x, dim, out, lambda rows: jnp.argsort(rows, descending=descending))


@lowering(aten.topk.default)
def topk(x: jax.Array, k: int, dim: int, largest: bool, sorted: bool, *, out: Outs) -> Pair:
    def choose(rows: jax.Array) -> jax.Array:
        if not is_inexact(rows):
            return lax.top_k(rows if largest else ~rows, k)[1]
        # XLA orders NaNs by their sign bit.
        keys = (
            jnp.where(jnp.isnan(rows), jnp.nan, rows)
            if largest
            else jnp.where(jnp.isnan(rows), -math.nan, -rows)
        )
        return lax.top_k(keys, k)[1]

    return _pick(x, dim, out, choose if x.ndim else jnp.argsort)


@lowering(aten.kthvalue.default)
def kthvalue(x: jax.Array, k: int, dim: int, keepdim: bool, *, out: Outs) -> Pair:
    return _pick(x, dim, out, lambda rows: jnp.argsort(rows)[..., k - 1 : k])


def _middle_of_numbers(rows: jax.Array) -> jax.Array:
    numbers = jnp.sum(~jnp.isnan(rows), -1, keepdims=True)
    rank = (jnp.where(numbers == 0, rows.shape[-1], numbers) - 1) // 2
    return jnp.take_along_axis(jnp.argsort(rows), rank, -1)


def _middle_or_nan(rows: jax.Array) -> jax.Array:
    missing = jnp.isnan(rows)
    return jnp.where(
        missing.any(-1, keepdims=True), missing.argmax(-1, keepdims=True), _middle_of_numbers(rows)
    )


def _median(op: Any, choose: Callable[[jax.Array], jax.Array]) -> None:
    @lowering(op.dim)
    def along(x: jax.Array, dim: int, keepdim: bool, *, out: Outs) -> Pair:
        return _pick(x, dim, out, choose)

    @lowering(op.default)
    def overall(x: jax.Array) -> jax.Array:
        if x.size == 0:
            return cast(math.nan, x.dtype)
        return shared_among_ties(lambda row, *_, **__: row[choose(row)], x.ravel(), (0,), False)


_median(aten.median, _middle_or_nan)
_median(aten.nanmedian, _middle_of_numbers)


@lowering(aten.mode.default)
def mode(x: jax.Array, dim: int, keepdim: bool, *, out: Outs) -> Pair:
    def last_of_longest_run(rows: jax.Array) -> jax.Array:
        axis = rows.ndim - 1
        position = lax.broadcasted_iota(jnp.int32, rows.shape, axis)
        ordered, order = lax.sort_key_val(rows, position)
        run_start = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1, axis), position, 0), axis)
        return jnp.take_along_axis(order, jnp.argmax(position - run_start, axis, keepdims=True), axis)

    return _pick(x, dim, out, last_of_longest_run)


def bisect(boundaries: jax.Array, values: jax.Array, right: bool) -> jax.Array:
    """Where each value belongs in its row of boundaries, or in the only row.

    It probes the positions that torch probes, and so agrees with it on NaN and on unsorted rows too.
    """
    size = boundaries.shape[-1]
    start = jnp.zeros_like(values, jnp.int32)
    if size == 0 or values.size == 0:
        return start

    def halve(_: jax.Array, interval: Pair) -> Pair:
        low, high = interval
        middle = low + (high - low) // 2
        if boundaries.ndim == 1:
            probe = jnp.take(boundaries, middle, mode="clip")
        else:
            probe = jnp.take_along_axis(boundaries, middle, -1, mode="clip")
        before = (probe > values if right else probe >= values) | (low == high)
        return jnp.where(before, low, middle + 1), jnp.where(before, middle, high)

    return lax.fori_loop(0, size.bit_length(), halve, (start, start + size), unroll=size < 64)[0]


def _check_sorter(boundaries: jax.Array, values: Operand, *, sorter: jax.Array | None, **_: Any) -> Checks:
    if sorter is not None:
        yield Check(
            outside(sorter, 0, boundaries.shape[-1]), "torch.searchsorted(): sorter index out of range"
        )


@lowering(aten.searchsorted.Tensor, aten.searchsorted.Scalar, check=_check_sorter)
def searchsorted(
    boundaries: jax.Array,
    values: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: jax.Array | None = None,
) -> jax.Array:
    if side not in (None, "left", "right"):
        raise RuntimeError(f"torch.searchsorted(): side can only be 'left' or 'right' but got {side}")
    if sorter is not None:
        boundaries = jnp.take_along_axis(boundaries, sorter, -1)
    dtype = result_type(boundaries, values)
    return bisect(cast(boundaries, dtype), cast(values, dtype), right or side == "right")


@lowering(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Operand, boundaries: jax.Array, *, out_int32: bool, right: bool) -> jax.Array:
    return searchsorted(boundaries, values, out_int32=out_int32, right=right)
