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
    ("by_rows", "half"): Tiling(128, 64, 256, 8, 3),
    ("by_rows", "tf32"): Tiling(128, 32, 128, 8, 3),
    ("by_rows", "exact"): Tiling(128, 32, 128, 8, 3),
    ("by_sums", "half"): Tiling(64, 128, 256, 8, 3),
    ("by_sums", "tf32"): Tiling(32, 128, 128, 8, 3),
    ("by_sums", "exact"): Tiling(32, 128, 128, 8, 3),
}
_PRECISIONS = {"half": "tf32", "tf32": "tf32", "exact": "tf32x3"}
# It fits in the shared memory of every GPU that we support.
_SMALL = Tiling(64, 32, 64, 4, 2)


def by_rows(
    x: Array, weights: Array, offsets: Array, capability: Any, *, transposed: bool, precision: Any
) -> Array:
    bounds = jnp.pad(offsets, 1, constant_values=(0, len(x)))
    shape = len(x), weights.shape[2 - transposed]
    return _run(
        programs.by_rows, [x, weights, bounds], shape, len(weights), capability, precision, transposed
    )


def by_sums(a: Array, b: Array, offsets: Array, capability: Any, *, precision: Any) -> Array:
    shape = len(offsets) - 1, a.shape[1], b.shape[1]
    return _run(programs.by_sums, [a, b, offsets], shape, shape[0], capability, precision, False)


def _run(
    program: Any,
    inputs: list[Array],
    shape: Any,
    groups: int,
    capability: Any,
    precision: Any,
    transposed: bool,
) -> Array:
    (m, k), n, dtype = inputs[0].shape, shape[-1], inputs[0].dtype
    kind = "half" if dtype.itemsize == 2 else "exact" if nvidia.is_exact(dtype, precision) else "tf32"

    def run(tiling: Tiling) -> Array:
        tiles = [
            max(16, min(t, launch.power_of_two(s))) for t, s in zip(tiling, (m // groups, k, n), strict=False)
        ]
        spec = Spec(groups, launch.power_of_two(groups + 2), k, n, *tiles, transposed, _PRECISIONS[kind])  # type: ignore[call-arg]
        # Each group, and each of the two margins, may end in a tile that is not full.
        row_tiles = m // spec.tile_m + min(m, groups + 2)
        down = row_tiles if program is programs.by_rows else groups * -(-k // spec.tile_k)
        result = [jax.ShapeDtypeStruct(shape, dtype)]
        warps = tiling.warps if min(tiles) > 16 else 4
        copies = down * -(-n // spec.tile_n)
        return launch.launch(program, spec, (warps, tiling.stages), copies, capability, inputs, result)[0]

    try:
        return run(_TILINGS[program.__name__, kind])
    except launch.TooLargeError:
        return run(_SMALL)
