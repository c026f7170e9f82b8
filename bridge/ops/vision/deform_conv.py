"""`deform_conv2d`: for each tap of the kernel, an interpolation and a matmul."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.ops.nn.grid_sampling import interpolate, linear_taps
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import lowering


def _meta(x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *options: Any) -> torch.Tensor:
    stride, padding, dilation = options[:2], options[2:4], options[4:6]
    groups, offset_groups, use_mask = options[6:]
    if (x.ndim, weight.ndim) != (4, 4):
        raise RuntimeError(
            f"expected a 4D input and weight, but got {list(x.shape)} and {list(weight.shape)}"
        )
    (batch, channels, *lengths), (outputs, _, *kernel) = x.shape, weight.shape
    if min(*kernel, *stride, *dilation, groups, offset_groups) <= 0 or min(padding) < 0:
        raise RuntimeError(
            "expected a positive kernel size, stride, dilation and number of groups, and no negative padding, "
            f"but got {kernel}, {stride}, {dilation}, {groups} and {padding}"
        )
    if weight.shape[1] * groups != channels or outputs % groups or channels % offset_groups:
        raise RuntimeError(
            f"{channels} channels do not fit a weight of size {list(weight.shape)} "
            f"and {offset_groups} offset groups"
        )
    geometry = zip(lengths, kernel, stride, padding, dilation, strict=True)
    size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in geometry]
    if min(size) <= 0:
        raise RuntimeError(f"Calculated output size too small: {size}")
    taps = offset_groups * kernel[0] * kernel[1]
    expected = [("weight", weight, weight.shape), ("offset", offset, (batch, 2 * taps, *size))]
    for name, tensor, shape in expected + [("mask", mask, (batch, taps, *size))] * use_mask:
        if tensor.shape != shape:
            raise RuntimeError(f"{name}.shape is not valid: got {list(tensor.shape)}, expected {list(shape)}")
        if tensor.dtype != x.dtype or not x.is_floating_point():
            raise RuntimeError(f"expected one float dtype for input and {name}: {x.dtype} and {tensor.dtype}")
    return x.new_empty(batch, outputs, *size) + bias.view(1, outputs, 1, 1)


@lowering("torchvision::deform_conv2d", meta=_meta, precision="matmul")
def deform_conv2d(x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *options: Any) -> Array:
    """`options` are stride, padding and dilation for each axis, the two numbers of groups, and `use_mask`."""
    stride, padding, dilation = options[:2], options[2:4], options[4:6]
    groups, offset_groups, use_mask = options[6:]
    x, weight, offset, mask, bias = map(widen, (x, weight, offset, mask, bias))
    (batch, channels, *lengths), (outputs, _, *kernel), size = x.shape, weight.shape, offset.shape[2:]
    images, taps, points = batch * offset_groups, kernel[0] * kernel[1], size[0] * size[1]
    pixels = x.reshape(images, channels // offset_groups, lengths[0] * lengths[1]).mT

    # A gradient interpolates again, since the corners of a 3 x 3 kernel take 36 times the input's memory.
    @jax.checkpoint
    def of_tap(tap: Array, matrix: Array, shifts: Array, scale: Array | None) -> Array:
        axes = []
        for i, (cell, length) in enumerate(zip(jnp.indices(size).reshape(2, -1), lengths, strict=True)):
            place = (cell * stride[i] - padding[i] + tap[i] * dilation[i]).astype(x.dtype) + shifts[:, i]
            axes.append(linear_taps(jnp.clip(place, -2, length + 1)))
        values = interpolate(pixels, axes, lengths)
        values = values if scale is None else values * scale[..., None]
        values = values.reshape(batch, offset_groups, points, pixels.shape[2]).swapaxes(1, 2)
        return jnp.einsum("npgi,goi->gnpo", values.reshape(batch, points, groups, weight.shape[1]), matrix)

    by_tap = (
        jnp.indices(kernel).reshape(2, taps).T,
        jnp.moveaxis(weight.reshape(groups, outputs // groups, weight.shape[1], taps), -1, 0),
        offset.reshape(images, taps, 2, points).swapaxes(0, 1),
        mask.reshape(images, taps, points).swapaxes(0, 1) if use_mask else None,
    )
    y = jnp.zeros((groups, batch, points, outputs // groups), x.dtype)
    y, _ = lax.scan(lambda y, tap: (y + of_tap(*tap), None), y, by_tap)
    return y.transpose(1, 0, 3, 2).reshape(batch, outputs, *size) + bias.reshape(outputs, 1, 1)


@lowering("torchvision::_deform_conv2d_backward", precision="matmul")
def deform_conv2d_backward(grad: Array, *arguments: Any) -> tuple[Array, ...]:
    y, pull_back = jax.vjp(lambda *tensors: deform_conv2d(*tensors, *arguments[5:]), *arguments[:5])
    return pull_back(grad.astype(y.dtype))
