"""Meshes of the four host devices."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

AXIS_TYPES = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def make_mesh(axis_type=AxisType.Explicit, **sizes):
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=jax.devices("cpu")
    )


def sharded(arrays, mesh, spec):
    return jax.device_put(arrays, NamedSharding(mesh, spec))
