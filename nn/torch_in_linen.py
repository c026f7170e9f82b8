"""`TorchToLinen`: a torch module as a Linen module."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import torch
from flax import errors, linen, traverse_util

from flaxbridge.nn import ties, torch_state
from flaxbridge.nn.torch_first_values import first_values
from flaxbridge.nn.torch_state import Arrays, TorchModel
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor.tensor import copy_to_array

# What the layers under a root scope have stored by torch module and thread. It lasts for one `apply`.
_passing: weakref.WeakKeyDictionary[Any, dict[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()


class TorchToLinen(linen.Module):
    """A torch module as a Linen module, for `init`, `apply` and Linen's transformations.

    `init` copies its tensors, nested under torch's names: trainable parameters into "params", running statistics
    into "batch_stats", and the rest into "buffers". Dropout and other draws use the "dropout" stream. Tensors
    that the module stores on `self` last for one `apply`, or go into "stored" if that is mutable. On the meta
    device, and under a `scan` or `vmap` that splits the "params" stream, its own initialisers give the values.

    Attributes:
        torch_module: the module. It changes only in `to_torch()`.

    Example:
        layer = TorchToLinen(torch.nn.Linear(8, 4))
        variables = layer.init(jax.random.key(0), x)
        y = layer.apply(variables, x, train=False)
    """

    torch_module: torch.nn.Module

    def __post_init__(self) -> None:
        self._model()
        super().__post_init__()
        if self.scope is not None:
            ties.place_in_linen(self)

    @linen.nowrap
    def _model(self) -> TorchModel:
        return TorchModel(self.torch_module, "TorchToLinen")

    def __call__(
        self, /, *args: Any, train: bool | None = None, method: str = "forward", **kwargs: Any
    ) -> Any:
        """Calls the torch module, or its `method`, on arrays. Without `train`, it keeps its own mode."""
        model = self._model()
        if self.scope is None:
            raise errors.CallCompactUnboundModuleError()
        kwargs |= {} if train is None else {"train": train}
        modes = model.take_modes(method, kwargs)
        arrays, homes = self._read(model)
        has_key = self.has_rng("dropout") or self.has_rng("params")
        key = self.make_rng("dropout") if has_key else jax.random.key(0)
        owner = id(model.module), threading.get_ident()
        passing = _passing.setdefault(self.scope.root, {}).setdefault(owner, {})
        lasting, keeps = self.variables.get("stored", {}), self.is_mutable_collection("stored")
        remedy = None if keeps else 'Pass mutable=["stored"] to apply, and that collection to the next apply.'
        outcome = model.call(
            arrays, {**lasting, **passing}, key, modes, method, (args, kwargs), remedy=remedy, lasting=lasting
        )
        if outcome.drew and not has_key:
            raise errors.InvalidRngError(
                f'{model} needs PRNG for "dropout". Pass rngs={{"dropout": key}} to apply, or train=False.'
            )
        if keeps and not self.is_initializing():
            for name, value in outcome.stored.items():
                self.put_variable("stored", name, value)
        # Outside a lifted transformation, an older value must not pass for the one that was stored inside.
        if self.scope.root.debug_path and not self.is_initializing():
            for others, name in itertools.product(list(_passing.values()), outcome.stored):
                others.get(owner, {}).pop(name, None)
        passing |= outcome.stored
        if not self.is_initializing():  # As with Flax's own norms, the sample leaves no trace.
            for name, array in outcome.written.items():
                if not self.is_mutable_collection(collection := homes[name][1]):
                    raise ValueError(
                        f'{model} updates {name}. Pass mutable=["{collection}"] to apply, which then returns '
                        "the new values too, or train=False."
                    )
                _put(*homes[name], array)
        return outcome.result

    @linen.nowrap
    def _read(self, model: TorchModel) -> tuple[Arrays, dict[str, tuple[Any, str, Any]]]:
        """Each tensor's array, and its scope, collection and path. At first they come from the torch module."""
        scope: Any = self.scope
        ties.place_in_linen(self)
        arrays, collections = _flattened(self.variables)
        homes: dict[str, tuple[Any, str, Any]] = {
            name: (scope, c, name.split(".")) for name, c in (model.collections() | collections).items()
        }
        tensors, missing = ModuleState(model.module).tensors(), []
        for name, tensor in tensors.items():
            if name not in arrays and (tied := ties.find_in_linen(self, tensor, torch_state.COLLECTIONS)):
                homes[name], arrays[name] = (scope.root, *tied[:2]), linen.meta.unbox(tied[2])
            elif name not in arrays:
                if not self.is_mutable_collection(homes[name][1]):
                    raise ValueError(
                        f'The variables have no {name} in "{homes[name][1]}" for {model}. '
                        "Give apply every collection that init returned."
                    )
                missing.append(name)
                continue
            # Inside `shard_map` the arrays are shards.
            if arrays[name].shape != tensor.shape and not jax.sharding.get_abstract_mesh().manual_axes:
                raise ValueError(
                    f"{model} has {name} of shape {tuple(tensor.shape)}, but the variable has shape "
                    f"{arrays[name].shape}. After swapping a layer, take its variables from a new init."
                )
        key = self.make_rng("params") if missing and self.has_rng("params") else None
        drawn = first_values(model.module, missing, key)
        for name in missing:
            arrays[name] = drawn[name] if name in drawn else copy_to_array(tensors[name])
            _put(*homes[name], arrays[name])
        return arrays, homes

    @linen.nowrap
    def __getattr__(self, name: str) -> Any:
        return torch_state.forwarded(self, vars(self).get("torch_module"), name) or super().__getattr__(name)

    @linen.nowrap
    def to_torch(self, variables: Mapping[str, Any]) -> torch.nn.Module:
        """Copies this layer's variables into the torch module, in place, and returns that module."""
        if variables and not variables.keys() & {*torch_state.COLLECTIONS, "stored"}:
            raise ValueError('to_torch takes collections, as init returns them: {"params": params, ...}.')
        return self._model().load(_flattened(variables)[0], variables.get("stored", {}))


def _put(scope: Any, collection: str, path: Any, array: jax.Array) -> None:
    # Linen merges a dict into the one that it has.
    ((first, tree),) = traverse_util.unflatten_dict({tuple(path): array}).items()
    scope.put_variable(collection, first, tree)


def _flattened(variables: Mapping[str, Any]) -> tuple[Arrays, dict[str, str]]:
    arrays: Arrays = {}
    homes: dict[str, str] = {}
    for collection in torch_state.COLLECTIONS:
        found = traverse_util.flatten_dict(linen.meta.unbox(variables.get(collection, {})), sep=".")
        arrays |= found
        homes |= dict.fromkeys(found, collection)
    return arrays, homes
