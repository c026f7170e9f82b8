"""Elementwise choices between values: `where`, `masked_fill`, minima, maxima and clamps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxbridge.base.compat import torch_ops
from flaxbridge.ops.pointwise.elementwise import (
    Operand,
    Out,
    cast_checked,
    check_fill_value,
    kept_nonzero,
    pointwise,
    with_tangents,
    zero_where,
)
from flaxbridge.ops.promotion import cast, widen
from flaxbridge.ops.shape.positions import broadcast
from flaxbridge.ops.table import aten, lowering

Function = Callable[..., jax.Array]


def _select(condition: jax.Array, a: jax.Array, b: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.where(condition, broadcast(a, shape), broadcast(b, shape))


@lowering(aten.where.self)
def where(condition: jax.Array, a: Operand, b: Operand, *, out: Out) -> jax.Array:
    return _select(condition, cast(a, out.dtype), cast(b, out.dtype), out.shape)


@lowering(aten.masked_fill.Scalar)
@lowering(aten.masked_fill.Tensor, check=check_fill_value)
def masked_fill(x: jax.Array, mask: jax.Array, value: Operand, *, out: Out) -> jax.Array:
    if mask.dtype != jnp.bool_:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got mask with dtype {mask.dtype}")
    return _select(mask, cast_checked(value, x.dtype), x, out.shape)


# Torch 2.14 changed who gets the gradient of a tie. Before it, the input of a clamp and the first operand of
# `fmax` got it all. Since then two tensors share it, and an input on a bound that is a number gets none.
_TIES_ARE_SHARED = torch_ops.is_at_least(2, 14)


def _by_shares(fn: Function, *shares: Function) -> Any:
    """`fn`, where each `share(*operands)` is the derivative in one operand. A share of zero stops even a NaN."""

    def rule(share: Function) -> Function:
        return lambda t, _, *operands: zero_where(share(*operands) == 0, t * share(*operands))

    return with_tangents(fn, *map(rule, shares))


def _unless(loses: jax.Array, ties: jax.Array) -> jax.Array:
    return jnp.where(loses, 0, jnp.where(ties, 0.5, 1))


def _extremum(fn: Function, loses: Function) -> Any:
    return _by_shares(
        fn, lambda a, b: _unless(loses(a, b), a == b), lambda a, b: _unless(loses(b, a), a == b)
    )


def _skipping_nan(wins: Function) -> Any:
    def is_chosen(a: jax.Array, b: jax.Array) -> jax.Array:
        return wins(a, b) | jnp.isnan(b)

    def share(a: jax.Array, b: jax.Array) -> jax.Array:
        return _unless(~is_chosen(a, b), (a == b) & _TIES_ARE_SHARED)

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(is_chosen(a, b), a, b)

    if _TIES_ARE_SHARED and not torch_ops.is_at_least(2, 15):
        # In that one release, a NaN gives the whole gradient to both operands.
        return _extremum(choose, lambda a, b: wins(b, a) & (a != b))
    return _by_shares(choose, share, lambda a, b: 1 - share(a, b))


_maximum, _minimum = _extremum(jnp.maximum, jnp.less), _extremum(jnp.minimum, jnp.greater)
pointwise(_maximum, aten.maximum)
pointwise(_minimum, aten.minimum)
pointwise(_skipping_nan(jnp.greater_equal), aten.fmax)
pointwise(_skipping_nan(jnp.less_equal), aten.fmin)
pointwise(lambda x, at_zero: jnp.where(x == 0, at_zero, (x > 0).astype(x.dtype)), aten.heaviside)

# Each has three clamps: to a lower bound, to an upper one, and to both.
_TIES_TO_THE_INPUT = (
    _by_shares(jnp.maximum, jnp.greater_equal, jnp.less),
    _by_shares(jnp.minimum, jnp.less_equal, jnp.greater),
    _by_shares(
        jnp.clip,
        lambda x, low, top: (x >= low) & (x <= top),
        lambda x, low, top: (x < low) & (low < top),
        lambda x, low, top: (x > top) | (top < low),
    ),
)
_TIES_TO_THE_BOUND = (
    _by_shares(jnp.maximum, jnp.greater, jnp.less_equal),
    _by_shares(jnp.minimum, jnp.less, jnp.greater_equal),
    _by_shares(
        jnp.clip,
        lambda x, low, top: (x > low) & (x < top),
        lambda x, low, top: (x <= low) & (low < top),
        lambda x, low, top: (x >= top) | (top < low),
    ),
)
_TIES_TO_BOTH = (
    _maximum,
    _minimum,
    _by_shares(
        jnp.clip,
        lambda x, low, top: _unless((x < low) | (x > top), ((x == low) | (x == top)) & (low < top)),
        lambda x, low, top: ((x < low) & (low <= top)) + 0.5 * ((x == low) & (low < top)),
        lambda x, low, top: (((x > top) & (low <= top)) | (top < low)) + 0.5 * ((x == top) & (low < top)),
    ),
)


@lowering(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: jax.Array, low: Operand | None, top: Operand | None, *, out: Out) -> jax.Array:
    if jnp.iscomplexobj(out):
        raise NotImplementedError("clamp is not supported for complex types")
    given = [bound for bound in (low, top) if bound is not None]
    since = _TIES_TO_BOTH if isinstance(given[0], jax.Array) else _TIES_TO_THE_BOUND
    at_least, at_most, within = since if _TIES_ARE_SHARED else _TIES_TO_THE_INPUT
    limit = at_most if low is None else at_least if top is None else within
    bounds = (widen(cast_checked(kept_nonzero(bound, out.dtype), out.dtype)) for bound in given)
    return limit(widen(cast(x, out.dtype)), *bounds)


@lowering(aten.clamp_min)
def clamp_min(x: jax.Array, low: Operand, *, out: Out) -> jax.Array:
    return clamp(x, low, None, out=out)


@lowering(aten.clamp_max)
def clamp_max(x: jax.Array, top: Operand, *, out: Out) -> jax.Array:
    return clamp(x, None, top, out=out)
