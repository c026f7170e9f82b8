"""Finds the older objects that traced code can see, and remembers them as they were before it ran.

The search starts at the function, at the modules and at the globals of each line that runs. It follows every item of
a container, but only those attributes that a line has named. So it never meets an object that the call has made.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import enum
import functools
import gc
import os
import queue
import sys
import threading
import time
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import jax_core, torch_modules
from flaxbridge.dispatch.state import lines, places
from flaxbridge.dispatch.state.places import Kind, Place
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import user_attributes

# Comparing more than this at each call would cost more than compiling saves.
_MAX_ARRAY_BYTES = 2**26
# The libraries' classes whose attributes are the user's data.
_RECORDS = ("types", "argparse", "collections", "configparser", "unittest.mock", "torch.optim")
_RECORDS += ("torch.distributions", "torch.nn.utils", "torch.ao")
_SEEDING = {"manual_seed", "manual_seed_all", "seed_all"}
_CLOCKS = [
    getattr(time, x + ns) for x in ("time", "perf_counter", "monotonic", "process_time") for ns in ("", "_ns")
]
_OUTSIDE = {id(x): "reads the clock" for x in _CLOCKS} | {
    id(os.urandom): "draws random numbers from the system"
}
_OUTSIDE |= {id(builtins.input): "reads input"}
_HARMLESS = {id(builtins.print): "prints", id(builtins.open): "opens a file", id(time.sleep): "sleeps"}
_IMPLICIT = {
    "forward",
    "__code__",
    "__defaults__",
    "__kwdefaults__",
    "__call__",
    "__getattr__",
    "__getitem__",
}
_IMPLICIT |= {"__init__", "__enter__", "__exit__", "__iter__", "__wrapped__", "backward", "setup_context"}


class NeedsPython(BaseException):
    """Ends a trace before a line does what only Python can, and what could not be undone."""


class Reads:
    def __init__(self, *, stops: bool = False, exact: bool = False) -> None:
        """With `stops`, `NeedsPython` is raised. With `exact`, `note` is told what is read of modules."""
        self.stops, self.exact = stops, exact
        self.reason: str | None = None
        """Something that the code does, and that no program could repeat."""
        self.harmless = True
        """Results and state don't depend on it, as on a print."""
        self.seen: dict[int, Any] = {}
        self.edges: dict[int, dict[Any, tuple[Place | None, Any]]] = collections.defaultdict(dict)
        """Where each object is held. None stands for a holder that is not watched."""
        self.places: dict[int, list[Place]] = collections.defaultdict(list)
        """By the id of the object."""
        self.names: set[str] = set(_IMPLICIT)
        self.uses: dict[str, set[lines.Use]] = collections.defaultdict(set)
        self.assigned: set[tuple[Place, str]] = set()
        """The attributes of modules that were assigned before they were read."""
        self.restored: set[tuple[Place, str]] = set()
        """Those that got traced tensors, and have their old values back."""
        self.dropped: list[tuple[torch.nn.Module, str, Any]] = []
        """Those of them whose tensors no result of the call has."""
        self.seeds = False
        self.reflected = False
        """It may have assigned attributes that it does not name."""
        self.hooks: set[int] = set()
        """The ids of the modules' dicts of hooks."""
        self.recomputed: set[Any] = set()
        """The storages that were made or written inside a checkpoint."""
        self.traces: list[Any] = list(jax_core.staging_traces())
        """Those whose code runs once in a call, unlike a loop's body, a branch or a backward pass."""
        self.inner: set[lines.Line] = set()
        """The lines that ran in any other."""
        self.owned: set[int] = set()
        """The modules whose parameters and buffers are arguments."""
        self._pending: dict[str, list[tuple[Any, Place | None, str]]] = collections.defaultdict(list)
        self._globals: dict[int, Place] = {}
        self._ran: set[tuple[lines.Line, int]] = set()
        self._queue = collections.deque[Any]()
        self._by_name: dict[str, set[int]] = collections.defaultdict(set)
        self._whole: set[int] = set()
        self._made: dict[int, Any] = {}
        self._line = lines.Line()

    @contextlib.contextmanager
    def watching(self, *roots: Any) -> Iterator[None]:
        for outer in lines.listeners():
            outer.traces += self.traces[:1]
        for root in roots:
            self.visit(root)
        for hooks in torch_modules.global_hooks():
            self.visit(hooks, label="a global hook")
        if self.stops and self.reason is not None:
            raise NeedsPython
        with lines.reported_to(self):
            yield

    def needs_python(self, reason: str, *, harmless: bool = False) -> None:
        self.seeds |= reason.startswith("seeds")
        if self.reason is None or (self.harmless and not harmless):
            self.reason, self.harmless = f"{reason}{errors.users_line()}", harmless
        if self.stops and self in lines.listeners():
            raise NeedsPython

    def before_line(self, line: lines.Line, frame: types.FrameType) -> None:
        self._line, region = line, None if self.stops else context.region
        if any(
            x not in self.traces and not (region and x is region.trace) for x in jax_core.staging_traces()
        ):
            self.inner.add(line)
        self._use_line(line, frame.f_globals)
        if line.names & {"cond", "while_loop"} and torch.compiler.is_exporting():
            self._use_unrun(frame)
        if line.reflective:
            self.reflected |= "setattr" in line.globals or not line.names.isdisjoint(
                ("__dict__", "__setattr__")
            )
            keys = set(map(id, frame.f_locals.values())) & self.seen.keys()
            for name in (*frame.f_code.co_names, *frame.f_code.co_freevars):
                keys |= self._by_name.get(name, set())
            for key in keys - self._whole:
                self._whole.add(key)
                self._open_wholly(key, instances_only=False)

    def _use_line(self, line: lines.Line, table: dict[str, Any]) -> None:
        if (key := (line, id(table))) not in self._ran:
            self._ran.add(key)
            for name, use in line.uses:
                self.uses[name].add(use)
            if line.names & _SEEDING:
                self.needs_python("seeds a generator")
            if "retain_grad" in line.names or ("set_rng_state" in line.names and self.stops):
                self.needs_python("calls retain_grad or set_rng_state", harmless=True)
            self._use_globals(table, line.globals)
            for name in line.imports:
                self.visit(sys.modules.get(name))
            self._add_names(line.names)

    def _use_unrun(self, frame: types.FrameType) -> None:
        """Dynamo reads the bodies of control flow without running them, so any function in reach may count."""
        pending, done = [(frame.f_code, frame.f_globals)], set[int]()
        while pending:
            code, table = pending.pop()
            for line in lines.all_lines(code):
                self._use_line(line, table)
            found: Any = (self.seen.get(key) for key in self.places.keys() - done)
            pending += [(x.__code__, x.__globals__) for x in found if type(x) is types.FunctionType]
            done |= self.places.keys()

    def _use_globals(self, table: dict[str, Any], names: set[str]) -> None:
        place: Any = self._place_of_globals(table)
        for name in names - place.names:
            place.names.add(name)
            if name in place.before:
                self.visit(place.before[name], place, name)
            elif name in ("print", "open", "input"):
                self.visit(getattr(builtins, name))
        if "globals" in names:
            self._use_globals(
                table, {name for name in table if not name.startswith("__")} - place.names - {"globals"}
            )

    def _place_of_globals(self, table: dict[str, Any]) -> Place:
        if id(table) not in self._globals:
            self._globals[id(table)] = self._add(table, places.NAMESPACE, table, "the global {}", set())
        return self._globals[id(table)]

    def _add_names(self, names: set[str]) -> None:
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

    def _open_wholly(self, key: int, *, instances_only: bool) -> None:
        x = self.seen[key]
        if not instances_only and type(x) is types.ModuleType and not lines.is_library(x.__name__):
            data = (
                name for name, value in vars(x).items() if not callable(value) and not name.startswith("__")
            )
            self._use_globals(vars(x), set(data))
        kinds = places.ATTRIBUTES, places.SLOTS, None if instances_only else places.CLASS
        for place in self.places.get(key, ()):
            if place.names is not None and place.kind in kinds and not callable(getattr(x, "__code__", None)):
                data = (name for name in place.before if not name.startswith("__"))
                place.names = None if place.kind is not places.CLASS else place.names
                if place.names is not None:
                    self._add_names({name for name in data if not hasattr(place.before[name], "__get__")})
                for name, value in place.before.items() if place.names is None else ():
                    self.visit(value, place, name)

    def search_for(self, keys: set[int]) -> None:
        """Looks at all attributes of the objects, since a library may have fetched these from one."""
        done: set[int] = set()
        while not keys <= self.seen.keys() and (rest := self.seen.keys() - done):
            done |= rest
            for key in rest:
                self._open_wholly(key, instances_only=True)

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

    def visit(self, x: Any, place: Place | None = None, key: Any = None, label: str = "") -> None:
        # Not `isinstance`, which asks the object for its `__class__` and so may run its code.
        if issubclass(cls := type(x), places.ATOMS) and not hasattr(x, "__dict__"):
            return
        self.edges[id(x)][place, id(key)] = place, key
        if type(key) is str:
            self._by_name[key].add(id(x))
        if id(x) not in self.seen:
            self.seen[id(x)] = x
            self._queue.append((x, place, key, label or (place.name(key) if place else f"a {cls.__name__}")))
            if len(self._queue) == 1:  # A loop, as chains of objects outgrow Python's stack.
                while self._queue:
                    self._explore(*self._queue[0])
                    self._queue.popleft()

    def _explore(self, x: Any, place: Place | None, key: Any, label: str) -> None:
        cls = type(x)
        if x is os.getenv or x is np.random or x is np.random.seed:
            self.visit(os.environ if x is os.getenv else np.random.rand, label="NumPy's generator")
        if id(x) in _OUTSIDE or id(x) in _HARMLESS:
            self.needs_python(_OUTSIDE.get(id(x)) or _HARMLESS[id(x)], harmless=id(x) in _HARMLESS)
        elif issubclass(cls, torch.nn.Module):
            self._open_module(x)
        elif issubclass(cls, types.ModuleType):
            own = lines.is_library(vars(x).get("__name__"))
            self._await_names(
                vars(x), None if own else self._place_of_globals(vars(x)), f"{x.__name__}'s state"
            )
        elif issubclass(cls, type):
            self._open_class(x)
        elif issubclass(cls, torch.Tensor):
            if user_attributes(x):
                self._open(x, places.ATTRIBUTES, f"{label}.{{}}", by_name=True)
        elif not issubclass(cls, enum.Enum) and not self._open_special(x, cls, place, label):
            self._open_object(x, cls, label)

    def _open_class(self, cls: Any) -> None:
        if cls.__module__ == "datetime":
            self._await_names({"now": time.time}, None)
        elif not lines.is_library(cls.__module__):
            self._open(cls, places.CLASS, f"{cls.__name__}.{{}}", by_name=True)
            for base in cls.__bases__:
                self.visit(base)

    def _open_special(self, x: Any, cls: type, place: Place | None, label: str) -> bool:
        if cls is types.FunctionType and not lines.is_library(x.__globals__.get("__name__")):
            self._open(x, places.PARTS, label, by_name=True)
            self._open(x, places.ATTRIBUTES, f"{x.__name__}.{{}}", by_name=True)
        elif cls is types.MethodType or cls is functools.partial:
            self._open(x, places.PARTS, label)
        elif cls is types.CellType:
            name = next(iter(self.edges[id(x)].values()))[1]
            self._open(x, places.cell(name), f"the variable {name}")
            self.places[id(x)][0].names = {name}
        elif cls is np.random.Generator or cls is weakref.ref:
            self.visit(x() if cls is weakref.ref else x.bit_generator, label=label)
        elif x is os.environ:
            self._add(x, places.ITEMS, places.namespace(x)["_data"], "os.environ")
        elif issubclass(cls, np.ndarray) and (x.nbytes > _MAX_ARRAY_BYTES or x.dtype.hasobject):
            self.needs_python(f"reads {label}, an array that can't be compared at each call,", harmless=True)
        elif kind := next((places.STATES[c] for c in cls.__mro__ if c in places.STATES), None):
            self._open(x, kind, label)
        elif hasattr(cls, "__next__") or issubclass(cls, queue.Queue | queue.SimpleQueue | torch.Generator):
            if place is None or place.names is not None or place.kind is not places.ATTRIBUTES:
                self.needs_python(f"uses {label}, a {cls.__name__},", harmless=hasattr(cls, "write"))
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
        homes = [str(base.__module__) for base in cls.__mro__]
        is_record = any(home.startswith(_RECORDS) and home != "collections.abc" for home in homes)
        if issubclass(cls, threading.local) and not homes[0].startswith("flaxbridge"):
            self._open(x, places.THREAD_LOCAL, f"{label}.{{}}", by_name=True)
        elif any(home.startswith("flax.") for home in homes) or (
            lines.is_library(homes[0]) and not is_record
        ):
            self._look_inside(x, cls, label)
        elif cls is not collections.OrderedDict:
            label = f"{label if lines.is_library(homes[0]) else cls.__name__}.{{}}"
            self.visit(cls)
            if cls.__dictoffset__:
                self._open(x, places.ATTRIBUTES, label, by_name=not is_record or cls is types.SimpleNamespace)
            if hasattr(cls, "__slots__") and not issubclass(cls, tuple):
                self._open(x, places.SLOTS, label, by_name=not is_record)

    def _look_inside(self, x: Any, cls: type, label: str) -> None:
        """A library's wrapper leads to the user's functions, and a bound method of its to the user's objects."""
        if cls is types.FunctionType:
            held = gc.get_referents(*x.__closure__ or ())
        elif cls in (property, staticmethod, classmethod):
            held = gc.get_referents(x)
        elif cls is types.MappingProxyType or hasattr(cls, "cache_clear") or hasattr(cls, "__self__"):
            # A cache's own table changes no result, but what it hands out may.
            held = [x.__self__] if hasattr(cls, "__self__") else gc.get_referents(x)
            tables = [part for part in held if type(part) is dict and hasattr(cls, "cache_clear")]
            if tables and lines.is_library(getattr(x, "__module__", None)):
                return
            for part in held:
                for value in list(part.values()) if any(part is table for table in tables) else [part]:
                    self.visit(None if type(value) is types.ModuleType else value, label=label)
            return
        else:
            wraps = cls.__dictoffset__ and (callable(x) or str(cls.__module__).startswith("flaxbridge."))
            held = list(places.namespace(x).values()) if wraps else []
        for part in held:
            self._look_through(part, label, wrapped=True)

    def _look_through(self, x: Any, label: str, *, wrapped: bool = False) -> None:
        if issubclass(type(x), tuple):
            for item in x if wrapped else ():
                self._look_through(item, label, wrapped=True)
        elif wrapped:
            is_code = callable(x) and id(x) not in _OUTSIDE and id(x) not in _HARMLESS
            self.visit(x if is_code and not issubclass(type(x), type) else None, label=label)
        else:
            is_state = id(x) in map(
                id, (os.environ, os.getenv, sys.stdout, sys.stderr, torch.default_generator)
            )
            if is_state or issubclass(type(x), types.ModuleType | type) or hasattr(type(x), "__self__"):
                self.visit(x, label=label)

    def _open_module(self, module: torch.nn.Module) -> None:
        table, name = vars(module), type(module).__name__
        place = self._add(module, places.NAMESPACE, table, f"{name}.{{}}", set(torch_modules.STRUCTURE))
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
        if not self.exact:
            own = {k: x for k, x in table.items() if k not in torch_modules.NOT_ATTRIBUTES}
            self._await_names(own, place)
        elif isinstance(module, torch.jit.ScriptModule) or "__getattribute__" in vars(type(module)):
            self.note(module, "__dict__")

    def note(self, module: torch.nn.Module, name: str, assigns: bool = False) -> None:
        """Called before an attribute of a module is read or assigned."""
        if id(module) not in self.seen:
            if id(module) in self._made or "_modules" not in places.namespace(module):
                self._made[id(module)] = module  # The code is constructing it, as it would at each call.
                return
            self.visit(module)
        if not self.places[id(module)]:  # The search that has found it was ended early.
            return
        place: Any = self.places[id(module)][0]
        # The library's code, and `getattr`, use attributes that the user's line does not name.
        if not any(used == name and use != "load" for used, use in self._line.uses):
            self.uses[name].add("store" if assigns else "load")
        keys = place.before.keys() if name in ("__dict__", "__getstate__") else {name}
        for key in keys - place.names - torch_modules.NOT_ATTRIBUTES:
            if not key.startswith("__"):
                place.names.add(key)
                self._add_names(set() if key in place.before else {key})
                self.assigned.add((place, key)) if assigns else self.visit(place.before.get(key), place, key)
