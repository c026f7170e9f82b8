"""Launches the Triton programs of a grouped matmul, with the tiles that timed best on an H100."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from flaxbridge.kernels import launch, nvidia
from flaxbridge.kernels.grouped import programs


class Tiling(NamedTuple):
    """Of the rows, the weights' inputs and their outputs."""

    m: int
    k: int
    n: int
    warps: int
    stages: int


@dataclasses.dataclass(frozen=True)
class Spec:
    groups: int
    slots: int
    k: int
    n: int
    tile_m: int
    tile_k: int
    tile_n: int
    transposed: bool
    precision: str


_TILINGS = {
    ("by_rows", "half"): Tiling(128, 64, 256, 8, 4),
    ("by_rows", "tf32"): Tiling(128, 32, 256, 8, 4),
    ("by_rows", "tf32x3"): Tiling(128, 32, 64, 4, 3),
    ("by_sums", "half"): Tiling(64, 128, 256, 8, 3),
    ("by_turned_sums", "tf32"): Tiling(32, 128, 256, 8, 3),
    ("by_turned_sums", "tf32x3"): Tiling(32, 128, 64, 4, 3),
}
# The TF32 units are fast only on operands that are contiguous along the sum. Others are transposed first, in blocks of
# this many rows. Weights are, once a group has about as many rows.
_TURNED_ROWS = 32
# It fits in the shared memory of every GPU that we support.
_SMALL = Tiling(_TURNED_ROWS, 32, 64, 4, 2)


def by_rows(
    x: Array, weights: Array, offsets: Array, capability: Any, *, transposed: bool, precision: Any
) -> Array:
    bounds = jnp.pad(offsets, 1, constant_values=(0, len(x)))
    shape = len(x), weights.shape[2 - transposed]
    if x.dtype == jnp.float32 and not transposed and len(x) >= _TURNED_ROWS * len(weights):
        weights, transposed = weights.mT, True
    return _run(
        programs.by_rows, [x, weights, bounds], shape, len(weights), capability, precision, transposed
    )


def by_sums(a: Array, b: Array, offsets: Array, capability: Any, *, precision: Any) -> Array:
    shape = len(offsets) - 1, a.shape[1], b.shape[1]
    if a.dtype != jnp.float32:
        return _run(programs.by_sums, [a, b, offsets], shape, shape[0], capability, precision, False)
    a, b = (
        jnp.pad(x, ((0, -len(x) % _TURNED_ROWS), (0, 0))).reshape(-1, _TURNED_ROWS, x.shape[1]).mT
        for x in (a, b)
    )
    return _run(programs.by_turned_sums, [a, b, offsets], shape, shape[0], capability, precision, False)


def _run(
    program: Any,
    inputs: list[Array],
    shape: Any,
    groups: int,
    capability: Any,
    precision: Any,
    transposed: bool,
) -> Array:
    k, n, dtype = inputs[0].shape[1], shape[-1], inputs[0].dtype
    m, units = inputs[0].size // k, "tf32x3" if nvidia.is_exact(dtype, precision) else "tf32"

    def run(tiling: Tiling) -> Array:
        sizes = max(m // groups, _TURNED_ROWS * (program is programs.by_turned_sums)), k, n
        tile_m, tile_k, tile_n = (
            max(16, min(t, launch.power_of_two(s))) for t, s in zip(tiling, sizes, strict=False)
        )
        spec = Spec(groups, launch.power_of_two(groups + 2), k, n, tile_m, tile_k, tile_n, transposed, units)
        # Each group, and each of the two margins, may end in a tile that is not full.
        down = m // tile_m + min(m, groups + 2) if program is programs.by_rows else groups * -(-k // tile_k)
        schedule = tiling.warps if min(tile_m, tile_k, tile_n) > 16 else 4, tiling.stages
        result = [jax.ShapeDtypeStruct(shape, dtype)]
        return launch.launch(program, spec, schedule, down * -(-n // tile_n), capability, inputs, result)[0]

    try:
        return run(_TILINGS[program.__name__, "half" if dtype.itemsize == 2 else units])
    except launch.TooLargeError:
        return run(_SMALL)
