"""A Triton program that turns a row of logits into its loss and, in the same memory, its gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from flaxbridge.kernels import launch

# The most warps for a row, and how many loads of 8 logits each thread has in flight.
_WARPS, _LOADS = 16, 2


@dataclasses.dataclass(frozen=True)
class Spec:
    """A row has `width` logits, of which the first `vocabulary` count."""

    vocabulary: int
    width: int
    threads: int
    loads: int
    scale: float
    softcap: float | None
    with_gradient: bool


def softmax(
    capability: Any, vocabulary: int, logits: Array, labels: Array, shares: Array | None, options: Any
) -> tuple[Array, Any]:
    rows, width = logits.shape
    warps = min(_WARPS, launch.power_of_two(width // 2048))
    spec = Spec(vocabulary, width, 32 * warps, _LOADS, options.scale, options.softcap, shares is not None)
    inputs = [logits, labels, labels if shares is None else shares]
    losses, *gradient = launch.launch(
        loss_and_gradient,
        spec,
        (warps, 1),
        rows,
        capability,
        inputs,
        [jax.ShapeDtypeStruct((rows,), jnp.float32)],
        updated=None if shares is None else 0,
    )
    return losses, gradient[0] if gradient else None


@triton.jit
def _scaled(logits: tl.tensor, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logits as the softmax sees them, and their derivative."""
    logits, slope = logits.to(tl.float32) * spec.scale, spec.scale
    if spec.softcap is not None:
        bent = 2 / (1 + tl.exp(-2 * logits)) - 1
        logits, slope = spec.softcap * bent, spec.scale * spec.softcap * (1 - bent * bent)
    return logits, slope


@triton.jit
def _load(logits: tl.tensor, columns: tl.tensor, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # A mask that ends at an odd vocabulary would make every load a single element.
    values, slope = _scaled(tl.load(logits + columns, columns < spec.width, 0), spec)
    return tl.where(columns < spec.vocabulary, values, -float("inf")), slope


@triton.jit
def loss_and_gradient(
    logits: tl.tensor, labels: tl.tensor, shares: tl.tensor, losses: tl.tensor, spec: tl.constexpr
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * spec.width
    label = tl.load(labels + row)
    picked, own_slope = _scaled(tl.load(logits + label), spec)
    tile: tl.constexpr = spec.loads * spec.threads * 8
    tiles: tl.constexpr = (spec.width + tile - 1) // tile
    # Each thread keeps the statistics of its own logits, so the loop has no barrier.
    places = tl.arange(0, spec.loads)[:, None, None] * (spec.threads * 8)
    places += tl.arange(0, spec.threads)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]
    peaks, totals = tl.full([spec.threads], -3e38, tl.float32), tl.zeros([spec.threads], tl.float32)
    for index in range(tiles):
        values, _unused = _load(logits, index * tile + places, spec)
        higher = tl.maximum(peaks, tl.max(tl.max(values, 2), 0))
        terms = tl.sum(tl.sum(tl.exp(values - higher[None, :, None]), 2), 0)
        peaks, totals = higher, totals * tl.exp(peaks - higher) + terms
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp(peaks - peak))
    tl.store(losses + row, tl.log(total) + (peak - picked))
    if spec.with_gradient:
        share = tl.load(shares + row)
        factor = share / total
        tl.debug_barrier()  # Every thread has read the label's logit, which is written last.
        for index in range(tiles):  # Backward, since the last tiles are the likeliest to be in the cache.
            columns = (tiles - 1 - index) * tile + places
            values, slope = _load(logits, columns, spec)
            gradient = tl.exp(values - peak) * factor * slope
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), columns < spec.width)
        tl.debug_barrier()
        own = (tl.exp(picked - peak) / total - 1) * share * own_slope
        tl.store(logits + label, own.to(logits.dtype.element_ty))
