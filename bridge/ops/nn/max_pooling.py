"""Max pooling with fixed, adaptive and fractional windows, and unpooling.

Indices count through the pooled axes of one channel. Among equal maxima the first wins, among NaNs the last.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.ops import sizes
from flaxbridge.ops.nn.pooling import Window, adaptive_windows
from flaxbridge.ops.pointwise.elementwise import with_tangents
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.shape.positions import bounded, repeating, write
from flaxbridge.ops.table import aten, lowering

Ints = Sequence[int]
_NOWHERE, _MOST_TILES = np.iinfo(np.int32).max, 9


def _identity(dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """The value and the index that lose to every real entry."""
    lowest = -np.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min
    return np.array(lowest, dtype), np.array(_NOWHERE, np.int32)


def _better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, i), (y, j) = a, b
    # Only primitives: with symbolic sizes, a reduction can't call the jitted functions of jax.numpy.
    among_nans = lax.bitwise_or(lax.eq(y, y), lax.gt(i, j))
    among_numbers = lax.bitwise_or(lax.gt(x, y), lax.bitwise_and(lax.eq(x, y), lax.lt(i, j)))
    keep = lax.select(lax.ne(x, x), among_nans, among_numbers)
    return lax.select(keep, x, y), lax.select(keep, i, j)


def _planes(x: Array, rank: int) -> Array:
    return x.reshape(math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))


def _pick(x: Array, indices: Array, rank: int) -> Array:
    """`x` at `indices`, which start with the same leading axes."""
    flat = _planes(indices, indices.ndim - x.ndim + rank)
    return jnp.take_along_axis(_planes(x, rank), flat, 1, mode="clip").reshape(indices.shape)


def _winners(x: Array, indices: Array, window: Window) -> Array:
    """`x` at `indices`, or 0 where a window saw only padding. The transpose is the pooling's gradient.

    A gather's transpose is a scatter, which is slow. So `x` is cut into tiles of one stride, and each window takes a
    masked sum of the few tiles that it touches.
    """
    rank = len(window.size)
    lead, plane, outputs = x.shape[:-rank], x.shape[-rank:], indices.shape[-rank:]
    spans = [
        d * (k - 1) // s + 1 for k, s, d in zip(window.size, window.stride, window.dilation, strict=True)
    ]
    if math.prod(spans) > _MOST_TILES or sizes.symbolic(*plane):
        return jnp.where(indices == _NOWHERE, 0, _pick(x, indices, rank))
    counts = [output + span - 1 for output, span in zip(outputs, spans, strict=True)]
    axes = list(zip(counts, window.stride, window.padding, plane, strict=True))
    edges = [(low, count * stride - low - length, 0) for count, stride, (low, _), length in axes]
    shape = [size for count, stride, _, _ in axes for size in (count, stride)]
    tiles = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * len(lead) + edges).reshape(*lead, *shape)
    # A place in the padding may get the index of a real one, but it holds zero.
    places = jnp.zeros(shape, jnp.int32)
    for axis, (_, stride, (low, _), length) in enumerate(axes):
        tile, inside = (lax.broadcasted_iota(jnp.int32, shape, 2 * axis + i) for i in range(2))
        places = places * length + tile * stride + inside - low
    within = tuple(range(len(lead) + 1, tiles.ndim, 2))
    wanted, total = jnp.expand_dims(indices, within), jnp.zeros(indices.shape, x.dtype)
    for offsets in itertools.product(*map(range, spans)):
        touched = (
            ...,
            *(s for i, n in zip(offsets, outputs, strict=True) for s in (slice(i, i + n), slice(None))),
        )
        total += jnp.where(places[touched] == wanted, tiles[touched], 0).sum(within)
    return total


def _winning_indices(x: Array, window: Window) -> Array:
    plane = x.shape[-len(window.size) :]
    positions = jnp.broadcast_to(lax.iota(jnp.int32, math.prod(plane)).reshape(plane), x.shape)
    return window.reduce((lax.stop_gradient(x), positions), _identity(x.dtype), _better)[1]


def _max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    # The maximum is a reduction of its own, so that unused indices are never computed.
    maximum = with_tangents(
        lambda x: window.reduce(x, _identity(x.dtype)[0], lax.max),
        lambda t, _, x: _winners(widen(t), _winning_indices(x, window), window),
    )
    return maximum(x), _winning_indices(x, window)


def _max_among(x: Array, positions: Sequence[Array]) -> tuple[Array, Array]:
    """Pools windows given by their `(..., outputs, size)` positions along each of the last axes."""
    rank = len(positions)
    flat = jnp.zeros((), jnp.int32)
    for axis, along in enumerate(positions):
        others = [i - 2 * rank for i in range(2 * rank) if i % rank != axis]
        flat = flat * x.shape[axis - rank] + jnp.expand_dims(along.astype(jnp.int32), others)
    flat = jnp.broadcast_to(flat, x.shape[:-rank] + flat.shape[-2 * rank :])
    candidates = _pick(lax.stop_gradient(x), flat, rank), flat
    _, indices = lax.reduce(candidates, _identity(x.dtype), _better, range(x.ndim, flat.ndim))
    return repeating(lambda x, indices: _pick(x, indices, rank), x, indices), indices


@lowering(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Array, outputs: Ints, *, out: Any) -> tuple[Array, Array]:
    if 0 in out[0].shape:
        return jnp.zeros(out[0].shape, x.dtype), jnp.zeros(out[0].shape, jnp.int32)
    inputs = x.shape[-len(outputs) :]
    pairs = list(zip(inputs, outputs, strict=True))
    if not sizes.symbolic(*inputs) and all(length % count == 0 for length, count in pairs):
        size = [length // count for length, count in pairs]
        return _max_pool(x, Window.between(inputs, outputs, size, size, (0,)))
    return _max_among(x, [adaptive_windows(*pair)[0] for pair in pairs])


@lowering(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max_pool(x: Array, kernel: Ints, outputs: Ints, samples: Array) -> tuple[Array, Array]:
    rank = len(outputs)
    samples = widen(samples[: x.shape[0]] if x.ndim == rank + 2 else samples[0])
    # Torch orders the samples (width, height) in two dimensions, but (time, height, width) in three.
    samples = samples[..., ::-1] if rank == 2 else samples
    positions = []
    for axis, (size, count) in enumerate(zip(kernel, outputs, strict=True)):
        last, sample = x.shape[axis - rank] - size, samples[..., axis, None]
        step = np.array(last, sample.dtype) / np.array(max(count - 1, 1), sample.dtype)
        start = jnp.trunc((jnp.arange(count, dtype=sample.dtype) + sample) * step) - jnp.trunc(sample * step)
        positions.append(start.astype(jnp.int32).at[..., -1].set(last)[..., None] + jnp.arange(size))
    return _max_among(x, positions)


def _place(values: Array, indices: Array, shape: Ints, rank: int, reduce: str | None = None) -> Array:
    """Zeros of `shape`, with `values` at `indices`."""
    planes = _planes(jnp.zeros(shape, values.dtype), rank)
    positions = jnp.arange(planes.shape[0])[:, None], bounded(_planes(indices, rank), planes.shape[1])
    return write(planes, positions, _planes(values, rank), reduce).reshape(shape)


def _check_unpool(x: Array, indices: Array, size: Ints, *_: Any) -> Checks:
    message = "Found an invalid max index: {} (output volumes are of size " + "x".join(map(str, size)) + ")"
    yield Check(outside(indices, 0, math.prod(size)), message, (indices,))


def _unpool_meta(x: torch.Tensor, indices: torch.Tensor, size: Ints, *options: Ints) -> torch.Tensor:
    # Torch's meta kernel reads the indices in some releases.
    rank = 3 if options else 2
    if indices.dtype != torch.int64:
        raise RuntimeError(f"elements in indices should be type int64 but got: {indices.dtype}")
    if len(size) != rank or min(size) < 0:
        raise RuntimeError(f"There should be exactly {rank} non-negative sizes, but got {list(size)}")
    if x.ndim - rank not in (1, 2) or 0 in x.shape[1:]:
        raise RuntimeError(f"Expected a {rank + 1}d or {rank + 2}d input, empty only in its batch: {x.shape}")
    if x.shape != indices.shape:
        raise RuntimeError(f"Expected shape of indices to be {x.shape}, but got {indices.shape}")
    if options and min(options[0]) <= 0:
        raise RuntimeError(f"strides should be greater than zero, but got stride: {list(options[0])}")
    return x.new_empty((*x.shape[:-rank], *size))


@lowering(aten.max_unpool2d, aten.max_unpool3d, check=_check_unpool, meta=_unpool_meta)
def max_unpool(x: Array, indices: Array, size: Ints, *_: Any, out: Any) -> Array:
    return _place(x, indices, out.shape, len(size))


def _register(rank: int, forward: Any, *backwards: Any) -> None:
    @lowering(forward)
    def max_pool(x: Array, *options: Any, out: Any) -> tuple[Array, Array]:
        return _max_pool(x, Window.between(x.shape[-rank:], out[0].shape[-rank:], *options[:5]))

    @lowering(*backwards, meta=lambda grad, x, *_: torch.empty_like(x))
    def max_pool_backward(grad: Array, x: Array, *options: Any) -> Array:
        # A dilated window that saw only padding has no index inside the input.
        indices = options[-1]
        inside = indices < math.prod(x.shape[-rank:])
        return _place(jnp.where(inside, grad, 0), jnp.where(inside, indices, 0), x.shape, rank, "sum")


_register(
    2,
    aten.max_pool2d_with_indices,
    aten.max_pool2d_with_indices_backward,
    aten.adaptive_max_pool2d_backward,
    aten.fractional_max_pool2d_backward,
)
_register(
    3,
    aten.max_pool3d_with_indices,
    aten.max_pool3d_with_indices_backward,
    aten.adaptive_max_pool3d_backward,
    aten.fractional_max_pool3d_backward,
)
