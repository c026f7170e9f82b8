"""When a compiled program still stands for its Python code.

A trace bakes in whatever the code read besides its arguments: attributes, hooks, globals, closures and classes.
A guard notices when any of those has changed. An object that was replaced by one like it takes the other's place.
"""

from __future__ import annotations

import collections
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from flaxbridge.base import trees
from flaxbridge.base.compat import jax_core, torch_modes
from flaxbridge.dispatch.state import places
from flaxbridge.dispatch.state.effects import Effects
from flaxbridge.dispatch.state.late_reads import Read
from flaxbridge.dispatch.state.places import ABSENT, Place, same
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.dispatch.state.snapshots import Snapshot, Touched, identical, signature, watch_tensors
from flaxbridge.dispatch.state.warned import Warned
from flaxbridge.tensor.tensor import Tensor, is_traced, layout_of


def _contents(tensor: torch.Tensor) -> Hashable:
    if isinstance(tensor, Tensor):
        return tensor._view.storage, tensor._view.storage.version, tensor._layout, tensor.requires_grad
    with torch_modes.plain_torch():  # Its version would miss a write through `.data` or NumPy.
        copy = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        return copy.view(-1).view(torch.uint8).numpy().tobytes(), layout_of(tensor), tensor.requires_grad


class _Held(NamedTuple):
    """An object that another of its kind may replace, if all its holders agree."""

    holders: int
    places: list[Place]
    kind: Hashable


def _kind(x: Any) -> Any:
    return signature(x) if isinstance(x, torch.Tensor) and not is_traced(x) else type(x)


def _is_passed_over(place: Place, reads: Reads, by_key: set[Place]) -> bool:
    """Whether it lies only under keys that the code never asks its dicts for."""
    edges = reads.edges[id(place.owner)].values()
    return bool(edges) and all(holder in by_key and key not in reads.names for holder, key in edges)


class _Comparison:
    """Of places with how they were, and of the objects that have left them with those that have come."""

    def __init__(self, held: dict[int, _Held], unread: set[Place], hooks: set[Place]) -> None:
        self.held, self.unread, self.hooks = held, unread, hooks
        self.moves: dict[int, tuple[Any, str]] = {}
        """By an object's id, its successor and its name."""
        self.updates: dict[Place, tuple[Any, dict[Any, Any]]] = {}
        self.agreed = collections.Counter[int]()

    def compare(self, place: Place, owner: Any) -> str | None:
        before, now = place.before, {} if place in self.unread else place.counted(place.kind.read(owner))
        if place in self.hooks and len(now) == len(before):  # Their keys only number them.
            now = dict(zip(before, now.values(), strict=True))
        self.updates[place] = owner, now
        is_ordered = place.kind is places.ITEMS and place.names is None
        if now.keys() != before.keys() or (is_ordered and list(now) != list(before)):
            return place.name(next(iter(now.keys() ^ before.keys()), None))
        for key, old in () if identical(map(now.get, before), before.values()) else before.items():
            if not same(old, now[key]) and (changed := self._move(old, now[key], place.name(key))):
                return changed
        return None

    def _move(self, old: Any, new: Any, label: str) -> str | None:
        self.agreed[id(old)] += 1
        if id(old) in self.moves:
            return None if self.moves[id(old)][0] is new else label
        self.moves[id(old)] = new, label
        if (held := self.held.get(id(old))) is None or held.kind != _kind(new):
            return label
        return next(filter(None, (self.compare(place, new) for place in held.places)), None)

    def conflict(self) -> str | None:
        """An object that has become two, or two that have become one."""
        arrivals = collections.Counter(id(new) for new, _ in self.moves.values())
        for key, (new, label) in self.moves.items():
            was_there = id(new) in self.held and id(new) not in self.moves
            if self.agreed[key] != self.held[key].holders or was_there or arrivals[id(new)] > 1:
                return label
        return None


class Guard:
    def __init__(self, root: torch.nn.Module | None = None) -> None:
        """The parameters and buffers of `root` are arguments of the program."""
        self._root = None if root is None else weakref.ref(root)
        self.effects: Effects | None = None
        self.warnings: list[Warned] = []
        self.late_reads: list[Read] = []
        self.side_effect: str | None = None
        """What the code does that rules out running the program for another call."""
        self.moving: set[str] = set()
        """What the code both reads and changes."""
        self.lifted: list[torch.Tensor] = []
        """The older tensors that are inputs of the program, so that they get gradients and never go stale."""
        self.numbers: list[Any] = []
        """Further inputs: the trace's constants, where its executable is shared with traces that have others."""
        self.feeds: list[tuple[int, list[int]]] = []
        """The results that others were computed from."""
        self.objects: Snapshot | None = None
        """Of the configuration objects that a Flax module holds."""
        self._constants: list[tuple[torch.Tensor, Hashable]] = []
        self._touched, self._held, self._lock = Touched([], []), dict[int, _Held](), threading.Lock()
        self._lifted_hold: Callable[[], Any] = tuple
        self._unread: set[Place] = set()
        self._hooks: set[Place] = set()
        self.served = False
        """Its program has served a second call."""

    def reads(self, spec: trees.Spec, *, stops: bool) -> Reads:
        """What watches a call with arguments like `spec`."""
        reads, root = Reads(stops=stops, exact=True), None if self._root is None else self._root()
        reads.owned = set() if root is None else set(map(id, root.modules()))
        reads.visit(root)
        reads.visit_arguments(spec)
        return reads

    def close(self, reads: Reads, effects: Effects, constants: Iterable[Any], lifted: list[Any]) -> None:
        """Ends the trace, whose effects have been undone."""
        self.effects, self.lifted = effects, list(lifted)
        if jax_core.current_trace() is not None:  # The program serves one call.
            return
        self._constants = [(tensor, _contents(tensor)) for tensor in constants]
        ignored, unread = reads.restored & reads.assigned, set()
        for change in (x for x in effects.changes if x.blind):
            unread |= {change.place} if change.how == "extend" else set()
            ignored |= {(change.place, change.key)}
        for place, name in ignored:
            place.names = {*(place.before if place.names is None else place.names)} - {name}
        everything = [place for group in reads.places.values() for place in group]
        by_key = {x for x in everything if x.kind is places.ITEMS and reads.only_uses(x, "item")}
        everything = (
            [x for x in everything if not _is_passed_over(x, reads, by_key)] if by_key else everything
        )
        for place in everything:
            if place in by_key:
                place.names = reads.names
            elif place.kind is places.LIBRARY:
                place.names = reads.functions_of(place)
                place.before = place.kind.read(place.owner)  # Without what was patched for the trace.
            place.before = {} if place in unread else place.counted(place.before)
        # Few tensors and functions have attributes that the code reads.
        bare = (x for x in everything if x.kind is places.ATTRIBUTES and not x.before)
        idle = {x for x in bare if isinstance(x.owner, torch.Tensor | types.FunctionType)}
        everything = [place for place in everything if place not in idle]
        holders = collections.Counter(id(x) for place in everything for x in place.before.values())
        fixed = {id(tensor) for tensor, _ in self._constants}
        with torch_modes.no_torch_functions():
            for key, x in reads.seen.items():
                opened = [place for place in reads.places.get(key, ()) if place not in idle]
                replaceable = trees.is_tensor(x) or (opened and all(place.owner is x for place in opened))
                is_namespace = any(
                    place.kind in (places.NAMESPACE, places.CLASS, places.LIBRARY) for place in opened
                )
                if replaceable and holders[key] and key not in fixed and not is_namespace:
                    count = holders[key] + any(holder is None for holder, _ in reads.edges[key].values())
                    self._held[key] = _Held(count, opened, _kind(x))
            self._lifted_hold = watch_tensors(self.lifted)
        hooks = {place for key in reads.hooks for place in reads.places.get(key, ())}
        self._unread, self._hooks = unread, hooks - {change.place for change in effects.changes}
        modules = [x for x in reads.seen.values() if issubclass(type(x), torch.nn.Module)]
        self._touched = Touched([x for x in everything if x not in unread], modules)

    def change(self) -> str | None:
        """Something that is no longer as it was traced; None while the program holds."""
        if self.objects is not None:
            return None if self.objects.holds() else "an attribute of the Flax module"
        if (swapped := self._touched.swapped_class()) is not None:
            return f"the class of a {swapped.__name__}"
        touched, marks = self._touched.find()
        if not touched:
            self._touched.renew(marks)
        else:
            with self._lock, torch_modes.no_torch_functions():
                if (changed := self._follow()) is not None:
                    return changed
        if self._constants and any(_contents(tensor) != contents for tensor, contents in self._constants):
            return "a tensor that the code closes over"
        if self.lifted:
            with torch_modes.no_torch_functions():
                return None if self._lifted_hold() is not None else "a tensor that the code closes over"
        return None

    def _follow(self) -> str | None:
        """Compares the places that were touched, and takes over the objects that have replaced others."""
        touched, marks = self._touched.find()
        found = _Comparison(self._held, self._unread, self._hooks)
        for place in touched:
            if place not in found.updates and (changed := found.compare(place, place.owner)) is not None:
                return changed
        if (changed := found.conflict()) is not None:
            return changed
        moves, updates = found.moves, found.updates
        self._held |= {id(moves[key][0]): self._held.pop(key) for key in moves}
        reopened = any(place.owner is not owner for place, (owner, _) in updates.items())
        for place, (owner, now) in updates.items():
            place.owner, place.before = owner, now
        if any(id(tensor) in moves for tensor in self.lifted):
            self.lifted = [moves.get(id(tensor), (tensor,))[0] for tensor in self.lifted]
            self._lifted_hold = watch_tensors(self.lifted)
        self._touched.renew(None if reopened else marks)
        return None

    def outline(self) -> list[Any]:
        """What the places that were touched hold now, with all tensors alike."""
        found = (place.counted(place.kind.read(place.owner)) for place in self._touched.find()[0])
        return [ABSENT if trees.is_tensor(x) else x for contents in found for x in contents.values()]
