"""What two wrapped modules share stays one in the other framework, or the call raises."""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import torch
from flax import nnx
from torch.utils.weak import WeakIdKeyDictionary

from flaxbridge.base import errors
from flaxbridge.base.compat import flax_modules, jax_core, torch_tensor
from flaxbridge.program.functionalize import ModuleState, qualified

Path = tuple[str, ...]


@dataclasses.dataclass
class _Made:
    """The NNX variable that was last made of a tensor."""

    find: Any
    """Gives it while its wrapper lives and it has its first value, and else None."""
    circumstances: Any
    parent: Any
    modules: set[int]


_made = WeakIdKeyDictionary()
_differentiated = WeakIdKeyDictionary()
_parents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_holders: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
_placed: weakref.WeakKeyDictionary[Any, dict[Path, torch.nn.Module]] = weakref.WeakKeyDictionary()


def _under_construction() -> nnx.Module | None:
    """The outermost NNX module whose constructor is running."""
    found, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nnx.Module):
            found = frame.f_locals["self"]
        frame = frame.f_back
    return found


def share_in_nnx(wrapper: Any, module: torch.nn.Module, name: str, tensor: torch.Tensor, make: Any) -> Any:
    """The variable that another wrapper has just made of `tensor`, or else `make()`.

    A module that is wrapped once more, other than for the same parent, starts a second model.
    """
    parent, made = _under_construction(), _made.get(tensor)
    circumstances = torch_tensor.version(tensor), id(jax_core.current_trace())
    if (
        made is not None
        and made.circumstances == circumstances
        and (id(module) not in made.modules or (parent is not None and made.parent() is parent))
        and (variable := made.find()) is not None
    ):
        made.modules.add(id(module))
        return variable
    variable = make()
    owner, first = weakref.ref(wrapper), weakref.ref(variable.get_value())

    def find() -> Any:
        found = None if (layer := owner()) is None else layer._nearest(name)
        return found if isinstance(found, nnx.Variable) and found.get_value() is first() else None

    _made[tensor] = _Made(find, circumstances, weakref.ref(parent or wrapper), {id(module)})
    return variable


def share_in_torch(module: Any, source: Any, array: Any, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that was made of the same NNX variable for another module, if both are as then; else `tensor`."""
    if not isinstance(array, jax.Array):
        return tensor
    made = _made.setdefault(array, {})
    ref, version, modules = made.get(source, (lambda: None, 0, []))
    other = ref()
    is_like = other is not None and (other.device, other.dtype) == (tensor.device, tensor.dtype)
    if is_like and all(x() is not module for x in modules) and torch_tensor.version(other) == version:
        modules.append(weakref.ref(module))
        return other
    made[source] = weakref.ref(tensor), torch_tensor.version(tensor), [weakref.ref(module)]
    return tensor


def refuse_untied(model: Any, tensors: dict[str, torch.Tensor], arrays: dict[str, Any]) -> None:
    """Raises if one gradient is taken of two wrappers' separate copies of a tensor."""
    for name, array in arrays.items():
        if (trace := jax_core.differentiating_trace(array)) is not None:
            seen = _differentiated.setdefault(trace, {})
            other, first = seen.setdefault(id(tensors[name]), (id(model), id(array)))
            if other != id(model) and first != id(array):
                raise errors.StateError(
                    f"Two TorchToNNX layers would train separate copies of {model}'s {name}. For one weight, use "
                    "one layer twice, or make both in their parent's constructor. For two, wrap a deepcopy."
                )


def note_parent(model: Any) -> None:
    _parents[model] = None if (parent := _under_construction()) is None else weakref.ref(parent)


def note_stored(model: Any, state: ModuleState, names: Iterable[str]) -> None:
    """The NNX wrapper of `model` now holds these attributes. With None, the torch module itself does."""
    for owner, key in (state.owner_of(name) for name in names if name.rpartition(".")[0] in state.modules):
        _holders.setdefault(owner, {})[key] = model and weakref.ref(model)


def stored_elsewhere(model: Any, state: ModuleState) -> dict[str, str]:
    """The attributes that another wrapper within the same model has stored last, each with its error."""
    found = {}
    for prefix, owner in state.modules.items() if _holders else ():
        for key, ref in _holders.get(owner, {}).items():
            if (other := ref and ref()) not in (None, model) and _are_one_model(model, other):
                found[qualified(prefix, key)] = (
                    f"{model} reads {key}, which another TorchToNNX layer has stored. "
                    "Use one layer, or its children, for both calls. For separate state, wrap a deepcopy."
                )
    return found


def _are_one_model(first: Any, second: Any) -> bool:
    """As for their weights, in `share_in_nnx`."""
    return first.module is not second.module or (_parents.get(first) or first) is _parents.get(second)


def _outermost_scope(layer: Any) -> Any:
    """That of the running `init` or `apply`. A lifted transformation has a root of its own, named after it."""
    roots = [m.scope.root for m in (layer, *flax_modules.running_linen_modules()) if m.scope is not None]
    return next((root for root in roots if not root.debug_path), roots[0])


def place_in_linen(layer: Any) -> None:
    _placed.setdefault(_outermost_scope(layer), {})[layer.scope.path] = layer.torch_module


def find_in_linen(layer: Any, tensor: torch.Tensor, collections: Any) -> tuple[str, Path, jax.Array] | None:
    """Another wrapper's variable for `tensor`: its collection, its path from the root of `layer`, and its value."""
    root, outermost = layer.scope.root, _outermost_scope(layer)
    for path, module in _placed[outermost].items():
        names = [name for name, x in ModuleState(module).tensors().items() if x is tensor]
        if not names or path == layer.scope.path:
            continue
        full = (*path, *names[0].split("."))
        for collection in collections:
            if (value := _look_up(root, collection, full)) is not None:
                return collection, full[len(root.path) :], value
            if _look_up(outermost, collection, full) is not None:
                raise errors.StateError(
                    f"{'/'.join(layer.scope.path)} shares {'/'.join(full)}, which a lifted transformation hides "
                    "from it. Transform a parent of both layers. For separate weights, wrap a deepcopy."
                )
    return None


def _look_up(root: Any, collection: str, path: Path) -> Any:
    found = root.variables().get(collection) if path[: len(root.path)] == root.path else None
    for key in path[len(root.path) :]:
        found = None if found is None else found.get(key)
    return found
