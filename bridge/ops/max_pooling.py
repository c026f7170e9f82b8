"""Max pooling with fixed, adaptive and fractional windows, and unpooling.

Indices count through the pooled axes of one channel. Among equal maxima the first wins, among NaNs the last.
Under `jax.grad`, a fixed window with several NaNs gives its gradient to the first of them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from flaxbridge.ops import sizes
from flaxbridge.ops.pooling import Window, adaptive_windows
from flaxbridge.ops.positions import bounded, check_range, write
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, lowering

Ints = Sequence[int]


def _identity(dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """The value and the index that lose to every real entry."""
    lowest = -np.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min
    return np.array(lowest, dtype), np.array(np.iinfo(np.int32).max, np.int32)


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _window_maximum(x: Array, window: Window) -> Array:
    return window.reduce(x, _identity(x.dtype)[0], lax.max)


@_window_maximum.defjvp
def _window_maximum_jvp(window: Window, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # JAX's rule passes over a NaN, and gives the gradient of a window full of -inf to the padding.
    (x,) = primals
    ranked = jnp.where(jnp.isnan(x), jnp.inf, jnp.maximum(x, jnp.finfo(x.dtype).min))
    _, tangent = jax.jvp(lambda x: _window_maximum.fun(x, window), (lax.stop_gradient(ranked),), tangents)
    return _window_maximum(x, window), tangent


def _max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    rank, identity = len(window.size), _identity(x.dtype)
    plane = x.shape[-rank:]
    positions = jnp.broadcast_to(lax.iota(jnp.int32, math.prod(plane)).reshape(plane), x.shape)
    _, indices = window.reduce((lax.stop_gradient(x), positions), identity, _better)
    if max(window.dilation) > 1:
        # JAX can't differentiate a dilated maximum. Such a window may also miss the input altogether.
        return jnp.where(indices == identity[1], identity[0], _pick(x, indices, rank)), indices
    # A reduction of its own, so that XLA drops the one above when the indices are unused.
    return _window_maximum(x, window), indices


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
    return _pick(x, indices, rank), indices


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


def _check_unpool(x: Array, indices: Array, size: Ints, *_: Any) -> None:
    message = "Found an invalid max index: {} (output volumes are of size " + "x".join(map(str, size)) + ")"
    check_range(indices, 0, math.prod(size), lambda index: RuntimeError(message.format(index)))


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
