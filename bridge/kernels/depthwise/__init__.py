"""Depthwise convolutions of stride 1 with large kernels, on images with channels last.

Our program takes about half of cuDNN's time. For small kernels and for the weight's gradient, cuDNN is as fast.
"""

from __future__ import annotations

from typing import Any

import jax
from jax import Array, lax

from flaxbridge.kernels import primitives
from flaxbridge.kernels.primitives import Target

Pair = tuple[int, ...]
_KERNEL_SIZES = range(5, 10)


def is_faster(x: Array, weight: Array, padding: Pair) -> bool:
    """Whether our GPU program takes this convolution, and beats cuDNN's."""
    return (
        primitives.fits_triton(x, weight)
        and x.size < 2**28
        and all(size in _KERNEL_SIZES and p < size for p, size in zip(padding, weight.shape, strict=False))
        and x.shape[3] % 8 == 0
    )


def depthwise_convolution(x: Array, weight: Array, padding: Pair) -> Array:
    """Of `x` `(batch, height, width, channels)` with `weight` `(height, width, channels)`."""
    with jax.named_scope("kernel:depthwise_convolution"):
        return _convolve(x, weight, padding=padding, precision=jax.default_matmul_precision.value)


def _plain(x: Array, weight: Array, padding: Pair, precision: Any) -> Array:
    pads, layouts = [(p, p) for p in padding], ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, weight[:, :, None], (1, 1), pads, None, None, layouts, x.shape[3], 1, precision
    )


def _outer(first: Any, second: Any, padding: Pair) -> Pair:
    """The size of the result for an image and a kernel, and also that of the kernel for an image and a result."""
    return tuple(a + 2 * p - b + 1 for a, b, p in zip(first, second, padding, strict=False))


def _result_type(x: Any, weight: Any, padding: Pair, **_: Any) -> Any:
    return (x.shape[0], *_outer(x.shape[1:], weight.shape, padding), x.shape[3]), x.dtype


def _run(target: Target, x: Array, weight: Array, padding: Pair, precision: Any) -> Array:
    if not target.capability or target.is_split:
        return _plain(x, weight, padding, precision)
    from flaxbridge.kernels.depthwise import program

    return program.convolve(x, weight, _result_type(x, weight, padding)[0], padding, target.capability)


def _input_gradient(dy: Array, weight: Array, padding: Pair, precision: Any) -> Array:
    rest = tuple(size - 1 - p for size, p in zip(weight.shape, padding, strict=False))
    return _convolve(dy, weight[::-1, ::-1], padding=rest, precision=precision)


def _weight_gradient(dy: Array, x: Array, padding: Pair, precision: Any) -> Array:
    like = jax.numpy.zeros_like(x, shape=(*_outer(x.shape[1:], dy.shape[1:], padding), x.shape[3]))
    return jax.linear_transpose(lambda weight: _plain(x, weight, padding, precision), like)(dy)[0]


_convolve: primitives.Function = primitives.bilinear(
    "depthwise_convolution", _run, _result_type, _input_gradient, _weight_gradient
)
