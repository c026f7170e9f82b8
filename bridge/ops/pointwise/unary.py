"""Elementary functions of one tensor: signs, rounding, exponentials and trigonometry."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxbridge.base.compat import torch_ops
from flaxbridge.ops.pointwise.arithmetic import atan2, divide
from flaxbridge.ops.pointwise.elementwise import (
    Out,
    divide_or_zero,
    is_inexact,
    pointwise,
    with_slope_of_result,
    with_tangents,
)
from flaxbridge.ops.promotion import cast, widen
from flaxbridge.ops.table import aten, lowering


def _stepwise(fn: Any) -> Any:
    """Torch gives such a function a gradient of zeros, so a weight behind it decays. JAX would give none."""
    return with_tangents(fn, lambda t, *_: jnp.where(False, t, 0))


for _op, _fn in {
    aten.acos: jnp.arccos,
    aten.acosh: jnp.arccosh,
    aten.asin: jnp.arcsin,
    aten.asinh: jnp.arcsinh,
    aten.atan: jnp.arctan,
    aten.atanh: jnp.arctanh,
    aten.ceil: _stepwise(jnp.ceil),
    aten.cos: jnp.cos,
    aten.cosh: jnp.cosh,
    aten.deg2rad: jnp.deg2rad,
    aten.exp: jnp.exp,
    aten.floor: _stepwise(jnp.floor),
    aten.log: jnp.log,
    aten.log1p: jnp.log1p,
    aten.neg: jnp.negative,
    aten.rad2deg: jnp.rad2deg,
    aten.reciprocal: jnp.reciprocal,
    aten.round: _stepwise(jnp.round),
    aten.rsqrt: lax.rsqrt,
    aten.sin: jnp.sin,
    aten.sinh: jnp.sinh,
    aten.sqrt: jnp.sqrt,
    aten.tan: jnp.tan,
    aten.trunc: _stepwise(jnp.trunc),
    aten._conj_physical: jnp.conj,
}.items():
    pointwise(_fn, _op.default)

# `jnp.exp2` goes through `exp`, and misses the exact powers of two.
pointwise(lambda x: jnp.power(jnp.full((), 2, x.dtype), x), aten.exp2.default)
pointwise(lambda x: jnp.where(jnp.isinf(x), jnp.nan, jnp.sinc(x)), aten.sinc.default)
pointwise(lambda x: x - jnp.trunc(x), aten.frac.default)


@lowering(aten.expm1.default)
def expm1(x: jax.Array, *, out: Out) -> jax.Array:
    return with_slope_of_result(jnp.expm1, lambda y: y + 1, x, out.dtype)


def _logarithm(base: int) -> Any:
    def value(x: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(x):
            return lax.complex(jnp.log(x).real / math.log(base), jnp.log(x).imag / math.log(base))
        estimate = jnp.log(x) / math.log(base)
        # Exact at the powers of the base, where callers go on to take the floor or the ceiling.
        whole = jnp.round(estimate)
        return jnp.where(jnp.power(base, whole) == x, whole, estimate)

    return with_tangents(value, lambda t, _, x: t / (x * math.log(base)))


pointwise(_logarithm(2), aten.log2.default)
pointwise(_logarithm(10), aten.log10.default)


def _sign(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return divide_or_zero(x, magnitude(x))
    return x if x.dtype == jnp.bool_ else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


magnitude = with_tangents(jnp.abs, lambda t, _, x: (t * jnp.conj(_sign(x))).real)

pointwise(
    lambda x: (_sign if jnp.iscomplexobj(x) else _stepwise(_sign))(x), aten.sign.default, aten.sgn.default
)
lowering(aten.abs.default)(magnitude)


@lowering(aten.angle.default)
def angle(x: jax.Array, *, out: Out) -> jax.Array:
    if jnp.iscomplexobj(x):
        return atan2(x.imag, x.real)
    negative = jnp.signbit(x) if torch_ops.is_at_least(2, 16) else x < 0
    return jnp.where(jnp.isnan(x), jnp.nan, jnp.where(negative, cast(math.pi, out.dtype), 0))


@lowering(aten.round.decimals)
def round_decimals(x: jax.Array, *, decimals: int) -> jax.Array:
    if not is_inexact(x):
        if decimals:
            raise NotImplementedError("round with decimals is not implemented for integer tensors.")
        return x
    x = widen(x)
    scale = cast(10.0 ** abs(decimals), x.dtype)
    return divide(jnp.round(x * scale), scale) if decimals >= 0 else jnp.round(divide(x, scale)) * scale


@lowering(aten.frexp.Tensor)
def frexp(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = widen(x)
    mantissa = with_tangents(
        lambda x: jnp.frexp(x)[0], lambda t, m, x: t / 2.0 ** jnp.frexp(x)[1].astype(x.dtype)
    )
    return mantissa(x), jnp.frexp(x)[1]


@lowering(aten.nan_to_num.default)
def nan_to_num(x: jax.Array, nan: float | None, posinf: float | None, neginf: float | None) -> jax.Array:
    if jnp.iscomplexobj(x):
        return lax.complex(*(nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    if not is_inexact(x):
        return x
    largest = float(jnp.finfo(x.dtype).max)
    high = cast(largest if posinf is None else posinf, x.dtype)
    low = cast(-largest if neginf is None else neginf, x.dtype)
    return jnp.where(
        jnp.isfinite(x), x, jnp.where(jnp.isnan(x), cast(nan or 0.0, x.dtype), jnp.where(x > 0, high, low))
    )
