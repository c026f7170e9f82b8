"""`roi_align`. A box's size decides how many samples it gets, so a loop goes through all boxes' samples in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops import sizes
from flaxbridge.ops.pointwise.arithmetic import divide
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import lowering

# The most values that one turn of the loop reads for each corner.
_HELD = 2**20
_MAX_SAMPLES = 2**30

# The rows of the pixel table that some samples read, with their weights, for each of the four corners.
Corners = list[tuple[Array, Array]]


def _bins(rois: Array, scale: float, rows: int, columns: int, ratio: int, aligned: bool) -> list[Array]:
    """Where each box starts, the size of its bins, and the samples in a bin, as pairs of y and x."""
    edges = widen(rois)[:, :0:-1] * scale
    # The selection keeps the product from being fused with the differences, whose last bit can add a sample.
    edges = jnp.where(jnp.isfinite(edges), edges, jnp.nan) - (0.5 if aligned else 0)
    start, extent = edges[:, 2:], edges[:, :2] - edges[:, 2:]
    size = divide(extent if aligned else jnp.maximum(extent, 1), jnp.array([rows, columns], edges.dtype))
    return [start, size, jnp.full_like(size, ratio) if ratio > 0 else jnp.where(size > 0, jnp.ceil(size), 0)]


def _neighbours(place: Array, length: int) -> list[tuple[Array, Array]]:
    """A point that is at most one pixel outside reads the border, and one farther out has no weight."""
    outside, place = (place < -1) | (place > length), jnp.clip(place, 0, length - 1)
    low, part = place.astype(jnp.int32), place - jnp.floor(place)
    pairs = (low, 1 - part), (jnp.minimum(low + 1, length - 1), part)
    return [(position, jnp.where(outside, 0, weight)) for position, weight in pairs]


def _for_all_samples(
    add: Callable[[Array, Array, Corners], Array], total: Array, rois: Array, shape: Any, *options: Any
) -> Array:
    """Folds `add(total, boxes, corners)` over the samples. One sample has a point in each bin of its box."""
    (_, channels, height, width), bins = shape, options[1:3]
    start, size, grid = _bins(rois, *options)
    counts = jnp.where(grid.prod(1).sum() < _MAX_SAMPLES, grid.prod(1), 0).astype(jnp.int32)
    ends = jnp.cumsum(counts)
    at_once = max(1, _HELD // (channels * math.prod(bins)))
    at_once = at_once if sizes.symbolic(rois.shape[0]) else min(at_once, 4 * rois.shape[0])

    def turn(number: Array, total: Array) -> Array:
        sample = number * at_once + jnp.arange(at_once, dtype=jnp.int32)
        box = jnp.searchsorted(ends, sample, "right", method="compare_all")
        image, first, count, begin, step, points = (
            jnp.take(x, box, 0, mode="clip") for x in (rois[:, 0], ends - counts, counts, start, size, grid)
        )
        within = jnp.stack(jnp.divmod(sample - first, points[:, 1].astype(jnp.int32)), 1)
        shift = divide((within.astype(step.dtype) + 0.5) * step, points)
        ys, xs = (
            _neighbours(begin[:, i, None] + jnp.arange(n) * step[:, i, None] + shift[:, i, None], length)
            for i, (n, length) in enumerate(zip(bins, (height, width), strict=True))
        )
        corners = []
        for (y, y_weight), (x, x_weight) in itertools.product(ys, xs):
            row = (image.astype(jnp.int32)[:, None] * height + y)[..., None] * width + x[:, None]
            weight = (y_weight / count[:, None])[..., None] * x_weight[:, None]
            # The last turn is filled up with samples that belong to no box.
            unused = (sample >= ends[-1])[:, None, None]
            corners.append((row, jnp.where(unused, 0, weight)[..., None]))
        return add(total, box, corners)

    return lax.fori_loop(0, -(-ends[-1] // at_once), turn, total)


def _meta(x: torch.Tensor, rois: torch.Tensor, scale: float, rows: int, columns: int, *_: Any) -> Any:
    if x.ndim != 4 or rois.shape[1:] != (5,):
        raise RuntimeError(
            "input must have shape [N, C, H, W] and rois must have shape as Tensor[K, 5], "
            f"but got {list(x.shape)} and {list(rois.shape)}"
        )
    if x.dtype != rois.dtype or not x.is_floating_point():
        raise RuntimeError(
            f"input should have the same type as rois, a float: got {x.dtype} and {rois.dtype}"
        )
    return x.new_empty(rois.shape[0], x.shape[1], rows, columns)


def _check(x: Array, rois: Array, *options: Any) -> Checks:
    """Torchvision has neither check. It reads outside the input, or runs out of memory."""
    image = rois[:, 0]
    yield Check(
        ~((image > -1) & (image < x.shape[0])),
        "roi_align: a box names image {}, which is not in the batch",
        (image.astype(jnp.int32),),
    )
    too_many = ~(_bins(rois, *options)[2].prod(1).sum() < _MAX_SAMPLES)
    yield Check(too_many, "roi_align: the boxes need over 2**30 samples. Clip them, or set sampling_ratio.")


@lowering("torchvision::roi_align", meta=_meta, check=_check)
def roi_align(x: Array, rois: Array, *options: Any, out: Any) -> Array:
    """`options` are the scale, the rows and columns of the result, the sampling ratio, and `aligned`."""
    if 0 in (*x.shape, *out.shape):
        return jnp.zeros(out.shape, out.dtype)
    shape, (boxes, channels, *bins) = x.shape, out.shape

    @jax.custom_vjp
    def pooled(x: Array, rois: Array) -> Array:
        # Channels go last, so that a point reads one stretch of memory.
        pixels = jnp.moveaxis(x, 1, -1).reshape(-1, channels)

        def add(total: Array, box: Array, corners: Corners) -> Array:
            values = sum(jnp.take(pixels, row, 0, mode="clip") * weight for row, weight in corners)
            return total.at[box].add(values, mode="drop", indices_are_sorted=True)

        total = jnp.zeros((boxes, *bins, channels), x.dtype)
        return jnp.moveaxis(_for_all_samples(add, total, rois, shape, *options), -1, 1)

    pooled.defvjp(
        lambda x, rois: (pooled(x, rois), rois),
        lambda rois, grad: (roi_align_backward(grad, rois, *options[:3], *shape, *options[3:]), None),
    )
    return pooled(widen(x), lax.stop_gradient(rois))


@lowering("torchvision::_roi_align_backward")
def roi_align_backward(grad: Array, rois: Array, *arguments: Any) -> Array:
    shape, options = arguments[3:7], (*arguments[:3], *arguments[7:])
    (batch, channels, height, width), grad = shape, jnp.moveaxis(widen(grad), 1, -1)
    if 0 in (*shape, *grad.shape):
        return jnp.zeros(shape, grad.dtype)

    def add(total: Array, box: Array, corners: Corners) -> Array:
        of_boxes = jnp.take(grad, box, 0, fill_value=0)
        for row, weight in corners:
            total = total.at[row].add(of_boxes * weight, mode="drop")
        return total

    total = jnp.zeros((batch * height * width, channels), grad.dtype)
    total = _for_all_samples(add, total, rois, shape, *options)
    return jnp.moveaxis(total.reshape(batch, height, width, channels), -1, 1)
