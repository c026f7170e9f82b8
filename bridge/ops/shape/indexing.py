"""`x[indices]` and `x[indices] = values`, with integer tensors and with masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.ops.shape import positions as at
from flaxbridge.ops.table import aten, decomposition, lowering

Indices = Sequence[jax.Array | None]
TensorIndices = Sequence[torch.Tensor | None]


def _is_mask(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return index.dtype in (torch.bool, torch.uint8)
    return index is not None and index.dtype in (np.bool_, np.uint8)


def _check_indices(x: torch.Tensor, indices: TensorIndices) -> None:
    if any(not (i is None or _is_mask(i) or i.dtype in (torch.int64, torch.int32)) for i in indices):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    spans = [index.ndim if index is not None and _is_mask(index) else 1 for index in indices]
    if sum(spans) > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim} (got {sum(spans)})")
    for number, index in enumerate(indices):
        axis = sum(spans[:number])
        if index is not None and _is_mask(index) and index.shape != x.shape[axis : axis + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {axis}"
            )


def _without_masks(indices: TensorIndices) -> list[torch.Tensor | None]:
    expanded: list[torch.Tensor | None] = []
    for index in indices:
        expanded += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return expanded


def _check_bounds(x: jax.Array, indices: Indices) -> Checks:
    if any(index is not None and 0 in index.shape for index in indices):
        return
    for axis, (index, size) in enumerate(zip(indices, x.shape, strict=False)):
        if index is not None:
            message = f"index {{}} is out of bounds for dimension {axis} with size {size}"
            yield Check(outside(index, -size, size), message, (index,), IndexError)


def _positions(x: jax.Array, indices: Indices) -> at.Positions:
    pairs = zip(indices, x.shape, strict=False)
    return tuple(None if index is None else at.bounded(index, size, wrap=True) for index, size in pairs)


@decomposition(aten.index.Tensor)
def index_by_masks(x: torch.Tensor, indices: TensorIndices) -> Any:
    _check_indices(x, indices)
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


@lowering(aten.index.Tensor, aten._unsafe_index.Tensor, check=_check_bounds)
def index(x: jax.Array, indices: Indices) -> jax.Array:
    return at.read(x, _positions(x, indices))


def _lone_mask(indices: Sequence[Any]) -> tuple[int, Any] | None:
    """The first axis and the mask, if one mask is the only index."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and _is_mask(given[0][1]) else None


def _rows_given(x: Any, axis: int, mask: Any, values: Any) -> int:
    """The length of `values` along the axis that runs over the mask's true elements."""
    trailing = x.ndim - axis - mask.ndim
    return values.shape[-trailing - 1] if values.ndim > trailing else 1


def _mismatch(values: Any, selected: Sequence[Any]) -> str:
    return (
        f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing result "
        f"of shape [{', '.join(map(str, selected))}]"
    )


def _index_put_meta(x: torch.Tensor, indices: TensorIndices, values: torch.Tensor, *_: Any) -> torch.Tensor:
    if found := _lone_mask(indices):
        axis, mask = found
        selected = (*x.shape[:axis], _rows_given(x, axis, mask, values), *x.shape[axis + mask.ndim :])
    else:
        selected = aten.index(x, indices).shape
    pairs = zip(reversed(values.shape), reversed(selected), strict=False)
    if values.ndim > len(selected) or any(given not in (1, wanted) for given, wanted in pairs):
        raise RuntimeError(_mismatch(values, selected))
    if values.dtype != x.dtype:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the destination "
            f"and {values.dtype} for the source."
        )
    return torch.empty_like(x)


def _check_index_put(x: jax.Array, indices: Indices, values: jax.Array, *_: Any) -> Checks:
    if not (found := _lone_mask(indices)):
        yield from _check_bounds(x, indices)
    elif (rows := _rows_given(x, *found, values)) != 1:
        axis, mask = found
        count, selected = (mask != 0).sum(), (*x.shape[:axis], "{}", *x.shape[axis + mask.ndim :])
        yield Check(count != rows, _mismatch(values, selected), (count,))


@decomposition(aten.index_put.default, aten._index_put_impl.default)
def index_put_by_masks(
    x: torch.Tensor, indices: TensorIndices, values: torch.Tensor, accumulate: bool, *_: Any
) -> Any:
    _check_indices(x, indices)
    if _lone_mask(indices) or not any(map(_is_mask, indices)):
        return NotImplemented
    return aten.index_put(x, _without_masks(indices), values, accumulate)


@lowering(
    aten.index_put.default,
    aten._index_put_impl.default,
    aten._unsafe_index_put.default,
    check=_check_index_put,
    meta=_index_put_meta,
)
def index_put(x: jax.Array, indices: Indices, values: jax.Array, accumulate: bool, *_: Any) -> jax.Array:
    reduce = "sum" if accumulate else None
    if not (found := _lone_mask(indices)):
        return at.write(x, _positions(x, indices), values, reduce)
    axis, mask = found[0], found[1] != 0
    trailing = x.shape[axis + mask.ndim :]
    rows = _rows_given(x, axis, mask, values)
    if rows == 1:
        values = at.broadcast(values, (*x.shape[:axis], 1, *trailing))
        values = at.broadcast(values.reshape(*x.shape[:axis], *[1] * mask.ndim, *trailing), x.shape)
        return jnp.where(
            mask.reshape(mask.shape + (1,) * len(trailing)), x + values if accumulate else values, x
        )
    # The values say how many elements are true, so no shape depends on the mask.
    fits = mask.sum() == rows
    coordinates = zip(at.true_coordinates(mask, rows), mask.shape, strict=True)
    return at.write(x, (*[None] * axis, *(jnp.where(fits, c, n) for c, n in coordinates)), values, reduce)


def _check_enough_source(x: jax.Array, mask: jax.Array, source: jax.Array) -> Checks:
    count = jnp.count_nonzero(jnp.broadcast_to(mask, jnp.broadcast_shapes(x.shape, mask.shape)))
    yield Check(count > source.size, "Number of elements of source < number of ones in mask")


@lowering(aten.masked_scatter.default, check=_check_enough_source)
def masked_scatter(x: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    if mask.dtype != np.bool_:
        raise RuntimeError(
            f"masked_scatter_ only supports boolean masks, but got mask with dtype {mask.dtype}"
        )
    mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(x.shape, mask.shape))
    x = at.broadcast(x, mask.shape)
    return jnp.where(mask, at.read(source.ravel(), (at.ranks(mask),)).reshape(x.shape), x)


@lowering(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: jax.Array, mask: jax.Array, sizes: Sequence[int]) -> jax.Array:
    grad, mask = jnp.broadcast_arrays(grad, mask)
    return at.compact(grad, mask, math.prod(sizes), 0).reshape(sizes)
