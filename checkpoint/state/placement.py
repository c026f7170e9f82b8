"""Turns the bytes read from a checkpoint into tensors and arrays, on the devices where they belong."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import torch

from flaxbridge.base import arrays, dtypes, wide
from flaxbridge.base.compat import jax_core, torch_modes
from flaxbridge.checkpoint.errors import naming
from flaxbridge.checkpoint.state import element_types
from flaxbridge.checkpoint.state.structure import SavedArray
from flaxbridge.checkpoint.store.records import Box
from flaxbridge.tensor.tensor import Tensor, exact_array


@dataclasses.dataclass(frozen=True)
class Target:
    """The form that a leaf is to take. `home` is a torch device or a JAX sharding; None is the default."""

    library: str
    dtype: str
    home: Any = None
    parameter: bool = False
    requires_grad: bool = False


def default_target(saved: SavedArray, framework: str) -> Target:
    """The framework's own kind of leaf, unless that could not hold the same bits."""
    traits, dtype = saved.traits, saved.dtype
    if traits.key_impl is not None:
        return Target("jax", dtype)
    in_numpy, in_torch = element_types.numpy_type(dtype), element_types.torch_type(dtype)
    if in_numpy is None or (framework == "torch" and in_torch is not None and traits.origin != "numpy"):
        return Target("torch", dtype, None, traits.parameter, traits.requires_grad)
    return Target("jax" if traits.origin != "numpy" and element_types.jax_holds(dtype) else "numpy", dtype)


def target_like(leaf: Any, framework: str) -> Target:
    """The form of a leaf of `like`. A bare shape and dtype leaves the choice to `framework`."""
    if dtypes.is_key(leaf):
        return Target("jax", str(leaf.dtype), _sharding(leaf))
    dtype = element_types.name_of(leaf.dtype)
    if isinstance(leaf, torch.Tensor):
        flags = isinstance(leaf, torch.nn.Parameter), leaf.requires_grad
        if isinstance(leaf, Tensor):
            return Target("bridge", dtype, _sharding(exact_array(leaf)), *flags)
        return Target("torch", dtype, None if leaf.device.type in ("meta", "cpu") else leaf.device, *flags)
    if isinstance(leaf, np.ndarray):
        return Target("numpy", dtype)
    is_bare = isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None
    if is_bare and framework == "torch" and element_types.torch_type(dtype) is not None:
        return Target("torch", dtype)
    return Target("jax", dtype, _sharding(leaf)) if element_types.jax_holds(dtype) else Target("numpy", dtype)


def _sharding(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not leaf.committed:
        # Committing it to its device would stop it from being used together with sharded arrays.
        return None
    sharding = leaf.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `eval_shape` names no devices, and stands for the mesh that is set now.
        if sharding.mesh.empty:
            return None
        mesh = jax.sharding.get_mesh()
        if mesh.empty:
            raise ValueError(
                "Its sharding names a mesh but no devices. Load inside `with jax.set_mesh(mesh):`."
            )
        return jax.NamedSharding(mesh, sharding.spec)
    return sharding


def _spans_processes(home: Any) -> bool:
    return isinstance(home, jax.sharding.Sharding) and not home.is_fully_addressable


def local_boxes(target: Target, shape: tuple[int, ...]) -> list[Box] | None:
    """The parts of an array that this process will hold, or None for all of it."""
    if not _spans_processes(target.home):
        return None
    return list(target.home.addressable_devices_indices_map(shape).values())


def _put(host: np.ndarray, home: Any) -> jax.Array:
    if _spans_processes(home):
        # `device_put` would compare the whole array among the processes, and each has read only its part.
        return jax.make_array_from_callback(host.shape, home, host.__getitem__, host.dtype)
    return jax.device_put(host, home)


class Placer:
    """Makes each stored array once for each form that is asked for, so that tied leaves are one object."""

    def __init__(self, buffers: dict[int, np.ndarray]) -> None:
        self._buffers = buffers
        self._made: dict[Hashable, Any] = {}
        self._adopted: set[int] = set()

    def make(self, saved: SavedArray, target: Target) -> Any:
        key = saved.index, target
        if key not in self._made:
            bare = dataclasses.replace(target, parameter=False, requires_grad=False)
            if target == bare:
                with naming(saved.path), jax_core.eagerly():
                    self._made[key] = self._convert(saved, target)
            else:
                self._made[key] = with_autograd(self.make(saved, bare), target)
        return self._made[key]

    def _convert(self, saved: SavedArray, target: Target) -> Any:
        source, buffer = saved.source, self._buffers[saved.index]
        if saved.index in self._adopted:
            # A write to a tensor must not show in an array made from the same bytes.
            buffer = buffer.copy()
        self._adopted.add(saved.index)
        if target.library == "torch" and target.dtype == source.dtype:
            tensor = as_tensor(buffer, source.dtype, source.shape)
            with torch_modes.plain_torch():
                return tensor if target.home is None else tensor.to(target.home)
        host = buffer.view(np.dtype(element_types.numpy_type(source.dtype))).reshape(source.shape)
        if saved.traits.key_impl is not None:
            return jax.random.wrap_key_data(_put(host, target.home), impl=saved.traits.key_impl)
        made = place(host if target.dtype == source.dtype else cast_exactly(host, target.dtype), target)
        return jax_core.weakly_typed(made) if saved.traits.weak_type and target.library == "jax" else made


def as_tensor(buffer: np.ndarray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """A CPU tensor on the same memory."""
    with torch_modes.plain_torch():
        if not buffer.size:
            return torch.empty(shape, dtype=element_types.torch_type(dtype))
        tensor: Any = torch.empty(0, dtype=element_types.torch_type(dtype))
        return tensor.set_(torch.from_numpy(buffer).untyped_storage(), 0, shape)


def cast_exactly(host: np.ndarray, dtype: str) -> np.ndarray:
    cast = host.astype(element_types.numpy_type(dtype))
    if not np.array_equal(cast, host, equal_nan=True):
        raise OverflowError(
            f"The saved values do not fit in {dtype}, which `like` asks for. Use {host.dtype}."
        )
    return cast


def place(host: np.ndarray, target: Target) -> Any:
    """A leaf of the target's form from an array of its dtype that nobody else holds."""
    if target.library == "numpy":
        return host
    if target.library == "jax":
        return _put(host, target.home)
    with torch_modes.plain_torch():
        if target.library == "torch":
            return arrays.from_numpy(host).to(target.home or "cpu")
    with wide.allowing(host.dtype):
        return Tensor.wrap(_put(host, target.home))


def with_autograd(leaf: Any, target: Target) -> Any:
    if target.parameter:
        return torch.nn.Parameter(leaf, target.requires_grad)
    return leaf.detach().requires_grad_() if target.requires_grad else leaf
