"""Batch normalisation. Every form runs as one of two functional ones, and then writes its statistics."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.ops.nn.normalization import affine, standardize, standardize_gradient, statistics_dtype
from flaxbridge.ops.promotion import math_dtype, widen
from flaxbridge.ops.table import aten, decomposition, lowering


def _layout(x: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes that statistics are taken over, and the shape in which they broadcast."""
    return (0, *range(2, x.ndim)), (x.shape[1], *(1,) * (x.ndim - 2))


def _meta(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool) -> tuple[Any, ...]:
    named = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    for name, tensor in named.items():
        if tensor is not None and tensor.numel() != x.size(1):
            raise RuntimeError(f"{name} should contain {x.size(1)} elements not {tensor.numel()}")
    if training and x.numel() == 0:
        raise RuntimeError(f"input tensor must have at least one element, but got input_sizes = {x.shape}")
    if not training and mean is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    saved = x.new_empty(x.size(1) if training else 0, dtype=statistics_dtype(x, *named.values()))
    return torch.empty_like(x), saved, torch.empty_like(saved)


def _with_batch_statistics(x: Array, weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    _, shape = _layout(x)
    scale, shift = (
        jnp.full(shape, absent, math_dtype(x.dtype)) if given is None else widen(given).reshape(shape)
        for given, absent in ((weight, 1), (bias, 0))
    )
    y, mean, variance = _normalize(eps, x, scale, shift)
    return y, mean.ravel(), variance.ravel()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalize(eps: float, x: Array, weight: Array, bias: Array) -> tuple[Array, Array, Array]:
    unit, mean, variance = standardize(x, _layout(x)[0], eps)
    return unit * weight + bias, mean, variance


@_normalize.defjvp
def _normalize_jvp(eps: float, primals: Any, tangents: Any) -> Any:
    # Transposed, this form has two sums over the batch, which serve all three gradients. The plain one has four.
    (x, weight, bias), (dx, d_weight, d_bias) = primals, tangents
    axes, dx = _layout(x)[0], widen(dx)
    unit, mean, variance = standardize(x, axes, eps)
    rstd = lax.rsqrt(variance + eps)
    d_mean, d_spread = dx.mean(axes, keepdims=True), (dx * unit).mean(axes, keepdims=True)
    scale = weight * rstd
    dy = dx * scale + (d_bias - scale * d_mean) + unit * (d_weight - scale * d_spread)
    d_variance = 2 * ((widen(x) - mean) * dx).mean(axes, keepdims=True)
    return (unit * weight + bias, mean, variance), (dy, d_mean, d_variance)


@lowering(
    aten._native_batch_norm_legit.no_stats,
    meta=lambda x, weight, bias, training, *_: _meta(x, weight, bias, None, None, training),
)
def without_running_statistics(
    x: Array, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> tuple[Array, ...]:
    y, mean, variance = _with_batch_statistics(x, weight, bias, eps)
    return y, mean, lax.rsqrt(variance + eps)


@lowering(
    aten._native_batch_norm_legit_no_training,
    meta=lambda x, weight, bias, mean, variance, *_: _meta(x, weight, bias, mean, variance, False),
)
def evaluate(
    x: Array, weight: Any, bias: Any, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    _, shape = _layout(x)
    mean, variance = (lax.stop_gradient(widen(s)).reshape(shape) for s in (mean, variance))
    scale = affine(lax.rsqrt(variance + eps), weight, None, shape)
    return affine((widen(x) - mean) * scale, None, bias, shape), jnp.zeros(0), jnp.zeros(0)


@lowering(
    aten._native_batch_norm_legit_functional,
    meta=lambda *args: (*_meta(*args[:6]), torch.empty_like(args[3]), torch.empty_like(args[4])),
)
def with_running_statistics(
    x: Array,
    weight: Any,
    bias: Any,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    if not training:
        return *evaluate(x, weight, bias, running_mean, running_var, momentum, eps), running_mean, running_var
    y, mean, variance = _with_batch_statistics(x, weight, bias, eps)
    count = jnp.asarray(x.size // x.shape[1], variance.dtype)
    updated = (
        lax.stop_gradient((1 - momentum) * widen(old) + momentum * new.reshape(old.shape))
        for old, new in ((running_mean, mean), (running_var, variance * (count / (count - 1))))
    )
    return y, mean, lax.rsqrt(variance + eps), *updated


# `native_batch_norm` writes to the running statistics too, though its schema says not.
@decomposition(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[torch.Tensor, ...]:
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, True, momentum, eps
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


def across_devices(
    x: Array, weight: Any, bias: Any, eps: float, devices: tuple[Any, ...]
) -> tuple[Array, Array, Array]:
    """Batch norm over the shards on these named axes too. Also gives the mean and the unbiased variance."""
    axes, shape = _layout(x)
    mean = lax.pmean(widen(x).mean(axes, keepdims=True), devices)
    variance = lax.pmean(jnp.square(widen(x) - mean).mean(axes, keepdims=True), devices)
    y = affine((widen(x) - mean) * lax.rsqrt(variance + eps), weight, bias, shape)
    count = x.size // x.shape[1] * lax.axis_size(devices)
    if count == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    return y.astype(x.dtype), mean.ravel(), variance.ravel() * (count / (count - 1))


def _with_reserve(
    training: bool, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rates: float
) -> Any:
    return *batch_norm(x, weight, bias, mean, variance, training, *rates), x.new_empty(0, dtype=torch.uint8)


decomposition(aten._batch_norm_with_update.default)(lambda *args: _with_reserve(True, *args))
decomposition(aten._batch_norm_no_update.default)(lambda *args: _with_reserve(False, *args))


def _unrounded(saved: Array, exact: Array) -> Array:
    """A statistic that was saved in a half type, with the digits that it lost there."""
    lost = exact.reshape(saved.shape) - widen(saved)
    is_rounding = jnp.abs(lost) <= float(jnp.finfo(saved.dtype).eps) * jnp.abs(widen(saved))
    return widen(saved) + lax.stop_gradient(jnp.where(is_rounding, lost, 0))


@lowering(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    *_: Any,
) -> tuple[Array, ...]:
    axes, shape = _layout(x)
    if not training:
        mean, rstd = running_mean, lax.rsqrt(widen(running_var) + eps)
    elif mean.dtype.itemsize == 2:
        exact_mean, variance = standardize(x, axes, eps)[1:]
        mean, rstd = _unrounded(mean, exact_mean), _unrounded(rstd, lax.rsqrt(variance + eps))
    mean, rstd = widen(mean).reshape(shape), widen(rstd).reshape(shape)
    grad, unit = widen(grad), (widen(x) - mean) * rstd
    scale = affine(rstd, weight, None, shape)
    grad_x = standardize_gradient(grad, unit, scale, axes) if training else grad * scale
    return grad_x, (grad * unit).sum(axes), grad.sum(axes)


def _register_out_form(packet: Any) -> None:
    """The derived `out=` forms need a functional overload, which these operators lack."""

    @decomposition(packet.out)
    def into_outs(*args: Any, **outs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if (given := outs["out"].dtype) != args[0].dtype:
            raise RuntimeError(f"Expected out tensor to have dtype {args[0].dtype}, but got {given} instead")
        pairs = zip(outs.values(), packet.default(*args), strict=True)
        return tuple(out.resize_(result.shape).copy_(result) for out, result in pairs)


_register_out_form(aten._native_batch_norm_legit)
_register_out_form(aten._batch_norm_with_update)
