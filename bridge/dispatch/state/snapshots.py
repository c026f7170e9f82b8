"""Quick proofs that many containers still hold the very objects that they held, and tensors their kind."""

from __future__ import annotations

import collections
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from flaxbridge.base import trees
from flaxbridge.base.compat import torch_tensor
from flaxbridge.base.compat.torch_tensor import dict_version
from flaxbridge.dispatch.state import places
from flaxbridge.dispatch.state.places import Place
from flaxbridge.tensor.tensor import Tensor, abstract, user_attributes

_flat = itertools.chain.from_iterable
_BUFFERS = (np.ndarray, bytearray)
_TABLES = places.NAMESPACE, places.ATTRIBUTES, places.CLASS, places.LIBRARY, places.ITEMS
_READ_ANEW = {places.THREAD_LOCAL, places.SCRIPTED, places.MODULE_SLOTS}
_READ_ANEW |= {places.SETTING, places.LENGTH, places.REGISTRY, places.RESULTS}
_SEPARATOR = [object()]
_requires_grad, _value, _version = map(operator.attrgetter, ("requires_grad", "value", "version"))
_type = operator.attrgetter("aval", "sharding")


def identical(now: Iterable[Any], before: Iterable[Any]) -> bool:
    """Not `==`, which takes 1 for True, and runs an operator on tensors."""
    return all(map(operator.is_, now, before))


class Snapshot:
    """Watches `dicts` one level deep, and `nested` as deep as `trees` looks. Every loop of `holds` runs in C."""

    def __init__(self, dicts: Iterable[dict[Any, Any]], nested: Iterable[Any] = ()) -> None:
        self._containers: list[Any] = list(dicts)
        self._objects: list[Any] = []
        self._buffers: list[Any] = []
        self._explore(list(nested))
        self._empty = [x for x in self._containers if not x]
        self._dicts = [x for x in self._containers if x and isinstance(x, dict)]
        # An OrderedDict keeps its order apart from the dict under it, so it is iterated too.
        self._sequences = [x for x in self._containers if x and type(x) is not dict]
        self._versions, self._lengths = list(map(dict_version, self._dicts)), list(map(len, self._sequences))
        self._members, self._described = list(_flat(self._sequences)), self._describe()

    def _explore(self, pending: list[Any]) -> None:
        seen: dict[int, Any] = {}
        while pending:
            if id(x := pending.pop()) in seen:
                continue
            seen[id(x)] = x
            if isinstance(x, _BUFFERS):
                self._buffers.append(x)
            elif isinstance(x, set):
                self._containers.append(x)
            elif (parts := trees.split(x)) is not None:
                pending += parts[1]
                if type(x) in (dict, list, collections.OrderedDict, collections.deque):
                    self._containers.append(x)
                elif type(x) is not tuple:
                    self._objects.append(x)

    def _describe(self) -> Any:
        """What needs Python to look at: objects such as configs, and the contents of NumPy arrays."""
        parts = [trees.split(x) or (None, ()) for x in self._objects]
        children = [tuple(children) for _, children in parts]
        contexts = [(type(x), context) for x, (context, _) in zip(self._objects, parts, strict=True)]
        return (contexts, list(map(len, children)), trees.flatten(self._buffers)[1]), list(_flat(children))

    def holds(self) -> bool:
        if any(self._empty) or list(map(dict_version, self._dicts)) != self._versions:
            return False
        if list(map(len, self._sequences)) != self._lengths or not identical(
            _flat(self._sequences), self._members
        ):
            return False
        if not (self._objects or self._buffers):
            return True
        outline, children = self._describe()
        return outline == self._described[0] and identical(children, self._described[1])


class Touched:
    """Finds the places that may have changed, with loops that run in C."""

    _versions: list[int]
    _members: list[Any]

    def __init__(self, watched: list[Place], modules: Sequence[Any]) -> None:
        self._places = [x for x in watched if x.kind is not places.PARTS and not isinstance(x.owner, tuple)]
        # Weakly, so that a cache of programs may be keyed on a module without keeping it alive.
        self._modules, self._module_types = list(map(weakref.ref, modules)), list(map(type, modules))
        self._order = dict(zip(self._places, itertools.count()))
        self.renew(None)

    def renew(self, marks: Any) -> None:
        """Takes the state that `find` saw as untouched, or without its marks the present one."""
        if marks is None:
            self._tabled, self._listed, self._empty, self._others = (list[Place]() for _ in range(4))
            self._tables, self._holders = list[Any](), list[Any]()
            for place in self._places:
                self._sort(place)
            self._blanks = [x.owner for x in self._empty]
            self._objects = [x.owner for x in self._places if x.kind in (places.ATTRIBUTES, places.SLOTS)]
            self._types = list(map(type, self._objects))
        self._versions, self._members = marks or self._marks()

    def _sort(self, place: Place) -> None:
        kind, owner = place.kind, place.owner
        if kind.fill is not None and place.names is None and not place.before:
            self._empty.append(place)
        elif kind in _TABLES:
            self._tabled.append(place)
            self._tables.append(owner if kind is places.ITEMS else kind.read(owner))
        elif kind in _READ_ANEW or kind in places.STATES.values():
            self._others.append(place)
            return
        # An OrderedDict keeps its order apart from the dict under it.
        if (place.before or kind.fill is None) and (
            kind not in _TABLES or isinstance(owner, collections.OrderedDict)
        ):
            self._listed.append(place)
            self._holders += owner, _SEPARATOR

    def _marks(self) -> tuple[list[int], list[Any]]:
        return list(map(dict_version, self._tables)), gc.get_referents(*self._holders)

    def swapped_class(self) -> type | None:
        now = list(map(type, map(operator.call, self._modules))), list(map(type, self._objects))
        if now == (self._module_types, self._types):
            return None
        pairs = zip(self._module_types + self._types, now[0] + now[1], strict=True)
        return next((old for old, new in pairs if new not in (old, type(None))), None)

    def find(self) -> tuple[list[Place], Any]:
        """Those that may hold other objects than they did, holders first. The second result is for `renew`."""
        versions, members = marks = self._marks()
        found = list(self._others)
        if any(self._blanks):
            found += itertools.compress(self._empty, self._blanks)
        if versions != self._versions:
            found += itertools.compress(self._tabled, map(operator.ne, versions, self._versions))
        if len(members) != len(self._members) or not identical(members, self._members):
            found += self._listed
        found = [place for place in found if not place.is_as_before()]
        return sorted(set(found), key=self._order.__getitem__) if found else found, marks


def tensor_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that code may read. Dynamo marks the tensors that it has seen."""
    return {name: x for name, x in user_attributes(tensor).items() if not name.startswith("_dynamo")}


def signature(leaf: Any) -> Hashable:
    """All that a program knows of one input."""
    if not isinstance(leaf, torch.Tensor):
        return abstract(leaf)
    place = abstract(leaf) if isinstance(leaf, Tensor) else leaf.device
    names = tuple(tensor_attributes(leaf)) if vars(leaf) else ()
    return (
        type(leaf),
        leaf.shape,
        leaf.stride(),
        leaf.dtype,
        leaf.requires_grad,
        leaf.is_leaf,
        place,
        names,
    )


def watch_tensors(tensors: list[Any]) -> Callable[[], Any]:
    """A function that gives None once a tensor has changed its kind, and till then any arrays at hand."""
    if all(t.is_leaf and type(t) in (torch.Tensor, torch.nn.Parameter) for t in tensors):
        check = torch_tensor.watch_tensors(tensors)
        return lambda: () if check(*tensors) else None
    if all(t.is_leaf and isinstance(t, Tensor) and t._view.parent is None for t in tensors):
        return _OnJax(tensors)
    signatures = list(map(signature, tensors))
    return lambda: () if list(map(signature, tensors)) == signatures else None


class _OnJax:
    """Watches whole tensors on the "jax" device. A view stands for its tensor's layout."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.tracked = tensors, list(map(_requires_grad, tensors))
        self.views = [t._view for t in tensors]
        self.storages = [view.storage for view in self.views]
        self.versions = list(map(_version, self.storages))
        self.types = [_type(storage.value) for storage in self.storages]

    def __call__(self) -> list[Any] | None:
        views = list(map(getattr, self.tensors, itertools.repeat("_view"), itertools.repeat(None)))
        if views != self.views or list(map(_requires_grad, self.tensors)) != self.tracked:
            return None
        versions, arrays = list(map(_version, self.storages)), list(map(_value, self.storages))
        if versions != self.versions and list(map(_type, arrays)) != self.types:
            return None
        self.versions = versions
        return arrays
