"""Operators that make a tensor from a shape and a few numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from flaxbridge.base import dtypes
from flaxbridge.ops import sizes
from flaxbridge.ops.pointwise.elementwise import Out
from flaxbridge.ops.promotion import cast, math_dtype
from flaxbridge.ops.shape.positions import broadcast
from flaxbridge.ops.table import aten, lowering


def check_scalar(value: Any, dtype: torch.dtype) -> None:
    """Raises unless a tensor of `dtype` can hold the number. Torch's meta kernels don't look."""
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat):
        return
    # One element would take a path in torch that does not check for overflow.
    torch.empty(2, dtype=dtype, device="cpu").fill_(value)


def checking_last_scalar(op: Any) -> Callable[..., torch.Tensor]:
    """A meta kernel for an operator that writes its last positional argument into its result."""

    def meta(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = op(*args, **kwargs)
        check_scalar(args[-1], result.dtype)
        return result

    return meta


@lowering(
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.empty_permuted.default,
    aten.empty_like.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    aten.zeros.default,
    aten.zeros_like.default,
    aten.new_zeros.default,
    aten.zero.default,
    aten._efficientzerotensor.default,
    aten._new_zeros_with_same_feature_meta.default,
)
def zeros(*_: Any, out: Out, **__: Any) -> jax.Array:
    return jnp.zeros(out.shape, out.dtype)


@lowering(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(*_: Any, out: Out) -> jax.Array:
    return jnp.ones(out.shape, out.dtype)


def full(*args: Any, out: Out) -> jax.Array:
    return broadcast(cast(args[-1], out.dtype), out.shape)


for _op in (
    aten.full.default,
    aten.full_like.default,
    aten.new_full.default,
    aten.scalar_tensor.default,
    aten.fill.Scalar,
    aten.fill.Tensor,
):
    lowering(_op, meta=checking_last_scalar(_op))(full)


@lowering(aten.eye.default, aten.eye.m)
def eye(*_: Any, out: Out) -> jax.Array:
    return jnp.eye(out.shape[0], out.shape[1], dtype=out.dtype)


# Ranges


def _progression(start: Any, step: Any, out: Out) -> jax.Array:
    (length,) = out.shape
    if sizes.symbolic(length) or isinstance(start, jax.Array) or isinstance(step, jax.Array):
        dtype = math_dtype(out.dtype)
        return lax.iota(dtype, length) * cast(step, dtype) + cast(start, dtype)
    if jnp.issubdtype(out.dtype, jnp.integer):
        start, step = int(start), int(step)
        return lax.iota(out.dtype, length) * cast(step, out.dtype) + cast(start, out.dtype)
    # Torch computes in float64. Counting from the value nearest zero keeps float32 from cancelling.
    origin = min(max(round(-start / step), 0), length)
    dtype = math_dtype(out.dtype)
    steps = (lax.iota(np.int32, length) - origin).astype(dtype)
    return steps * cast(step, dtype) + cast(start + origin * step, dtype)


@lowering(aten.arange.default)
def arange(end: Any, *, out: Out) -> jax.Array:
    return _progression(0, 1, out)


@lowering(aten.arange.start, aten.arange.start_step, aten.range.default, aten.range.step)
def arange_from(start: Any, end: Any, step: Any = 1, *, out: Out) -> jax.Array:
    return _progression(start, step, out)


def _spaced(xp: Any, start: Any, end: Any, steps: int) -> Any:
    """Even steps, taken from the nearer end as torch takes them, so that both ends are exact."""
    if steps == 1:
        return start[None]
    position = xp.arange(steps, dtype=start.real.dtype)
    step = (end - start) / (steps - 1)
    return xp.where(position < steps // 2, start + step * position, end - step * (steps - 1 - position))


def _in_double(start: Any, end: Any, out: Out) -> tuple[Any, Any, Any]:
    """The array module and the two ends, for a range that float32 would spoil."""
    is_complex = jnp.issubdtype(out.dtype, jnp.complexfloating)
    if isinstance(start, jax.Array) or isinstance(end, jax.Array):
        dtype = dtypes.canonical(torch.complex128 if is_complex else torch.float64)
        return jnp, lax.stop_gradient(cast(start, dtype)), lax.stop_gradient(cast(end, dtype))
    kind = complex if is_complex else float
    return np, np.asarray(start, kind), np.asarray(end, kind)


@lowering(aten.linspace)
def linspace(start: Any, end: Any, steps: int, *, out: Out) -> jax.Array:
    if jnp.issubdtype(out.dtype, jnp.integer):
        xp, start, end = _in_double(start, end, out)
        return jnp.asarray(_spaced(xp, xp.trunc(start), xp.trunc(end), steps).astype(out.dtype))
    start, end = (lax.stop_gradient(cast(x, math_dtype(out.dtype))) for x in (start, end))
    return _spaced(jnp, start, end, steps)


def _rounded(x: Any, dtype: Any) -> Any:
    if isinstance(x, jax.Array):
        # XLA would drop a conversion there and back.
        return lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return x.astype(dtype).astype(x.dtype)


@lowering(aten.logspace)
def logspace(start: Any, end: Any, steps: int, base: float, *, out: Out) -> jax.Array:
    xp, start, end = _in_double(start, end, out)
    if jnp.issubdtype(out.dtype, jnp.integer) and steps > 1:
        start, end = xp.trunc(start), xp.trunc(end)
    elif math_dtype(out.dtype) != out.dtype and steps > 1:
        # Torch rounds the exponents to a half type, which the power magnifies.
        start, end = _rounded(start, out.dtype), _rounded(end, out.dtype)
    with np.errstate(all="ignore"):
        return jnp.asarray(xp.power(base, _spaced(xp, start, end, steps)).astype(out.dtype))


# Windows


def _window(shape: Callable[[jax.Array], jax.Array], length: int, periodic: bool, out: Out) -> jax.Array:
    """`shape` on an even grid from 0 to 1, whose last point a periodic window leaves out."""
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        raise RuntimeError(f"A window function expects floating point dtypes, got: {out.dtype}")
    if length <= 1:
        return ones(out=out)
    return shape(lax.iota(math_dtype(out.dtype), length) / (length if periodic else length - 1))


@lowering(aten.hamming_window)
def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, out: Out
) -> jax.Array:
    return _window(lambda t: alpha - beta * jnp.cos(2 * math.pi * t), length, periodic, out)


@lowering(aten.hann_window)
def hann_window(length: int, periodic: bool = True, *, out: Out) -> jax.Array:
    return hamming_window(length, periodic, 0.5, 0.5, out=out)


@lowering(aten.blackman_window)
def blackman_window(length: int, periodic: bool = True, *, out: Out) -> jax.Array:
    def shape(t: jax.Array) -> jax.Array:
        return 0.08 * jnp.cos(4 * math.pi * t) - 0.5 * jnp.cos(2 * math.pi * t) + 0.42

    return _window(shape, length, periodic, out)


@lowering(aten.bartlett_window)
def bartlett_window(length: int, periodic: bool = True, *, out: Out) -> jax.Array:
    return _window(lambda t: 1 - jnp.abs(2 * t - 1), length, periodic, out)


def _kaiser_meta(*args: Any, **options: Any) -> torch.Tensor:
    return aten.hann_window(*args[:2], **options)


@lowering(aten.kaiser_window, meta=_kaiser_meta)
def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, *, out: Out) -> jax.Array:
    def shape(t: jax.Array) -> jax.Array:
        peak = cast(abs(beta), t.dtype)
        x = 2 * peak * jnp.sqrt(jnp.abs(t * (1 - t)))
        return lax.bessel_i0e(x) / lax.bessel_i0e(peak) * jnp.exp(x - peak)

    return _window(shape, length, periodic, out)
