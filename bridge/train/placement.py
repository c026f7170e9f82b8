"""Puts values on a mesh, which may span several processes."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from flaxbridge.base import arrays, dtypes, wide
from flaxbridge.base.compat import torch_modes
from flaxbridge.base.mesh_axes import MODEL_AXES, device_count
from flaxbridge.dispatch import randomness
from flaxbridge.tensor.tensor import Tensor, array_of


def is_data(x: Any) -> bool:
    return isinstance(x, torch.Tensor | jax.Array) or (
        isinstance(x, np.ndarray) and dtypes.has_torch_dtype(x)
    )


def source(leaf: Any) -> Any:
    """A leaf's values where they are: a JAX array, or a NumPy array that nobody else will write to."""
    if isinstance(leaf, Tensor):
        return array_of(leaf)
    if isinstance(leaf, jax.Array):
        return leaf
    with torch_modes.plain_torch():
        tensor = (
            leaf.detach()
            if isinstance(leaf, torch.Tensor)
            else arrays.from_numpy(dtypes.as_jax_reads(np.asarray(leaf)))
        )
        arrays.check_readable(tensor)
        if tensor.is_cuda:
            return arrays.tensor_to_array(tensor)
        return arrays.to_numpy(tensor.clone())


def put(value: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """The whole of a `source`, of which each device receives only its part."""
    if sharding.is_fully_addressable or not _is_local(value) or not dtypes.has_torch_dtype(value):
        return wide.put(value, sharding)
    # Here device_put would gather every process's copy on each device, to compare them.
    host = np.asarray(value)
    with wide.allowing(host.dtype):
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])


def _is_local(value: Any) -> bool:
    return not isinstance(value, jax.Array) or value.is_fully_addressable


def first_disagreement(leaves: Sequence[Any], mesh: Mesh) -> int | None:
    """The position of a leaf that each process of the mesh holds for itself, with different values."""
    if not mesh.is_multi_process or not leaves:
        return None
    sums = np.zeros(len(leaves), np.uint32)
    for i, value in enumerate(map(source, leaves)):
        if _is_local(value) and dtypes.has_torch_dtype(value):
            sums[i] = zlib.crc32(np.asarray(value).tobytes())
    differing = np.flatnonzero((multihost_utils.process_allgather(sums) != sums).any(axis=0))
    return int(differing[0]) if differing.size else None


def common_key(mesh: Mesh) -> jax.Array:
    """A key from torch's generator: the first process's, since a program's inputs must agree everywhere."""
    seed = randomness.draw_seed()
    return randomness.key_from_seed(
        multihost_utils.broadcast_one_to_all(seed) if mesh.is_multi_process else seed
    )


def batch_axes(mesh: Mesh) -> tuple[str, ...]:
    return tuple(axis for axis in mesh.axis_names if axis not in MODEL_AXES)


def batch_sharding(mesh: Mesh, shape: Sequence[int]) -> NamedSharding:
    """Splits the first dimension over as many of the batch axes as divide it."""
    axes: tuple[str, ...] = ()
    for axis in batch_axes(mesh) if shape else ():
        if shape[0] % device_count(mesh, (*axes, axis)) == 0:
            axes += (axis,)
    return NamedSharding(mesh, P(axes) if axes else P())
