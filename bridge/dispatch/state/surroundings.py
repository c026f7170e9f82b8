"""The globals, closures, classes and objects that code read under the user's own `jax.jit`.

Nothing tells when JAX drops that program, so nothing is held here that the user could have let go.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import itertools
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from flaxbridge.base.compat import jax_core, torch_modules, torch_tensor
from flaxbridge.dispatch.state import lines, places
from flaxbridge.dispatch.state.baked import BakedTensors
from flaxbridge.dispatch.state.descriptions import ONLY_LENGTH, Description, Keys, is_data
from flaxbridge.dispatch.state.places import ABSENT, Place
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.dispatch.state.snapshots import Snapshot, identical

_MUTABLE = list, dict, set, collections.deque, np.ndarray, torch.Tensor, types.SimpleNamespace
_BY_THREAD = places.THREAD_LOCAL.read, places.CONTEXT.read, places.SETTING.read


@dataclasses.dataclass(eq=False)
class _Entry:
    label: str
    owner: Callable[[], Any]
    """Gives None once the owner is gone."""
    read: Callable[[Any], Any]
    first: dict[Any, Hashable] = dataclasses.field(default_factory=dict)
    keys: dict[Any, Keys] = dataclasses.field(default_factory=dict)
    """For the containers in each name's value."""
    present: set[Any] | None = None
    """The names that it had, if a new one may count."""
    containers: list[Any] = dataclasses.field(default_factory=list)
    """Those among its values that can be held without keeping anything else alive."""
    unseen: list[Any] = dataclasses.field(default_factory=list)
    """The names whose values can change while its own dict and the `containers` stay as they are."""


Suspect = tuple[_Entry, list[Any] | None]
"""An entry with the names that may have changed, or None for all."""


class _Written:
    """Finds the entries that may have changed, with loops that run in C."""

    def __init__(self, entries: list[_Entry]) -> None:
        tables = [x for x in entries if x.read is _itself]
        spaces = [x for x in entries if x.read is places.namespace]
        classes = [x for x in spaces if isinstance(x.owner(), type)]
        objects = [x for x in spaces if not isinstance(x.owner(), type)]
        self._entries, self._dicts = tables + objects + classes, [x.owner() for x in tables]
        self._owners, self._count = [x.owner for x in objects + classes], len(objects)
        self._versions: list[Any] = [None] * len(self._entries)
        self._snapshot = Snapshot(itertools.chain.from_iterable(x.containers for x in entries))
        self._cells = [x.owner() for x in entries if x.read is _contents]
        self._held = gc.get_referents(*self._cells)
        self._elusive: list[Suspect] = [(x, x.unseen) for x in entries if x.unseen]

    def find(self) -> list[Suspect] | None:
        """None stands for all, once an owner is gone or a container has changed."""
        owners = list(map(operator.call, self._owners))
        if any(map(operator.is_, owners, itertools.repeat(None))) or not self._snapshot.holds():
            return None
        if len(held := gc.get_referents(*self._cells)) != len(self._held) or not identical(held, self._held):
            return None
        spaces = list(map(object.__getattribute__, owners, itertools.repeat("__dict__")))
        dicts = self._dicts + spaces[: self._count] + gc.get_referents(*spaces[self._count :])
        before, self._versions = self._versions, list(map(torch_tensor.dict_version, dicts))
        if before == self._versions:
            return self._elusive
        written = itertools.compress(self._entries, map(operator.ne, before, self._versions))
        return [(x, None) for x in written] + self._elusive


class Surroundings:
    def __init__(self, serial: Callable[[Any], int]) -> None:
        """`serial` numbers an object for as long as it lives."""
        self._serial = serial
        self._fresh: list[tuple[_Entry, Any]] = []
        self._call: object = None
        """Stands for the jitted call that has read the fresh names."""
        self._forget()

    def _forget(self) -> None:
        self.tensors = BakedTensors()
        self._entries: dict[Hashable, _Entry] = {}
        self._by_thread: dict[Hashable, _Entry] = {}
        self._written: _Written | None = None
        self._cells: dict[int, Any] = {}
        self._names: set[Any] = set()

    def __bool__(self) -> bool:
        return bool(self._entries or self._by_thread or self.tensors)

    def add(self, reads: Reads, changed: Collection[tuple[Place, Any]], *, is_whole: bool = False) -> None:
        """Watches what a trace has read, apart from the places and keys that it `changed` itself.

        Unless the trace `is_whole`, it is part of the user's jitted function, which may change more.
        """
        own, call = {(id(place.owner), key) for place, key in changed}, _outermost_jax_call()
        self._fresh, self._call, self._written = self._fresh if call is self._call else [], call, None
        self._names |= reads.names
        everything = [place for group in reads.places.values() for place in group]
        keys: dict[int, Any] = {id(x.owner): _keys_of(x, reads) for x in everything if x.kind is places.ITEMS}
        keys |= {id(x.owner): ONLY_LENGTH for x in everything if x.kind is places.LENGTH}
        keys |= {id(place.owner): () for place, _ in changed if place.kind.fill is not None}
        for place in everything:
            for owner, read, names in self._ways_to(place, reads):
                table = self._by_thread if read in _BY_THREAD else self._entries
                entry = table.get(key := (id(place.owner), read))
                if entry is None or entry.owner() is None:
                    label = "the variable {}" if read is _closure else place.label
                    entry = table[key] = _Entry(label, owner, read)
                contents = read(owner())
                if place.kind in (places.ATTRIBUTES, places.CLASS, places.THREAD_LOCAL):
                    entry.present = set(contents)
                for name in (x for x in names if (id(place.owner), x) not in own):
                    self._read(entry, name, contents, keys)
        if is_whole:
            self._fresh = []

    def _read(self, entry: _Entry, name: Any, contents: dict[Any, Any], keys: Keys) -> None:
        if name not in entry.first:
            self._fresh.append((entry, name))
        elif self._describe(entry, name, contents).outline != entry.first[name]:
            return  # An earlier program is stale, which the next look must find.
        known = entry.keys.get(name, {})
        entry.keys[name] = merged = {**keys, **{i: _joined(x, keys.get(i, x)) for i, x in known.items()}}
        found = self._describe(entry, name, contents)
        entry.first[name] = found.outline
        entry.keys[name] = {id(x): merged.get(id(x)) for x in found.containers + found.skipped}
        self.tensors.add(x for x in found.objects if issubclass(type(x), torch.Tensor))

    def _describe(self, entry: _Entry, name: Any, contents: dict[Any, Any]) -> Description:
        return Description(contents.get(name, ABSENT), entry.keys.get(name, {}), self._serial)

    def _ways_to(self, place: Place, reads: Reads) -> Iterator[tuple[Any, Any, Collection[Any]]]:
        """How to reach the place's owner later, how to read it, and the names that count."""
        kind, owner = place.kind, place.owner
        names = [name for name, x in place.counted(place.before).items() if not _is_bookkeeping(name, x)]
        if type(owner) is types.CellType:
            # The function that closes over it may have been made for this one trace.
            if is_data(owner):
                self._cells[id(owner)] = owner
                yield functools.partial(self._cell, id(owner)), _contents, [0]
        elif kind is places.NAMESPACE:
            if id(owner) not in reads.modules and "_modules" not in owner:
                yield lambda: owner, _itself, [x for x in place.names or () if not x.startswith("__")]
        elif kind is places.ITEMS:
            if any(owner is x for x in (vars(os.environ)["_data"], *torch_modules.global_hooks())):
                yield lambda: owner, _whole, ["contents"]
        elif kind in (places.CONTEXT, places.SETTING):
            yield lambda: owner, kind.read, list(place.before)
        elif not type(owner).__weakrefoffset__:
            return
        elif type(owner) is types.FunctionType and kind is places.PARTS:
            if names := _changeable_parts(owner, reads.names):
                yield weakref.ref(owner), _closure, names
        elif kind is places.LIBRARY or (kind is places.CLASS and lines.is_installed(owner)):
            table = kind.read(owner)
            yield lambda: table, _itself, names if kind is places.CLASS else reads.functions_of(place)
        elif kind in (places.MEMORY, places.FLAG, places.REGISTRY, places.RESULTS) or (
            kind is places.PARTS and isinstance(owner, functools.partial)
        ):
            yield weakref.ref(owner), kind.read, list(place.before)
        elif kind in (places.CLASS, places.ATTRIBUTES, places.SLOTS, places.THREAD_LOCAL):
            is_idle = not names and issubclass(type(owner), types.FunctionType | torch.Tensor)
            if not is_idle:
                yield weakref.ref(owner), kind.read, set(names) - torch_modules.DERIVED_ATTRIBUTES

    def _cell(self, key: int) -> Any:
        """The cell, unless only this table and the call of `getrefcount` still hold it."""
        if key in self._cells and sys.getrefcount(self._cells[key]) <= 2:
            del self._cells[key]
        return self._cells.get(key)

    def _settle(self) -> None:
        """What a jitted function goes on to change in its own trace is no reason to trace it again.

        JAX asks for a change once more before that call returns, when it lowers the program.
        """
        (fresh, call), self._fresh, self._call = (self._fresh, self._call), [], None
        if call is _outermost_jax_call():
            for entry, name in fresh:
                if (owner := entry.owner()) is not None:
                    contents = entry.read(owner)
                    entry.first[name] = self._describe(entry, name, contents).outline
                    entry.present = None if entry.present is None else set(contents)

    def _difference(self, entry: _Entry, names: Collection[Any] | None = None) -> Any:
        """A name that has changed, or ABSENT. After a look at all names, it knows which need Python."""
        if (owner := entry.owner()) is None:
            return ABSENT
        contents, containers, unseen = entry.read(owner), [], []
        is_polled = entry.read in (_itself, _whole, _contents, places.namespace)
        # Globals last, so holding what they hold keeps nothing alive.
        lasts = entry.read in (_itself, _whole)
        for name in entry.first if names is None else names:
            if (found := self._describe(entry, name, contents)).outline != entry.first[name]:
                return name
            mutable = [x for x in found.containers if not isinstance(x, tuple)]
            can_hold = lasts or not (mutable and (found.objects or found.skipped))
            if is_polled and can_hold and not found.is_elusive:
                containers += mutable
            else:
                unseen.append(name)
        if names is not None:
            return ABSENT
        if unseen != entry.unseen or list(map(id, containers)) != list(map(id, entry.containers)):
            entry.containers, entry.unseen, self._written = containers, unseen, None
        new = () if entry.present is None else (contents.keys() - entry.present) & self._names
        return next((x for x in new if not x.startswith("__")), ABSENT)

    def change(self) -> str | None:
        """Something that is no longer as it was read. All is then forgotten, since all must be traced again."""
        if self._fresh:
            if jax_core.is_inside_tracing():
                return None
            self._settle()
        cause = None if not self.tensors or self.tensors.hold() else "a tensor that the code closes over"
        if (suspects := None if self._written is None else self._written.find()) is None:
            self._entries = {key: x for key, x in self._entries.items() if x.owner() is not None}
            self._written, suspects = None, [(x, None) for x in self._entries.values()]
        for entry, names in suspects:
            if cause is None and (name := self._difference(entry, names)) is not ABSENT:
                cause = entry.label.replace("{}", str(name))
        if cause is not None:
            self._forget()
        elif self._written is None:
            self._written = _Written([x for x in self._entries.values() if x.owner() is not None])
        return cause

    def of_this_thread(self) -> Hashable:
        """How its own variables differ from those that were read. Another thread's values are no change."""
        differences = []
        for key, entry in list(self._by_thread.items()):
            if (owner := entry.owner()) is None:
                self._by_thread.pop(key, None)
                continue
            contents = entry.read(owner)
            for name in entry.first.keys() | (contents.keys() & self._names):
                if (found := self._describe(entry, name, contents)).outline != entry.first.get(name):
                    # A collector's contents would give each call a number of its own.
                    is_collector = found.containers and found.objects
                    differences.append((key, name, found.outline[0] if is_collector else found.outline))
        return frozenset(differences)


def _is_bookkeeping(name: Any, x: Any) -> bool:
    """Python's own, or a method that the watcher of modules replaces."""
    is_method = type(x) is types.FunctionType and name not in ("__setattr__", "__delattr__")
    return str(name).startswith("__") and not is_method


def _keys_of(place: Place, reads: Reads) -> Collection[Any] | None:
    if reads.only_uses(place, "item"):
        return reads.names
    holders = [holder for holder, _ in reads.edges[id(place.owner)].values()]
    # A library's registry grows as models are built.
    if place.before and holders and all(x is not None and lines.is_installed(x.owner) for x in holders):
        return reads.names | place.before.keys()
    return None


def _joined(old: Collection[Any] | None, new: Collection[Any] | None) -> Collection[Any] | None:
    if () in (old, new):
        return ()
    return None if old is None or new is None else {*old, *new}


def _closure(fn: types.FunctionType) -> dict[str, Any]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return dict(cells, __defaults__=fn.__defaults__, __kwdefaults__=fn.__kwdefaults__)


def _changeable_parts(fn: types.FunctionType, names: Collection[str]) -> list[str]:
    """Nobody gives a function other defaults, or has a library's decorator wrap something else."""
    found = []
    for name, x in _closure(fn).items():
        is_default = name.endswith("defaults__")
        if is_default or (name in names and name != "__class__" and not is_data(x)):
            is_fixed = is_default or lines.is_installed(fn)
            if not is_fixed or any(issubclass(type(part), _MUTABLE) for part in gc.get_referents(x)):
                found.append(name)
    return found


def _outermost_jax_call() -> object:
    """A token for it. Keeping its frame would keep the function and its arguments alive."""
    return jax_core.notes_of_outermost_call().setdefault("token", object())


def _itself(table: dict[str, Any]) -> dict[str, Any]:
    return table


def _contents(cell: Any) -> dict[int, Any]:
    return dict(enumerate(gc.get_referents(cell)))


def _whole(x: Any) -> dict[str, Any]:
    return {"contents": x}
