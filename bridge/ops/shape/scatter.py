"""Reads and writes by one index tensor: `gather`, `scatter`, `index_select` and its kin, `take`, `put`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.ops.pointwise.elementwise import Out, check_fill_value
from flaxbridge.ops.promotion import cast, math_dtype, widen
from flaxbridge.ops.shape import positions as at
from flaxbridge.ops.shape.factories import checking_last_scalar
from flaxbridge.ops.table import aten, lowering

_OUT_OF_BOUNDS = "index {index} is out of bounds for dimension {axis} with size {size}"
_OUT_OF_RANGE = "index out of range in self: got {index} for dimension {axis} with size {size}"
_OTHER_NAMES = {None: None, "add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}


def _with_axis(x: jax.Array, dim: int) -> tuple[jax.Array, int]:
    """Torch treats a 0-d tensor as a row of one."""
    x = jnp.atleast_1d(x)
    return x, dim % x.ndim


def _bounds(
    error: type[Exception], message: str = _OUT_OF_BOUNDS, wrap: bool = False
) -> Callable[..., Checks]:
    def check(x: jax.Array, dim: int, index: jax.Array, *_: Any, **__: Any) -> Checks:
        axis = dim % max(x.ndim, 1)
        size = x.shape[axis] if x.ndim else 1
        text = message.format(index="{}", axis=axis, size=size)
        yield Check(outside(index, -size if wrap else 0, size), text, (index,), error)

    return check


# An index for every element


@lowering(aten.gather.default, check=_bounds(RuntimeError))
def gather(x: jax.Array, dim: int, index: jax.Array, *, sparse_grad: bool, out: Out) -> jax.Array:
    if not (index.size and x.size):
        return at.nan_unless(jnp.asarray(False), jnp.zeros(out.shape, out.dtype))
    x, axis = _with_axis(x, dim)
    index = jnp.atleast_1d(index)
    x = x[tuple(slice(None if a == axis else size) for a, size in enumerate(index.shape))]
    return at.read_along(x, at.bounded(index, x.shape[axis]), axis).reshape(out.shape)


@lowering(aten.scatter_reduce.two, check=_bounds(RuntimeError))
def scatter_reduce(
    x: jax.Array, dim: int, index: jax.Array, source: Any, reduce: str | None, *, include_self: bool = True
) -> jax.Array:
    if not index.size:
        return x
    target, axis = _with_axis(x, dim)
    index = jnp.atleast_1d(index)
    source = cast(source, x.dtype)
    if source.ndim:
        source = lax.slice(source, (0,) * source.ndim, index.shape)
    positions = list(jnp.ix_(*(lax.iota(index.dtype, size) for size in index.shape)))
    positions[axis] = at.bounded(index, target.shape[axis])
    reduce = _OTHER_NAMES.get(reduce, reduce)
    return at.write(target, tuple(positions), source, reduce, include_self).reshape(x.shape)


@lowering(aten.scatter.src, aten.scatter.reduce, aten.scatter.value_reduce, check=_bounds(RuntimeError))
@lowering(aten.scatter.value, check=_bounds(RuntimeError), meta=checking_last_scalar(aten.scatter.value))
def scatter(x: jax.Array, dim: int, index: jax.Array, source: Any, *, reduce: str | None = None) -> jax.Array:
    return scatter_reduce(x, dim, index, source, reduce)


@lowering(aten.scatter_add.default, check=_bounds(RuntimeError))
def scatter_add(x: jax.Array, dim: int, index: jax.Array, source: jax.Array) -> jax.Array:
    return scatter_reduce(x, dim, index, source, "sum")


# An index for every slice


@lowering(aten.index_select.default, check=_bounds(IndexError, _OUT_OF_RANGE))
def index_select(x: jax.Array, dim: int, index: jax.Array, *, out: Out) -> jax.Array:
    x, axis = _with_axis(x, dim)
    return at.read(x, at.along(axis, at.bounded(index.ravel(), x.shape[axis]))).reshape(out.shape)


def _write_slices(
    x: jax.Array, dim: int, index: jax.Array, source: jax.Array, *how: Any, wrap: bool = False
) -> jax.Array:
    target, axis = _with_axis(x, dim)
    positions = at.along(axis, at.bounded(index.ravel(), target.shape[axis], wrap=wrap))
    return at.write(target, positions, source, *how).reshape(x.shape)


def _slices_meta(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, *_: Any, **__: Any
) -> Any:
    # Torch's meta kernels broadcast and convert the source, where its real ones refuse it.
    if index.ndim > 1:
        raise IndexError(f"Index is supposed to be a vector, but got dim: {index.ndim}")
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"Expected dtype int32/int64 for index but got: {index.dtype}")
    if source.dtype != x.dtype:
        raise RuntimeError(f"self ({x.dtype}) and source ({source.dtype}) must have the same scalar type")
    wanted = torch.atleast_1d(x).index_select(dim, index).shape
    if torch.atleast_1d(source).shape != wanted:
        raise RuntimeError(
            f"source tensor shape must be {list(wanted)}, which is self's with one slice for each index "
            f"along dimension {dim}, but got {list(source.shape)}"
        )
    return torch.empty_like(x)


@lowering(aten.index_copy.default, check=_bounds(IndexError), meta=_slices_meta)
def index_copy(x: jax.Array, dim: int, index: jax.Array, source: jax.Array) -> jax.Array:
    return _write_slices(x, dim, index, source)


@lowering(aten.index_add.default, check=_bounds(IndexError, _OUT_OF_RANGE), meta=_slices_meta)
def index_add(x: jax.Array, dim: int, index: jax.Array, source: jax.Array, *, alpha: Any) -> jax.Array:
    if alpha != 1:
        source = widen(source) * cast(alpha, math_dtype(x.dtype))
    return _write_slices(x, dim, index, source, "sum")


@lowering(aten.index_reduce.default, check=_bounds(IndexError, _OUT_OF_RANGE), meta=_slices_meta)
def index_reduce(
    x: jax.Array, dim: int, index: jax.Array, source: jax.Array, reduce: str, *, include_self: bool
) -> jax.Array:
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(
            f"index_reduce(): Expected reduce to be one of prod, mean, amax or amin but got {reduce}."
        )
    return _write_slices(x, dim, index, source, _OTHER_NAMES.get(reduce, reduce), include_self)


def _check_index_fill(x: jax.Array, dim: int, index: jax.Array, value: Any) -> Checks:
    yield from _bounds(IndexError, wrap=True)(x, dim, index, value)
    if isinstance(value, jax.Array):
        yield from check_fill_value(x, value)


@lowering(
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    check=_check_index_fill,
    meta=checking_last_scalar(aten.index_fill),
)
def index_fill(x: jax.Array, dim: int, index: jax.Array, value: Any) -> jax.Array:
    # Selecting counts a repeated position once in the gradient of `value`, as torch does.
    target, axis = _with_axis(x, dim)
    marks = _write_slices(jnp.zeros(target.shape[axis], jnp.float32), 0, index, jnp.float32(1), wrap=True)
    marks = marks.reshape(-1, *[1] * (target.ndim - axis - 1)) if marks.size else jnp.zeros(())
    values = at.nan_unless(marks == 1, at.broadcast(cast(value, x.dtype), target.shape))
    return jnp.where(marks == 0, target, values).reshape(x.shape)


# An index into the flattened tensor


def _check_flat(x: jax.Array, index: jax.Array, *_: Any) -> Checks:
    message = f"out of range: tried to access index {{}} on a tensor of {x.size} elements."
    yield Check(outside(index, -x.size, x.size), message, (index,), IndexError)


@lowering(aten.take.default, check=_check_flat)
def take(x: jax.Array, index: jax.Array) -> jax.Array:
    return at.read(x.ravel(), (at.bounded(index, x.size, wrap=True),))


@lowering(aten.put.default, check=_check_flat)
def put(x: jax.Array, index: jax.Array, source: jax.Array, accumulate: bool) -> jax.Array:
    if index.size != source.size:
        raise IndexError(
            "put_(): Expected source and index to have the same number of elements, but got "
            f"source.numel() = {source.size}, index.numel() = {index.size}"
        )
    reduce = "sum" if accumulate else None
    return _write_slices(x.ravel(), 0, index, source.ravel(), reduce, wrap=True).reshape(x.shape)
