"""The tiles of each program, as they timed best on an H100."""

from __future__ import annotations

import dataclasses

from flaxbridge.kernels import nvidia
from flaxbridge.kernels.attention.call import Call
from flaxbridge.kernels.attention.flash.spec import Tiling, width

_PROGRAMS = ("output", "query_gradient", "key_gradients")
# By kind of product and by head size: (rows, columns, warps, stages) for each program. Small tiles win mostly, since
# two or three programs then share a multiprocessor, and one's softmax runs beside another's products.
_TILINGS = {
    ("half", 64): ((64, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 3)),
    ("half", 128): ((64, 64, 4, 3), (64, 64, 4, 2), (32, 64, 4, 3)),
    ("half", 256): ((128, 64, 8, 2), (64, 64, 4, 2), (64, 64, 8, 2)),
    ("half, dense", 64): ((64, 64, 4, 3), (64, 64, 4, 3), (128, 64, 4, 2)),
    ("half, dense", 128): ((64, 32, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2)),
    ("tf32", 64): ((128, 64, 8, 2), (64, 64, 4, 2), (64, 64, 4, 2)),
    ("exact", 64): ((64, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
    ("exact", 128): ((128, 32, 8, 2), (64, 32, 4, 2), (32, 32, 4, 2)),
    ("exact", 256): ((32, 32, 4, 2), (32, 16, 4, 2), (16, 32, 4, 2)),
}


def choose_tiling(program: str, call: Call) -> Tiling:
    size = max(64, width(call.q.shape[3]), width(call.v.shape[3]))
    if call.q.dtype.name == "float32":
        kinds = ["exact"] if nvidia.is_exact(call.q.dtype, call.precision) else ["tf32", "exact"]
    else:
        dense = any(array is not None for array in (call.bias, call.mask, call.q_segment_ids))
        kinds = ["half, dense", "half"] if dense else ["half"]
    line = next(_TILINGS[kind, size] for kind in kinds if (kind, size) in _TILINGS)
    return Tiling(*line[_PROGRAMS.index(program)])


def smaller(tiling: Tiling) -> Tiling | None:
    """The next tiling to try on a GPU whose shared memory is too small for this one."""
    if tiling.stages > 2:
        return dataclasses.replace(tiling, stages=2)
    if tiling.rows == tiling.columns == 16:
        return None
    side = "rows" if tiling.rows > tiling.columns else "columns"
    return dataclasses.replace(tiling, warps=4, **{side: getattr(tiling, side) // 2})
