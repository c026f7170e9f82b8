"""Depthwise convolutions of stride 1 with large kernels, on images with channels last.

cuDNN takes up to twice as long, and for some weights' gradients XLA gives it a form that takes twenty times as long.
With a 3 x 3 kernel it is as fast as our programs.
"""

from __future__ import annotations

from typing import Any

import jax
from jax import Array, lax

from flaxbridge.kernels import primitives
from flaxbridge.kernels.primitives import Target

Pair = tuple[int, ...]
_KERNEL_SIZES = range(5, 9)


def is_faster(x: Array, weight: Array, padding: Pair) -> bool:
    """Whether our GPU programs take this convolution, and beat cuDNN's."""
    return (
        primitives.fits_triton(x, weight)
        and x.size < 2**28
        and all(size in _KERNEL_SIZES and p < size for p, size in zip(padding, weight.shape, strict=False))
        and x.shape[3] % 8 == 0
    )


def depthwise_convolution(x: Array, weight: Array, padding: Pair) -> Array:
    """Of `x` `(batch, height, width, channels)` with `weight` `(height, width, channels)`."""
    with jax.named_scope("kernel:depthwise_convolution"):
        return _convolve(x, weight, padding=padding)


def _plain(x: Array, weight: Array, padding: Pair) -> Array:
    pads, layouts = [(p, p) for p in padding], ("NHWC", "HWIO", "NHWC")
    options = {"dimension_numbers": layouts, "feature_group_count": x.shape[3], "precision": "highest"}
    return lax.conv_general_dilated(x, weight[:, :, None], (1, 1), pads, **options)  # type: ignore[arg-type]


def _outer(first: Any, second: Any, padding: Pair) -> Pair:
    """The size of the result for an image and a kernel, and also that of the kernel for an image and a result."""
    return tuple(a + 2 * p - b + 1 for a, b, p in zip(first, second, padding, strict=False))


def _result_type(x: Any, weight: Any, padding: Pair) -> Any:
    return (x.shape[0], *_outer(x.shape[1:], weight.shape, padding), x.shape[3]), x.dtype


def _weight_type(x: Any, dy: Any, padding: Pair) -> Any:
    return (*_outer(x.shape[1:], dy.shape[1:], padding), x.shape[3]), x.dtype


def _run(target: Target, x: Array, weight: Array, padding: Pair) -> Array:
    if not target.capability or target.is_split:
        return _plain(x, weight, padding)
    from flaxbridge.kernels.depthwise import programs

    return programs.convolve(x, weight, _result_type(x, weight, padding)[0], padding, target.capability)


def _run_for_weight(target: Target, x: Array, dy: Array, padding: Pair) -> Array:
    shape, _ = _weight_type(x, dy, padding)
    if not target.capability or target.is_split:
        like = primitives.varying_like(jax.numpy.zeros(shape, x.dtype), x)
        return jax.linear_transpose(lambda weight: _plain(x, weight, padding), like)(dy)[0]
    from flaxbridge.kernels.depthwise import programs

    return programs.correlate(x, dy, shape, padding, target.capability)


def _input_gradient(dy: Array, weight: Array, padding: Pair) -> Array:
    rest = tuple(size - 1 - p for size, p in zip(weight.shape, padding, strict=False))
    return _convolve(dy, weight[::-1, ::-1], padding=rest)


_convolve: primitives.Function = primitives.bilinear(
    "depthwise_convolution",
    _run,
    _result_type,
    _input_gradient,
    lambda dy, x, padding: _correlate(x, dy, padding=padding),
)
_correlate: primitives.Function = primitives.bilinear(
    "depthwise_weight_gradient",
    _run_for_weight,
    _weight_type,
    lambda dw, dy, padding: _input_gradient(dy, dw, padding),
    lambda dw, x, padding: _convolve(x, dw, padding=padding),
)
