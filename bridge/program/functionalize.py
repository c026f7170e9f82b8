"""A torch module's tensors by name, and calls of the module with other tensors in their places."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_modules
from flaxbridge.dispatch.state import late_reads, lines, namespaces
from flaxbridge.tensor.context import context

Method = str | Callable[..., Any]


@dataclasses.dataclass
class Entry:
    """One tensor of a module, with every place that holds it."""

    tensor: torch.Tensor
    places: list[tuple[torch.nn.Module, int, str]]
    """Each owner, which of its `module_slots`, and the key."""

    @property
    def trainable(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter) and self.tensor.requires_grad

    def is_untied(self) -> bool:
        held = (torch_modules.module_slots(owner)[kind].get(key) for owner, kind, key in self.places)
        return len(self.places) > 1 and len(set(map(id, held))) > 1

    def put(self, tensor: torch.Tensor | None) -> None:
        for owner, kind, key in self.places:
            torch_modules.module_slots(owner)[kind][key] = tensor


class ModuleState:
    """The parameters and buffers under torch's names. A tied tensor has one entry, under its first name."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.entries: dict[str, Entry] = {}
        self.first_name: dict[str, str] = {}
        names: dict[int, str] = {}
        self.modules = dict(module.named_modules(remove_duplicate=False))
        for prefix, owner in self.modules.items():
            for kind, slots in enumerate(torch_modules.module_slots(owner)):
                for key, tensor in slots.items():
                    if tensor is None:
                        continue
                    full = qualified(prefix, key)
                    if torch.nn.parameter.is_lazy(tensor):
                        raise ValueError(f"{full} is not initialised yet. Call the lazy module once first.")
                    name = self.first_name[full] = names.setdefault(id(tensor), full)
                    self.entries.setdefault(name, Entry(tensor, [])).places.append((owner, kind, key))

    def tensors(self, trainable: bool | None = None) -> dict[str, torch.Tensor]:
        return {name: e.tensor for name, e in self.entries.items() if trainable in (None, e.trainable)}

    def checked(self, *groups: Mapping[str, Any], shapes: bool = True) -> dict[str, Any]:
        """The given values under their entries' names. Lists all that don't fit the module."""
        merged: dict[str, Any] = {}
        problems = []
        for group in groups:
            if not isinstance(group, Mapping):
                raise TypeError(
                    f"Parameters and buffers come as dicts by name, not as {type(group).__name__}. Pass both "
                    "before the inputs, as in jax_call(params, buffers, x), even if one is {}."
                )
            for given, value in group.items():
                if (name := self.first_name.get(given)) is None:
                    problems.append(f"{given!r} is not a parameter or buffer of it")
                elif not hasattr(value, "shape"):
                    problems.append(f"{given!r} is a {type(value).__name__}, not a tensor or an array")
                elif shapes and tuple(value.shape) != (shape := tuple(self.entries[name].tensor.shape)):
                    problems.append(f"{given!r} has shape {tuple(value.shape)}, not {shape}")
                elif merged.setdefault(name, value) is not value:
                    problems.append(f"{given!r} is given twice, or beside {name!r}, to which it is tied")
        if problems:
            raise ValueError(
                f"The state doesn't fit this {type(self.module).__name__}: {'; '.join(problems)}."
            )
        return merged

    @contextlib.contextmanager
    def replaced(
        self, tensors: Mapping[str, torch.Tensor], training: bool | None = None
    ) -> Iterator[Changes]:
        """A block in which the module holds `tensors`, for this thread. What it assigns is undone and reported."""
        changes, late = Changes(), [] if context.scope is None else context.scope.late_reads
        owners = {id(owner): (prefix, owner) for prefix, owner in reversed(self.modules.items())}.values()
        with namespaces.private(owner for _, owner in owners):
            saved = [
                (p, m, dict(vars(m)), [dict(s.items()) for s in torch_modules.module_slots(m)])
                for p, m in owners
            ]
            try:
                for name, tensor in tensors.items():
                    self.entries[name].put(tensor)
                if training is not None:
                    self.module.train(training)
                yield changes
                late_reads.check(late)
                self._check_identities(tensors)
                changes.untied = [name for name, entry in self.entries.items() if entry.is_untied()]
            finally:
                for prefix, owner, attributes, slots in saved:
                    self._restore_slots(prefix, owner, slots, tensors, changes)
                    _restore_attributes(prefix, owner, attributes, changes)
                    if training is not None:
                        owner.training = attributes["training"]
                late_reads.settle(late)

    def _check_identities(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for reads in lines.listeners()[-1:]:
            known = set().union(*reads.identities.found(reads, reads.uses))
            for name, own in self.tensors().items():
                if id(own) in known and tensors.get(name, own) is not own:
                    error = errors.StateError(
                        f"The traced code recognises {name} by `is`, by id() or as a key, but another tensor stands "
                        "in for it during the call. Refer to it by its name, as named_parameters() gives that."
                    )
                    raise eager.would_run(error, f"recognises {name} by its identity")

    def _restore_slots(
        self,
        prefix: str,
        owner: torch.nn.Module,
        saved: list[Any],
        tensors: Mapping[str, Any],
        changes: Changes,
    ) -> None:
        for slots, before in zip(torch_modules.module_slots(owner), saved, strict=True):
            for key, tensor in list(slots.items()):
                full = qualified(prefix, key)
                name = self.first_name.get(full, full)
                if tensor is not tensors.get(name, before.get(key)):
                    changes.tensors[name] = tensor
                if key not in before:
                    del slots[key]
            for key, tensor in before.items():
                slots[key] = tensor

    def owner_of(self, name: str) -> tuple[torch.nn.Module, str]:
        prefix, _, key = name.rpartition(".")
        return self.modules[prefix], key

    def assign(self, name: str, tensor: torch.Tensor | None) -> None:
        """Repeats on the module an assignment that `replaced` reported."""
        if name in self.entries:
            self.entries[name].put(tensor)
        else:
            owner, key = self.owner_of(name)
            torch_modules.module_slots(owner)[1][key] = tensor


@dataclasses.dataclass
class Changes:
    tensors: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The parameters and buffers that were assigned."""
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The other attributes that were given tensors of the trace."""
    carried: set[str] = dataclasses.field(default_factory=set)
    """Those of them whose old tensors were read: state that lives outside the buffers."""
    stored: list[tuple[torch.nn.Module, str, Any]] = dataclasses.field(default_factory=list)
    """`attributes` with their owners."""
    untied: list[str] = dataclasses.field(default_factory=list)
    """The tied tensors whose names no longer agree, which `tensors` can't express."""

    def check_ties(self) -> None:
        if self.untied:
            error = errors.StateError(
                f"The call assigns to one of the names of the tied tensor {self.untied[0]}, which unties them. "
                "Write to it in place, or give each name a tensor of its own."
            )
            raise eager.would_run(error, f"unties {self.untied[0]}")

    def check_pure(self) -> None:
        """For a call that does not return `attributes`. A compiled call around it does, and `jax.jit` refuses."""
        self.check_ties()
        for reads in lines.listeners()[-1:]:
            reads.dropped += self.stored
        if self.carried:
            raise errors.StateError(
                f"The module reads and replaces {', '.join(sorted(self.carried))}, which a pure call can't "
                "return. Use register_buffer for state that lasts from one call to the next."
            )


def _restore_attributes(prefix: str, owner: torch.nn.Module, saved: dict[str, Any], changes: Changes) -> None:
    namespaces.catch_up(owner)
    attributes = vars(owner)
    for key, value in list(attributes.items()):
        if key in saved and value is saved[key]:
            continue
        if key not in torch_modules.DERIVED_ATTRIBUTES:
            tensors = trees.flatten(value, trees.is_tensor)[0]
            if context.scope is None or all(type(t) in (torch.Tensor, torch.nn.Parameter) for t in tensors):
                continue
            changes.attributes[qualified(prefix, key)] = value
            changes.stored.append((owner, key, value))
            for reads in lines.listeners():
                reads.restored.update((place, key) for place in reads.places.get(id(owner), ()))
            if any(
                id(t) in context.scope.captured for t in trees.flatten(saved.get(key), trees.is_tensor)[0]
            ):
                changes.carried.add(qualified(prefix, key))
        if key in saved:
            attributes[key] = saved[key]
        else:
            del attributes[key]


def qualified(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def bound(module: torch.nn.Module, method: Method) -> Callable[..., Any]:
    if callable(method):
        return method if inspect.ismethod(method) else functools.partial(method, module)
    if not isinstance(method, str):
        raise TypeError(
            f"The method is a name, or a function that takes the module first, not {type(method).__name__}."
        )
    return module if method == "forward" else getattr(module, method)  # Calling the module runs its hooks.
