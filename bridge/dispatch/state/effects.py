"""What a trace changed in Python's state: how to undo it, and how to do it again with each call's tensors."""

from __future__ import annotations

import dataclasses
import functools
import gc
import itertools
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np
import torch

from flaxbridge.base import trees
from flaxbridge.base.compat import jax_core, torch_modules
from flaxbridge.dispatch.state import jit_cache, places
from flaxbridge.dispatch.state.bytecode import Line
from flaxbridge.dispatch.state.places import ABSENT, Place, same
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.tensor import values
from flaxbridge.tensor.tensor import Tensor

_GENERATOR_METHODS = {
    name for x in (random.Random, np.random.RandomState, np.random.Generator) for name in dir(x)
}


@dataclasses.dataclass(eq=False)
class Change:
    place: Place
    how: Literal["put", "fill", "extend", "add"]
    key: Any
    value: Any
    blind: bool
    """The code did not look at what was there, so that does not matter."""
    undone: bool = False

    @property
    def label(self) -> str:
        return self.place.name(self.key)

    def apply(self, value: Any) -> None:
        kind: Any = self.place.kind
        owner = self.place.owner
        if self.how == "put":
            kind.put(owner, self.key, value)
        elif self.how == "add":
            kind.put(owner, self.key, kind.read(owner)[self.key] + value)
        else:
            kind.fill(owner, value) if self.how == "fill" else owner.extend(value)

    def earlier(self) -> Any:
        return (
            self.place.before if self.how in ("fill", "extend") else self.place.before.get(self.key, ABSENT)
        )

    def undo(self) -> None:
        how: Any = "fill" if self.how in ("fill", "extend") else "put"
        if not self.undone:
            dataclasses.replace(self, how=how).apply(self.earlier())

    def counts_or_draws(self, reads: Reads) -> bool:
        """Whether it is a generator's, or a `+=` on a number of a module, a class or the globals."""
        kind = self.place.kind
        is_counter = kind in (places.NAMESPACE, places.CLASS) and reads.uses[self.key] & {
            "increment",
            "store",
        } == {"increment"}
        return kind in places.GENERATORS or (is_counter and type(self.value) in (int, float))

    def keeps_form(self) -> bool:
        """Whether it only puts tensors where others were."""
        return trees.flatten(self.earlier())[1] == trees.flatten(self.value)[1]


def _changes_of(reads: Reads, place: Place) -> Iterator[Change]:
    before, now = place.before, dict(place.kind.read(place.owner))
    keys = [key for key in before | now if not same(before.get(key, ABSENT), now.get(key, ABSENT))]
    if place.kind is places.SEQUENCE and keys and keys[0] >= len(before) and reads.only_uses(place, "append"):
        yield Change(place, "extend", None, [now[key] for key in keys], True)
    elif place.kind is places.ITEMS and keys and reads.only_uses(place, "store item"):
        yield from (Change(place, "put", key, now.get(key, ABSENT), True) for key in keys)
    elif place.kind.fill is not None and (keys or list(before) != list(now)):
        yield Change(place, "fill", None, now, False)
    for key in keys if place.kind.fill is None and place.kind.put is not None else ():
        old, new, uses = before.get(key, ABSENT), now.get(key, ABSENT), reads.uses.get(key, set())
        leaves = trees.flatten(new, lambda x: trees.is_tensor(x) or id(x) in reads.seen)[0]
        tensors = [x for x in leaves if id(x) not in reads.seen]
        traced = any(
            type(x) not in (torch.Tensor, torch.nn.Parameter) and not _is_concrete(x) for x in tensors
        )
        named = place.names is None or uses & {"store", "increment"} or reads.reflected
        if (
            key in torch_modules.DERIVED_ATTRIBUTES
            or str(key).startswith("__")
            or jit_cache.is_reporting(new)
        ):
            continue
        if not traced and (tensors or not named):  # Another thread's doing, or a cached property's.
            before.update({key: new} if old is ABSENT else {})
        elif uses == {"increment"} and type(old) is type(new) is int and place.names is not None:
            yield Change(place, "add", key, new - old, True)
        else:
            blind = (place, key) in reads.assigned or (uses == {"store"} and place.names is not None)
            yield Change(place, "put", key, new, blind)


def _is_concrete(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Tensor) and tensor._view.storage.trace is None


class Effects:
    """Made at the end of a trace. From the same state as before it, the same changes follow."""

    def __init__(self, reads: Reads) -> None:
        found: dict[Any, Change] = {}
        for place in [place for group in reads.places.values() for place in group]:
            found |= {(id(place.owner), id(place.kind), x.key): x for x in _changes_of(reads, place)}
        self.changes = list(found.values())
        self.blocked: str | None = None
        """What the code does that not even the traced call can finish."""
        self.unrepeatable: str | None = None
        for module, key, value in reads.dropped:
            # One that the code reads back may be no more than a local variable, as a normalised weight is.
            can_leave = all(_can_leave(x) for x in trees.flatten(value)[0])
            if id(module) in reads.seen and (can_leave or reads.uses[key] == {"store"}):
                place = reads.places[id(module)][0]
                self.changes.append(Change(place, "put", key, value, (place, key) in reads.assigned, True))
        self._parts = [self._take_apart(reads, change) for change in self.changes]

    def _take_apart(self, reads: Reads, change: Change) -> tuple[list[Any], trees.Spec]:
        """Its leaves are new tensors, and ways to the older objects, which later calls may have replaced."""

        def way_to(x: Any) -> Any:
            holder, key = next((edge for edge in reads.edges[id(x)].values() if edge[0]), (None, None))
            return lambda: x if holder is None else holder.before.get(key, x)

        leaves, spec = trees.flatten(change.value, lambda x: trees.is_data(x) or id(x) in reads.seen)
        new = [x for x in leaves if id(x) not in reads.seen]
        made = [x.value for x in trees.statics(spec) if not isinstance(x.value, (*places.ATOMS, type))]
        if not change.undone and any(_may_make(line, change) for line in reads.inner):
            self.blocked = f"changes {change.label} in a backward pass, a checkpoint, a branch or a loop"
        elif not all(map(_can_leave, new)):
            self.blocked = f"keeps a tensor of a backward pass, a loop or an export in {change.label}"
        elif reads.stops and any(map(hides_tensors, made)):
            self.blocked = f"keeps a new module or function in {change.label}"
        elif made:
            self.unrepeatable = f"keeps a new {type(made[0]).__name__} in {change.label}"
        return [way_to(x) if id(x) in reads.seen else x for x in leaves], spec

    def tensors(self) -> list[Any]:
        """The new ones, which have to be results of the program. From now on, only their places are kept."""
        found = [x for leaves, _ in self._parts for x in leaves if trees.is_data(x)]
        self._parts = [
            ([None if trees.is_data(x) else x for x in leaves], spec) for leaves, spec in self._parts
        ]
        for tensor in found:
            storage = tensor._view.storage
            storage.value = jax_core.outside_gradients(storage.value)
        for change in self.changes:
            change.value = None
        return found

    def moving(self) -> set[str]:
        """What the next call will find otherwise than this one did."""
        return {x.label for x in self.changes if not x.blind and not x.keeps_form()}

    def undo(self) -> None:
        for change in self.changes:
            change.undo()

    def replay(self, tensors: Sequence[Any]) -> None:
        given = iter(tensors)
        found = [
            trees.unflatten(spec, [next(given) if way is None else way() for way in leaves])
            for leaves, spec in self._parts
        ]
        for change, value in zip(self.changes, found, strict=True):
            change.apply(value)


def _may_make(line: Line, change: Change) -> bool:
    kind = change.place.kind
    if kind.fill is None:
        return not line.uses.isdisjoint({(change.key, "store"), (change.key, "increment")})
    is_container = kind in (places.SEQUENCE, places.ITEMS, places.MEMBERS, places.STATES[np.ndarray])
    return line.mutates if is_container else not (line.names | line.globals).isdisjoint(_GENERATOR_METHODS)


def hides_tensors(x: Any) -> bool:
    if isinstance(x, torch.nn.Module):
        return any(trees.flatten(vars(module))[0] for module in x.modules())
    cells = getattr(x, "__closure__", None) or ()
    held = (
        gc.get_referents(x)
        if isinstance(x, types.MethodType | functools.partial)
        else gc.get_referents(*cells)
    )
    return bool(trees.flatten(held)[0])


def _can_leave(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return False
    value = jax_core.outside_gradients(x._view.storage.value)
    return not isinstance(value, values.Tracer) or jax_core.is_tracer_of(jax_core.current_trace(), value)


def depends_on_inputs(value: Any) -> bool:
    leaves = trees.flatten(value)[0]
    held = (x._view.storage.value if isinstance(x, Tensor) else x for x in leaves)
    return any(map(isinstance, held, itertools.repeat(jax.core.Tracer)))
