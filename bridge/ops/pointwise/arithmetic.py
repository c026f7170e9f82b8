"""Sums, products, quotients and powers of two or three tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxbridge.base.compat import jax_core
from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.pointwise.elementwise import (
    Number,
    Operand,
    Out,
    divide_or_zero,
    factor,
    is_inexact,
    pointwise,
    promote,
    with_tangents,
    zero_where,
)
from flaxbridge.ops.promotion import result_type
from flaxbridge.ops.shape.positions import broadcast
from flaxbridge.ops.table import aten, lowering


def _are_alike(a: Any, b: Any) -> bool:
    """Whether one operation on half types can skip float32: it rounds once, and its gradient sums nothing."""
    return (
        not isinstance(a, Number) and not isinstance(b, Number) and (a.shape, a.dtype) == (b.shape, b.dtype)
    )


def _terms(a: Any, b: Any, alpha: Number, dtype: Any) -> tuple[jax.Array, jax.Array]:
    if alpha == 1 and _are_alike(a, b):
        return a, b
    a, b, scale = promote(dtype, a, b, alpha)
    return a, b if alpha == 1 else b * scale


@lowering(aten.add.Tensor, aten.add.Scalar)
def add(a: Operand, b: Operand, alpha: Number = 1, *, out: Out) -> jax.Array:
    return jnp.add(*_terms(a, b, alpha, out.dtype))


@lowering(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Operand, b: Operand, alpha: Number = 1, *, out: Out) -> jax.Array:
    if any(jnp.result_type(x) == jnp.bool_ for x in (a, b)):
        raise NotImplementedError(  # Older releases of torch raise its base class, RuntimeError.
            "Subtraction, the `-` operator, with a bool tensor is not supported. "
            "To invert a mask, use the `~` operator; to compare two, use `^`."
        )
    return jnp.subtract(*_terms(a, b, alpha, out.dtype))


@lowering(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(a: Operand, b: Operand, alpha: Number = 1, *, out: Out) -> jax.Array:
    return sub(b, a, alpha, out=out)


@lowering(aten.mul.Tensor, aten.mul.Scalar)
def mul(a: Operand, b: Operand, *, out: Out) -> jax.Array:
    return jnp.multiply(a, b) if _are_alike(a, b) else factor(a, out.dtype) * factor(b, out.dtype)


@lowering(aten.addcmul.default)
def addcmul(x: jax.Array, a: jax.Array, b: jax.Array, *, value: Number, out: Out) -> jax.Array:
    x, a, b = promote(out.dtype, x, a, b)
    return x + factor(value, out.dtype) * a * b


@lowering(aten.addcdiv.default)
def addcdiv(x: jax.Array, a: jax.Array, b: jax.Array, *, value: Number, out: Out) -> jax.Array:
    if not is_inexact(a) and not is_inexact(b):
        raise RuntimeError("Integer division with addcdiv is no longer supported. Convert a tensor to float.")
    x, a, b = promote(out.dtype, x, a, b)
    return x + factor(value, out.dtype) * a / b


@lowering(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(start: jax.Array, end: jax.Array, weight: Operand, *, out: Out) -> jax.Array:
    start, end = promote(out.dtype, start, end)
    weight = factor(weight, out.dtype)
    # Stepping from the nearer end makes the weights 0 and 1 exact.
    near_start = jnp.abs(weight) < 0.5
    return jnp.where(near_start, start, end) + jnp.where(near_start, weight, weight - 1) * (end - start)


# Division


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two float32 arrays of 12 significant bits each that add up to `x`."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.int32)
    high = lax.bitcast_convert_type(bits & -(1 << 12), jnp.float32)
    return high, x - high


def _rounded_quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    # XLA multiplies by the reciprocal of a constant or broadcast divisor, so that 41 / 41 falls short of 1
    # and truncates to 0. A divisor that depends on `a` is left alone.
    if jnp.iscomplexobj(a):
        return a / b
    quotient = a / jnp.where(jnp.isnan(a), a, b)
    if quotient.dtype != jnp.float32 or jax_core.default_platform() == "cpu":
        return quotient
    # On accelerators XLA's float32 quotient is up to two units off in the last place. One Newton step mends it.
    # The halves multiply without rounding, so the remainder is exact.
    (q_high, q_low), (b_high, b_low) = _halves(quotient), _halves(b)
    correction = (a - q_high * b_high - q_high * b_low - q_low * b_high - q_low * b_low) / b
    return jnp.where(jnp.isfinite(correction) & (correction != 0), quotient + correction, quotient)


# XLA would merge two quotients into one, whose divisor is zero if each had only an epsilon.
divide = with_tangents(
    _rounded_quotient, lambda t, _, a, b: t * (1 / b), lambda t, q, a, b: -t * (q * (1 / b))
)


def _check_divisor(a: Operand, b: Operand, *, rounding_mode: str | None = "floor") -> Checks:
    if (
        rounding_mode is not None
        and not jnp.issubdtype(result_type(a, b), jnp.inexact)
        and 0 not in jnp.shape(a)
    ):
        yield Check(b == 0, "ZeroDivisionError")


@lowering(aten.div.Tensor, aten.div.Scalar)
def true_divide(a: Operand, b: Operand, *, out: Out) -> jax.Array:
    return divide(factor(a, out.dtype), factor(b, out.dtype))


@lowering(aten.floor_divide.default, aten.floor_divide.Scalar, check=_check_divisor)
def floor_divide(a: Operand, b: Operand, *, out: Out) -> jax.Array:
    a, b = lax.stop_gradient((factor(a, out.dtype), factor(b, out.dtype)))
    floored = jnp.floor_divide(a, b)
    if not is_inexact(a):
        return floored
    return jnp.where(b == 0, a / b, jnp.where(floored == 0, jnp.copysign(0, a / b), floored))


@lowering(aten.div.Tensor_mode, aten.div.Scalar_mode, check=_check_divisor)
def div(a: Operand, b: Operand, *, rounding_mode: str | None, out: Out) -> jax.Array:
    if rounding_mode is None:
        return true_divide(a, b, out=out)
    if rounding_mode == "floor":
        return floor_divide(a, b, out=out)
    a, b = lax.stop_gradient((factor(a, out.dtype), factor(b, out.dtype)))
    return jnp.trunc(divide(a, b)) if is_inexact(a) else lax.div(*jnp.broadcast_arrays(a, b))


def _left_over(fn: Callable[..., jax.Array], quotient: Callable[..., jax.Array]) -> Any:
    """JAX's derivative takes a quotient that XLA may round below a whole number."""
    return with_tangents(fn, lambda t, *_: t, lambda t, _, a, b: -t * lax.stop_gradient(quotient(a, b)))


pointwise(_left_over(jnp.fmod, lambda a, b: jnp.trunc(divide(a, b))), aten.fmod, check=_check_divisor)
pointwise(_left_over(jnp.remainder, jnp.floor_divide), aten.remainder, check=_check_divisor)
pointwise(jnp.gcd, aten.gcd)


def _lcm(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.abs(a // jnp.maximum(jnp.gcd(a, b), 1) * b)


pointwise(_lcm, aten.lcm)


# Powers


def _integer_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """Squares and multiplies over every bit of the exponent, of which `jnp.power` reads only six."""
    base, exponent = jnp.broadcast_arrays(base, exponent)

    def step(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    result = lax.fori_loop(0, 8 * base.dtype.itemsize, step, (jnp.ones_like(base), base, exponent))[0]
    return zero_where((exponent < 0) & (jnp.abs(base) != 1), result)


def _power_base_tangent(t: jax.Array, _: jax.Array, base: jax.Array, exponent: jax.Array) -> jax.Array:
    return t * (exponent * _power(jnp.where((exponent == 0) & (base == 0), 1, base), exponent - 1))


def _power_exponent_tangent(
    t: jax.Array, result: jax.Array, base: jax.Array, exponent: jax.Array
) -> jax.Array:
    flat = (base == 0) & (exponent.real >= 0) & (exponent.imag == 0)
    return t * (result * jnp.log(jnp.where(flat, 1, base)))


def _power_value(base: jax.Array, exponent: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(base):
        return jnp.power(base, exponent)
    # XLA raises the modulus on its own, which overflows where the result does not.
    return jnp.where(base == 0, jnp.power(base, exponent), jnp.exp(exponent * jnp.log(base)))


_power = with_tangents(_power_value, _power_base_tangent, _power_exponent_tangent)


@lowering(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Operand, exponent: Operand, *, out: Out) -> jax.Array:
    return (_power if is_inexact(out) else _integer_power)(*promote(out.dtype, base, exponent))


@lowering(aten.pow.Tensor_Scalar)
def power_of_number(x: jax.Array, exponent: Number, *, out: Out) -> jax.Array:
    (x,) = promote(out.dtype, x)
    if exponent == 0:
        return jnp.ones_like(x)
    if exponent == 1:
        return x
    if not is_inexact(x):
        if exponent.real < 0:
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        return lax.integer_pow(x, int(exponent.real))
    if exponent in (2, 3, -1, -2):
        return lax.integer_pow(x, int(exponent.real))
    if exponent in (0.5, -0.5):
        return jnp.sqrt(x) if exponent == 0.5 else lax.rsqrt(x)
    return power(x, exponent, out=out)


def _ldexp(x: jax.Array, exponent: jax.Array) -> jax.Array:
    return x * _power(jnp.full((), 2, x.dtype), exponent)


@lowering(aten.ldexp.Tensor)
def ldexp(x: jax.Array, exponent: jax.Array, *, out: Out) -> jax.Array:
    if is_inexact(exponent):
        return _ldexp(*promote(out.dtype, x, exponent))
    # In two steps, since the power of two may overflow where the result does not.
    (x,) = promote(out.dtype, x)
    half = exponent.astype(x.dtype).real // 2
    return _ldexp(_ldexp(x, half.astype(x.dtype)), exponent.astype(x.dtype) - half)


# Other functions of two tensors


def _log_add_exp(a: jax.Array, b: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(a):
        return jnp.logaddexp(a, b)
    # Torch stays on the larger operand's branch of the logarithm, where JAX wraps the angle.
    low, high = jnp.where(a.real < b.real, a, b), jnp.where(a.real < b.real, b, a)
    return jnp.where(jnp.isinf(high.real), high, high + jnp.log1p(jnp.exp(low - high)))


log_add_exp = with_tangents(
    _log_add_exp, lambda t, _, a, b: t * lax.logistic(a - b), lambda t, _, a, b: t * lax.logistic(b - a)
)
_log_add_exp2 = with_tangents(
    jnp.logaddexp2,
    lambda t, _, a, b: t * lax.logistic((a - b) * math.log(2)),
    lambda t, _, a, b: t * lax.logistic((b - a) * math.log(2)),
)
atan2 = with_tangents(
    jnp.arctan2,
    lambda t, _, y, x: t * divide_or_zero(x, x * x + y * y),
    lambda t, _, y, x: -t * divide_or_zero(y, x * x + y * y),
)
_hypot = with_tangents(jnp.hypot, lambda t, r, a, b: t * (a / r), lambda t, r, a, b: t * (b / r))
_copysign = with_tangents(jnp.copysign, lambda t, r, a, b: t * divide_or_zero(r, a), None)

pointwise(log_add_exp, aten.logaddexp)
pointwise(_log_add_exp2, aten.logaddexp2)
pointwise(atan2, aten.atan2)
pointwise(_hypot, aten.hypot)
pointwise(_copysign, aten.copysign)


@lowering(aten.nextafter)
def nextafter(a: jax.Array, b: jax.Array, *, out: Out) -> jax.Array:
    step = with_tangents(jnp.nextafter, lambda t, _, a, b: zero_where(a == b, t), None)
    return step(broadcast(a.astype(out.dtype), out.shape), b.astype(out.dtype))


@lowering(aten.complex)
def complex_(real: jax.Array, imag: jax.Array) -> jax.Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@lowering(aten.polar)
def polar(radius: jax.Array, angle: jax.Array) -> jax.Array:
    return lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle))
