"""The named axes of a mesh: what a name means by convention, and how a `PartitionSpec` lists them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from flaxbridge.base.compat import jax_core

# Axes with these names split a layer's features, and so attention's heads.
MODEL_AXES = ("head", "heads", "model", "mp", "tensor", "tp")
LENGTH_AXES = ("context", "cp", "length", "ring", "seq", "sequence", "sp")
# Beside an axis named "fsdp", these hold whole copies of the model.
REPLICA_AXES = ("data", "dp", "replica")


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def device_count(mesh: Mesh | AbstractMesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def batch_axes(x: jax.Array, per_channel: Sequence[jax.Array]) -> tuple[str, ...]:
    """The axes of the running `shard_map` over which `x` has other samples.

    A model axis that splits the `per_channel` arrays has other channels. With `check_vma=False` JAX doesn't know
    what varies, so only the names tell.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual or not jax_core.tracks_varying_axes():
        return tuple(axis for axis in manual if axis not in MODEL_AXES)
    varying, *channels = (jax.typeof(array).manual_axis_type.varying for array in (x, *per_channel))
    split = {axis for axes in channels for axis in axes if axis in MODEL_AXES}
    return tuple(axis for axis in manual if axis in varying - split)
