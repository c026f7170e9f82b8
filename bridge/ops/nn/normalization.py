"""Layer, group and weight normalisation, and the standardising step that batch norm shares."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.ops import sizes
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, lowering

Axes = tuple[int, ...]
# The shift of `_moments_in_one_pass` is the mean of at least one element in this many.
_SAMPLED = 1024


def standardize(x: Array, axes: Axes, eps: float) -> tuple[Array, Array, Array]:
    """`x`, widened, with mean 0 and variance 1 over `axes`, and the mean and biased variance that it had."""
    one_pass = x.dtype.itemsize == 2 and not sizes.symbolic(x.shape[axes[-1]]) and 0 not in x.shape
    return _standardize(widen(x), axes, eps, one_pass)


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _moments_in_one_pass(x: Array, axes: Axes) -> tuple[Array, Array]:
    """E[x²] - E[x]² cancels to noise when the mean is large, so `x` is first shifted by a sample's mean.

    That lies within 32 standard deviations of the mean. At worst the variance loses 10 of float32's 24 bits, which
    the half types never had.
    """
    sample, spare = x, _SAMPLED
    for axis in (axis for axis in reversed(axes) if not sizes.symbolic(x.shape[axis])):
        kept = -(-x.shape[axis] // spare)
        sample, spare = lax.slice_in_dim(sample, 0, kept, axis=axis), spare * kept // x.shape[axis]
    shift = sample.mean(axes, keepdims=True)
    offset, square = ((x - shift).mean(axes, keepdims=True), jnp.square(x - shift).mean(axes, keepdims=True))
    variance = jnp.where(square == jnp.inf, square, jnp.maximum(square - offset * offset, 0))
    return jnp.where(jnp.isinf(shift), shift, shift + offset), variance


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _standardize(x: Array, axes: Axes, eps: float, one_pass: bool) -> tuple[Array, Array, Array]:
    mean, variance = _apart((_moments_in_one_pass if one_pass else _moments)(x, axes), axes)
    return (x - mean) * lax.rsqrt(variance + eps), mean, variance


def _apart(statistics: tuple[Array, Array], axes: Axes) -> tuple[Array, Array]:
    """XLA would fuse the statistics of a row with their readers, and keep the row in float32 for the gradient."""
    return statistics if 0 in axes else lax.optimization_barrier(statistics)


@_standardize.defjvp
def _standardize_jvp(axes: Axes, eps: float, one_pass: bool, primals: Any, tangents: Any) -> Any:
    # Both reductions of this form run in one pass, where differentiating the moments takes two.
    (x,), (dx,) = primals, tangents
    unit, mean, variance = _standardize(x, axes, eps, one_pass)
    rstd = lax.rsqrt(variance + eps)
    d_variance = 2 * ((x - mean) * dx).mean(axes, keepdims=True)
    d_unit = standardize_gradient(dx, unit, rstd, axes, one_pass)
    return (unit, mean, variance), (d_unit, dx.mean(axes, keepdims=True), d_variance)


def standardize_gradient(grad: Array, unit: Array, rstd: Array, axes: Axes, apart: bool = False) -> Array:
    """Applies the Jacobian of `standardize`, which is symmetric."""
    means = grad.mean(axes, keepdims=True), (grad * unit).mean(axes, keepdims=True)
    plain, weighted = _apart(means, axes) if apart else means
    return rstd * (grad - plain - unit * weighted)


def affine(x: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]) -> Array:
    if weight is not None:
        x = x * widen(weight).reshape(shape)
    return x if bias is None else x + widen(bias).reshape(shape)


def statistics_dtype(x: torch.Tensor, *parameters: torch.Tensor | None) -> torch.dtype:
    """The dtype of the saved statistics: that of the parameters, which may be float32 for a half input."""
    if not x.is_floating_point():
        raise NotImplementedError(f"Normalisation is not implemented for {x.dtype}")
    found = {p.dtype for p in parameters if p is not None} or {x.dtype}
    if found != {x.dtype} and (found != {torch.float32} or x.element_size() != 2):
        raise RuntimeError(
            f"mixed dtype: expected parameters of the input's dtype {x.dtype} (or all float32 for a "
            f"16-bit input), but found {', '.join(sorted(map(str, found)))}"
        )
    return found.pop()


def _layer_norm_meta(x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    y, mean, rstd = aten.native_layer_norm(x, shape, weight, bias, eps)
    dtype = statistics_dtype(x, weight, bias)
    return y, mean.to(dtype), rstd.to(dtype)


@lowering(aten.native_layer_norm, meta=_layer_norm_meta)
def layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    unit, mean, variance = standardize(x, tuple(range(x.ndim - len(shape), x.ndim)), eps)
    if 0 in shape:
        mean = jnp.zeros_like(mean)
    return affine(unit, weight, bias, shape), mean, lax.rsqrt(variance + eps)


@lowering(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Array, x: Array, shape: Sequence[int], mean: Array, rstd: Array, weight: Any, *_: Any
) -> tuple[Array, ...]:
    split = x.ndim - len(shape)
    outer, inner = tuple(range(split)), tuple(range(split, x.ndim))
    mean, rstd = (widen(s).reshape(x.shape[:split] + (1,) * len(shape)) for s in (mean, rstd))
    grad, unit = widen(grad), (widen(x) - mean) * rstd
    grad_x = standardize_gradient(affine(grad, weight, None, shape), unit, rstd, inner)
    return grad_x, (grad * unit).sum(outer), grad.sum(outer)


def _group_norm_meta(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    y, mean, rstd = aten.native_group_norm(x, weight, bias, *rest)
    dtype = statistics_dtype(x, weight, bias)
    return torch.empty_like(x, dtype=y.dtype), mean.to(dtype), rstd.to(dtype)


def _grouped(x: Array, groups: int) -> Array:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


@lowering(aten.native_group_norm, meta=_group_norm_meta)
def group_norm(
    x: Array, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> tuple[Array, ...]:
    unit, mean, variance = standardize(_grouped(x, groups), (2, 3), eps)
    y = affine(unit, weight, bias, (groups, channels // groups, 1))
    return y.reshape(x.shape), mean[..., 0, 0], lax.rsqrt(variance + eps)[..., 0, 0]


def _group_norm_backward_meta(grad: Any, x: Any, mean: Any, rstd: Any, weight: Any, *rest: Any) -> Any:
    parameter = (x if weight is None else weight).new_empty(x.shape[1])
    results = torch.empty_like(x), parameter, torch.empty_like(parameter)
    return tuple(result if wanted else None for result, wanted in zip(results, rest[-1], strict=True))


@lowering(aten.native_group_norm_backward, meta=_group_norm_backward_meta)
def group_norm_backward(
    grad: Array, x: Array, mean: Array, rstd: Array, weight: Any, *rest: Any
) -> tuple[Array, ...]:
    _, channels, _, groups, _ = rest
    mean, rstd = (widen(s).reshape(x.shape[0], groups, 1, 1) for s in (mean, rstd))
    grad, unit = _grouped(widen(grad), groups), (_grouped(widen(x), groups) - mean) * rstd
    scaled = affine(grad, weight, None, (groups, channels // groups, 1))
    grad_x = standardize_gradient(scaled, unit, rstd, (2, 3))
    return grad_x.reshape(x.shape), (grad * unit).sum((0, 3)).ravel(), grad.sum((0, 3)).ravel()


def _sum_others(x: Array, dim: int) -> Array:
    return x.sum([axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdims=True)


def _weight_norm_meta(v: torch.Tensor, g: torch.Tensor, dim: int) -> Any:
    return v.new_empty(v.shape), g.new_empty(g.shape, dtype=torch.promote_types(g.dtype, torch.float32))


@lowering(aten._weight_norm_interface, meta=_weight_norm_meta)
def weight_norm(v: Array, g: Array, dim: int) -> tuple[Array, Array]:
    norm = jnp.sqrt(_sum_others(jnp.square(widen(v)), dim))
    return widen(v) * (widen(g).reshape(norm.shape) / norm), norm.reshape(g.shape)


@lowering(
    aten._weight_norm_interface_backward,
    meta=lambda grad, v, g, norm, dim: (v.new_empty(v.shape), g.new_empty(g.shape)),
)
def weight_norm_backward(grad: Array, v: Array, g: Array, norm: Array, dim: int) -> tuple[Array, Array]:
    return jax.vjp(lambda v, g: weight_norm(v, g, dim)[0], v, g)[1](widen(grad))
