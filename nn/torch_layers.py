"""`Layer`: one submodule of a torch module as an NNX module, which can be called and whose children can be replaced."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import types
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import torch
from flax import nnx

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_modules
from flaxbridge.nn import flax_modes, mode_calls, ties, torch_attributes, torch_state
from flaxbridge.nn.torch_replaced import call_with, submodule, write_back
from flaxbridge.nn.torch_state import TorchModel
from flaxbridge.program.functionalize import ModuleState, bound, qualified
from flaxbridge.tensor.context import context


class Stored(nnx.Cache):
    """What the torch code has stored in a plain attribute."""


_RESERVED = frozenset({"rngs", "deterministic", "use_running_average", "set_view", "to_torch"})
_DICTS = torch.nn.ModuleDict, torch.nn.ParameterDict

# The wrapper that each child was taken from. As an attribute it would put a cycle into the layer's graph.
_roots: weakref.WeakKeyDictionary[Layer, Any] = weakref.WeakKeyDictionary()
# The modules that are being called, with their modes.
_running: contextvars.ContextVar[Any] = contextvars.ContextVar("running", default=types.MappingProxyType({}))


@dataclasses.dataclass
class Parts:
    """What a layer holds, by torch's names."""

    layers: dict[str, Layer] = dataclasses.field(default_factory=dict)
    variables: dict[str, nnx.Variable] = dataclasses.field(default_factory=dict)
    replaced: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What stands in the places of torch's children. The layers that those wrap count among the `layers`."""


class Layer(nnx.Module):
    """The variables and the mode of one torch submodule. It can be called, and its children can be replaced."""

    # The torch layers' own modes when Flax last set the flag, or None if it never has.
    _seen: frozenset[tuple[str, bool]] | None = frozenset()
    # The submodule whose `train()` or `eval()` that was.
    _origin = _name = ""
    # Only the wrapper knows the tensors that the variables were made from.
    _sources: Any = None

    def __init__(self, model: TorchModel, name: str) -> None:
        layer = submodule(model.module, name)
        self._flag = torch_state.flag_of(layer)
        setattr(self, self._flag, not layer.training)
        self._torch, self._name, self._origin, self._seen = model, name, "", None

    def _torch_layer(self) -> Any:
        model = vars(self).get("_torch")
        return model and submodule(model.module, self._name)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name[0] != "_" and isinstance(value, nnx.Module):
            root = weakref.ref(self) if type(self) is not Layer else _roots.get(self)
            for layer in _layers_in(value) if root else ():
                _roots[layer] = root
        return value

    def __getattr__(self, name: str) -> Any:
        module = None if name.startswith("_") else self._torch_layer()
        if isinstance(module, _DICTS) and name in ("keys", "values", "items", "get"):
            return getattr({key: self[key] for key in module}, name)
        if method := torch_state.forwarded(self, module, name):
            return method
        if module is not None and (found := self._stored_as(name)) is not None:
            return torch_attributes.unpack(found.get_value(), lambda x: x)
        if _is_setting(module, name):
            return getattr(module, name)
        if isinstance(getattr(module, name, None), torch.Tensor):
            root = self._outermost()
            if (tied := root._variables_in(root._find_parts()).get(qualified(self._name, name))) is not None:
                return tied
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        module = None if name.startswith("_") else self._torch_layer()
        if name in vars(self) and submodule(module, name) is not None and name not in _RESERVED:
            self._replace(name, value)
        elif module is not None and name not in vars(self) and (found := self._stored_as(name)) is not None:
            found.set_value(torch_attributes.pack(value, trees.is_array, lambda x: x))
        elif name in vars(self) or name in _RESERVED or not self._passes_on(module, name):
            super().__setattr__(name, value)
        elif _is_setting(module, name) and not (callable(value) or nnx.is_data(value)):
            setattr(module, name, value)
        else:
            raise AttributeError(
                f"The torch module would not see a new {name}. Only its children, its settings and a tied "
                "weight under its first name can be assigned here."
            )
        if name == vars(self).get("_flag") and "_name" in vars(self):
            self._origin, self._seen = "", frozenset(self._governed(self._torch.module, self._name))
            self._torch.choices.choose((name, not value) for name, _ in self._seen)

    def _passes_on(self, module: Any, name: str) -> bool:
        """A user's subclass has attributes of its own."""
        is_ours = type(self).__module__.startswith("flaxbridge.")
        return is_ours and module is not None and submodule(module, name) is None and hasattr(module, name)

    def _replace(self, key: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            raise TypeError(f"{key} would be a torch module in an NNX one. Wrap it in TorchToNNX.")
        root, is_wrapped = self._outermost(), any(x is vars(self)[key] for x in _layers_in(value))
        before = {} if is_wrapped else root._variables_in(root._find_parts())
        super().__setattr__(key, nnx.data(value) if nnx.is_data(value) else nnx.static(value))
        if self._with_modes(value) and not context.tracing():
            mode_calls.listen(self, torch.nn.Module)
        # A weight that was tied to the old child's stays with the other layers that have it.
        parts = root._find_parts()
        kept = set(map(id, parts.variables.values()))
        for name, variable in before.items():
            owner, _, key = name.rpartition(".")
            if id(variable) not in kept and owner in parts.layers and key not in vars(parts.layers[owner]):
                parts.layers[owner]._attach(key, variable)
                kept.add(id(variable))

    def _with_modes(self, replacement: Any) -> list[nnx.Module]:
        """Its NNX layers that have a mode, apart from the torch children inside it."""
        layers = flax_modes.nnx_nodes(replacement).values() if isinstance(replacement, nnx.Module) else ()
        return [x for x in layers if flax_modes.nnx_flags(x) and not self._owns(x)]

    def _set_modes(self, replacement: Any, flags: dict[str, bool]) -> None:
        for layer in self._with_modes(replacement):
            for flag in flags.keys() & flax_modes.nnx_flags(layer):
                setattr(layer, flag, flags[flag])

    def _hear(self, layers: list[torch.nn.Module], args: Any, kwargs: Any) -> None:
        """Torch's `train()` and `eval()` reach the layers that have replaced its children."""
        own = self._torch_layer()
        for key, child in () if own is None else torch_modules.child_slots(own).items():
            if child is layers[0] and not self._owns(found := vars(self).get(key)):
                self._set_modes(found, dict.fromkeys(flax_modes.NNX_FLAGS, not child.training))

    def _governed(self, root: torch.nn.Module, name: str) -> Iterator[tuple[str, bool]]:
        """The modes of the torch layer, and of those below it that have no `Layer` of their own."""
        if (layer := submodule(root, name)) is not None:
            yield name, layer.training
            for key, child in layer.named_children():
                if key not in vars(self) or key in _RESERVED:
                    yield from ((n, m.training) for n, m in child.named_modules(prefix=qualified(name, key)))

    def _find_parts(self) -> Parts:
        parts, pending = Parts(), [(self._name, self, True)]
        for name, layer, is_own in pending:
            if parts.layers.setdefault(name, layer) is not layer:
                continue
            children = (
                torch_modules.child_slots(m) if (m := submodule(self._torch.module, name)) is not None else {}
            )
            for key, x in vars(layer).items():
                full = qualified(name, key)
                if isinstance(x, nnx.Variable):
                    parts.variables[full] = x
                elif self._owns(x) and vars(x).get("_name", full) == full:
                    pending.append((full, x, is_own))
                elif key in children and key not in _RESERVED:
                    parts.replaced |= {full: x} if is_own else {}
                    inside = [y for y in _layers_in(x) if self._owns(y) and is_under(y._name, full)]
                    pending += [(y._name, y, False) for y in inside]
        return parts

    def _owns(self, x: Any) -> bool:
        return type(x) is Layer and vars(x).get("_torch", self._torch) is self._torch

    def _outermost(self) -> Layer:
        """The wrapper that this child was last taken from, if it is still there; or else the child itself."""
        root = _roots[self]() if self in _roots else None
        return root if root is not None and root._find_parts().layers.get(self._name) is self else self

    def _variables_in(self, parts: Parts) -> dict[str, nnx.Variable]:
        """The variable for each name of each torch tensor, where there is one."""
        names = {
            qualified(self._name, name): first
            for name, first in ModuleState(self._torch_layer()).first_name.items()
        }
        found = {
            first: parts.variables[name] for name, first in reversed(names.items()) if name in parts.variables
        }
        return {name: found[first] for name, first in names.items() if first in found}

    def train(self, **attributes: Any) -> None:
        super().train(**attributes)
        self._note_origin()

    def eval(self, **attributes: Any) -> None:
        super().eval(**attributes)
        self._note_origin()

    def _note_origin(self) -> None:
        for layer in self._find_parts().layers.values():
            layer._origin = self._name

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """What `nnx.view` calls."""
        if (value := deterministic if self._flag == "deterministic" else use_running_average) is not None:
            setattr(self, self._flag, value)

    def _attribute_for(self, index: int | str) -> str:
        key = str(index)
        if isinstance(index, int) and hasattr(module := self._torch_layer(), "__len__"):
            keys = list(torch_modules.child_slots(module))
            key = keys[index] if keys and key not in keys and -len(keys) <= index < len(keys) else key
        if key not in vars(self):
            raise IndexError(f"No variable or submodule is named {index!r}.")
        return key

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            parts = [self[i] for i in range(len(self))[index]]
            return nnx.Sequential(*parts) if isinstance(self._torch_layer(), torch.nn.Sequential) else parts
        return getattr(self, self._attribute_for(index))

    def __iter__(self) -> Iterator[Any]:
        module = self._torch_layer()
        return iter(module if isinstance(module, _DICTS) else [self[i] for i in range(len(self))])

    def __len__(self) -> int:
        return len(self._torch_layer())

    def __bool__(self) -> bool:
        return True

    def __setitem__(self, index: int | str, value: Any) -> None:
        setattr(self, self._attribute_for(index), value)

    def _modes(self, parts: Parts) -> torch_state.Modes:
        """Flax's choice holds for a torch layer until that layer's own mode is set."""
        chosen = {
            name: (layer._origin, not getattr(layer, layer._flag))
            for top, layer in parts.layers.items()
            if layer._seen is not None
            for name, own in layer._governed(self._torch.module, top)
            if (name, not own) not in layer._seen
        }
        lapsed = self._torch.choices.lapsed() if any(x._seen for x in parts.layers.values()) else ()
        return {name: x for name, x in chosen.items() if (name, x[1]) not in lapsed}

    def _follow(self) -> None:
        """Only the wrapper can."""

    def _stored(self) -> dict[str, Any]:
        found = vars(self).get("stored")
        return {name: x.get_value() for name, x in found.items()} if isinstance(found, dict) else {}

    def _stored_as(self, name: str) -> Stored | None:
        """The variable that holds what the torch code has stored in this layer's attribute."""
        root = _roots[self]() if self in _roots else None
        for top in (self, root):
            if top is None or top._torch is not self._torch:
                continue
            found = vars(top).get("stored")
            if isinstance(found, dict) and (key := qualified(top._local_name(self._name), name)) in found:
                return found[key]
        return None

    def _remedy(self) -> str | None:
        """What to do so that the layer can take new variables; None if it can."""
        return "Call this child as an attribute of its TorchToNNX layer, or make that a buffer."

    def __call__(self, /, *args: Any, method: str = "forward", rngs: Any = None, **kwargs: Any) -> Any:
        """Calls the torch module, or its `method`, on arrays. `rngs` replaces the stream for this call."""
        # The call around a replaced child has already set the modes, the key and the tied weights.
        outer = _running.get().get(self._torch) if type(self) is Layer else None
        top = self._outermost() if outer is None else self
        top._follow()
        model, parts, local = TorchModel(top._torch_layer(), ""), top._find_parts(), top._local_name
        variables = top._variables_in(parts)
        state = ModuleState(model.module)
        if outer is None:
            top._check_complete(parts, variables, state)
        variables = {state.first_name[local(name)]: x for name, x in variables.items()}
        arrays = {name: top._array_for(x) for name, x in variables.items()}
        if top._sources is not None:
            ties.refuse_untied(self._torch, top._sources.tensors, arrays)

        modes = top._modes(parts)
        flags = flax_modes.as_nnx_flags(kwargs)
        for name, (_, mode) in TorchModel(self._torch_layer(), "").take_modes(method, kwargs).items():
            modes[qualified(self._name, name) if name else self._name] = self._name, mode
        news = {local(n): (local(x[0]), x[1]) for n, x in modes.items() if x != (outer or {}).get(n)}

        stream = vars(top).get("rngs") if rngs is None else stream_of(rngs)
        # The stream's next key. It advances only if the module draws, so that inference changes no state.
        key = nnx.clone(stream)() if stream is not None else jax.random.key(0) if outer is None else None
        replaced = {local(name): x for name, x in parts.replaced.items()}
        stand_ins = nnx.clone(replaced, graph=True) if flags and replaced else replaced
        for layer in stand_ins.values() if flags else ():
            self._set_modes(layer, flags)

        def run(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            called = bound(submodule(module, local(self._name)), method)
            return call_with(stand_ins, module, lambda: called(*args, **kwargs))

        stored, remedy = top._stored(), top._remedy()
        token = _running.set({**_running.get(), self._torch: modes})
        try:
            with top._placing(arrays, (args, kwargs)):
                away = ties.stored_elsewhere(self._torch, state)
                outcome = model.call(
                    arrays, stored, key, news, run, (args, kwargs), remedy=remedy, lasting=stored, away=away
                )
        finally:
            _running.reset(token)
        if outcome.drew and stream is not None:
            stream()
        elif outcome.drew and outer is None:
            raise ValueError(
                f"{model} draws random numbers, but has no stream. Pass rngs=nnx.Rngs(0), or nnx.Rngs(dropout=0), "
                f"to {'TorchToNNX or to ' * (type(top) is not Layer)}this call. For inference, call eval()."
            )
        if added := [name for name in outcome.written if name not in variables]:
            raise ValueError(f"{model} got {', '.join(added)} after it was wrapped. Wrap it again.")
        for name, array in outcome.written.items():
            variables[name].set_value(array)
        result, changes = outcome.result
        write_back(replaced, changes)
        top._keep_stored(outcome.stored, stored, remedy)
        remade = outcome.carried if outcome.is_cache else ()  # Any wrapper can make its own cache.
        ties.note_stored(self._torch, state, outcome.stored.keys() - remade)
        return result

    def _array_for(self, variable: nnx.Variable) -> jax.Array:
        return variable[...]

    def _placing(self, arrays: torch_state.Arrays, arguments: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _attach(self, key: str, value: Any) -> None:
        if self._is_reserved(key) or key in vars(self):
            raise ValueError(
                f"The torch module has a member {key!r}, a name that TorchToNNX needs. Rename it."
            )
        super().__setattr__(key, value)

    def _is_reserved(self, key: str) -> bool:
        return key in _RESERVED or (key.startswith("_") and hasattr(type(self), key))

    def _local_name(self, name: str) -> str:
        """A name in the wrapped module, as this layer's submodule knows it. Those above it become its own."""
        return name.removeprefix(self._name).lstrip(".") if is_under(name, self._name) else ""

    def _check_complete(self, parts: Parts, variables: dict[str, Any], state: ModuleState) -> None:
        for name in (qualified(self._name, name) for name in state.first_name):
            if name not in variables and (
                name.rpartition(".")[0] in parts.layers or not is_under(name, *parts.replaced)
            ):
                raise errors.StateError(
                    f"This layer has no variable for {self._torch}'s {name}. A tied weight is held under its "
                    "first name, so pass the whole TorchToNNX layer to a transformation, and take the child inside."
                )

    def _keep_stored(self, new: dict[str, Any], old: dict[str, Any], remedy: str | None) -> None:
        if new and remedy is None:
            if not old:
                self._attach("stored", nnx.data({}))
            self.stored: dict[str, Stored] = {name: Stored(None) for name in new} | self.stored
        for name, value in new.items():
            if remedy is None or name in old:
                self.stored[name].set_value(value)


def is_under(name: str, *prefixes: str) -> bool:
    return any(not prefix or f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def _layers_in(x: Any) -> list[Layer]:
    """`x` if it is a layer of ours, and else those inside it, outer ones first."""
    if isinstance(x, Layer) or not isinstance(x, nnx.Module):
        return [x] * isinstance(x, Layer)
    found = [y for _, y in nnx.iter_graph(x, graph=True) if isinstance(y, Layer)]
    return sorted(found, key=lambda y: len(y._name))


def _is_setting(module: Any, name: str) -> bool:
    """Whether it is a plain attribute of the torch module, such as `config`, that holds for the variables too."""
    if module is None or name in (*_RESERVED, "training") or hasattr(torch.nn.Module, name):
        return False
    if isinstance(getattr(type(module), name, None), property) and name != "config":
        return False  # Such as `device`. It may be computed from the module's own tensors.
    value = getattr(module, name, module)
    return not (callable(value) or trees.flatten(value)[0] or isinstance(value, torch.nn.Module))


def stream_of(rngs: Any) -> nnx.RngStream | None:
    if isinstance(rngs, nnx.Rngs):
        return rngs["dropout"] if "dropout" in rngs or "default" in rngs else None
    if rngs is None or isinstance(rngs, nnx.RngStream):
        return rngs
    raise TypeError(f"rngs takes an nnx.Rngs, such as nnx.Rngs(0), but got {rngs!r}.")
