"""Error, gamma and zeta functions, and the logarithms of probability theory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from flaxbridge.ops.elementwise import Out, pointwise, promote, with_tangents, zero_where
from flaxbridge.ops.table import aten, lowering

pointwise(lax.erf, aten.erf.default)
pointwise(lax.erfc, aten.erfc.default)
pointwise(lax.erf_inv, aten.erfinv.default)


def _scaled_erfc(x: jax.Array) -> jax.Array:
    # Past 8, erfc nears float32's underflow, and Laplace's continued fraction has converged.
    fraction = x
    for k in range(12, 0, -1):
        fraction = x + (k / 2) / fraction
    return jnp.where(x > 8, 1 / (math.sqrt(math.pi) * fraction), jnp.exp(x * x) * lax.erfc(x))


def _log_normal_cdf(x: jax.Array) -> jax.Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(_erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


_erfcx = with_tangents(_scaled_erfc, lambda t, y, x: t * (2 * x * y - 2 / math.sqrt(math.pi)))
_log_ndtr = with_tangents(
    _log_normal_cdf, lambda t, y, x: t * (jnp.exp(-y - x * x / 2) / math.sqrt(2 * math.pi))
)
_ndtri = with_tangents(
    lambda p: jnp.where((p < 0) | (p > 1), jnp.nan, special.ndtri(p)),
    lambda t, y, _: t * (math.sqrt(2 * math.pi) * jnp.exp(y * y / 2)),
)

pointwise(_erfcx, aten.special_erfcx.default)
pointwise(_log_ndtr, aten.special_log_ndtr.default)
pointwise(_ndtri, aten.special_ndtri.default)

# Gamma and zeta


def _polygamma_value(n: int, x: jax.Array) -> jax.Array:
    if n == 0:
        return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))
    if n == 1:
        tail = _hurwitz(jnp.full_like(x, 2), jnp.where(x < 0.5, 1 - x, x))
        return jnp.where(x < 0.5, (math.pi / jnp.sin(math.pi * (x - jnp.round(x)))) ** 2 - tail, tail)
    return (
        (-1) ** (n + 1)
        * jnp.exp(jnp.asarray(math.lgamma(n + 1), x.dtype))
        * _hurwitz(jnp.full_like(x, n + 1), x)
    )


def _polygamma(n: int, x: jax.Array) -> jax.Array:
    return with_tangents(lambda x: _polygamma_value(n, x), lambda t, _, x: t * _polygamma(n + 1, x))(x)


@lowering(aten.polygamma.default)
def polygamma(n: int, x: jax.Array, *, out: Out) -> jax.Array:
    return _polygamma(n, *promote(out.dtype, x))


def _hurwitz(s: jax.Array, q: jax.Array) -> jax.Array:
    """The sum of `(q + k) ** -s` over k = 0, 1, ..."""
    s, q = jnp.broadcast_arrays(s, q)
    # XLA's expansion holds for positive `q` only. Left of that, take off the terms that a shift would add.
    shift = jnp.where(q < 0, jnp.ceil(-q), 0)
    start = q + shift
    left = lax.zeta(s, 1 - start) - lax.zeta(s, 1 - q)
    shifted = lax.zeta(s, start) + jnp.where(s % 2 == 0, left, -left)
    return jnp.where((q < 0) & (start != 0) & (s == jnp.floor(s)) & (s > 1), shifted, lax.zeta(s, q))


def _no_exponent_tangent(*_: jax.Array) -> jax.Array:
    raise NotImplementedError("The derivative of zeta in its first argument is not implemented. Detach it.")


_zeta = with_tangents(_hurwitz, _no_exponent_tangent, lambda t, _, s, q: t * (-s * _zeta(s + 1, q)))

pointwise(_zeta, aten.special_zeta)
pointwise(with_tangents(lax.lgamma, lambda t, _, x: t * _polygamma(0, x)), aten.lgamma.default)
pointwise(lambda x: _polygamma(0, x), aten.digamma.default)
pointwise(special.gammainc, aten.igamma.default)
pointwise(special.gammaincc, aten.igammac.default)

# Logarithms


def _times_logarithm(log: Callable[[jax.Array], jax.Array], pole: int) -> Any:
    """`x * log(y)`, and zero where `x` is, for a logarithm that is infinite at `pole`."""
    return with_tangents(
        lambda x, y: zero_where((x == 0) & ~jnp.isnan(y), x * log(y)),
        lambda t, _, x, y: t * log(jnp.where((x == 0) & (y <= pole), pole + 1, y)),
        lambda t, _, x, y: t * (x / (y - pole)),
    )


pointwise(_times_logarithm(jnp.log, 0), aten.xlogy)
pointwise(_times_logarithm(jnp.log1p, -1), aten.special_xlog1py)


@lowering(aten.logit_backward.default)
def logit_backward(grad: jax.Array, x: jax.Array, eps: float | None, *, out: Out) -> jax.Array:
    grad, x = promote(out.dtype, grad, x)
    if eps is None or eps < 0:
        return grad * jnp.where((x < 0) | (x > 1), jnp.nan, 1 / (x * (1 - x)))
    outside = (x < eps) | (x > 1 - jnp.asarray(eps, x.dtype))
    return zero_where(outside, grad / jnp.where(outside, 1, x * (1 - x)))


@lowering(aten.logit.default)
def logit(x: jax.Array, eps: float | None, *, out: Out) -> jax.Array:
    def value(x: jax.Array) -> jax.Array:
        if eps is not None and eps >= 0:
            x = jnp.where(x < eps, eps, jnp.minimum(x, 1 - jnp.asarray(eps, x.dtype)))
        return jnp.log(x / (1 - x))

    (x,) = promote(out.dtype, x)
    return with_tangents(value, lambda t, _, x: logit_backward(t, x, eps, out=Out(x.shape, x.dtype)))(x)


_entropy = with_tangents(
    lambda x: jnp.where(x < 0, -jnp.inf, zero_where(x == 0, -x * jnp.log(x))),
    lambda t, _, x: t * -(1 + jnp.log(x)),
)
pointwise(_entropy, aten.special_entr.default)
