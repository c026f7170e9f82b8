"""What torch code stores on `self`, taken off the shared module and handed to Flax as state."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import torch

from flaxbridge.base import trees
from flaxbridge.base.compat import torch_modules, torch_tensor
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.state import namespaces
from flaxbridge.dispatch.state.jit_cache import MUTABLE
from flaxbridge.program.functionalize import ModuleState, qualified
from flaxbridge.tensor.tensor import array_of

# The value of an attribute that is not there.
ABSENT = type("ABSENT", (), {"__module__": __name__})
# Before the name of a buffer that the wrapped module lacked, or that was None.
_BUFFER = "buffer:"
_IGNORED = torch_modules.MODULE_INTERNALS | torch_modules.DERIVED_ATTRIBUTES


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """An attribute that is no single tensor: the arrays in it, and the rest as a static value."""

    arrays: list[jax.Array]
    spec: trees.Spec = dataclasses.field(metadata={"static": True})


def pack(value: Any, is_leaf: Any = trees.is_tensor, convert: Any = array_of) -> Any:
    leaves, spec = trees.flatten(value, is_leaf)
    return convert(value) if is_leaf(value) else Packed(list(map(convert, leaves)), spec)


def unpack(stored: Any, convert: Any = calls.wrap_argument) -> Any:
    if isinstance(stored, Packed):
        return trees.unflatten(stored.spec, map(convert, stored.arrays))
    return convert(stored)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return trees.flatten(value, trees.is_tensor)[0]


def place_of(state: ModuleState, name: str) -> tuple[torch.nn.Module, dict[str, Any], str]:
    """The submodule, the dict that holds the attribute, and its key there."""
    owner, key = state.owner_of(name)
    holder = torch_modules.module_slots(owner)[1] if key.startswith(_BUFFER) else vars(owner)
    return owner, holder, key.removeprefix(_BUFFER)


def put(state: ModuleState, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name.rpartition(".")[0] in state.modules:
            _, holder, key = place_of(state, name)
            holder[key] = value
            if value is ABSENT:
                del holder[key]


def is_recomputed(state: ModuleState, name: str) -> bool:
    """Whether it is a weight that a hook makes for each call, as in pruning and the older `weight_norm`."""
    owner, key = state.owner_of(name)
    return bool({f"{key}_orig", f"{key}_g"} & torch_modules.module_slots(owner)[0].keys())


class Attributes:
    """The plain attributes of a module and its submodules at one moment."""

    def __init__(self, state: ModuleState) -> None:
        self.state, self.values = state, _values(state)
        self._parts = _taken_apart(self.values.values())
        seen: set[int] = set()
        self._contents = {
            key: [(x, copy.copy(x)) for x in _containers(value, seen)]
            for key, value in {id(value): value for value in self.values.values()}.items()
        }

    def changed(self) -> dict[str, Any]:
        """Those that were assigned, deleted or changed in place since, with their present values."""
        now = dict.fromkeys(self.values, ABSENT) | _values(self.state)
        parts = _taken_apart(now.values())
        return {
            name: value
            for name, value in now.items()
            if parts[id(value)] != self._parts[id(self.values.get(name, ABSENT))]
        }

    def restore(self, names: Iterable[str]) -> None:
        values = {name: self.values.get(name, ABSENT) for name in names}
        put(self.state, values)
        for container, contents in (
            x for value in values.values() for x in self._contents.get(id(value), ())
        ):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _values(state: ModuleState) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for prefix, owner in {id(m): (p, m) for p, m in reversed(state.modules.items())}.values():
        namespaces.catch_up(owner)
        found |= {qualified(prefix, key): x for key, x in vars(owner).items() if key not in _IGNORED}
        for key, x in torch_modules.module_slots(owner)[1].items():
            if qualified(prefix, key) not in state.first_name:
                found[qualified(prefix, _BUFFER + key)] = x
    return found


class _Same:
    """Compares tensors by identity and by the count of writes, and keeps them, so that no id is used again."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = tensor, torch_tensor.version(tensor)

    def __eq__(self, other: Any) -> bool:
        return self.tensor is other.tensor and self.version == other.version


def _taken_apart(values: Iterable[Any]) -> dict[int, Any]:
    distinct = {id(value): value for value in (*values, ABSENT)}
    parts = {key: trees.flatten(value, trees.is_tensor) for key, value in distinct.items()}
    return {key: (list(map(_Same, tensors)), spec) for key, (tensors, spec) in parts.items()}


def _containers(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) not in seen and (parts := trees.split(value)) is not None:
        seen.add(id(value))
        yield from (x for x in (value, getattr(value, "__dict__", None)) if type(x) in MUTABLE)
        for child in parts[1]:
            yield from _containers(child, seen)
