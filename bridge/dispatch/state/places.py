"""A place is one way in which an object holds others: attributes, items, a closure's variable, a generator's state."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import gc
import itertools
import logging
import pickle
import random
import threading
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from flaxbridge.dispatch.state import lru_caches

ABSENT: Any = type("Absent", (), {})
"""The value under a key that a place lacks."""
_VALUES = (
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    frozenset,
    np.generic,
    np.dtype,
    torch.device,
    torch.Size,
)
ATOMS = (*_VALUES, type(None), torch.dtype, types.CodeType)
VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())


def same(a: Any, b: Any) -> bool:
    """Whether they are one object, or values that no code can tell apart."""
    if a is b or type(a) is not type(b) or not issubclass(type(a), _VALUES):
        return a is b
    return repr(a) == repr(b) if isinstance(a, float | complex | np.inexact | slice) else bool(a == b)


class Kind(NamedTuple):
    read: Callable[[Any], Any]
    """A dict of what the object holds."""
    put: Callable[[Any, Any, Any], None] | None = None
    """Sets one key."""
    fill: Callable[[Any, dict[Any, Any]], None] | None = None
    """Replaces all the contents."""


def _dict_class(x: Any) -> Any:
    return collections.OrderedDict if isinstance(x, collections.OrderedDict) else dict


def _put_item(table: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        _dict_class(table).pop(table, key, None)
    else:
        _dict_class(table).__setitem__(table, key, value)


def _fill_items(table: Any, contents: dict[Any, Any]) -> None:
    _dict_class(table).clear(table)
    for key, value in contents.items():
        _put_item(table, key, value)


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(owner, type) else object if hasattr(owner, "__slots__") else type(owner)
    base.__delattr__(owner, name) if value is ABSENT else base.__setattr__(owner, name, value)


def _fill_sequence(sequence: Any, contents: dict[Any, Any]) -> None:
    sequence.clear()
    sequence.update(contents) if isinstance(sequence, set) else sequence.extend(contents.values())


def _memory(x: Any) -> dict[str, bytes]:
    try:
        return {"": bytes(memoryview(x))}
    except ValueError:  # The view has been released.
        return {}


def _fill_memory(x: Any, contents: dict[Any, Any]) -> None:
    if isinstance(x, array.array | bytearray):
        x[:] = array.array(x.typecode, contents[""]) if isinstance(x, array.array) else contents[""]
    else:
        memoryview(x).cast("B")[:] = contents[""]


def _slots(owner: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for cls in type(owner).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            with contextlib.suppress(AttributeError):  # The slot is empty.
                found |= {name: slot.__get__(owner)} if type(slot) is types.MemberDescriptorType else {}
    return found


def _parts(x: Any) -> dict[str, Any]:
    if isinstance(x, types.FunctionType):
        cells = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
        return dict(cells, __code__=x.__code__, __defaults__=x.__defaults__, __kwdefaults__=x.__kwdefaults__)
    if isinstance(x, functools.partial):
        return {"func": x.func, "args": x.args, "keywords": x.keywords}
    return {"func": x.__func__, "self": x.__self__}


def _state(read: Callable[[Any], Any], write: Callable[[Any, Any], Any]) -> Kind:
    return Kind(lambda x: {"": pickle.dumps(read(x))}, fill=lambda x, new: write(x, pickle.loads(new[""])))


def namespace(owner: Any) -> dict[str, Any]:
    if issubclass(type(owner), type):
        return gc.get_referents(vars(owner))[0]  # The dict behind the read-only view.
    return object.__getattribute__(owner, "__dict__")


def cell(name: str) -> Kind:
    return Kind(
        lambda x: dict(zip([name], gc.get_referents(x), strict=False)),
        lambda x, _, value: _put_attribute(x, "cell_contents", value),
    )


NAMESPACE = Kind(lambda x: x, _put_item)
"""Of a dict of globals, or of a module's attributes."""
ATTRIBUTES = Kind(namespace, lambda x, name, value: _put_item(namespace(x), name, value))
CLASS = Kind(namespace, _put_attribute)
LIBRARY = Kind(namespace)
"""Of one of torch's classes or Python modules, whose functions the user may replace between calls."""
SLOTS = Kind(_slots, _put_attribute)
THREAD_LOCAL = Kind(vars, _put_attribute)
SCRIPTED = Kind(
    lambda ref: {"training": getattr(ref(), "training", None)}, lambda ref, *x: setattr(ref(), *x)
)
MODULE_SLOTS = Kind(lambda ref: _slots(ref()), lambda ref, *x: _put_attribute(ref(), *x))
ITEMS = Kind(lambda x: dict(_dict_class(x).items(x)), _put_item, _fill_items)
SEQUENCE = Kind(lambda x: dict(enumerate(x)), fill=_fill_sequence)
MEMBERS = Kind(dict.fromkeys, fill=_fill_sequence)
PARTS = Kind(_parts)
MEMORY = Kind(_memory, fill=_fill_memory)
FLAG = Kind(lambda x: {"": x.is_set()})
"""Of an event, which is never put back, since another thread may have set it."""
# One that was never set can't be told from one that was set to None.
CONTEXT = Kind(lambda x: {"": x.get(None)}, fill=lambda x, new: x.set(new[""]))
SETTING = Kind(lambda x: x.ask(), fill=lambda x, new: x.tell(**new))
LENGTH = Kind(lambda x: {"": len(x)})
"""Of a long list in a library's object, such as a dataset's indices."""
REGISTRY = Kind(lambda fn: {"": str(fn.registry)})
"""Of a `singledispatch` function."""
RESULTS = Kind(lambda cache: {"": lru_caches.oldest_result(cache)})
"""Of an `lru_cache`."""
STATES: dict[Any, Kind] = {
    random.Random: _state(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _state(lambda x: x.get_state(legacy=False), lambda x, new: x.set_state(new)),
    np.random.BitGenerator: _state(lambda x: x.state, lambda x, new: setattr(x, "state", new)),
    np.ndarray: Kind(
        lambda x: {"": x.tobytes(), "type": f"{x.dtype}{x.shape}"},
        fill=lambda x, new: np.copyto(x, np.frombuffer(new[""], x.dtype).reshape(x.shape)),
    ),
    **dict.fromkeys((bytearray, array.array, memoryview, ctypes.Array.__base__), MEMORY),
    threading.Event: FLAG,
    contextvars.ContextVar: CONTEXT,
    logging.Logger: Kind(lambda x: {"": max(x.getEffectiveLevel(), x.manager.disable + 1)}),
}
GENERATORS = [STATES[cls] for cls in (random.Random, np.random.RandomState, np.random.BitGenerator)]
OPAQUE = MEMBERS, *STATES.values()
"""What `trees` can't build anew."""


@dataclasses.dataclass(eq=False)
class Place:
    kind: Kind
    owner: Any
    label: str
    """How a message names it. Its "{}" stands for a key."""
    names: Collection[Any] | None = None
    """The keys that count, present or not. None means all of them."""

    def __post_init__(self) -> None:
        self.before: dict[Any, Any] = dict(self.kind.read(self.owner))

    def counted(self, contents: dict[Any, Any]) -> dict[Any, Any]:
        names = self.names
        return dict(contents) if names is None else {key: contents[key] for key in contents.keys() & names}

    def is_as_before(self) -> bool:
        now = self.counted(self.kind.read(self.owner))
        if len(now) != len(self.before) or (self.names is None and not all(map(same, now, self.before))):
            return False
        return all(map(same, map(now.get, self.before, itertools.repeat(ABSENT)), self.before.values()))

    def name(self, key: Any) -> str:
        return self.label.replace("{}", str(key))
