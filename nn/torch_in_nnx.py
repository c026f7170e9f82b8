"""`TorchToNNX`: a torch module as an NNX module."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any

import flax
import torch
from flax import nnx

from flaxbridge.base import errors
from flaxbridge.base.compat import flax_modules, torch_modes, torch_modules
from flaxbridge.dispatch.state.snapshots import Snapshot
from flaxbridge.nn import ties, torch_state
from flaxbridge.nn.mode_calls import Choices
from flaxbridge.nn.torch_first_values import first_values, params_key
from flaxbridge.nn.torch_layers import Layer, Stored, is_under, stream_of
from flaxbridge.nn.torch_replaced import merged_weight, submodule
from flaxbridge.nn.torch_state import TorchModel
from flaxbridge.program.functionalize import ModuleState, qualified
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import copy_to_array

__all__ = ["TYPES", "Buffer", "Layer", "Stored", "TorchToNNX"]  # Pickles name the classes here.


class Buffer(nnx.Variable):
    """A torch buffer that is no running statistic, or a frozen parameter."""


TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "buffers": Buffer}
_latest: weakref.WeakKeyDictionary[TorchModel, tuple[Snapshot, Sources]] = weakref.WeakKeyDictionary()


class Sources:
    """The submodule, key and tensor that each variable was made from."""

    def __init__(self, state: ModuleState) -> None:
        self.tensors, self.first_name = state.tensors(), state.first_name
        self.places = {name: (e.places[0][0], e.places[0][2]) for name, e in state.entries.items()}

    def __deepcopy__(self, memo: Any) -> Sources:
        return self

    def trained(self) -> bytes:
        with torch_modes.no_torch_functions():
            return bytes(map(operator.attrgetter("requires_grad"), self.tensors.values()))

    @classmethod
    def of(cls, model: TorchModel, known: Sources | None) -> Sources:
        """The same object for as long as no layer with tensors is swapped, since Flax compares it."""
        snapshot, latest = _latest.get(model, (None, known))
        if snapshot is None or latest is None or not snapshot.holds():
            now = cls(state := ModuleState(model.module))
            latest = latest if latest is not None and latest.places == now.places else now
            slots = [
                (*torch_modules.module_slots(m), torch_modules.child_slots(m)) for m in state.modules.values()
            ]
            if context.scope is None:  # Traced code sees copies of these dicts.
                _latest[model] = Snapshot(d for dicts in slots for d in dicts if isinstance(d, dict)), latest
        return known if known is not None and (known is latest or known.places == latest.places) else latest


class TorchToNNX(flax_modules.PreparedForSplit, Layer):
    """A torch module as an NNX module, for NNX's transformations, optimizers and checkpoints.

    Its tensors are copied into variables under torch's names (`layer.fc.weight`, `layer[0].bias`): trainable
    parameters as `nnx.Param`, running statistics as `nnx.BatchStat`, and the rest as other variables. It starts
    in the torch module's mode, and follows `train()`, `eval()` and `nnx.view`. Tensors that the module stores on
    `self` go into `layer.stored`. Its children can be called, and replaced with NNX layers.

    Args:
        torch_module: the module. Its tensors change only in `to_torch()`.
        rngs: dropout and other draws use its "dropout" stream, or else its default one. Its "params" stream
            initialises a module on the meta device, and each member under an `nnx.vmap` that maps that stream.

    Example:
        layer = TorchToNNX(torch.nn.Linear(8, 4), rngs=nnx.Rngs(0))
        grads = nnx.grad(lambda m: m(jnp.ones((2, 8))).sum())(layer)
    """

    # False inside a `FlaxNNModule`, whose variables are fixed.
    _may_grow = True
    # Which of the `_sources` trained when the variables got their kinds. Older pickles don't say.
    _trained: bytes | None = None

    def __init__(
        self, torch_module: torch.nn.Module, *, rngs: nnx.Rngs | nnx.RngStream | None = None
    ) -> None:
        self._wrap_module(torch_module, rngs, {})

    def _wrap_module(self, module: torch.nn.Module, rngs: Any, variables: dict[str, nnx.Variable]) -> None:
        Layer.__init__(self, model := TorchModel(module, "TorchToNNX"), "")
        model.choices, stream = Choices(model.module), stream_of(rngs)
        ties.note_parent(model)
        self.rngs = nnx.data(None if stream is None else stream.fork())
        self._fill(Sources.of(model, None), variables, None if variables else params_key(rngs, self.rngs))

    def _fill(self, sources: Sources, kept: dict[str, nnx.Variable], params: Any = None) -> None:
        module, replaced = self._torch.module, self._find_parts().replaced
        self._sources, self._trained = sources, sources.trained()
        places: dict[str, str] = {}
        for name, first in ModuleState(module).first_name.items():
            if not is_under(name, *replaced):
                places.setdefault(first, name)
        values = first_values(module, [name for name in places if name not in kept], params)
        for name, collection in self._torch.collections().items():
            if name in places:
                owner, _, key = places[name].rpartition(".")
                tensor = sources.tensors[name]
                make = functools.partial(_variable, collection, tensor, values.get(name))
                variable = kept[name] if name in kept else ties.share_in_nnx(self, module, name, tensor, make)
                self._grown(owner)._attach(key, variable)
        for name, _ in module.named_modules(remove_duplicate=False):
            if not any(map(self._is_reserved, name.split("."))) and not is_under(name, *replaced):
                self._grown(name)

    def _follow(self) -> None:
        """Makes new variables for the torch layers that were swapped in."""
        if (old := self._sources) is None:
            return
        if not context.tracing() and self._may_grow and self._trained not in (None, old.trained()):
            self._follow_freezing(old)
        if (new := Sources.of(self._torch, old)) is old:
            return
        if context.tracing():
            swapped = {name for name, _ in old.places.items() ^ new.places.items()}
            raise errors.StateError(
                f"{self._torch} has other tensors for {', '.join(sorted(swapped))} than its layer has. Call the "
                "layer once outside the transformation, which makes new variables, and pass it in anew."
            )
        parts = self._find_parts()
        variables = {name: x for name, x in parts.variables.items() if name in old.first_name}
        found = {
            k: x
            for name, x in variables.items()
            for k in (old.places[old.first_name[name]], id(old.tensors[old.first_name[name]]))
        }
        for name, layer in reversed(parts.layers.items()):
            if is_under(name, *parts.replaced):
                continue
            for key, child in list(vars(layer).items()):
                now = submodule(self._torch.module, full := qualified(name, key))
                is_gone = (
                    full in parts.layers
                    and full not in parts.replaced
                    and (now is None or torch_state.flag_of(now) != child._flag)
                )
                if is_gone or full in variables:
                    delattr(layer, key)
        matches = ((n, k) for n, tensor in new.tensors.items() for k in (new.places[n], id(tensor)))
        self._fill(new, {name: found[k] for name, k in matches if k in found})

    def _follow_freezing(self, sources: Sources) -> None:
        """Each variable changes its class and stays the same object, since another wrapper may share it."""
        variables, trained = self._variables_in(self._find_parts()), sources.trained()
        for name, before, now in zip(sources.tensors, self._trained or b"", trained, strict=True):
            old, new = (nnx.Param, Buffer) if before else (Buffer, nnx.Param)
            is_weight = isinstance(sources.tensors[name], torch.nn.Parameter)
            if before != now and is_weight and type(variables.get(name)) is old:
                object.__setattr__(variables[name], "__class__", new)
        self._trained = trained

    def _grown(self, name: str) -> Layer:
        if not name:
            return self
        owner, _, key = name.rpartition(".")
        if not isinstance(vars(parent := self._grown(owner)).get(key), Layer):
            parent._attach(key, Layer(self._torch, name))
        return vars(parent)[key]

    def _nearest(self, name: str) -> Any:
        """The variable or layer with this name, or else its closest ancestor."""
        node: Any = self
        for key in name.split("."):
            if not isinstance(child := vars(node).get(key), Layer | nnx.Variable):
                break
            node = child
        return node

    def _remedy(self) -> str | None:
        try:
            self._flag = self._flag
        except flax.errors.TraceContextError:
            return "Pass the layer as an argument of the transformed function, such as one under nnx.jit."
        return None if self._may_grow else "Inside a FlaxNNModule it has to be a buffer."

    def _before_split(self) -> None:
        # A transformation must get the new variables as its inputs, so this can't wait for the call.
        if not context.tracing():
            self._follow()

    def _plain_arrays(self) -> torch_state.Arrays:
        """The values with which the torch module itself computes what this layer does."""
        self._follow()
        parts, state = self._find_parts(), ModuleState(self._torch.module)
        self._check_complete(parts, variables := self._variables_in(parts), state)
        arrays = {state.first_name[name]: x[...] for name, x in variables.items()}
        for name, layer in parts.replaced.items():
            entry = state.entries.get(weight := state.first_name.get(f"{name}.weight", ""))
            is_adapter = type(layer) is nnx.LoRA and layer.base_module is parts.layers.get(name, self)
            fits = is_adapter and entry is not None and len(entry.places) == 1
            if (
                not fits
                or (merged := merged_weight(layer, layer.base_module._torch_layer(), arrays[weight])) is None
            ):
                raise ValueError(
                    f"{self._torch} has no place for the {type(layer).__name__} that has replaced {name}. Only "
                    "an nnx.LoRA around a linear layer with an untied weight can be merged. Put the child back first."
                )
            arrays[weight] = merged
        return arrays

    def to_torch(self) -> torch.nn.Module:
        """Copies today's variables into the torch module, in place, and returns that module.

        An `nnx.LoRA` around a child is merged into the copy of its weight. Any other replaced child raises.
        """
        module = self._torch.load(self._plain_arrays(), stored := self._stored())
        ties.note_stored(None, ModuleState(module), stored)
        return module


def _variable(collection: str, tensor: torch.Tensor, value: Any) -> nnx.Variable:
    return TYPES[collection](copy_to_array(tensor) if value is None else value)
