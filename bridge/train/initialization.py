"""Gives values to the tensors of a module that was made on the meta device, by running its own initialisers."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch

from flaxbridge.base import dtypes, wide
from flaxbridge.base.compat import torch_modules, torch_tensor
from flaxbridge.dispatch import randomness
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import array_of
from flaxbridge.train import constructors
from flaxbridge.train.arguments import overwrite
from flaxbridge.train.scanned import ScannedModule

Init = Callable[[Any], Any] | None


class LostValues(ValueError):
    """Running the initialisers again would not give a tensor the values that its constructor does."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}, and the meta device has dropped those values. Pass shard_module(..., init=fn), where "
            "fn(module) sets them, or move that code into a reset_parameters() method. If a checkpoint is loaded "
            "next, pass init=lambda module: None."
        )
        self.cause = cause


class Survey:
    """What can be learnt of a module's first values while its tensors are still on the meta device."""

    def __init__(self, state: ModuleState, init: Init, names: Collection[str]) -> None:
        self.init = init
        self.writes = {name: torch_tensor.version(state.entries[name].tensor) for name in names}
        """How often each tensor to be initialised has been written, other than through `.data`."""
        holders = {
            prefix: state.modules[prefix]
            for name, first in state.first_name.items()
            if first in self.writes
            for prefix in _prefixes(name)
        }
        known = {cls: constructors.read(cls) for cls in set(map(type, holders.values()))}
        self.holders = {prefix: (module, known[type(module)]) for prefix, module in holders.items()}
        borrowers = {name for constructor in known.values() for name in constructor.borrowers}
        self.borrowers = [
            state.modules[prefix]
            for name, first in state.first_name.items()
            if first in self.writes and len(state.entries[first].places) > 1
            for prefix in [name.rpartition(".")[0]]
            if prefix.rpartition(".")[2] in borrowers
            or (name != first and first.rpartition(".")[0].rpartition(".")[2] not in borrowers)
        ]
        """The layers that were tied to another's weight, and so lost their own first values."""
        for module, constructor in self.holders.values():
            if constructor.write is not None and init is None:
                raise LostValues(
                    f"{type(module).__name__}.__init__ initialises tensors ({constructor.write})"
                )

    def check(self, writes: dict[str, int]) -> None:
        """Compares with how often the initialisers have written each tensor."""
        for name, count in writes.items() if self.init is None else ():
            above = [self.holders[prefix] for prefix in _prefixes(name)]
            key = next((part for part in reversed(name.split(".")) if not part.isdigit()), name)
            if not count and any(key in constructor.names for _, constructor in above):
                raise LostValues(f"Only __init__ gives a value to {name}")
            # A constructor may run an initialiser more often than it is run here.
            repeats = any(c.names & {*constructors.INITIALIZERS, "post_init"} for _, c in above)
            if 0 < count < self.writes[name] and not repeats and not hasattr(above[0][0], "post_init"):
                raise LostValues(f"{name} was written outside reset_parameters() and init_weights()")


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:i]) for i in range(len(parts))]


def blank(tensor: torch.Tensor, **options: Any) -> jax.Array:
    """Whatever no initialiser writes must not pass for a trained value."""
    filler = jnp.nan if dtypes.is_inexact(tensor.dtype) else 0
    return wide.full(tuple(tensor.shape), filler, dtypes.jax_dtype(tensor.dtype), **options)


def initialize(module: torch.nn.Module, survey: Survey, key: jax.Array) -> dict[str, int]:
    """Initialises the surveyed tensors, which are on the "jax" device already, and counts the writes to each."""
    names = survey.writes.keys()
    state = ModuleState(module)
    tensors: dict[str, Any] = state.tensors()
    before = {name: array_of(tensor) for name, tensor in tensors.items() if name not in names}
    versions = {name: tensors[name]._view.storage.version for name in names}
    # `replaced` undoes assignments, so that the module keeps its tensors and its ties.
    with context.environment, torch.no_grad(), randomness.keyed(key):
        with state.replaced({}) as changes, _unstacked(module):
            seen = set(map(id, first := [m for m in survey.borrowers if not any(m.children())]))
            for borrower in first:
                _reset(borrower, seen)
            _reset(module, seen)
            _init_weights(module)
            if survey.init is not None:
                survey.init(module)
        for name, assigned in changes.tensors.items():
            if name in names and assigned is not None and not any(assigned is t for t in tensors.values()):
                tensors[name].copy_(assigned)
    for name, array in before.items():
        overwrite(tensors[name], array)
    writes = {name: tensors[name]._view.storage.version - versions[name] for name in names}
    survey.check(writes)
    if survey.init is None and (missed := [name for name, count in writes.items() if not count]):
        raise LostValues(
            f"Nothing gives a value to {', '.join(missed)} in reset_parameters() or init_weights()"
        )
    for name in (name for name, count in writes.items() if not count):
        owner, slot = state.owner_of(name)
        # No checkpoint has it, and zeros would pass for its values.
        if not dtypes.is_inexact(tensors[name].dtype) and slot not in owner.state_dict(keep_vars=True):
            raise LostValues(f"Nothing gives a value to {name}, which no state dict holds")
    return writes


@contextlib.contextmanager
def _unstacked(module: torch.nn.Module) -> Iterator[None]:
    """Initialisers read a weight's shape, so they must see the separate layers of each `ScannedModule`."""
    with contextlib.ExitStack() as stack:
        pending = [module]
        while pending:
            children = torch_modules.child_slots(owner := pending.pop())
            if isinstance(owner, ScannedModule) and not isinstance(owner.layer, _Layers):
                stack.callback(children.__setitem__, "layer", owner.layer)
                children["layer"] = _Layers(owner.unstack())
            pending += owner.children()
        yield


class _Layers(torch.nn.ModuleList):
    pass


def _reset(module: torch.nn.Module, seen: set[int]) -> None:
    """Children first, as when the module is constructed."""
    for child in module.children():
        if id(child) not in seen:
            seen.add(id(child))
            _reset(child, seen)
    if not _call(module, "reset_parameters"):
        _call(module, "_reset_parameters")


def _init_weights(module: torch.nn.Module) -> None:
    """The outermost `init_weights`, which by convention sees to the whole model below it."""
    if not _call(module, "init_weights"):
        for child in module.children():
            _init_weights(child)


def _call(module: torch.nn.Module, name: str) -> bool:
    """Calls the method if the module has one that needs no arguments."""
    method = getattr(module, name, None)
    if not (inspect.ismethod(method) and constructors.takes_no_arguments(method)):
        return False
    method()
    return True
