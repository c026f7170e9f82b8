"""NNX layers that stand in the places of a torch module's children while it is called."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from flax import nnx

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_modules
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.gradients import closed_over
from flaxbridge.dispatch.state import namespaces
from flaxbridge.dispatch.state.snapshots import identical
from flaxbridge.tensor import meshes
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import array_of

_HUGGING_FACE_LINEAR = "transformers.pytorch_utils", "Conv1D"
# For each replaced child, the new values of its variables by their paths, and the variables that it has gained.
Changes = dict[str, dict[Any, Any]]


class _Cell:
    """A variable during one run of the torch code. Checkpointed code carries it out of its inner trace."""

    def __init__(self, variable: Any) -> None:
        self.first = self.value = variable.get_raw_value()


class _Proxy(torch.nn.Module):
    """Calls a copy of the NNX layer, since the torch code may be run more than once for one call."""

    def __init__(self, original: torch.nn.Module, layer: Any, cells: dict[int, _Cell]) -> None:
        super().__init__()
        found = {path: cells.setdefault(id(x), _Cell(x)) for path, x in _variables(layer).items()}
        vars(self).update(
            training=original.training, _original=original, _layer=layer, _cells=found, _lent={}, _added={}
        )

    def __getattr__(self, name: str) -> Any:
        """Parents ask their children for sizes and dtypes. They must not use the old weights, though."""
        value = getattr(self._original, name)
        if isinstance(value, torch.Tensor):
            return self._lent.setdefault(name, torch.zeros(value.shape, dtype=value.dtype))
        if isinstance(value, torch.nn.Module) or inspect.ismethod(value):
            raise AttributeError(
                f"The layer that has replaced a {type(self._original).__name__} has no {name}."
            )
        return value

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors, spec = trees.flatten((args, kwargs), trees.is_tensor)

        def call(*given: Any) -> Any:
            arrays = list(map(meshes.with_whole_features, given))
            arguments = trees.unflatten(spec, arrays)
            layer = nnx.clone(self._layer, graph=True) if isinstance(self._layer, nnx.Module) else self._layer
            for path, variable in (variables := _variables(layer)).items():
                variable.set_raw_value(self._cells[path].value)
            result = layer(*arguments[0], **arguments[1])
            values = {path: x.get_raw_value() for path, x in variables.items()}
            written = {path: x for path, x in values.items() if x is not self._cells[path].value}
            self._added.update((p, x) for p, x in _variables(layer).items() if p not in variables)
            after, after_spec = trees.flatten(arguments, trees.is_array)
            return result, written, None if after_spec == spec and identical(after, arrays) else arguments

        result, written, arguments = calls.call_jax(call, *tensors)
        for path, value in written.items():
            context.will_write(cell := self._cells[path], "value")
            cell.value = trees.map_leaves(array_of, value, trees.is_tensor)
        if arguments is not None:  # Such as a cache of keys and values.
            trees.update_in_place((args, kwargs), arguments)
        # As those of a torch layer with weights, its results require grad.
        trains = any(isinstance(x, nnx.Param) for x in _variables(self._layer).values())
        weights = {0: torch.zeros((), requires_grad=True)} if trains else {}
        return closed_over.linked(result, weights)


def _variables(layer: Any) -> dict[Any, nnx.Variable]:
    nodes = nnx.iter_graph(layer, graph=True) if isinstance(layer, nnx.Module) else ()
    return {path: x for path, x in nodes if isinstance(x, nnx.Variable)}


def submodule(root: Any, name: str) -> Any:
    """The torch layer, even while it is replaced; None if there is none. TorchScript lacks `get_submodule`."""
    for key in name.split(".") if name else ():
        children = {} if root is None else torch_modules.child_slots(root)
        root = children[key] if key in children else None  # noqa: SIM401
        root = root._original if isinstance(root, _Proxy) else root
    return root


def call_with(
    layers: Mapping[str, Any], root: torch.nn.Module, call: Callable[[], Any]
) -> tuple[Any, Changes]:
    """`call()` with layers, functions of arrays or None in the places of the children that they are named after.

    This thread must have its own view of the modules. The layers change only in `write_back`.
    """
    cells, proxies = dict[int, _Cell](), dict[str, _Proxy]()
    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            owner, _, key = name.rpartition(".")
            if namespaces.is_opaque(parent := submodule(root, owner)):
                raise TypeError(f"{name} is inside TorchScript, and can't be replaced. Wrap the source.")
            if layer is not None:
                proxies[name] = _Proxy(submodule(root, name), layer, cells)
            stack.enter_context(torch_modules.with_child(parent, key, proxies.get(name)))
        result = call()
    for name, proxy in proxies.items():
        if read := [key for key, tensor in proxy._lent.items() if tensor._view.was_read]:
            raise errors.StateError(
                f"{type(root).__name__} reads {name}.{read[0]} itself, so it would bypass the layer that has "
                f"replaced {name}. Replace its parent instead."
            )
    return result, {
        name: {path: cell.value for path, cell in proxy._cells.items() if cell.value is not cell.first}
        | proxy._added
        for name, proxy in proxies.items()
    }


def write_back(layers: Mapping[str, Any], changes: Changes) -> None:
    for name, values in changes.items():
        if values:
            nnx.update(layers[name], nnx.from_flat_state(values))


def merged_weight(adapter: nnx.LoRA, base: torch.nn.Module, weight: jax.Array) -> jax.Array | None:
    """The weight with which `base` alone does what the adapter around it does; None if it is no linear layer."""
    is_transposed = type(base).forward is torch.nn.Linear.forward
    if not is_transposed and (type(base).__module__, type(base).__name__) != _HUGGING_FACE_LINEAR:
        return None

    def merge(weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        change = jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)
        return (weight + (change.T if is_transposed else change)).astype(weight.dtype)

    return meshes.kept_split(weight, meshes.call(merge, weight, adapter.lora_a[...], adapter.lora_b[...]))
