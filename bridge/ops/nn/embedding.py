"""Embedding look-ups and embedding bags."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.ops.pointwise.elementwise import with_tangent_of
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.shape.positions import bounded, read
from flaxbridge.ops.table import aten, lowering

_SUM, _MEAN, _MAX = range(3)


def _check_indices(weight: Array, indices: Array, *_: Any, wrap: bool = False) -> Checks:
    count = weight.shape[0]
    message = f"index out of range in self: {{}} in an embedding of {count} rows"
    yield Check(outside(indices, -count if wrap else 0, count), message, (indices,), IndexError)


def _rows(weight: Array, indices: Array) -> Array:
    return read(weight, (bounded(indices, weight.shape[0]),))


def _rows_that_learn(weight: Array, indices: Array, padding_idx: int, by_frequency: bool) -> Array:
    """The linear map whose transpose is an embedding's gradient. It sums half types in float32."""
    rows = widen(weight).at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    if by_frequency:
        counts = jnp.zeros(weight.shape[0], jnp.int32).at[indices].add(1)
        rows = rows / counts[indices][..., None].astype(rows.dtype)
    return rows if padding_idx < 0 else jnp.where((indices == padding_idx)[..., None], 0, rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _look_up(weight: Array, indices: Array, padding_idx: int, by_frequency: bool) -> Array:
    return _rows(weight, indices)


@_look_up.defjvp
def _look_up_jvp(padding_idx: int, by_frequency: bool, primals: Any, tangents: Any) -> Any:
    weight, indices = primals
    tangent = _rows_that_learn(tangents[0], indices, padding_idx, by_frequency).astype(weight.dtype)
    return _look_up(weight, indices, padding_idx, by_frequency), tangent


def _embedding_meta(weight: torch.Tensor, indices: torch.Tensor, *_: Any) -> torch.Tensor:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            "Expected tensor for argument #1 'indices' to have one of the following scalar types: "
            f"Long, Int; but got {indices.dtype} instead"
        )
    return weight.new_empty((*indices.shape, weight.shape[1]))


@lowering(aten.embedding, check=_check_indices, meta=_embedding_meta)
def embedding(weight: Array, indices: Array, padding_idx: int, by_frequency: bool, sparse: bool) -> Array:
    if not jnp.issubdtype(weight.dtype, jnp.inexact):
        return _rows(weight, indices)
    return _look_up(weight, indices, padding_idx, by_frequency)


@lowering(
    aten.embedding_dense_backward,
    meta=lambda grad, indices, count, *_: grad.new_empty((count, grad.shape[-1])),
)
def embedding_backward(
    grad: Array, indices: Array, count: int, padding_idx: int, by_frequency: bool
) -> Array:
    grad = widen(grad).reshape(*indices.shape, grad.shape[-1])
    table = jnp.zeros((count, grad.shape[-1]), grad.dtype)
    return jax.vjp(lambda w: _rows_that_learn(w, indices, padding_idx, by_frequency), table)[1](grad)[0]


@lowering(
    aten.embedding_renorm,
    check=functools.partial(_check_indices, wrap=True),
    meta=lambda weight, *_: torch.empty_like(weight),
)
def embedding_renorm(weight: Array, indices: Array, max_norm: float, norm_type: float) -> Array:
    # Torch rescales outside autograd, so the gradient passes through the change untouched.
    rows = lax.stop_gradient(widen(weight[indices.ravel()]))
    norms = jnp.linalg.norm(rows, norm_type, axis=1, keepdims=True)
    rows = jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return with_tangent_of(
        weight, lax.stop_gradient(weight).at[indices.ravel()].set(rows.astype(weight.dtype))
    )


def _check_bags(weight: Array, indices: Array, offsets: Array, *_: Any) -> Checks:
    first = offsets[:1]
    yield Check(first != 0, "offsets[0] has to be 0, i.e., the first sequence starts at 0, got {}", (first,))
    yield Check(
        offsets[-1:] > indices.size, f"offsets[-1] can not be greater than input's length {indices.size}"
    )
    yield Check(offsets[1:] < offsets[:-1], "offsets must not decrease")
    message = f"embedding_bag: Expected idx >= 0 && idx < num_embeddings ({weight.shape[0]}) but found idx"
    yield Check(outside(indices, 0, weight.shape[0]), message + " to be {}", (indices,))


def _bag_meta(weight: Any, indices: Any, offsets: Any, *options: Any) -> Any:
    sample_weights = options[3]
    if weight.ndim != 2 or indices.ndim != 1 or offsets.ndim != 1:
        raise RuntimeError("embedding_bag expects a 2D weight, and 1D indices and offsets")
    if sample_weights is not None and sample_weights.dtype != weight.dtype:
        raise RuntimeError(f"Expected per_sample_weights of dtype {weight.dtype}, got {sample_weights.dtype}")
    y, bags, _, winners = aten._embedding_bag(weight, indices, offsets, *options)
    return y, bags, bags.new_empty(y.shape[0]), winners


@lowering(aten._embedding_bag, aten._embedding_bag_forward_only, check=_check_bags, meta=_bag_meta)
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int,
    *,
    out: Any,
) -> tuple[Array, ...]:
    """Gives the bags, each entry's bag, the bags' sizes and, for the maximum, the rows that won."""
    if 0 in (indices.shape[0], out[0].shape[0]):
        return tuple(jnp.zeros(result.shape, result.dtype) for result in out)
    count, length = out[0].shape[0], indices.shape[0]
    bags = jnp.zeros(length, jnp.int32).at[offsets].add(1, mode="drop").cumsum() - 1
    # Segment reductions drop what falls in the bag past the last.
    kept = jnp.where(indices == padding_idx, count, bags) if padding_idx >= 0 else bags
    sizes = jax.ops.segment_sum(jnp.ones_like(kept), kept, count)
    rows = widen(_look_up(weight, indices, padding_idx, by_frequency and mode != _MAX))
    if mode == _MAX:
        frozen = lax.stop_gradient(rows)
        is_best = (frozen == jax.ops.segment_max(frozen, kept, count)[bags]) | jnp.isnan(frozen)
        first = jax.ops.segment_min(jnp.where(is_best, jnp.arange(length)[:, None], length), kept, count)
        first, filled = jnp.minimum(first, length - 1), sizes[:, None] > 0
        return jnp.where(filled, jnp.take_along_axis(rows, first, 0), 0), bags, sizes, indices[first]
    if sample_weights is not None:
        rows = rows * widen(sample_weights)[:, None]
    total = jax.ops.segment_sum(rows, kept, count)
    if mode == _MEAN:
        total = total / jnp.maximum(sizes, 1)[:, None].astype(total.dtype)
    return total, bags, sizes, jnp.zeros(out[3].shape, jnp.int32)


def _of_each_entry(per_bag: Array, bags: Array) -> Array:
    if per_bag.shape[0] == 0:
        return jnp.zeros((*bags.shape, per_bag.shape[1]), per_bag.dtype)
    return per_bag.at[bags].get(mode="fill", fill_value=0)


def _bag_backward_meta(grad: Any, *args: Any) -> torch.Tensor:
    count, _, _, sparse = args[5:9]
    if sparse:
        raise NotImplementedError("JAX arrays can't hold a sparse gradient. Pass sparse=False.")
    return grad.new_empty((count, grad.shape[1]))


@lowering(aten._embedding_bag_backward, meta=_bag_backward_meta)
def embedding_bag_backward(
    grad: Array, indices: Array, offsets: Array, bags: Array, sizes: Array, winners: Array, *options: Any
) -> Array:
    count, by_frequency, mode, _, sample_weights, padding_idx = options
    grad = widen(grad)
    if mode == _MAX:
        table = jnp.zeros((count, grad.shape[1]), grad.dtype)
        return table.at[winners, jnp.arange(grad.shape[1])].add(jnp.where(sizes[:, None] > 0, grad, 0))
    if mode == _MEAN:
        grad = grad / jnp.maximum(sizes, 1)[:, None].astype(grad.dtype)
    rows = _of_each_entry(grad, bags)
    if sample_weights is not None:
        rows = rows * widen(sample_weights)[:, None]
    return embedding_backward(rows, indices, count, padding_idx, by_frequency)


@lowering(aten._embedding_bag_per_sample_weights_backward)
def sample_weights_backward(
    grad: Array, weight: Array, indices: Array, offsets: Array, bags: Array, mode: int, padding_idx: int
) -> Array:
    return (_of_each_entry(widen(grad), bags) * _rows_that_learn(weight, indices, padding_idx, False)).sum(1)
