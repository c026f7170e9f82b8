"""Reductions over segments of unequal lengths."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.pointwise.elementwise import with_tangent_of
from flaxbridge.ops.promotion import cast, widen
from flaxbridge.ops.shape import positions as at
from flaxbridge.ops.table import aten, lowering

# For each name: the scatter that serves it, and the value of an empty segment.
_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "amax": ("amax", -math.inf),
    "min": ("amin", math.inf),
    "amin": ("amin", math.inf),
}


def _check_lengths(
    data: jax.Array, reduce: str, *, lengths: Any, axis: int, unsafe: bool, **_: Any
) -> Checks:
    if lengths is not None and not unsafe:
        yield Check(lengths < 0, "lengths contains negative value!")
        message = "segment_reduce(): Expected all rows of lengths along axis to sum to data.size(axis)"
        yield Check(lengths.sum(-1) != data.shape[axis], message)


def _with_gradient_of_extremes(extremes: jax.Array, places: Any, values: jax.Array) -> jax.Array:
    """In torch, tied values share a positive gradient, and each of them gets a negative one whole."""
    chosen, zeros = (values == extremes[places]) | jnp.isnan(values), jnp.zeros_like(extremes)
    ties = jnp.maximum(at.write(zeros, places, chosen.astype(zeros.dtype), "sum"), 1)
    mean = at.write(zeros, places, jnp.where(chosen, values, 0), "sum") / ties
    # An identity with a transpose of our choice. Unlike `custom_vjp`, it keeps forward mode.
    mean = lax.custom_linear_solve(
        lambda x: x, mean, lambda _, x: x, lambda _, grad: jnp.where(grad > 0, grad, grad * ties)
    )
    return with_tangent_of(mean, extremes)


@lowering(aten.segment_reduce.default, check=_check_lengths)
def segment_reduce(
    data: jax.Array, reduce: str, *, lengths: Any, offsets: Any, axis: int, initial: Any, **_: Any
) -> jax.Array:
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}")
    method, identity = _REDUCTIONS[reduce]
    if offsets is None:
        offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
    axis %= data.ndim
    rows, bounds = math.prod(data.shape[:axis]), offsets.shape[-1]
    values = widen(data).reshape(rows, *data.shape[axis:])
    # Segment 0 takes what lies before the first offset, and the last one what lies after the last.
    segments = jax.vmap(lambda row: jnp.searchsorted(row, jnp.arange(data.shape[axis]), side="right"))(
        offsets.reshape(rows, bounds)
    )
    start = cast(identity if initial is None else initial, values.dtype)
    start = jnp.broadcast_to(start, (rows, bounds + 1, *values.shape[2:]))
    places = jnp.arange(rows)[:, None], segments
    result = at.write(start, places, values, method)
    if method in ("amax", "amin"):
        result = _with_gradient_of_extremes(lax.stop_gradient(result), places, values)
    result = result[:, 1:-1]
    result = result.reshape(*data.shape[:axis], *result.shape[1:])
    if reduce != "mean":
        return result
    counts = jnp.expand_dims(jnp.diff(offsets), range(axis + 1, data.ndim))
    return at.nan_unless((counts > 0) | (initial is not None), result / jnp.maximum(counts, 1))


@lowering(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    grad: jax.Array, output: jax.Array, data: jax.Array, reduce: str, **options: Any
) -> jax.Array:
    return jax.vjp(lambda x: segment_reduce(x, reduce, **options), widen(data))[1](widen(grad))[0]
