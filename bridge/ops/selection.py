"""Elementwise choices between values: `where`, `masked_fill`, minima, maxima and clamps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxbridge.ops.elementwise import (
    Operand,
    Out,
    cast_checked,
    pointwise,
    with_tangents,
    zero_where,
)
from flaxbridge.ops.promotion import cast, widen
from flaxbridge.ops.table import aten, lowering


def _select(condition: jax.Array, a: jax.Array, b: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # The gradient of a broadcast operand is a sum, which must not run in a half type.
    a, b = (x if x.shape == shape else jnp.broadcast_to(widen(x), shape).astype(x.dtype) for x in (a, b))
    return jnp.where(condition, a, b)


@lowering(aten.where.self)
def where(condition: jax.Array, a: Operand, b: Operand, *, out: Out) -> jax.Array:
    return _select(condition, cast(a, out.dtype), cast(b, out.dtype), out.shape)


@lowering(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: jax.Array, mask: jax.Array, value: Operand, *, out: Out) -> jax.Array:
    if mask.dtype != jnp.bool_:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got mask with dtype {mask.dtype}")
    return _select(mask, cast_checked(value, x.dtype), x, out.shape)


def _extremum(fn: Callable[..., jax.Array], loses: Callable[..., jax.Array]) -> Any:
    def share(t: jax.Array, own: jax.Array, other: jax.Array) -> jax.Array:
        return zero_where(loses(own, other), t * jnp.where(own == other, 0.5, 1))

    return with_tangents(fn, lambda t, _, a, b: share(t, a, b), lambda t, _, a, b: share(t, b, a))


pointwise(_extremum(jnp.maximum, jnp.less), aten.maximum)
pointwise(_extremum(jnp.minimum, jnp.greater), aten.minimum)
pointwise(lambda a, b: jnp.where((a >= b) | jnp.isnan(b), a, b), aten.fmax)
pointwise(lambda a, b: jnp.where((a <= b) | jnp.isnan(b), a, b), aten.fmin)
pointwise(lambda x, at_zero: jnp.where(x == 0, at_zero, (x > 0).astype(x.dtype)), aten.heaviside)

# On a bound, the whole gradient goes to the input.
_at_least = with_tangents(
    jnp.maximum, lambda t, _, x, low: jnp.where(x >= low, t, 0), lambda t, _, x, low: jnp.where(x < low, t, 0)
)
_at_most = with_tangents(
    jnp.minimum, lambda t, _, x, top: jnp.where(x <= top, t, 0), lambda t, _, x, top: jnp.where(x > top, t, 0)
)
_between = with_tangents(
    jnp.clip,
    lambda t, _, x, low, top: jnp.where((x >= low) & (x <= top), t, 0),
    lambda t, _, x, low, top: jnp.where((x < low) & (low < top), t, 0),
    lambda t, _, x, low, top: jnp.where((x > top) | (top < low), t, 0),
)


@lowering(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: jax.Array, low: Operand | None, top: Operand | None, *, out: Out) -> jax.Array:
    if jnp.iscomplexobj(out):
        raise NotImplementedError("clamp is not supported for complex types")
    bounds = [widen(cast_checked(bound, out.dtype)) for bound in (low, top) if bound is not None]
    limit = _at_most if low is None else _at_least if top is None else _between
    return limit(widen(cast(x, out.dtype)), *bounds)


@lowering(aten.clamp_min)
def clamp_min(x: jax.Array, low: Operand, *, out: Out) -> jax.Array:
    return clamp(x, low, None, out=out)


@lowering(aten.clamp_max)
def clamp_max(x: jax.Array, top: Operand, *, out: Out) -> jax.Array:
    return clamp(x, None, top, out=out)
