"""What the elementwise families share: operands in the dtype of the computation, and torch's derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from flaxbridge.base import dtypes
from flaxbridge.base.compat import jax_core
from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.promotion import cast, math_dtype, widen
from flaxbridge.ops.table import lowering

Number = bool | int | float | complex
Operand = jax.Array | Number
Out = jax.ShapeDtypeStruct

_OVERFLOW = "value cannot be converted to type {} without overflow"


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def cast_checked(x: Operand, dtype: Any) -> jax.Array:
    """`cast` for the arguments that torch refuses when they overflow, such as a fill value."""
    converted = cast(x, dtype)
    if isinstance(x, Number) and _overflows(x, np.dtype(dtype)):
        raise RuntimeError(_OVERFLOW.format(dtypes.torch_dtype(dtype)))
    return converted


def check_fill_value(x: jax.Array, *args: Any) -> Checks:
    """For an operator whose last argument is a 0-d tensor that torch reads as a number."""
    if args[-1].dtype not in (x.dtype, np.bool_):
        yield Check(_overflows(args[-1], x.dtype), _OVERFLOW.format(dtypes.torch_dtype(x.dtype)))


def _overflows(x: Any, dtype: np.dtype) -> Any:
    """For a number or an array."""
    if dtype == np.bool_ or jnp.issubdtype(dtype, jnp.complexfloating):
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        kind = int if isinstance(x, Number) else float  # The bounds may not fit in an array's own dtype.
        low, high = kind(np.iinfo(dtype).min or -np.iinfo(dtype).max), kind(np.iinfo(dtype).max)
        return (x.imag != 0) | (x.real < low) | (x.real > high) | (x.real != x.real)
    return (x.imag != 0) | ((abs(x.real) > float(jnp.finfo(dtype).max)) & (abs(x.real) < math.inf))


def kept_nonzero(x: Operand, dtype: Any) -> Operand:
    """On the CPU, XLA takes a subnormal number for zero. An epsilon that small becomes the least normal one."""
    if (
        type(x) is not float
        or not jnp.issubdtype(dtype, jnp.floating)
        or jax_core.default_platform() != "cpu"
    ):
        return x
    tiny, least = float(jnp.finfo(math_dtype(dtype)).tiny), float(jnp.finfo(dtype).smallest_subnormal)
    return math.copysign(tiny, x) if least / 2 < abs(x) < tiny else x


def promote(dtype: Any, *operands: Operand) -> list[jax.Array]:
    """The operands rounded to `dtype`, then widened to the dtype that torch computes in."""
    return [widen(cast(kept_nonzero(x, dtype), dtype)) for x in operands]


def factor(x: Operand, dtype: Any) -> jax.Array:
    """Like `promote`, but a number or 0-d array is not rounded to a half type on the way."""
    return widen(cast(x, dtype if jnp.ndim(x) else math_dtype(dtype)))


def pointwise(fn: Callable[..., jax.Array], *ops: Any, check: Callable[..., Checks] | None = None) -> None:
    """Lowers `ops` to `fn` of all their arguments, promoted to the result's dtype."""

    @lowering(*ops, check=check)
    def lowered(*operands: Operand, out: Out) -> jax.Array:
        return fn(*promote(out.dtype, *operands))


def at_full_precision(rule: Callable[..., Any]) -> Callable[..., Any]:
    """JAX runs a derivative's rule after the lowering's own setting has ended, when a GPU would multiply in TF32."""
    return jax.default_matmul_precision("highest")(rule)


def with_tangents(fn: Callable[..., jax.Array], *rules: Callable[..., jax.Array] | None) -> Any:
    """`fn` with a derivative of our choice: the sum of `rule(tangent, result, *args)`, one rule an argument.

    Unlike `custom_jvp.defjvps`, it skips the rule of a constant argument, which could add `0 * inf`.
    """
    wrapped = jax.custom_jvp(lambda *args: fn(*args))

    def jvp(args: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        result = wrapped(*args)
        total = jnp.zeros_like(result)
        for rule, tangent in zip(rules, tangents, strict=True):
            if rule is not None and not isinstance(tangent, SymbolicZero):
                total += cast(rule(tangent, result, *args), result.dtype)
        return result, total

    wrapped.defjvp(at_full_precision(jvp), symbolic_zeros=True)
    return lambda *args: wrapped(*args) if is_inexact(args[0]) else fn(*args)


def with_slope_of_result(fn: Callable[..., jax.Array], slope: Any, x: jax.Array, dtype: Any) -> jax.Array:
    """`fn(x)`, whose slope is taken from the rounded result, as in torch.

    Where a half type rounds the result to its limit, the gradient of `log(1 - y + eps)` is huge, and only a slope of
    exactly zero cancels it.
    """
    if math_dtype(dtype) == dtype:
        return fn(cast(x, dtype))

    def rounded(x: jax.Array) -> jax.Array:
        # On a GPU, XLA would skip a cast for some of the result's readers and not for others.
        return cast(jax.lax.reduce_precision(fn(widen(x)), 8, jnp.finfo(dtype).nmant), dtype)

    return with_tangents(rounded, lambda t, y, _: widen(t) * slope(widen(y)))(cast(x, dtype))


@jax.custom_jvp
def with_tangent_of(carrier: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, differentiated as if it were `carrier`."""
    return value


with_tangent_of.defjvp(lambda primals, tangents: (with_tangent_of(*primals), tangents[0]))


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """The coefficients start with the constant term."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients), jnp.zeros_like(x))


def zero_where(condition: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(condition, jnp.zeros((), x.dtype), x)


def divide_or_zero(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """`x / divisor`, with zero as the value and as every derivative where the divisor is zero."""
    vanishes = divisor == 0
    return zero_where(vanishes, x / jnp.where(vanishes, 1, divisor))
