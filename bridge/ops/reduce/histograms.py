"""Histograms in one or several dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.pointwise.arithmetic import divide
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.reduce.sorting import bisect
from flaxbridge.ops.table import aten, lowering

Bins = Sequence[Any]
Range = Sequence[float] | None


def _outer_edges(x: jax.Array, limits: Range, margin: float) -> tuple[jax.Array, jax.Array]:
    """The given limits, else the data's; an interval of no width grows by `margin` on either side."""
    if limits is not None:
        if not all(map(math.isfinite, limits)):
            raise RuntimeError(f"The histogram's range of {list(limits)} is not finite.")
        if limits[0] > limits[1]:
            raise RuntimeError(
                f"The histogram's max must be larger than min, but its range is {list(limits)}."
            )
    if limits is None and x.size:
        low, high = x.min(), x.max()
    else:
        low, high = (jnp.asarray(limit, x.dtype) for limit in limits or (0, 1))
    return jnp.where(low == high, low - margin, low), jnp.where(low == high, high + margin, high)


def _even_edges(x: jax.Array, bins: int, limits: Range) -> jax.Array:
    low, high = _outer_edges(x, limits, 0.5)
    step, k = divide(high - low, jnp.asarray(bins, x.dtype)), jnp.arange(bins + 1, dtype=x.dtype)
    # Counted from the nearer end, as `torch.linspace` does.
    return jnp.where(k < (bins + 1) // 2, low + step * k, high - step * (bins - k))


def _check_finite(x: jax.Array, *_: Any, range: Range = None, **__: Any) -> Checks:
    if range is None:
        message = "The range of the histogram's input is not finite. Give the range explicitly."
        yield Check(~jnp.isfinite(x), message)


def _check_histc(x: jax.Array, bins: int, low: float, high: float) -> Checks:
    return _check_finite(x, range=None if low == high else (low, high))


@lowering(aten.histc.default, check=_check_histc)
def histc(x: jax.Array, bins: int, low: float, high: float) -> jax.Array:
    x = widen(lax.stop_gradient(x)).ravel()
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
    start, end = _outer_edges(x, None if low == high else (low, high), 1)
    position = jnp.minimum(divide((x - start) * bins, end - start).astype(jnp.int32), bins - 1)
    return (
        jnp.zeros(bins, jnp.int32)
        .at[jnp.where((x >= start) & (x <= end), position, bins)]
        .add(1, mode="drop")
    )


def _columns(x: jax.Array) -> list[jax.Array]:
    return [lax.stop_gradient(x[..., d]).ravel() for d in range(x.shape[-1])]


def _counts_meta(
    x: torch.Tensor, bins: Bins, *, weight: torch.Tensor | None = None, **options: Any
) -> torch.Tensor:
    if x.dim() < 2 or len(bins) != x.shape[-1]:
        raise RuntimeError(
            f"histogramdd: expected one entry of bins for each column of an input of shape {x.shape}"
        )
    if not x.is_floating_point():
        raise NotImplementedError(f"histogram is not implemented for {x.dtype}")
    if any(t.dtype != x.dtype for t in (*bins, weight) if isinstance(t, torch.Tensor)):
        raise RuntimeError("torch.histogram: input, bins and weight should have the same dtype")
    if any(isinstance(b, torch.Tensor) and b.dim() != 1 for b in bins):
        raise RuntimeError("torch.histogram: bins tensor should have one dimension")
    if weight is not None and weight.numel() != math.prod(x.shape[:-1]):
        raise RuntimeError("torch.histogram: weight should have one value for each point of the input")
    if options.get("range") is not None and len(options["range"]) != 2 * len(bins):
        raise RuntimeError(f"torch.histogram: range should have {2 * len(bins)} elements")
    shape = [b.numel() - 1 if isinstance(b, torch.Tensor) else b for b in bins]
    if min(shape, default=1) <= 0:
        raise RuntimeError(f"torch.histogram(): bins must be > 0, but got {shape}")
    return x.new_empty(shape)


def _edges_meta(x: torch.Tensor, bins: Bins, **options: Any) -> list[torch.Tensor]:
    return [x.new_empty(size + 1) for size in _counts_meta(x, bins, **options).shape]


def _histogram_meta(x: torch.Tensor, bins: Any, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    counts = _counts_meta(x.reshape(x.numel(), 1), [bins], **options)
    return counts, x.new_empty(counts.numel() + 1)


@lowering(aten._histogramdd_bin_edges.default, meta=_edges_meta, check=_check_finite)
def bin_edges(x: jax.Array, bins: Bins, *, range: Range, **_: Any) -> list[jax.Array]:
    return [
        _even_edges(column, bins[d], None if range is None else range[2 * d : 2 * d + 2])
        for d, column in enumerate(_columns(x))
    ]


@lowering(aten._histogramdd_from_bin_tensors.default, meta=_counts_meta)
def count_between(x: jax.Array, edges: Bins, *, weight: jax.Array | None, density: bool) -> jax.Array:
    shape = [row.size - 1 for row in edges]
    # The last bin holds its right edge too. A point outside goes one past it, and is dropped.
    cells = tuple(
        jnp.where((v >= row[0]) & (v <= row[-1]), jnp.minimum(bisect(row, v, True), size) - 1, size)
        for v, row, size in zip(_columns(x), edges, shape, strict=True)
    )
    amounts = jnp.int32(1) if weight is None else widen(weight).ravel()
    counts = widen(jnp.zeros(shape, amounts.dtype).at[cells].add(amounts, mode="drop").astype(x.dtype))
    if density:
        counts = counts / counts.sum() / math.prod(jnp.ix_(*(jnp.diff(row) for row in edges)))
    return counts


@lowering(aten._histogramdd_from_bin_cts.default, meta=_counts_meta, check=_check_finite)
def count_evenly(x: jax.Array, bins: Bins, *, range: Range, **options: Any) -> jax.Array:
    return count_between(x, bin_edges(x, bins, range=range), **options)


@lowering(aten.histogram.bins_tensor, meta=_histogram_meta)
def histogram_between(x: jax.Array, edges: jax.Array, **options: Any) -> tuple[jax.Array, jax.Array]:
    return count_between(x.reshape(x.size, 1), [edges], **options), edges


@lowering(aten.histogram.bin_ct, meta=_histogram_meta, check=_check_finite)
def histogram(x: jax.Array, bins: int, *, range: Range, **options: Any) -> tuple[jax.Array, jax.Array]:
    return histogram_between(x, _even_edges(lax.stop_gradient(x), bins, range), **options)
