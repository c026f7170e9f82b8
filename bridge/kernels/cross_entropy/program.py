"""A Triton program that turns a row of logits into its loss and, in the same memory, its gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from flaxbridge.kernels import launch

_TILE, _PER_WARP = 16384, 1024


@dataclasses.dataclass(frozen=True)
class Spec:
    """A row has `width` logits, of which the first `vocabulary` count."""

    vocabulary: int
    width: int
    tile: int
    scale: float
    softcap: float | None
    with_gradient: bool


def softmax(
    capability: Any, vocabulary: int, logits: Array, labels: Array, shares: Array | None, options: Any
) -> tuple[Array, Any]:
    rows, width = logits.shape
    tile = min(_TILE, max(128, launch.power_of_two(width)))
    spec = Spec(vocabulary, width, tile, options.scale, options.softcap, shares is not None)
    inputs = [logits, labels, labels if shares is None else shares]
    losses, *gradient = launch.launch(
        loss_and_gradient,
        spec,
        (max(1, tile // _PER_WARP), 1),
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
    picked, _ = _scaled(tl.load(logits + label), spec)
    tiles: tl.constexpr = (spec.width + spec.tile - 1) // spec.tile
    peak, total = tl.full([], -3e38, tl.float32), tl.full([], 0, tl.float32)
    for tile in range(tiles):
        values, _unused = _load(logits, tile * spec.tile + tl.arange(0, spec.tile), spec)
        higher = tl.maximum(peak, tl.max(values))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
    tl.store(losses + row, tl.log(total) + (peak - picked))
    if spec.with_gradient:
        share, inverse = tl.load(shares + row), 1 / total
        tl.debug_barrier()  # Every thread has read the label's logit.
        for tile in range(tiles):  # Backward, since the last tiles are the likeliest to be in the cache.
            columns = (tiles - 1 - tile) * spec.tile + tl.arange(0, spec.tile)
            values, slope = _load(logits, columns, spec)
            gradient = (tl.exp(values - peak) * inverse - (columns == label)) * (share * slope)
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), columns < spec.width)
