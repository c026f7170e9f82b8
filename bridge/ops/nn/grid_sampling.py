"""`grid_sample` in two and three dimensions."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.ops.nn.upsampling import cubic_kernel
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, lowering

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)

# The positions along one axis that each point reads, with their weights.
Taps = list[tuple[Array, Any]]


def _bring_inside(place: Array, length: int, padding: int, align_corners: bool) -> Array:
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION:
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        if span == 0:
            return jnp.zeros_like(place)
        distance = jnp.where(place < low, low - place, place - low)
        extra = lax.rem(distance, jnp.full_like(distance, 2 * span))
        place = jnp.where(extra < span, extra, 2 * span - extra) + low
    # Unlike `clip`, this has no gradient on the border itself, and sends NaN to 0, both as torch does.
    return jnp.where(place > 0, jnp.where(place < length - 1, place, length - 1), 0)


def linear_taps(place: Array) -> Taps:
    whole = jnp.floor(place)
    part = place - whole
    return [(whole, 1 - part), (whole + 1, part)]


def interpolate(pixels: Array, axes: list[Taps], lengths: list[int]) -> Array:
    """From (batch, pixels, channels) to (batch, points, channels). Outside the image all is zero."""
    shape = axes[0][0][0].shape
    total = jnp.zeros((*shape, pixels.shape[2]), pixels.dtype)
    for corner in itertools.product(*axes):
        index, inside, weight = (jnp.full(shape, v) for v in (0, True, 1.0))
        for (position, share), length in zip(corner, lengths, strict=True):
            inside &= (position >= 0) & (position < length)
            index = index * length + jnp.where(inside, position, 0).astype(jnp.int32)
            weight = weight * share
        values = jnp.take_along_axis(pixels, index[..., None], 1, mode="clip")
        total += jnp.where(inside[..., None], values, 0) * weight[..., None]
    return total


def _taps(grid: Array, length: int, mode: int, padding: int, align_corners: bool) -> Taps:
    place = (grid + 1) * ((length - 1) / 2) if align_corners else (grid + 1) * (length / 2) - 0.5
    if mode != _BICUBIC:
        place = _bring_inside(place, length, padding, align_corners)
    if mode == _NEAREST:
        return [(jnp.rint(place), 1)]
    if mode == _BILINEAR:
        return linear_taps(place)
    whole = jnp.floor(place)
    part = place - whole
    return [
        (_bring_inside(whole + offset, length, padding, align_corners), cubic_kernel(distance))
        for offset, distance in enumerate((part + 1, part, 1 - part, 2 - part), -1)
    ]


def _meta(x: torch.Tensor, grid: torch.Tensor, mode: int, *_: Any) -> torch.Tensor:
    sizes = f"input with sizes {list(x.shape)} and grid with sizes {list(grid.shape)}"
    if x.ndim not in (4, 5) or grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
        raise RuntimeError(f"grid_sampler(): expected a grid with one coordinate an axis, but got {sizes}")
    if x.shape[0] != grid.shape[0]:
        raise RuntimeError(f"grid_sampler(): expected the same batch size, but got {sizes}")
    if 0 in x.shape[2:]:
        raise RuntimeError(f"grid_sampler(): expected non-empty spatial dimensions, but got {sizes}")
    if x.dtype != grid.dtype or not x.is_floating_point():
        raise RuntimeError(f"grid_sampler(): expected one float dtype, but got {x.dtype} and {grid.dtype}")
    if x.ndim == 5 and mode == _BICUBIC:
        raise RuntimeError("grid_sampler(): bicubic interpolation only supports 4D input")
    return x.new_empty((*x.shape[:2], *grid.shape[1:-1]))


@lowering(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback, meta=_meta)
def grid_sample(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    batch, channels, *lengths = x.shape
    points = widen(grid).reshape(batch, math.prod(grid.shape[1:-1]), len(lengths))
    # Channels go last, so that a point reads one stretch of memory.
    pixels = widen(x).reshape(batch, channels, math.prod(lengths)).mT
    axes = [_taps(points[..., -1 - i], n, mode, padding, align_corners) for i, n in enumerate(lengths)]
    return interpolate(pixels, axes, lengths).mT.reshape(batch, channels, *grid.shape[1:-1])


@lowering(
    aten.grid_sampler_2d_backward,
    aten.grid_sampler_3d_backward,
    aten._grid_sampler_2d_cpu_fallback_backward,
    meta=lambda grad, x, grid, *_: (x.new_empty(x.shape), grid.new_empty(grid.shape)),
)
def grid_sample_backward(grad: Array, x: Array, grid: Array, *options: Any) -> tuple[Array, Array]:
    result, pull_back = jax.vjp(lambda x, grid: grid_sample(x, grid, *options[:3]), x, grid)
    return pull_back(grad.astype(result.dtype))
