"""Operators whose result's shape depends on values. They read only that size, with `.item()`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.shape import positions as at
from flaxbridge.ops.table import above_autograd, aten, decomposition, lowering

Tensors = tuple[torch.Tensor, ...]


@decomposition(aten.nonzero.default)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    mask = x if x.dtype == torch.bool else x != 0
    return torch.nonzero_static(mask, size=int(mask.sum().item()))


@lowering(aten.nonzero_static.default)
def nonzero_static(x: jax.Array, *, size: int, fill_value: int) -> jax.Array:
    if not x.ndim:
        return jnp.zeros((size, 0), np.int32)
    mask = x != 0
    found = jnp.arange(size) < mask.sum()
    return jnp.where(found[:, None], jnp.stack(at.true_coordinates(mask, size), 1), fill_value)


@decomposition(aten.masked_select.default)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index(x.reshape(-1), [mask.reshape(-1)])


@decomposition(aten.repeat_interleave.Tensor)
def repeat_interleave_counting(repeats: torch.Tensor, *, output_size: int | None) -> Any:
    if output_size is not None:
        return NotImplemented
    return aten.repeat_interleave.Tensor(repeats, output_size=max(int(repeats.sum().item()), 0))


def _check_repeats(repeats: jax.Array, *, output_size: int) -> Checks:
    yield Check(repeats < 0, "repeats can not be negative")
    total = repeats.sum()
    yield Check(
        total != output_size, f"allocated size {output_size} does not match required size {{}}", (total,)
    )


@lowering(aten.repeat_interleave.Tensor, check=_check_repeats)
def repeat_interleave(repeats: jax.Array, *, output_size: int) -> jax.Array:
    if repeats.ndim != 1 or repeats.dtype not in (np.int32, np.int64):
        raise RuntimeError("repeat_interleave only accepts a 1D vector of int32 or int64 as repeats")
    ends = jnp.zeros(output_size, repeats.dtype).at[jnp.cumsum(repeats)].add(1, mode="drop")
    # Traced counts that are wrong give positions out of range, which then read NaN.
    valid = (repeats.sum() == output_size) & (repeats >= 0).all()
    return jnp.where(valid, jnp.cumsum(ends), repeats.size)


@decomposition(aten.bincount.default)
def bincount(x: torch.Tensor, weights: torch.Tensor | None, minlength: int) -> torch.Tensor:
    if x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool:
        raise NotImplementedError(f"bincount is not implemented for {x.dtype}. Use an integer dtype.")
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if x.shape == (0,):
        return x.new_zeros(minlength, dtype=torch.int64)
    unsupported = "bincount only supports 1-d non-negative integral inputs."
    if x.ndim != 1:
        raise RuntimeError(unsupported)
    aten._assert_async(x.min() >= 0, unsupported)
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    elif weights.dtype != torch.float32:
        weights = weights.double()
    size = (x.max().long() + 1).clamp(min=max(minlength, 1))
    return weights.new_zeros(int(size.item())).index_add(0, x.long(), weights)


# Torch's own rewrite for tensor subclasses would give a row of zeros for a class that is out of range.
above_autograd(aten.one_hot)


@decomposition(aten.one_hot.default)
def one_hot(x: torch.Tensor, classes: int) -> torch.Tensor:
    if x.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    if classes <= 0 and not x.numel():
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    if classes == -1:
        classes = int(x.max().item()) + 1
    in_range = ((x >= 0) & (x < classes)).all()
    aten._assert_async(in_range, "Class values must be non-negative and smaller than num_classes.")
    return (x.unsqueeze(-1) == torch.arange(classes, device=x.device)).long()


# Unique values


def _runs(x: torch.Tensor) -> Tensors:
    """Each run of equal slices along the first axis once, the run of every slice, and the runs' lengths."""
    length = x.shape[0]
    if not length:
        return x.clone(), *(x.new_zeros(0, dtype=torch.int64) for _ in range(2))
    rows = x.reshape(length, -1)
    starts_run = torch.cat([x.new_ones(1, dtype=torch.bool), (rows[1:] != rows[:-1]).any(1)])
    starts = starts_run.nonzero()[:, 0]
    ends = torch.cat([starts[1:], starts.new_full((1,), length)])
    return x.index_select(0, starts), starts_run.cumsum(0) - 1, ends - starts


def _lexicographic_order(x: torch.Tensor) -> torch.Tensor:
    """Sorts slices by merging neighbouring columns into their joint rank, halving the columns each round."""
    keys = x.reshape(x.shape[0], -1).t()
    while keys.shape[0] > 1:
        if keys.shape[0] % 2:
            keys = torch.cat([keys, keys[-1:]])
        major, minor = keys[0::2], keys[1::2]
        order = minor.argsort(dim=1, stable=True)
        order = order.gather(1, major.gather(1, order).argsort(dim=1, stable=True))
        major, minor = major.gather(1, order), minor.gather(1, order)
        rises = (major[:, 1:] != major[:, :-1]) | (minor[:, 1:] != minor[:, :-1])
        keys = torch.zeros_like(order).scatter(1, order[:, 1:], rises.cumsum(1))
    return keys[0].argsort(stable=True)


def _distinct(x: torch.Tensor) -> Tensors:
    if not x.shape[0]:
        return _runs(x)
    order = _lexicographic_order(x)
    values, run, counts = _runs(x.index_select(0, order))
    return values, run.scatter(0, order, run), counts


def _of_elements(find: Any, x: torch.Tensor, return_inverse: bool, return_counts: bool) -> Tensors:
    values, inverse, counts = find(x.reshape(-1))
    return (
        values,
        inverse.reshape(x.shape) if return_inverse else inverse.new_zeros(0),
        counts if return_counts else counts.new_zeros(0),
    )


def _of_slices(find: Any, x: torch.Tensor, dim: int) -> Tensors:
    if not x.numel() and (x.size(dim) or x.shape.count(0) > 1):
        raise RuntimeError(
            "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied"
        )
    x.size(dim)  # Raises for a 0-d tensor, which `movedim` would accept.
    values, inverse, counts = find(x.movedim(dim, 0))
    return values.movedim(0, dim).contiguous(), inverse, counts


@decomposition(aten._unique2.default)
def unique(x: torch.Tensor, sorted: bool, return_inverse: bool, return_counts: bool) -> Tensors:
    return _of_elements(_distinct, x, return_inverse or return_counts, return_counts)


@decomposition(aten._unique.default)
def unique_without_counts(x: torch.Tensor, sorted: bool, return_inverse: bool) -> Tensors:
    return _of_elements(_distinct, x, return_inverse, False)[:2]


@decomposition(aten.unique_dim.default)
def unique_slices(x: torch.Tensor, dim: int, *_: bool) -> Tensors:
    return _of_slices(_distinct, x, dim)


@decomposition(aten.unique_dim_consecutive.default)
def consecutive_slices(x: torch.Tensor, dim: int, *_: bool) -> Tensors:
    return _of_slices(_runs, x, dim)


@decomposition(aten.unique_consecutive.default)
def unique_consecutive(
    x: torch.Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> Tensors:
    if dim is None or (dim == 0 and x.ndim == 1):
        return _of_elements(_runs, x, return_inverse, return_counts)
    return _of_slices(_runs, x, dim)
