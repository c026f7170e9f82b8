"""Error, gamma and zeta functions, and the logarithms of probability theory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.scipy import special

from flaxbridge.ops.pointwise.elementwise import (
    Out,
    pointwise,
    polynomial,
    promote,
    with_tangents,
    zero_where,
)
from flaxbridge.ops.table import aten, decomposition, lowering

# XLA's may exceed 1, and `1 - erf(x)` must not be negative.
_erf = with_tangents(
    lambda x: jnp.clip(lax.erf(x), -1, 1), lambda t, _, x: t * (2 / math.sqrt(math.pi) * jnp.exp(-x * x))
)
pointwise(_erf, aten.erf.default)
pointwise(lax.erfc, aten.erfc.default)


def _inverse_erf(x: jax.Array) -> jax.Array:
    # XLA's estimate is some digits short near 1. One step of Newton's method restores them.
    size = jnp.abs(x)
    y = lax.erf_inv(size)
    error = jnp.where(size < 0.5, lax.erf(y) - size, (1 - size) - lax.erfc(y))
    return jnp.copysign(jnp.where(size < 1, y - _erfinv_tangent(error, y), y), x)


def _erfinv_tangent(t: jax.Array, y: jax.Array, *_: jax.Array) -> jax.Array:
    return t * (math.sqrt(math.pi) / 2 * jnp.exp(y * y))


pointwise(with_tangents(_inverse_erf, _erfinv_tangent), aten.erfinv.default)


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
        # Torch rounds the angle too, which decides the value near a pole and keeps it finite on one.
        return jnp.where(x < 0.5, (math.pi / jnp.sin(math.pi * x)) ** 2 - tail, tail)
    factorial = jnp.exp(jnp.asarray(math.lgamma(n + 1), x.dtype))
    return (-1) ** (n + 1) * factorial * _hurwitz(jnp.full_like(x, n + 1), x)


def _polygamma(n: int, x: jax.Array) -> jax.Array:
    return with_tangents(lambda x: _polygamma_value(n, x), lambda t, _, x: t * _polygamma(n + 1, x))(x)


@lowering(aten.polygamma.default)
def polygamma(n: int, x: jax.Array, *, out: Out) -> jax.Array:
    return _polygamma(n, *promote(out.dtype, x))


@decomposition(aten.polygamma_.default)
def polygamma_in_place(x: torch.Tensor, n: int) -> torch.Tensor:
    # Its arguments come in the other order, so it can't be derived from the functional form.
    return torch.polygamma(n, x, out=x)


def _hurwitz(s: jax.Array, q: jax.Array) -> jax.Array:
    """The sum of `(q + k) ** -s` over k = 0, 1, ..."""
    s, q = jnp.broadcast_arrays(s, q)
    # XLA's expansion holds for positive `q` only. Left of that, take off the terms that a shift would add.
    shift = jnp.where(q < 0, jnp.ceil(-q), 0)
    low, high, off_center = q + shift, jnp.ceil(q) - q, q + (shift - 0.5)
    near, far, sign = jnp.minimum(low, high), jnp.maximum(low, high), jnp.where(s % 2 == 0, 1, -1)
    # For an odd `s`, the terms of the two nearest poles cancel halfway between them.
    odd = jnp.sign(off_center) * jnp.expm1(s * jnp.log1p(-2 * jnp.abs(off_center) / far))
    poles = near**-s * jnp.where(sign > 0, 1 + (near / far) ** s, odd)
    shifted = poles + lax.zeta(s, 1 + low) + sign * (lax.zeta(s, 1 + high) - lax.zeta(s, 1 - q))
    value = jnp.where((q < 0) & (s == jnp.floor(s)), shifted, lax.zeta(s, q))
    return jnp.where(s < 1, jnp.nan, jnp.where((s == 1) | ((q <= 0) & (q == jnp.floor(q))), jnp.inf, value))


def _no_first_tangent(*_: jax.Array) -> jax.Array:
    raise NotImplementedError(
        "zeta, igamma and igammac have no derivative in their first argument. Detach it."
    )


_zeta: Any = with_tangents(_hurwitz, _no_first_tangent, lambda t, _, s, q: t * (-s * _zeta(s + 1, q)))

pointwise(_zeta, aten.special_zeta)
pointwise(with_tangents(lax.lgamma, lambda t, _, x: t * _polygamma(0, x)), aten.lgamma.default)
pointwise(lambda x: _polygamma(0, x), aten.digamma.default)


def _large_incomplete_gamma(a: jax.Array, x: jax.Array, sign: int) -> jax.Array:
    """The first two terms of Temme's uniform expansion (DLMF 8.12): Q for a `sign` of 1, and P for -1."""
    mu = (x - a) / a
    series = mu * mu * polynomial([(-1) ** k / k for k in range(2, 18)], mu)
    exponent = jnp.where(jnp.abs(mu) < 0.1, series, mu - jnp.log1p(mu))
    eta = jnp.sign(mu) * jnp.sqrt(2 * exponent)
    near = polynomial([-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600], eta)
    near += polynomial([-1 / 540, -1 / 288, 1 / 378], eta) / a
    far = 1 / mu - 1 / eta + (eta**-3 - mu**-3 - mu**-2 - 1 / (12 * mu)) / a
    rest = jnp.where(jnp.abs(eta) < 0.3, near, far) * jnp.exp(-a * exponent) / jnp.sqrt(2 * math.pi * a)
    return lax.erfc(sign * eta * jnp.sqrt(a / 2)) / 2 + sign * rest


def _incomplete_gamma(fn: Callable[..., jax.Array], sign: int) -> Any:
    def value(a: jax.Array, x: jax.Array) -> jax.Array:
        # XLA's series loses digits as `a` grows, and never ends once `a + 1` rounds to `a`.
        large = a > (50 if a.dtype == jnp.float32 else 1e4)
        result = jnp.where(large, _large_incomplete_gamma(a, x, sign), fn(jnp.where(large, 1, a), x))
        all_below, all_above = jnp.isinf(x) | ((a == 0) & (x > 0)), jnp.isinf(a) | (x == 0)
        result = jnp.where(all_below, sign < 0, jnp.where(all_above, sign > 0, result))
        return jnp.where((a < 0) | (x < 0) | ((a == x) & (all_below | all_above)), jnp.nan, result)

    def tangent(t: jax.Array, _: jax.Array, a: jax.Array, x: jax.Array) -> jax.Array:
        return t * (-sign * jnp.exp((a - 1) * jnp.log(x) - x - lax.lgamma(a)))

    return with_tangents(value, _no_first_tangent, tangent)


pointwise(_incomplete_gamma(special.gammainc, -1), aten.igamma.default)
pointwise(_incomplete_gamma(special.gammaincc, 1), aten.igammac.default)

# Logarithms


def _times_logarithm(log: Callable[[jax.Array], jax.Array], pole: int) -> Any:
    """`x * log(y)`, and zero where `x` is, for a logarithm that is infinite at `pole`."""
    return with_tangents(
        lambda x, y: zero_where((x == 0) & ~jnp.isnan(y), x * log(y)),
        lambda t, _, x, y: t * log(jnp.where((x == 0) & (y <= pole), pole + 1, y)),
        lambda t, _, x, y: t / (y - pole) * x,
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
