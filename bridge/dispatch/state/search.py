"""Finds the older objects that traced code can see, and remembers them as they were before it ran.

The search follows every item of a container, but only those attributes that the code has named. It reads them from its
own copies, so it never meets an object that the call has made.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import enum
import functools
import gc
import operator
import os
import sys
import threading
import time
import types
import weakref
from typing import Any, get_args

import numpy as np
import torch

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_modules
from flaxbridge.dispatch.state import classes, lines, outside, places, settings
from flaxbridge.dispatch.state.places import Kind, Place
from flaxbridge.tensor.tensor import user_attributes

# Comparing more than this at each call would cost more than compiling saves.
_MAX_ARRAY_BYTES, _MAX_LIBRARYS_ITEMS = 2**26, 2**10
_NNX_BOOKKEEPING = "_pytree__", "_trace_state"
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
# Python and torch look these up with no line of the user's naming them.
_IMPLICIT = {"__code__", "__defaults__", "__kwdefaults__", "__wrapped__", "__call__", "__init__", "__iter__"}
_IMPLICIT |= {"__getattr__", "__getitem__", "__enter__", "__exit__", "forward", "backward", "setup_context"}
_IMPLICIT |= {"_value_", "_member_map_"}  # Of enums.


def _is_combined_mask(x: Any) -> bool:
    """Whether it is from `and_masks` or `or_masks`. It holds the user's functions, and each batch has a new one."""
    return _home(x) == classes.FLEX_ATTENTION and x.__name__ in ("and_mask", "or_mask")


def _home(x: Any) -> str:
    """The module of a Python function, and "" for anything else."""
    return x.__globals__.get("__name__", "<code>") if type(x) is types.FunctionType else ""


def _is_setting(name: str, x: Any) -> bool:
    """Of a library's module, such as `sys.argv`. The user may also have put it there."""
    is_machinery = name.startswith("_") or name in ("modules", "filters")
    return type(x) in (list, dict, set, bool, int, float, str) and not is_machinery


def _data_names(table: dict[str, Any]) -> set[str]:
    return {
        name
        for name, x in table.items()
        if not (name.startswith("__") or hasattr(type(x), "__get__") or callable(x))
    }


class Search:
    def __init__(self, *, exact: bool = False) -> None:
        """With `exact`, a module's attributes count only as they are read."""
        self.exact = exact
        self.act: outside.Act | None = None
        """The gravest thing that the code does, and that no program could repeat."""
        self.seen: dict[int, Any] = {}
        self.edges: dict[int, dict[Any, tuple[Place | None, Any]]] = collections.defaultdict(dict)
        """By an object's id, the places and keys that hold it. None stands for a holder that is not watched."""
        self.places: dict[int, list[Place]] = collections.defaultdict(list)
        """By an object's id, its own."""
        self.names: set[str] = set(_IMPLICIT)
        self.modules: dict[int, torch.nn.Module] = {}
        """By the id of their `__dict__`."""
        self.hooks: set[int] = set()
        """The ids of the modules' dicts of hooks."""
        self.owned: set[int] = set()
        """The ids of the modules whose parameters and buffers are arguments."""
        self.caches: list[tuple[Any, str]] = []
        """Those of `lru_cache`, with their labels."""
        self._pending: dict[str, list[tuple[Any, Place | None, str]]] = collections.defaultdict(list)
        self._functions: dict[int, set[str]] = collections.defaultdict(set)
        """The pending names that hold a function, by the id of its code."""
        self._known: set[int] = set()
        """The ids of the code whose closures the search has found, or the call has made."""
        self._running: dict[int, types.CodeType] = {}
        self._guesses: set[str] = set()
        self._unnamed: dict[Any, outside.Act] = {}
        """What using an attribute would amount to, until a line names it."""
        self._globals: dict[int, Place] = {}
        self._queue = collections.deque[Any]()
        self.by_name: dict[str, set[int]] = collections.defaultdict(set)

    def meets(self, act: outside.Act, frame: types.FrameType | None = None) -> None:
        """The code does what no program could repeat, on the line of `frame` or else on the running one."""
        ranks = list(get_args(outside.UnderJit))
        if self.act is None or ranks.index(act.under_jit) < ranks.index(self.act.under_jit):
            what, place = (
                f"{act.what}{errors.users_line(frame)}",
                errors.break_at(f"It {act.what.rstrip(',')}"),
            )
            self.act = act._replace(what=what, place=place if act.under_jit == "compared" else None)

    def visit(self, x: Any, place: Place | None = None, key: Any = None, label: str = "") -> None:
        # Not `isinstance`, which asks the object for its `__class__` and so may run its code.
        if issubclass(cls := type(x), places.ATOMS) and not hasattr(x, "__dict__"):
            return
        self.edges[id(x)][place, id(key)] = place, key
        if type(key) is str:
            self.by_name[key].add(id(x))
        if id(x) not in self.seen:
            self.seen[id(x)] = x
            self._queue.append((x, place, key, label or (place.name(key) if place else f"a {cls.__name__}")))
            if len(self._queue) == 1:  # A loop, as chains of objects outgrow Python's stack.
                while self._queue:
                    self._explore(*self._queue[0])
                    self._queue.popleft()

    def visit_arguments(self, spec: trees.Spec) -> None:
        """A call's key has its arguments' contents, but not their classes or what is opaque to it."""
        if isinstance(spec, trees.Node):
            self.visit(spec.cls)
            for child in spec.children:
                self.visit_arguments(child)
        elif isinstance(spec, trees.Static) and isinstance(spec.key, trees.Node):
            self.visit_arguments(spec.key)
        elif spec is not None and (callable(spec.value) or trees.split(spec.value) is None):
            self.visit(None if isinstance(spec.value, np.ndarray | set | bytearray) else spec.value)

    def search_for(self, keys: set[int]) -> None:
        """Looks at all attributes of the objects, since a library may have fetched these from one."""
        done: set[int] = set()
        while not keys <= self.seen.keys() and (rest := self.seen.keys() - done):
            done |= rest
            for key in rest:
                self._open_wholly(key)

    def functions_of(self, place: Place) -> set[str]:
        """Those of a library that the code may have called, and that flaxbridge does not replace itself."""
        names = self.names if place.owner in (torch, torch.Tensor) else {"forward", *place.before}
        found = {name: place.before.get(name, object) for name in names if not name.startswith("__")}
        known = (name for name, x in found.items() if callable(x) and not isinstance(x, functools.partial))
        return {x for x in known if not _home(found[x]).startswith("flaxbridge.")}

    def _use_globals(self, table: dict[str, Any], names: set[str]) -> None:
        place: Any = self._place_of_globals(table)
        for name in names - place.names:
            place.names.add(name)
            if name in place.before:
                self.visit(place.before[name], place, name)
            elif name in ("print", "open", "input"):
                self.visit(getattr(builtins, name))
            elif name in vars(builtins) and not callable(vars(builtins)[name]):
                self._use_globals(vars(builtins), {name})
        if "globals" in names:
            self._use_globals(table, _data_names(table) - {"globals"})

    def _place_of_globals(self, table: dict[str, Any]) -> Place:
        if id(table) not in self._globals:
            self._globals[id(table)] = self._add(table, places.NAMESPACE, table, "the global {}", set())
        return self._globals[id(table)]

    def _add_names(self, names: set[str], *, are_guesses: bool = False) -> None:
        """Guesses are names that reflection may use, though no line has."""
        self._guesses = self._guesses | (names - self.names) if are_guesses else self._guesses - names
        for name in () if are_guesses else names & self._unnamed.keys():
            self.meets(self._unnamed.pop(name))
        for name in names - self.names:
            self.names.add(name)
            for value, place, label in self._pending.pop(name, ()):
                self._follow(value, place, name, label)

    def _follow(self, value: Any, place: Place | None, name: str, label: str) -> None:
        if place is None:
            self._look_through(value, label)
        elif place.kind is places.NAMESPACE and id(place.owner) in self._globals:
            self._use_globals(place.owner, {name})
        else:
            self.visit(value, place, name)

    def _await_names(self, contents: dict[Any, Any], place: Place | None, label: str = "") -> None:
        for name, value in list(contents.items()):
            if name in self.names:
                self._follow(value, place, name, label)
            else:
                self._pending[name].append((value, place, label))
                if place is not None and type(value) is types.FunctionType:
                    self._functions[id(value.__code__)].add(name)

    def _use_running(self, code: types.CodeType) -> None:
        """Python and the libraries call methods that no line names, such as `__add__`."""
        if id(code) in self._running:
            return
        self._running[id(code)] = code
        self._known.update(id(x) for x in code.co_consts if type(x) is types.CodeType)
        self._add_names({code.co_name, *self._functions.pop(id(code), ())})
        if id(code) not in self._known and set(code.co_freevars) - {"__class__"}:
            # A library holds the function where no search looks, and a frame does not tell its function.
            for x in gc.get_referrers(code):
                self.visit(x if type(x) is types.FunctionType else None)

    def _add(self, x: Any, kind: Kind, owner: Any, label: str, names: Any = None) -> Place:
        self.places[id(x)].append(place := Place(kind, owner, label, names))
        return place

    def _open(self, x: Any, kind: Kind, label: str, *, by_name: bool = False) -> None:
        place = self._add(x, kind, x, label, self.names if by_name else None)
        if by_name:
            self._await_names(place.before, place)
            return
        for key, value in place.before.items():
            self.visit(key)
            self.visit(value, place, key)

    def _open_wholly(self, key: int) -> None:
        for place in self.places.get(key, ()):
            is_instance = place.kind in (places.ATTRIBUTES, places.SLOTS) and not _home(place.owner)
            if is_instance and place.names is not None and not trees.is_tensor(place.owner):
                place.names = None
                for name, value in place.before.items():
                    self.visit(value, place, name)

    def _reflect_on(self, key: int) -> None:
        """Takes in all the data of an object whose attributes the code may get by computed names."""
        x = self.seen[key]
        if type(x) is types.ModuleType and not lines.is_library(x.__name__):
            self._use_globals(vars(x), _data_names(vars(x)))
        elif issubclass(type(x), type) and not lines.is_library(x.__module__):
            self._add_names(_data_names(places.namespace(x)), are_guesses=True)
        self._open_wholly(key)

    def _explore(self, x: Any, place: Place | None, key: Any, label: str) -> None:
        cls = type(x)
        if x is os.getenv or x is np.random or x is np.random.seed:
            self.visit(os.environ if x is os.getenv else np.random.rand, label="NumPy's generator")
        for setting in (setting for setting in settings.behind(x) if id(setting) not in self.places):
            self._add(setting, places.SETTING, setting, "a setting of a library")
        if id(x) in outside.BUILTINS:
            self.meets(outside.BUILTINS[id(x)])
        elif issubclass(cls, torch.nn.Module):
            self._open_module(x)
        elif issubclass(cls, types.ModuleType):
            own = lines.is_library(name := vars(x).get("__name__"))
            if name in ("torch", "torch.nn", "torch.nn.functional"):
                self._add(x, places.LIBRARY, x, f"{name}.{{}}")
            data = {k: v for k, v in vars(x).items() if not own or _is_setting(k, v)}
            self._await_names(data, self._place_of_globals(vars(x)) if data else None)
            self._await_names(vars(x) if own else {}, None, f"{x.__name__}'s state")
        elif issubclass(cls, type):
            self._open_class(x)
        elif issubclass(cls, torch.Tensor):
            if user_attributes(x):
                self._open(x, places.ATTRIBUTES, f"{label}.{{}}", by_name=True)
        elif issubclass(cls, enum.Enum):
            if not lines.is_installed(cls):
                self._open(x, places.ATTRIBUTES, f"{label}.{{}}", by_name=True)
        elif (
            cls is list and len(x) > _MAX_LIBRARYS_ITEMS and place and classes.is_librarys(type(place.owner))
        ):
            self._add(x, places.LENGTH, x, label)
        elif not self._open_special(x, cls, place, key, label):
            self._open_object(x, cls, label)

    def _open_class(self, cls: Any) -> None:
        if cls.__module__ == "datetime":
            self._await_names(dict.fromkeys(("now", "today", "utcnow"), time.time), None)
        elif cls is torch.Tensor:
            self._add(cls, places.LIBRARY, cls, "Tensor.{}")
            self._await_names(dict(vars(cls)), None)
        elif str(cls.__module__).startswith("torch.nn.modules") and cls is not torch.nn.Module:
            self._add(cls, places.LIBRARY, cls, f"{cls.__name__}.{{}}")
            self._await_names(dict(vars(cls)), None)
            for base in (*cls.__bases__, torch.nn.functional):
                self.visit(base)
        elif not lines.is_library(cls.__module__):
            self._open(cls, places.CLASS, f"{cls.__name__}.{{}}", by_name=True)
            for base in (*cls.__bases__, type(cls)):
                self.visit(base)

    def _open_special(self, x: Any, cls: type, place: Place | None, key: Any, label: str) -> bool:
        if _home(x) and not lines.is_library(_home(x)):
            self._known.add(id(x.__code__))
            self._open(x, places.PARTS, label, by_name=True)
            self._open(x, places.ATTRIBUTES, f"{x.__name__}.{{}}", by_name=True)
        elif cls is types.MethodType or issubclass(cls, functools.partial) or _is_combined_mask(x):
            self._open(x, places.PARTS, label)
            if not lines.is_library(cls.__module__):
                return False
        elif cls is types.CellType:
            name = next(iter(self.edges[id(x)].values()))[1]
            self._open(x, places.cell(name), f"the variable {name}")
            self.places[id(x)][0].names = {name}
        elif cls is np.random.Generator or cls is weakref.ref:
            self.visit(x() if cls is weakref.ref else x.bit_generator, label=label)
        elif cls is operator.attrgetter:
            self._add_names({name for path in x.__reduce__()[1] for name in path.split(".")})
        elif x is os.environ:
            self._add(x, places.ITEMS, places.namespace(x)["_data"], "os.environ")
        elif issubclass(cls, np.ndarray) and (x.nbytes > _MAX_ARRAY_BYTES or x.dtype.hasobject):
            self.meets(outside.Act(f"reads {label}, an array that can't be compared at each call,", "traced"))
        elif act := outside.act_on(x, label, lines.is_library):
            is_unnamed = place is not None and place.names is None and place.kind is places.ATTRIBUTES
            # A class's own machinery, such as pydantic's validator, is no state of the user's.
            if is_unnamed or (place is not None and place.kind is places.ATTRIBUTES and key in self._guesses):
                self._unnamed[key] = act
            elif not label.rpartition(".")[2].startswith("__"):
                self.meets(act)
        elif kind := next((places.STATES[c] for c in cls.__mro__ if c in places.STATES), None):
            self._open(x, kind, label)
        else:
            return False
        return True

    def _open_object(self, x: Any, cls: type, label: str) -> None:
        kinds = (
            (dict, places.ITEMS),
            (set, places.MEMBERS),
            (list | tuple | collections.deque, places.SEQUENCE),
        )
        for base, kind in kinds:
            if issubclass(cls, base):
                self._open(x, kind, label)
        homes, is_record = [str(base.__module__) for base in cls.__mro__], classes.is_record(cls)
        if issubclass(cls, threading.local) and not homes[0].startswith("flaxbridge"):
            self._open(x, places.THREAD_LOCAL, f"{label}.{{}}", by_name=True)
        elif self.exact and trees.is_nnx_object(x) and self._is_users(x):
            self._open_nnx(x, label)
        elif not classes.follows_attributes(cls):
            self._look_inside(x, cls, label)
        elif cls is not collections.OrderedDict:
            label = f"{label if lines.is_library(homes[0]) else cls.__name__}.{{}}"
            self.visit(cls)
            if cls.__dictoffset__:
                self._open(x, places.ATTRIBUTES, label, by_name=not is_record or cls in _NAMESPACES)
            if hasattr(cls, "__slots__") and not issubclass(cls, tuple):
                self._open(x, places.SLOTS, label, by_name=not is_record)

    def _is_users(self, x: Any) -> bool:
        """Whether the user's own variable holds it. A wrapper of ours has copied the weights that it holds."""
        holder = next(iter(self.edges[id(x)].values()))[0]
        owner = holder and self.modules.get(id(holder.owner), holder.owner)
        return owner is not None and not type(owner).__module__.startswith("flaxbridge.")

    def _open_nnx(self, x: Any, label: str) -> None:
        """JAX code that the torch code calls may close over NNX layers, and reads their variables unseen."""
        for kind in (places.SLOTS, places.ATTRIBUTES)[: 1 + bool(type(x).__dictoffset__)]:
            place = self._add(x, kind, x, f"{label}.{{}}")
            place.names = {name for name in place.before if not name.startswith(_NNX_BOOKKEEPING)}
            for name in place.names:
                self.visit(place.before[name], place, name)

    def _look_inside(self, x: Any, cls: type, label: str) -> None:
        """A library's wrapper leads to the user's functions, and a bound method of its to the user's objects."""
        if cls is types.FunctionType:
            held = gc.get_referents(*x.__closure__ or ())
            if type(vars(x).get("registry")) is types.MappingProxyType:
                self._add(x, places.REGISTRY, x, f"what is registered with {x.__name__}")
                held += x.registry.values()
        elif cls in (property, staticmethod, classmethod, functools.cached_property):
            held = [vars(x)["func"]] if cls is functools.cached_property else gc.get_referents(x)
        elif cls in places.VIEWS:
            self.visit(gc.get_referents(x)[0], label=label)
            return
        elif cls is types.MappingProxyType or hasattr(cls, "cache_clear") or hasattr(cls, "__self__"):
            # A cache's own table changes no result, but what it hands out may.
            held = [x.__self__] if hasattr(cls, "__self__") else gc.get_referents(x)
            tables = [part for part in held if type(part) is dict and hasattr(cls, "cache_clear")]
            if tables and lines.is_library(getattr(x, "__module__", None)):
                return
            self.caches += [(x, label)] * bool(tables)
            if tables and not lines.is_installed(getattr(x, "__wrapped__", None)):
                self._add(x, places.RESULTS, x, f"the cache of {label}")
            for part in held:
                for value in list(part.values()) if any(part is table for table in tables) else [part]:
                    self.visit(None if type(value) is types.ModuleType else value, label=label)
            return
        else:
            wraps = cls.__dictoffset__ and (callable(x) or str(cls.__module__).startswith("flaxbridge."))
            held = list(places.namespace(x).values()) if wraps else []
        for part in (item for x in held for item in (x if issubclass(type(x), tuple) else [x])):
            if callable(part) and id(part) not in outside.BUILTINS and not issubclass(type(part), type):
                self.visit(part, label=label)

    def _look_through(self, x: Any, label: str) -> None:
        """Follows an attribute of a library's module, if it leads to state or to the user's code."""
        is_state = id(x) in map(id, (os.environ, os.getenv, sys.stdout, sys.stderr, torch.default_generator))
        is_state |= bool(settings.behind(x))
        is_users = _home(x) and not lines.is_library(_home(x))
        if (
            is_state
            or is_users
            or issubclass(type(x), types.ModuleType | type)
            or hasattr(type(x), "__self__")
        ):
            self.visit(x, label=label)

    def _open_module(self, module: torch.nn.Module) -> None:
        table, name = vars(module), type(module).__name__
        place = self._add(module, places.NAMESPACE, table, f"{name}.{{}}", set(torch_modules.STRUCTURE))
        self.modules.setdefault(id(places.namespace(module)), module)
        self.visit(type(module))
        for key in torch_modules.STRUCTURE:
            if key not in torch_modules.SLOT_NAMES:
                self.visit(table.get(key), place, key, f"a hook or child of {name}")
                self.hooks |= {id(table.get(key))} if key.endswith("hooks") else set()
            elif id(module) not in self.owned:
                self.visit(table.get(key), place, key, f"a parameter or buffer of {name}")
        if isinstance(module, torch.jit.ScriptModule):
            self._add(module, places.SCRIPTED, weakref.ref(module), place.label)
        if any(getattr(cls, "__slots__", None) for cls in type(module).__mro__):
            self._add(module, places.MODULE_SLOTS, weakref.ref(module), place.label)
        own = {key: x for key, x in table.items() if key not in torch_modules.NOT_ATTRIBUTES}
        if not self.exact:
            self._await_names(own, place)
        elif isinstance(module, torch.jit.ScriptModule) or "__getattribute__" in vars(type(module)):
            place.names = {*torch_modules.STRUCTURE, *own}  # What it reads of itself is out of sight.
            for key, x in own.items():
                self.visit(x, place, key)
