"""Activation functions. Each one's backward operator is also its derivative under JAX's transformations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from flaxbridge.ops.pointwise.elementwise import (
    Number,
    Out,
    cast_checked,
    factor,
    pointwise,
    promote,
    with_slope_of_result,
    with_tangents,
    zero_where,
)
from flaxbridge.ops.promotion import cast, widen
from flaxbridge.ops.table import aten, decomposition, lowering

Function = Callable[..., jax.Array]

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _widened(fn: Function) -> Function:
    """`fn` with its arrays in the dtype that torch computes in."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> jax.Array:
        return fn(*(widen(x) if isinstance(x, jax.Array) else x for x in args), **kwargs)

    return call


def _derivative(backward: Function) -> Callable[[Function], Function]:
    """Differentiates `forward(x, *options)` by `backward(grad, x, *options)`.

    That gives torch's value at kinks, and saves only the input, in its own dtype, for the backward pass.
    """

    def decorate(forward: Function) -> Function:
        @functools.wraps(forward)
        def call(x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
            return with_tangents(
                lambda x: cast(forward(x, *args, **kwargs), x.dtype),
                lambda t, _, x: backward(t, x, *args, **kwargs),
            )(x)

        return call

    return decorate


# Piecewise linear


@lowering(aten.threshold_backward.default)
def threshold_backward(grad: jax.Array, x: jax.Array, threshold: Number) -> jax.Array:
    return zero_where(widen(x) <= factor(threshold, x.dtype), grad)


@lowering(aten.threshold.default)
def threshold(x: jax.Array, threshold: Number, value: Number) -> jax.Array:
    return jnp.where(widen(x) <= factor(threshold, x.dtype), cast_checked(value, x.dtype), x)


@lowering(aten.relu.default)
def relu(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.bool_ or jnp.iscomplexobj(x):
        raise RuntimeError(f"relu does not support {x.dtype} inputs.")
    return with_tangents(lambda x: jnp.maximum(x, 0), lambda t, y, _: zero_where(y <= 0, t))(x)


@lowering(aten.hardtanh_backward.default)
@_widened
def hardtanh_backward(grad: jax.Array, x: jax.Array, low: float, top: float) -> jax.Array:
    return zero_where((x <= low) | (x >= top), grad)


@lowering(aten.hardtanh.default)
@_derivative(hardtanh_backward)
def hardtanh(x: jax.Array, low: float, top: float) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger) and min(int(low), int(top)) < 0:
        raise RuntimeError("cannot do hardtanh on an unsigned type with negative limits")
    return jnp.clip(x, cast_checked(low, x.dtype), cast_checked(top, x.dtype))


@lowering(aten.leaky_relu.default)
@_widened
def leaky_relu(x: jax.Array, slope: float) -> jax.Array:
    return jnp.where(x > 0, x, x * slope)


@lowering(aten.leaky_relu_backward.default)
@_widened
def leaky_relu_backward(grad: jax.Array, x: jax.Array, slope: float, is_result: bool) -> jax.Array:
    if is_result and slope < 0:
        raise RuntimeError(
            "In-place leakyReLu backward calculation is triggered with a negative slope, which is not "
            "supported. Call the out-of-place version instead."
        )
    return jnp.where(x > 0, grad, grad * slope)


pointwise(lambda x, weight: jnp.where(x > 0, x, x * weight), aten._prelu_kernel.default)


@lowering(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(grad: jax.Array, x: jax.Array, width: float) -> jax.Array:
    return zero_where(jnp.abs(x) <= width, grad)


@lowering(aten.hardshrink.default)
def hardshrink(x: jax.Array, width: float) -> jax.Array:
    return zero_where(jnp.abs(x) <= width, x)


@lowering(aten.softshrink.default)
@_widened
def softshrink(x: jax.Array, width: float) -> jax.Array:
    return zero_where(jnp.abs(x) <= width, jnp.where(x > 0, x - width, x + width))


@lowering(aten.hardsigmoid_backward.default)
@_widened
def hardsigmoid_backward(grad: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < 3, grad / 6, 0)


@lowering(aten.hardsigmoid.default)
@_derivative(hardsigmoid_backward)
@_widened
def hardsigmoid(x: jax.Array) -> jax.Array:
    return jnp.clip(x + 3, 0, 6) / 6


@lowering(aten.hardswish_backward.default)
@_widened
def hardswish_backward(grad: jax.Array, x: jax.Array) -> jax.Array:
    return zero_where(x <= -3, grad * jnp.where(x < 3, x / 3 + 0.5, 1))


@lowering(aten.hardswish.default)
@_derivative(hardswish_backward)
@_widened
def hardswish(x: jax.Array) -> jax.Array:
    return x * hardsigmoid(x)


# Smooth


@lowering(aten.sigmoid.default)
def sigmoid(x: jax.Array, *, out: Out) -> jax.Array:
    return with_slope_of_result(lax.logistic, lambda y: y * (1 - y), x, out.dtype)


pointwise(lambda grad, y: grad * jnp.conj((1 - y) * y), aten.sigmoid_backward.default)
pointwise(lambda grad, y: grad * jnp.conj(1 - y * y), aten.tanh_backward.default)


@lowering(aten.tanh.default)
def tanh(x: jax.Array, *, out: Out) -> jax.Array:
    def by_logistic(x: jax.Array) -> jax.Array:
        # XLA keeps the result of its own tanh in float32 for the backward pass, which doubles the traffic.
        return jnp.where(jnp.abs(x) < 2**-7, x, 2 * lax.logistic(2 * x) - 1)

    fn = by_logistic if out.dtype == jnp.bfloat16 else jnp.tanh
    return with_slope_of_result(fn, lambda y: 1 - y * y, x, out.dtype)


def _normal_cdf(x: jax.Array) -> jax.Array:
    # In jax 0.10.0, erf levels off just short of -1.
    return jnp.where(x < -9, 0, 0.5 * (1 + lax.erf(x * math.sqrt(0.5))))


def _gelu_tanh(x: jax.Array) -> jax.Array:
    return jnp.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3))


@lowering(aten.gelu_backward.default)
@_widened
def gelu_backward(grad: jax.Array, x: jax.Array, *, approximate: str) -> jax.Array:
    if approximate == "none":
        return grad * (_normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
    tanh = _gelu_tanh(x)
    return grad * (0.5 * (1 + tanh + x * (1 - tanh * tanh) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)))


@lowering(aten.gelu.default)
@_derivative(gelu_backward)
@_widened
def gelu(x: jax.Array, *, approximate: str) -> jax.Array:
    return x * (_normal_cdf(x) if approximate == "none" else 0.5 * (1 + _gelu_tanh(x)))


@lowering(aten.silu_backward.default)
@_widened
def silu_backward(grad: jax.Array, x: jax.Array) -> jax.Array:
    gate = lax.logistic(x)
    return grad * (gate * (1 + x * (1 - gate)))


@lowering(aten.silu.default)
@_derivative(silu_backward)
@_widened
def silu(x: jax.Array) -> jax.Array:
    return x * lax.logistic(x)


@lowering(aten.mish_backward.default)
@_widened
def mish_backward(grad: jax.Array, x: jax.Array) -> jax.Array:
    gate = jnp.tanh(jax.nn.softplus(x))
    return grad * (gate + x * lax.logistic(x) * (1 - gate * gate))


@lowering(aten.mish.default)
@_derivative(mish_backward)
@_widened
def mish(x: jax.Array) -> jax.Array:
    return x * jnp.tanh(jax.nn.softplus(x))


@lowering(aten.softplus_backward.default)
@_widened
def softplus_backward(grad: jax.Array, x: jax.Array, beta: float, threshold: float) -> jax.Array:
    return grad * jnp.where(x * beta > threshold, 1, lax.logistic(x * beta))


@lowering(aten.softplus.default)
@_derivative(softplus_backward)
@_widened
def softplus(x: jax.Array, beta: float, threshold: float) -> jax.Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@lowering(aten.elu_backward.default)
@_widened
def elu_backward(
    grad: jax.Array, alpha: float, scale: float, input_scale: float, is_result: bool, x: jax.Array
) -> jax.Array:
    if is_result and alpha < 0:
        raise RuntimeError(
            "In-place elu backward calculation is triggered with a negative slope, which is not supported. "
            "Call the out-of-place version instead."
        )
    left = x + alpha * scale if is_result else alpha * scale * jnp.exp(zero_where(x > 0, x) * input_scale)
    return grad * jnp.where(x <= 0, left * input_scale, scale)


@lowering(aten.elu.default)
@_derivative(lambda grad, x, *options: elu_backward(grad, *options, False, x))
@_widened
def elu(x: jax.Array, alpha: float, scale: float, input_scale: float) -> jax.Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(x * input_scale))


@lowering(aten.celu.default)
def celu(x: jax.Array, alpha: float) -> jax.Array:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return elu(x, alpha, 1, 1 / alpha)


@lowering(aten.log_sigmoid_backward.default)
@_widened
def log_sigmoid_backward(grad: jax.Array, x: jax.Array, buffer: jax.Array | None = None) -> jax.Array:
    return grad * lax.logistic(-x)


@lowering(aten.log_sigmoid_forward.default)
def log_sigmoid_forward(x: jax.Array, *, out: tuple[Out, Out]) -> tuple[jax.Array, jax.Array]:
    # The second result is scratch space for the backward operator, which needs none here.
    return _derivative(log_sigmoid_backward)(_widened(jax.nn.log_sigmoid))(x), jnp.zeros(
        out[1].shape, x.dtype
    )


@lowering(aten.glu.default)
@_widened
def glu(x: jax.Array, dim: int) -> jax.Array:
    return jax.nn.glu(x, dim)


@lowering(aten.glu_backward.default)
def glu_backward(grad: jax.Array, x: jax.Array, dim: int, *, out: Out) -> jax.Array:
    grad, x = promote(out.dtype, grad, x)
    return jax.vjp(lambda x: glu(x, dim), x)[1](grad)[0]


@lowering(aten.glu_jvp.default, meta=lambda result, x, tangent, dim: result.new_empty(result.shape))
@_widened
def glu_jvp(result: jax.Array, x: jax.Array, tangent: jax.Array, dim: int) -> jax.Array:
    return jax.jvp(lambda x: glu(x, dim), (x,), (tangent,))[1]


# Randomized


@decomposition(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: torch.Tensor, noise: torch.Tensor, lower: float, upper: float, training: bool, generator: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, torch.empty_like(x).uniform_(lower, upper, generator=generator), 1)
    return x * slopes, slopes


@decomposition(aten.rrelu_with_noise.default)
def rrelu_writing_noise(x: torch.Tensor, noise: torch.Tensor, *options: Any) -> torch.Tensor:
    result, slopes = rrelu(x, noise, *options)
    noise.copy_(slopes)
    return result


@decomposition(aten.rrelu_with_noise_.default)
def rrelu_in_place(x: torch.Tensor, *args: Any) -> torch.Tensor:
    return x.copy_(rrelu_writing_noise(x, *args))
