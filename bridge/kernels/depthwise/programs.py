"""Triton programs for a depthwise convolution and for its weight's gradient.

A thread keeps several rows of one column in registers, so that each value that it loads serves a whole column of the
kernel. A strip is those rows of one image. The strips' columns are numbered through, and cut into tiles.
"""

# Triton takes no annotation on the tuples that these programs grow.
# mypy: disable-error-code="assignment, var-annotated"
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from flaxbridge.kernels import launch

# The most rows of a strip, the elements of a row that one thread has, and the warps.
_TILINGS = {"convolve": (7, 4, 4), "correlate": (7, 4, 4)}
# About so many copies share the weight's gradient, whose parts are then summed.
_COPIES = 528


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
    parts: int
    shifts: int


def _describe(name: str, x: Array, result: Any, kernel: Any, padding: Any) -> tuple[Spec, int, int]:
    """The constants, the warps and the copies."""
    (most, per_thread, warps), channels = _TILINGS[name], x.shape[3]
    strips = -(-result[1] // most)
    channel_tile = min(64, channels & -channels)
    shifts = launch.power_of_two(kernel[1]) if name == "correlate" else 1
    tile, columns = max(1, 32 * warps * per_thread // (channel_tile * shifts)), len(x) * strips * result[2]
    parts, across = -(-columns // tile), channels // channel_tile
    parts = min(parts, -(-_COPIES // across)) if name == "correlate" else parts
    sizes = *x.shape[1:3], *result[1:], *kernel[:2], *padding, -(-result[1] // strips), strips, columns
    return Spec(*sizes, tile, channel_tile, parts, shifts), warps, parts * across  # type: ignore[call-arg]


def convolve(x: Array, weight: Array, shape: Any, padding: Any, capability: Any) -> Array:
    spec, warps, copies = _describe("convolve", x, shape, weight.shape, padding)
    inputs, result = [x, weight.astype(jnp.float32)], jax.ShapeDtypeStruct(shape, x.dtype)
    return launch.launch(depthwise, spec, (warps, 1), copies, capability, inputs, [result])[0]


def correlate(x: Array, dy: Array, shape: Any, padding: Any, capability: Any) -> Array:
    spec, warps, copies = _describe("correlate", x, dy.shape, shape, padding)
    parts = jax.ShapeDtypeStruct((spec.parts, *shape), jnp.float32)
    found = launch.launch(depthwise_weight, spec, (warps, 1), copies, capability, [x, dy], [parts])[0]
    return found.sum(0).astype(x.dtype)


@triton.jit
def _locate(tile: tl.tensor, spec: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The image, the first row and the column of each place in a tile. A place past the end is right of its image."""
    place = tile * spec.tile + tl.arange(0, spec.tile * spec.shifts)[:, None] // spec.shifts
    strip = place // spec.out_width
    column = tl.where(place < spec.columns, place % spec.out_width, 2**30)
    return strip // spec.strips, strip % spec.strips * spec.rows, column


@triton.jit
def _row(
    array: tl.tensor, at: tl.tensor, height: tl.constexpr, width: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    image, row, column, channels = at
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return array + (((image * height + row) * width + column) * spec.channels + channels), inside


@triton.jit
def _load(
    array: tl.tensor, at: tl.tensor, height: tl.constexpr, width: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    pointers, inside = _row(array, at, height, width, spec)
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def depthwise(x: tl.tensor, weight: tl.tensor, out: tl.tensor, spec: tl.constexpr) -> None:
    across: tl.constexpr = spec.channels // spec.channel_tile
    channels = tl.program_id(0) % across * spec.channel_tile + tl.arange(0, spec.channel_tile)[None, :]
    image, row, column = _locate(tl.program_id(0) // across, spec)
    zeros = tl.zeros([spec.tile, spec.channel_tile], tl.float32)
    sums = ()
    for _ in tl.static_range(spec.rows):
        sums += (zeros,)
    for j in range(spec.kernel_width):
        rows, taps, new = (), (), ()
        for i in tl.static_range(spec.rows + spec.kernel_height - 1):
            at = image, row + (i - spec.top), column + (j - spec.left), channels
            rows += (_load(x, at, spec.height, spec.width, spec),)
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


@triton.jit
def depthwise_weight(x: tl.tensor, dy: tl.tensor, out: tl.tensor, spec: tl.constexpr) -> None:
    """A tile has each of its places once for each column of the kernel."""
    across: tl.constexpr = spec.channels // spec.channel_tile
    part = tl.program_id(0) // across
    channels = tl.program_id(0) % across * spec.channel_tile + tl.arange(0, spec.channel_tile)[None, :]
    shift = tl.arange(0, spec.tile * spec.shifts)[:, None] % spec.shifts - spec.left
    sums = ()
    for _ in tl.static_range(spec.kernel_height):
        sums += (tl.zeros([spec.tile * spec.shifts, spec.channel_tile], tl.float32),)
    for tile in range(part, (spec.columns + spec.tile - 1) // spec.tile, spec.parts):
        image, row, column = _locate(tile, spec)
        given, rows, new = (), (), ()
        for r in tl.static_range(spec.rows):
            given += (_load(dy, (image, row + r, column, channels), spec.out_height, spec.out_width, spec),)
        for i in tl.static_range(spec.rows + spec.kernel_height - 1):
            at = image, row + (i - spec.top), column + shift, channels
            rows += (_load(x, at, spec.height, spec.width, spec),)
        for i in tl.static_range(spec.kernel_height):
            total = sums[i]
            for r in tl.static_range(spec.rows):
                total += rows[r + i] * given[r]
            new += (total,)
        sums = new
    j = tl.arange(0, spec.shifts)[:, None]
    for i in tl.static_range(spec.kernel_height):
        found = tl.sum(sums[i].reshape(spec.tile, spec.shifts, spec.channel_tile), 0)
        places = ((part * spec.kernel_height + i) * spec.kernel_width + j) * spec.channels + channels
        tl.store(out + places, found, j < spec.kernel_width)
