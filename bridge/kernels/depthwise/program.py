"""A Triton program for a depthwise convolution.

A thread keeps several rows of one column in registers, so that each value that it loads serves a whole column of the
kernel. A strip is those rows of one image. The strips' columns are numbered through, and cut into tiles.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from flaxbridge.kernels import launch

# The most rows of a strip, the elements of a row that one thread has, and the warps.
_ROWS, _PER_THREAD, _WARPS = 7, 4, 4


@dataclasses.dataclass(frozen=True)
class Spec:
    height: int
    width: int
    out_height: int
    out_width: int
    channels: int
    kernel_height: int
    kernel_width: int
    top: int
    left: int
    rows: int
    strips: int
    """Of one image."""
    columns: int
    """Of all strips."""
    tile: int
    channel_tile: int


def convolve(x: Array, weight: Array, shape: Any, padding: Any, capability: Any) -> Array:
    strips, channels = -(-shape[1] // _ROWS), x.shape[3]
    channel_tile = min(64, channels & -channels)
    tile, columns = 32 * _WARPS * _PER_THREAD // channel_tile, len(x) * strips * shape[2]
    sizes = *x.shape[1:3], *shape[1:], *weight.shape[:2], *padding
    spec = Spec(*sizes, -(-shape[1] // strips), strips, columns, tile, channel_tile)  # type: ignore[call-arg]
    inputs, result = [x, weight.astype(jnp.float32)], jax.ShapeDtypeStruct(shape, x.dtype)
    copies = -(-columns // tile) * (channels // channel_tile)
    return launch.launch(depthwise, spec, (_WARPS, 1), copies, capability, inputs, [result])[0]


@triton.jit
def _row(
    array: tl.tensor, at: tl.tensor, height: tl.constexpr, width: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    image, row, column, channels = at
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return array + (((image * height + row) * width + column) * spec.channels + channels), inside


@triton.jit
def depthwise(x: tl.tensor, weight: tl.tensor, out: tl.tensor, spec: tl.constexpr) -> None:
    across: tl.constexpr = spec.channels // spec.channel_tile
    channels = tl.program_id(0) % across * spec.channel_tile + tl.arange(0, spec.channel_tile)[None, :]
    place = tl.program_id(0) // across * spec.tile + tl.arange(0, spec.tile)[:, None]
    image, row = place // spec.out_width // spec.strips, place // spec.out_width % spec.strips * spec.rows
    column = tl.where(
        place < spec.columns, place % spec.out_width, 2**30
    )  # Past the end is outside the image.
    zeros = tl.zeros([spec.tile, spec.channel_tile], tl.float32)
    sums = ()
    for _ in tl.static_range(spec.rows):
        sums += (zeros,)
    for j in range(spec.kernel_width):
        rows, taps, new = (), (), ()
        for i in tl.static_range(spec.rows + spec.kernel_height - 1):
            at = image, row + (i - spec.top), column + (j - spec.left), channels
            pointers, inside = _row(x, at, spec.height, spec.width, spec)
            rows += (tl.load(pointers, inside, 0).to(tl.float32),)
        for i in tl.static_range(spec.kernel_height):
            # Loaded in the tile's shape, or Triton would pass it through shared memory.
            places = (i * spec.kernel_width + j) * spec.channels + channels
            taps += (tl.load(weight + tl.broadcast_to(places, zeros.shape)),)
        for r in tl.static_range(spec.rows):
            total = sums[r]
            for i in tl.static_range(spec.kernel_height):
                total += rows[r + i] * taps[i]
            new += (total,)
        sums = new
    for r in tl.static_range(spec.rows):
        pointers, inside = _row(
            out, (image, row + r, column, channels), spec.out_height, spec.out_width, spec
        )
        tl.store(pointers, sums[r].to(out.dtype.element_ty), inside)
