"""The torch modules that stand for a Flax model and its layers. What is done to them is passed on to Flax."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from flaxbridge.base import arrays, dtypes, errors, trees
from flaxbridge.base.compat import torch_compiler, torch_modules
from flaxbridge.dispatch.gradients import closed_over
from flaxbridge.nn import carried, flax_arguments, flax_models, replay
from flaxbridge.nn.flax_calls import Calls, type_of
from flaxbridge.nn.flax_models import FlaxModel
from flaxbridge.nn.flax_modes import Method, Path, Settings
from flaxbridge.nn.pauses import Reason, Type
from flaxbridge.nn.segments import Walk
from flaxbridge.tensor.tensor import Tensor, copy_to_array

_NO_GRADIENT = (
    "Flax code calls torch code that closes over weights, which would get no gradient. Make that code a layer with "
    "TorchToNNX or TorchToLinen, or freeze the weights with requires_grad_(False)."
)
NOT_EXPORTED = (
    "torch.export and torch.jit.trace can't record Flax or JAX code. Use torch.compile, or flaxbridge.export."
)


class Layer(torch.nn.Module):
    """It holds the variables of one Flax layer, and its children hold those below."""

    __module__, __qualname__ = "flaxbridge.nn", "FlaxNNModule._Layer"  # For pickles.
    _flaxbridge_compiled = True
    _programs: Calls
    _place: Path = ()
    _mode_was_set = False
    _given: tuple[str, ...] = ()
    """The names of the plain attributes that were set here. Unlike `vars`, a compiled model's guard watches it."""

    def _start(self, calls: Calls) -> None:
        """Makes this the wrapper of a whole model."""
        if calls.root() is None:
            calls.root = weakref.ref(self)
        vars(self)["_programs"] = calls
        self._grow()

    def _is_own(self, layer: Any, place: Path) -> bool:
        return isinstance(layer, Layer) and layer._programs is self._programs and layer._place == place

    def _holders(self) -> dict[Path, Layer]:
        """By place. A torch layer that has replaced a child may hold that child."""
        found = (x for _, x in torch.nn.Module.named_modules(self) if isinstance(x, Layer))
        return {x._place: x for x in found if x._programs is self._programs}

    def _grow(self) -> None:
        """Makes the children that the model needs."""
        model, holders = self._programs.model, self._holders()
        for place, path, start in model.layers:
            if (parent := holders.get(place[:-1])) is None:
                continue
            if place not in holders:
                # Written into torch's dict directly, as a Flax name may be one that torch uses: "apply", "training".
                new = torch.nn.Module().train(parent.training if self._mode_was_set else start)
                layer: Any = torch_modules.child_slots(parent).setdefault(place[-1], new)
                if type(layer) is not torch.nn.Module:  # Older pickles have plain modules too.
                    continue
                vars(layer).update(_programs=self._programs, _place=place, _mode_was_set=self._mode_was_set)
                layer.__class__, holders[place] = Layer, layer  # type: ignore[assignment]
            if type(layer := holders[place]) in (Layer, Layers, Statistics):
                layer.__class__ = (
                    Statistics if place in model.norms else Layers if place in model.lists else Layer
                )
            if place in model.lists:
                vars(layer)["_keys"] = model.lists[place]
            if path == () and () in model.norms:
                vars(layer)["_holder"] = self

    def _refill(self, model: FlaxModel, new: Mapping[Path, torch.Tensor]) -> None:
        """Changes to another model. The variables that are not among `new` keep their tensors."""
        calls, holders = self._programs, self._holders()
        types = dict(zip((slot.path for slot in calls.model.slots), calls.types, strict=False))
        for slot in calls.model.slots:
            if (slot.path in new or slot not in model.slots) and (
                owner := holders.get(slot.path[:-1])
            ) is not None:
                torch_modules.module_slots(owner)[not slot.trainable].pop(slot.path[-1], None)
        for place in calls.paths.keys() - {(), *(x[0] for x in model.layers)}:
            if place[:-1] in holders:
                torch_modules.child_slots(holders[place[:-1]]).pop(place[-1], None)
        calls.replace(model, [type_of(new[x.path]) if x.path in new else types[x.path] for x in model.slots])
        self._grow()
        self._hold(new)

    def _hold(self, tensors: Mapping[Path, torch.Tensor]) -> None:
        holders = self._holders()
        for slot in self._programs.model.slots:
            if slot.path in tensors and (owner := holders.get(slot.path[:-1])) is not None:
                (parameters, buffers), tensor = torch_modules.module_slots(owner), tensors[slot.path]
                if slot.path[-1] in parameters or slot.path[-1] in buffers:
                    raise ValueError(f"Two variables would both be named {'.'.join(slot.path)}. Rename one.")
                if slot.trainable and not isinstance(tensor, torch.nn.Parameter):
                    tensor = torch.nn.Parameter(tensor, dtypes.is_inexact(tensor.dtype))
                (parameters if slot.trainable else buffers)[slot.path[-1]] = tensor

    def _follow(self) -> None:
        """Takes over what was changed on the Flax side."""
        if self._place and (root := self._programs.root()) is not None:
            root._follow()

    def _owner(self, place: Path) -> Any:
        """None if it was replaced, or if it lies outside a child that has outlived its wrapper."""
        depth = len(self._place)
        if place[:depth] != self._place:
            return None if (root := self._programs.root()) is None else root._owner(place)
        owner: Any = self
        for end in range(depth, len(place)):
            owner = torch_modules.child_slots(owner).get(place[end])
            if not self._is_own(owner, place[: end + 1]):
                return None
        return owner

    def _tensors(self) -> list[Any]:
        """One for each variable, or None."""
        found, last, owner = [], None, None
        for place, name, trainable in self._programs.places:
            if place != last:
                last, owner = place, self._owner(place)
            found.append(None if owner is None else held_by(owner, name, trainable))
        return found

    def _needed(self, index: int) -> torch.Tensor:
        place, name, trainable = self._programs.places[index]
        if (owner := self._owner(place)) is not None:
            return held_by(owner, name, trainable)
        if self._place and self._programs.root() is None:
            raise errors.StateError(
                f"{'.'.join(self._place)} needs {'.'.join((*place, name))}, which its wrapper held. Keep that alive."
            )
        raise errors.StateError(
            f"{self._programs.model.name} needs {'.'.join((*place, name))}, which belongs to a layer that was "
            "replaced. A torch layer can take the place of a Flax layer only where that is called."
        )

    def _types_under(self, top: Path) -> list[tuple[int, Type]]:
        found = [(i, x) for i, x in enumerate(self._programs.places) if x[0][: len(top)] == top]
        owners = [(i, self._owner(place), name, trainable) for i, (place, name, trainable) in found]
        return [
            (i, type_of(held_by(x, name, trainable))) for i, x, name, trainable in owners if x is not None
        ]

    def _arrays(self) -> list[Any]:
        return [copy_to_array(_whole(self._needed(i))) for i in range(len(self._programs.places))]

    def _settings(self, method: Method) -> tuple[Settings, list[Statistics]]:
        """Also gives the norms that average over all batches."""
        self._follow()
        model, top, depth = self._programs.model, self._programs.paths.get(self._place), len(self._place)
        if top is None:
            raise TypeError(
                f"{'.'.join(self._place)} only holds variables of {model.name}. It can't be called."
            )
        start = next((x for place, _, x in model.layers if place == self._place), None) if depth else None
        was_set = self._mode_was_set or self.training != (model.starts_training if start is None else start)
        modes, paused, averaging = [], list[tuple[Path, Path, Reason]](), []
        hearing = self._programs.called if any(torch_modules.global_hooks()) else ()
        assigned = _assigned(self, top, [name for name in self._given if depth or name in model.fields])
        holders: dict[Path, tuple[Any, bool]] = {self._place: (self, was_set)}
        for place, path, start in model.layers:
            if place[:-1] not in holders:
                continue
            parent, is_set = holders[place[:-1]]
            layer: Any = torch_modules.child_slots(parent).get(place[-1])
            is_own = self._is_own(layer, place)
            is_hooked = is_own and any(torch_modules.hook_slots(layer)) and not _ran_weight_hooks(layer)
            # Code that has taken over a child's call gets the child as a module by itself.
            if (
                not is_own
                or "forward" in vars(layer)
                or ((is_hooked or place in hearing) and vars(layer).get(torch_modules.COMPILED_CALL))
            ):
                paused.append((path or place, place, "replaced"))
                continue
            differs = layer.training != (parent.training if is_set else start)
            holders[place] = layer, is_set or differs
            if path is None:
                continue
            if (is_hooked or place in hearing) and path != top:
                paused.append((path, place, "hooked" if is_hooked else "global"))
            modes += [(path, layer.training)] * differs
            averaging += [layer] * (
                isinstance(layer, Statistics) and layer.momentum is None and layer.training
            )
            if layer._given:
                assigned += _assigned(layer, path, layer._given)
        modes.sort(key=lambda x: len(x[0]))
        training = self.training if was_set else None
        return Settings(training, method, None, tuple(modes), tuple(assigned), top, tuple(paused)), averaging

    def train(self, mode: bool = True) -> Any:
        self._mode_was_set, calls = True, self._programs
        if torch.compiler.is_dynamo_compiling() or calls.is_switching:
            return super().train(mode)
        self._follow()  # A mode that Flax has set came first.
        calls.is_switching = True
        try:
            return super().train(mode)
        finally:
            calls.is_switching = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Tensors and arrays are traced. Other arguments are static."""
        if (call := replay.waiting.call) is not None and call[0] is self:
            return call[1].enter(self._place, args, kwargs)
        return self._method(None, *args, **kwargs)

    def _method(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from flaxbridge.nn import under_dynamo  # It imports Dynamo.

            return under_dynamo.call(self, method, args, kwargs)
        if torch_compiler.compile_is_watching():
            return torch.compiler.disable(self._call)(method, args, kwargs)
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise RuntimeError(NOT_EXPORTED)
        return self._call(method, args, kwargs)

    def _call(self, method: Method, args: Any, kwargs: Any) -> Any:
        settings, averaging = self._settings(method)
        before = [[tensor.clone() for tensor in norm.tensors()] for norm in averaging]
        traced, state, given, device, objects, parts = self._programs(self, settings, args, kwargs)
        if self._place or settings.paused or traced.axes:
            walk = Walk(traced.course)
            result, (changed, added) = replay.EagerReplay(self, walk, len(state), given, device)()
            traced = walk.traced
        else:
            result, (changed, added) = traced.run(state + given, device)
        written = [state[i] for i, _ in traced.writes if not self._programs.places[i][2]]
        if changed is not None:
            written += flax_arguments.write_back(objects, parts, changed[1])
            flax_arguments.update((args, kwargs), flax_arguments.with_objects(objects, changed[0]))
        if added or traced.model is not self._programs.model:
            root = self._programs.root()
            (self if root is None else root)._refill(traced.model, added)
        if written or added:
            carried.until_backward([*written, *added.values()], result)
        for norm, old in zip(averaging, before, strict=True):
            norm.average(old)
        if traced.closed_over:
            result = closed_over.linked(result, traced.closed_over, _NO_GRADIENT)
        return flax_arguments.with_objects(objects, result)

    def _members(self) -> dict[str, Any]:
        self._follow()
        path = self._programs.paths.get(self._place)
        layer = None if path is None else self._programs.layer_at(path)
        return {} if layer is None else self._programs.model.members(layer)

    def _member(self, name: str) -> tuple[str, Any]:
        """The Flax layer's attribute: a "method", "property" or "value", a Linen list of "layers", or else "none"."""
        children = torch_modules.child_slots(self)
        if f"{name}_0" in children and not isinstance(self._programs.model, flax_models.NnxModel):
            names = [x for x in children if x.rpartition("_")[0] == name and x.rpartition("_")[2].isdigit()]
            return "layers", tuple(sorted(names, key=lambda x: int(x.rpartition("_")[2])))
        value = self._members().get(name, self)
        if value is flax_models.METHOD or value is flax_models.PROPERTY:
            return "method" if value is flax_models.METHOD else "property", None
        is_plain = not trees.flatten(
            value, lambda x: x is self or trees.is_array(x) or flax_models.is_layer(x)
        )[0]
        return ("value", value) if is_plain else ("none", None)

    def __getattr__(self, name: str) -> Any:
        for own in (
            (*torch_modules.module_slots(self), torch_modules.child_slots(self)) if name[0] != "_" else ()
        ):
            if name in own:
                return own[name]
        if name[0] == "_":
            return super().__getattr__(name)
        if torch.compiler.is_dynamo_compiling():
            from flaxbridge.nn import under_dynamo

            kind, value = under_dynamo.member(self, name)
        else:
            kind, value = self._member(name)
        if kind == "method":
            return functools.partial(self._method, name)
        if kind == "property":
            return self._method(name)
        if kind == "layers":
            return tuple(torch_modules.child_slots(self)[x] for x in value)
        return value if kind == "value" else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = isinstance(value, torch.nn.Module) and (*self._place, name) not in self._programs.paths
        if (
            is_new
            and name != "parametrizations"
            and (name in self._members() or self._member(name)[0] != "none")
        ):
            raise TypeError(
                f"{self._programs.model.name} would go on using its own {'.'.join((*self._place, name))}, which has no "
                "torch child to replace. Change it in the Flax module."
            )
        is_plain = name[0] != "_" and name != "training" and not isinstance(value, torch.nn.Module)
        if is_plain and "_programs" in vars(self) and not torch.compiler.is_dynamo_compiling():
            self._check_setting(name, value)
        super().__setattr__(name, value)
        if is_plain and name not in self._given and not isinstance(value, torch.Tensor):
            self._given += (name,)

    def _check_setting(self, name: str, value: Any) -> None:
        """Also takes over Flax's own changes, which came first."""
        if any(
            isinstance(x.get(name), torch.Tensor) for x in (vars(self), *torch_modules.module_slots(self))
        ):
            return  # Pruning and FSDP assign weights at each call.
        kind, old = self._member(name)
        # Any other tensor is the user's own, such as the `features` that a hook keeps.
        if kind == "value" and isinstance(value, torch.Tensor) and (isinstance(old, float) or not value.ndim):
            raise TypeError(
                f"{'.'.join((*self._place, name))} is a setting of {self._programs.model.name}, which can't be a "
                "tensor. Assign a Python value, or make it a variable in the Flax module."
            )

    def __getstate__(self) -> dict[str, Any]:
        """Torch can't copy a buffer that is in a graph."""
        state, buffers = super().__getstate__(), torch_modules.module_slots(self)[1]
        own = {name: x if x is None or x.is_leaf else x.detach() for name, x in buffers.items()}
        return {name: own if x is buffers else x for name, x in state.items()}

    def extra_repr(self) -> str:
        return "" if self._place else self._programs.model.name

    def _get_name(self) -> str:
        path = self._programs.paths.get(self._place) if self._place else None
        layer = None if path is None else self._programs.layer_at(path)
        return type(self if layer is None else layer).__name__


class Layers(Layer):
    """A list or a dict of layers."""

    __module__, __qualname__ = "flaxbridge.nn", "FlaxNNModule._Layers"

    _keys: tuple[Any, ...]

    def _name(self, key: int | str) -> str:
        name = str(self._keys[key] if self._is_list() and isinstance(key, int) else key)
        if name not in torch_modules.child_slots(self):
            raise KeyError(
                f"{'.'.join(self._place)} has no layer at {key!r}. Functions and values are no children."
            )
        return name

    def _is_list(self) -> bool:
        return self._keys == tuple(range(len(self._keys)))

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return torch.nn.ModuleList(self[i] for i in self._keys[key])
        return torch_modules.child_slots(self)[self._name(key)]

    def __setitem__(self, key: int | str, layer: torch.nn.Module) -> None:
        self.add_module(self._name(key), layer)

    def __iter__(self) -> Iterator[Any]:
        """The layers of a list, and the keys of a dict."""
        return iter([self[i] for i in self._keys] if self._is_list() else self._keys)


class Statistics(Layer, torch_modules.BatchNormBase):
    """Holds the `mean` and `var` of a Flax batch norm, and is found by code that looks for torch's.

    Its `momentum` has torch's meaning. None averages over all batches, as `swa_utils.update_bn` has it do.
    """

    __module__, __qualname__ = "flaxbridge.nn", "FlaxNNModule._Statistics"
    momentum: Any = "Flax's"
    _load_from_state_dict = torch.nn.Module._load_from_state_dict

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "momentum" and value is None:
            self.register_buffer(
                "batches", self.tensors()[0].new_zeros((), dtype=torch.long), persistent=False
            )
        elif name == "momentum":
            torch_modules.module_slots(self)[1].pop("batches", None)

    def __getattr__(self, name: str) -> Any:
        if name == "eps" or (name == "num_features" and name not in self._members()):
            raise AttributeError(
                f"A Flax batch norm has no {name}, and can't be converted to one of torch's, such as SyncBatchNorm. "
                "To share its statistics between processes, give it an axis_name in Flax."
            )
        return super().__getattr__(name)

    def tensors(self) -> list[torch.Tensor]:
        # If the Flax module is itself the batch norm, the wrapper holds them.
        buffers = torch_modules.module_slots(vars(self).get("_holder", self))[1]
        return [buffers["mean"], buffers["var"]]

    def reset_running_stats(self) -> None:
        for tensor, value in zip(self.tensors(), (0, 1), strict=True):
            tensor.fill_(value)
        self.momentum = self.momentum

    def average(self, before: list[torch.Tensor]) -> None:
        """After a call that left one batch's statistics."""
        count = self.get_buffer("batches").add_(1)
        for tensor, old in zip(self.tensors(), before, strict=True):
            tensor.copy_(old + (tensor - old) / count)


def held_by(owner: torch.nn.Module, name: str, trainable: bool) -> torch.Tensor:
    own = torch_modules.module_slots(owner)[0 if trainable else 1]
    return own[name] if name in own else getattr(owner, name)  # Pruning, say, has made it an attribute.


def tensor_near(array: Any, others: list[Any]) -> torch.Tensor:
    """A copy on the device of the first of `others`, or else on the CPU."""
    other = next((x for x in others if x is not None), None)
    if isinstance(other, Tensor):
        return Tensor.wrap(jnp.array(array))
    return arrays.from_numpy(np.asarray(array)).to("cpu" if other is None else other.device)


def _whole(tensor: Any) -> torch.Tensor:
    """A parameter that FSDP has sharded is gathered, for which every process must ask."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _assigned(layer: torch.nn.Module, path: Path, names: Any) -> list[Any]:
    values = {name: getattr(layer, name) for name in sorted(vars(layer).keys() & names)}
    if isinstance(layer, Statistics) and not isinstance(momentum := values.pop("momentum", ""), str):
        values["momentum"] = 0.0 if momentum is None else 1 - momentum
    parts = {name: trees.flatten(value, trees.is_tensor) for name, value in values.items()}
    return [(path, name, spec) for name, (tensors, spec) in parts.items() if not tensors]


def _ran_weight_hooks(layer: torch.nn.Module) -> bool:
    """Hooks that only make a weight for each call, as pruning's do, need no pause."""
    before, *others = torch_modules.hook_slots(layer)
    if any(others) or not all(isinstance(hook, torch_modules.WEIGHT_HOOKS) for hook in before.values()):
        return False
    for hook in before.values():
        hook(layer, ())
    return True
