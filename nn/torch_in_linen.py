"""`TorchToLinen`: a torch module as a Linen module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import torch
from flax import errors, linen, traverse_util

from flaxbridge.nn import torch_state
from flaxbridge.nn.flax_models import MODE_FLAGS
from flaxbridge.nn.torch_state import Arrays, TorchModel


class TorchToLinen(linen.Module):
    """A torch module as a Linen module, for `init`, `apply` and Linen's transformations.

    `init` copies its tensors, nested under torch's names: trainable parameters into "params", running statistics
    into "batch_stats", and the rest into "buffers". Dropout and other draws use the "dropout" stream.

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
        modes = _modes(model, method, kwargs if train is None else kwargs | {"train": train}, kwargs)
        arrays, collections = self._read(model)
        has_key = self.has_rng("dropout") or self.has_rng("params")
        key = self.make_rng("dropout") if has_key else jax.random.key(0)
        result, written, drew = model.call(arrays, key, modes, method, args, kwargs)
        if drew and not has_key:
            raise errors.InvalidRngError(
                f'{model} needs PRNG for "dropout". Pass rngs={{"dropout": key}} to apply, or train=False.'
            )
        if not self.is_initializing():  # As with Flax's own norms, the sample leaves no trace.
            for name, array in written.items():
                if not self.is_mutable_collection(collection := collections[name]):
                    raise ValueError(
                        f'{model} updates {name}. Pass mutable=["{collection}"] to apply, which then returns '
                        "the new values too, or train=False."
                    )
                self._put(collection, name, array)
        return result

    @linen.nowrap
    def _read(self, model: TorchModel) -> tuple[Arrays, dict[str, str]]:
        """Each tensor's array and collection. While initialising, they come from the torch module."""
        arrays, homes = _flattened(self.variables)
        collections = model.collections() | homes
        if missing := [name for name in collections if name not in arrays]:
            if lost := [name for name in missing if not self.is_mutable_collection(collections[name])]:
                raise ValueError(
                    f'The variables have no {lost[0]} in "{collections[lost[0]]}" for {model}. '
                    "Give apply every collection that init returned."
                )
            initial = model.arrays()
            for name in missing:
                arrays[name] = initial[name]
                self._put(collections[name], name, initial[name])
        return arrays, collections

    @linen.nowrap
    def _put(self, collection: str, name: str, array: jax.Array) -> None:
        # Linen merges a dict into the one that it has.
        ((first, tree),) = traverse_util.unflatten_dict({name: array}, sep=".").items()
        self.put_variable(collection, first, tree)

    @linen.nowrap
    def __getattr__(self, name: str) -> Any:
        return torch_state.forwarded(self, vars(self).get("torch_module"), name) or super().__getattr__(name)

    @linen.nowrap
    def to_torch(self, variables: Mapping[str, Any]) -> torch.nn.Module:
        """Copies this layer's variables into the torch module, in place, and returns that module."""
        if variables and not variables.keys() & set(torch_state.COLLECTIONS):
            raise ValueError('to_torch takes collections, as init returns them: {"params": params, ...}.')
        return self._model().load(_flattened(variables)[0])


def _modes(
    model: TorchModel, method: str, given: Mapping[str, Any], kwargs: dict[str, Any]
) -> torch_state.Modes:
    """Takes Flax's mode flags out of `kwargs`, and leaves there those that the torch method names itself."""
    modes = dict(model.modes())
    for flag in [flag for flag in MODE_FLAGS if flag in given]:
        value = given[flag]
        if model.takes(method, flag):
            kwargs[flag] = value
            continue
        kwargs.pop(flag, None)
        for name, layer in model.module.named_modules():
            own = "use_running_average" if torch_state.is_norm(layer) else "deterministic"
            if value is not None and (MODE_FLAGS[flag] or flag == own):
                modes[name] = bool(value) == MODE_FLAGS[flag]
    return modes


def _flattened(variables: Mapping[str, Any]) -> tuple[Arrays, dict[str, str]]:
    arrays: Arrays = {}
    homes: dict[str, str] = {}
    for collection in torch_state.COLLECTIONS:
        found = traverse_util.flatten_dict(linen.meta.unbox(variables.get(collection, {})), sep=".")
        arrays |= found
        homes |= dict.fromkeys(found, collection)
    return arrays, homes
