"""Makes the user's own `jax.jit` trace again when a torch module that it traced, or what else that read, has changed.

JAX keys all its caches on user contexts. Ours is a number for the way in which the traced modules differ from
how they were first seen, so changing one back finds the old programs again. Any jitted call in the process
asks for that number. So assignments to modules are reported, and only what can't report is polled.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
import torch
from torch.nn import Module

from flaxbridge.base import patching, trees
from flaxbridge.base.compat import jax_core, torch_modes, torch_modules, torch_ops, torch_tensor
from flaxbridge.dispatch import autocast
from flaxbridge.dispatch.state import lines, namespaces
from flaxbridge.dispatch.state.classes import follows_attributes
from flaxbridge.dispatch.state.places import Place
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.dispatch.state.snapshots import Snapshot
from flaxbridge.dispatch.state.surroundings import Surroundings
from flaxbridge.tensor.context import context

_VALUES_BEFORE_WARNING = 8
_ADD_HOOKS = [name for name in vars(Module) if name.startswith("register_") and "ward_" in name]
_REPORTING = "__setattr__", "__delattr__", *_ADD_HOOKS
_ATOMS = (type(None), int, str, bytes, torch.dtype, torch.device, torch.Size)
MUTABLE = (dict, list, set, collections.deque)
_ABSENT = object()
_SURROUNDINGS, _NO_NUMBER = (-1, ""), -2
# What these hand to `jax.jit` runs none of the user's code.
_UNCONCERNED = tuple(
    f"flaxbridge.{x}" for x in ("base.", "kernels.", "ops.", "program.", "tensor.", "dispatch.determinism")
)
_UNCONCERNED += "flaxbridge.dispatch.constants", jax_core.ARRAY_METHODS
# Made at import, since making one empties JAX's caches.
_CONTEXT: Any = jax.make_user_context(0)

Used = dict[int, tuple[Module, set[str]]]


@contextlib.contextmanager
def reading() -> Iterator[Used]:
    """The modules that the block uses, by id, with the attributes that it reads before it assigns them."""
    reads: Used = {}
    seen: set[tuple[int, str]] = set()
    last: list[tuple[Module, str, Any]] = []

    def settle() -> None:
        # Assignments are noted too. They show in the value afterwards.
        if last:
            module, name, value = last.pop()
            if _value(vars(module), name) is value:
                reads[id(module)][1].add(name)

    def note(module: Module, name: str) -> None:
        settle()
        if (id(module), name) not in seen:
            seen.add((id(module), name))
            reads.setdefault(id(module), (module, set()))
            last.append((module, name, _value(vars(module), name)))

    with namespaces.noting(note):
        yield reads
        settle()


def _value(namespace: dict[str, Any], name: str) -> Any:
    places = namespace, *(namespace.get(slots, ()) for slots in torch_modules.SLOT_NAMES)
    return next((place[name] for place in places if name in place), _ABSENT)


@contextlib.contextmanager
def watching(root: Module | None = None, ignored: Collection[str] = ()) -> Iterator[None]:
    """A block that calls `root`. If JAX is recording a program, it holds while what the block read does."""
    # Inside other torch code that is being traced, whoever does that watches the modules.
    is_watched = context.baked is not None or any(x.exact for x in lines.listeners())
    if jax_core.staging_trace() is None or (is_watched and len(list(context.scopes())) > 1):
        yield
        return
    _WATCHER.start()
    outer, context.baked = context.baked, {}
    try:
        with reading() as reads:
            yield
    finally:
        baked, context.baked = context.baked, outer
    # All below them count too, since a loop over a container's children reads no attribute of it.
    seen: set[Module] = set()
    tops = [module for module, _ in reads.values()] + ([] if root is None else [root])
    used = {id(module): module for top in tops for _, module in top.named_modules(seen)}
    used |= {key: module for key, (module, _) in reads.items()}  # A compiled module is equal to its model.
    _WATCHER.add([(m, reads.get(key, (m, set()))[1] - {*ignored}) for key, m in used.items()], baked)


def watch_modules(modules: list[tuple[Module, set[str]]], baked: dict[int, torch.Tensor]) -> None:
    """JAX's program holds while these attributes of the modules do, and the tensors that it has as constants."""
    _WATCHER.start()
    _WATCHER.add(modules, baked)


def jax_settings() -> Hashable:
    """JAX's own settings that change a trace, for a cache whose programs have guards."""
    with _CONTEXT(0):
        return jax_core.trace_settings()


def number() -> int:
    """For the way in which all that is watched differs from how it was first seen."""
    return _WATCHER.number() if _WATCHER.numbers else 0


def in_sight(reads: Reads | None = None) -> contextlib.AbstractContextManager[Any]:
    """A block in which the user's jitted functions run their code again, if a guard must see what they read.

    So must `reads`, if any of them may hold torch code.
    """
    guarded = next((x for x in lines.listeners() if x.exact), reads if _WATCHER.numbers else None)
    return contextlib.nullcontext() if guarded is None else _CONTEXT(_NO_NUMBER - 1 - guarded.serial)


def start() -> None:
    """To be called before torch code is traced for the user, while torch's settings are still the caller's."""
    _WATCHER.start()


def watch_surroundings(reads: Reads, changed: Collection[tuple[Place, Any]]) -> None:
    """JAX's program holds while the globals, closures and objects that its trace has read do."""
    with _WATCHER.lock:
        _WATCHER.surroundings.add(reads, changed)
        _WATCHER.poll_anew()
    for cause in [cause for cause, count in _WATCHER.causes.items() if count >= _VALUES_BEFORE_WARNING]:
        del _WATCHER.causes[cause]
        _warn(cause[0].upper() + cause[1:])


def _warn(what: str) -> None:
    warnings.warn(
        f"{what} keeps changing, and each new value has jax.jit compile its functions again. Pass what changes "
        "as an argument, or make it a buffer.",
        stacklevel=3,
    )


@dataclasses.dataclass
class _Watched:
    ref: weakref.ref[Module]
    serial: int
    first: dict[str, Hashable] = dataclasses.field(default_factory=dict)
    """Each attribute as a trace first read it. "" stands for children and hooks, and ".x" for a baked weight."""
    polled: list[Any] = dataclasses.field(default_factory=list)


class _Watcher:
    def __init__(self) -> None:
        self.lock, self.undo = threading.RLock(), contextlib.ExitStack()
        self.modules: dict[int, _Watched] = {}
        self.dirty: set[int] = set()
        self.patched: set[type] = set()
        self.serials: dict[int, tuple[Callable[[], Any], int]] = {}
        self.next_serial = itertools.count().__next__
        # Those of a module that is gone stay, as a new number would have every function traced again.
        self.changes: dict[tuple[int, str], Hashable] = {}
        self.values: dict[tuple[int, str], set[Hashable]] = collections.defaultdict(set)
        self.state: Hashable = frozenset()
        """The `changes`, as a key."""
        self.numbers: dict[Hashable, int] = {}
        self.snapshot = Snapshot(())
        self.surroundings, self.causes = Surroundings(self._serial), collections.Counter[str]()

    def start(self) -> None:
        """Until the first trace, JAX's caches have the plain number 0, which stands for the settings at that time."""
        with self.lock:
            if not self.numbers:
                self.numbers[self.state, _settings(), frozenset()] = 0
                jax_core.set_globally(_CONTEXT, _Key())

    def add(self, modules: list[tuple[Module, set[str]]], baked: dict[int, torch.Tensor]) -> None:
        with self.lock:
            memo: dict[int, Any] = {}
            self.surroundings.tensors.add(baked.values())
            for module, names in modules:
                key = id(namespace := namespaces.shared_namespace(module))
                if key not in self.modules or self.modules[key].ref() is None:
                    ref = weakref.ref(module, lambda _, key=key: self.dirty.add(key))  # type: ignore[misc]
                    self.modules[key] = _Watched(ref, self.next_serial())
                    self._patch(module.__class__)
                if namespaces.is_opaque(module) or "__dict__" in names:
                    names = {"training", *namespace} - torch_modules.MODULE_INTERNALS
                slots = itertools.chain(*(x.items() for x in torch_modules.module_slots(module)))
                watched, fixed = self.modules[key], [f".{name}" for name, x in slots if id(x) in baked]
                for name in {"", *names, *fixed} - torch_modules.DERIVED_ATTRIBUTES - watched.first.keys():
                    watched.first[name] = self._attribute(module, name, watched.polled, memo)
                for name in names:
                    if len(self.values.get((watched.serial, name), ())) == _VALUES_BEFORE_WARNING:
                        _warn(f"{type(module).__name__}.{name}")
            self.surroundings.tensors.add(x for x, *_ in memo.values() if trees.is_tensor(x))
            self.poll_anew()

    def _patch(self, cls: type) -> None:
        # `Module` itself is polled instead, since every trace replaces its methods and puts them back.
        if cls is not Module and cls not in self.patched:
            self.patched.add(cls)
            for name in _REPORTING:
                self.undo.enter_context(patching.replaced(cls, name, _reporting(cls, name)))

    def _attribute(self, module: Module, name: str, polled: list[Any], memo: dict[int, Any]) -> Hashable:
        namespace = namespaces.shared_namespace(module)
        if not name:
            children, hooks = torch_modules.child_slots(module), torch_modules.hook_slots(module)
            is_bare = module.__class__ is Module
            polled += [x for x in (children, *hooks) if isinstance(x, dict) and (x or is_bare)]
            polled += [namespace] * is_bare
            own = [x for x in torch_modules.module_slots(module)[0].values() if _can_be_hooked(x)]
            polled += (on_weights := list(map(torch_tensor.gradient_hook_table, own)))
            members = self._describe((module.__class__, dict(children.items())), [], memo)
            return members, tuple(itertools.chain(*hooks, *on_weights)), is_bare and len(namespace)
        if name.startswith("."):
            polled += [x for x in torch_modules.module_slots(module) if isinstance(x, dict)]
            return self._serial(_value(namespace, name[1:]))
        if isinstance(module, torch.jit.ScriptModule) and name == "training":
            return module.training
        if name not in namespace:  # Parameters and buffers are the call's arguments.
            return _value(namespace, name) is None
        return self._describe(namespace[name], polled, memo)

    def _describe(self, x: Any, polled: list[Any], memo: dict[int, Any]) -> Any:
        """What `x` holds, in a form that keeps nothing alive."""
        if isinstance(x, (*_ATOMS, float, complex)):
            return type(x), x if isinstance(x, _ATOMS) else repr(x)
        if isinstance(x, types.MethodType):
            return self._serial(x.__self__), self._serial(x.__func__)
        if isinstance(x, torch.Tensor):
            memo[id(x)] = x, self._serial(x), []
        if id(x) not in memo:
            parts = (None, x) if isinstance(x, set) else trees.split(x)
            if parts is None or isinstance(x, logging.Logger) or _is_followed_by_name(x):
                return self._serial(x)
            memo[id(x)] = x, "cycle", []
            inner = [c for c in (x, getattr(x, "__dict__", None)) if isinstance(c, MUTABLE)]
            inner += x._flaxbridge_polled if hasattr(type(x), "_flaxbridge_polled") else ()
            found = type(x), parts[0], *[self._describe(child, inner, memo) for child in parts[1]]
            memo[id(x)] = x, found, inner
        polled += memo[id(x)][2]
        return memo[id(x)][1]

    def _serial(self, x: Any) -> int:
        """Like `id`, but never given to a later object."""
        if (key := id(x)) not in self.serials:
            ref: Callable[[], Any] = lambda: x  # noqa: E731
            if type(x).__weakrefoffset__:
                ref = weakref.ref(x, lambda _: self.serials.pop(key))
            self.serials[key] = ref, self.next_serial()
        return self.serials[key][1]

    def poll_anew(self) -> None:
        polled = {id(x): x for watched in self.modules.values() for x in watched.polled}
        self.snapshot = Snapshot(polled.values())
        if not self.modules:
            self.undo.close()
            self.patched.clear()

    def _surroundings_moved(self) -> bool:
        with self.lock:
            if (cause := self.surroundings.change()) is not None:
                self.changes[_SURROUNDINGS] = self.next_serial()
                self.causes[cause] += 1
        return cause is not None

    def refresh(self) -> None:
        is_staging = jax_core.staging_trace() is not None
        if is_staging and context.scope is not None:  # The modules are as traced code has them.
            return
        # A jitted function may change its own variables between the torch functions that read them.
        holds, moved = self.snapshot.holds(), not is_staging and self._surroundings_moved()
        if holds and not (self.dirty or moved):
            return
        with self.lock:
            dirty, self.dirty, memo = self.dirty, set(), dict[int, Any]()
            for key in dirty & self.modules.keys() if holds else list(self.modules):
                if (module := (watched := self.modules[key]).ref()) is None:
                    del self.modules[key]
                    continue
                watched.polled = []
                for name, first in watched.first.items():
                    self.changes.pop(place := (watched.serial, name), None)
                    if (now := self._attribute(module, name, watched.polled, memo)) != first:
                        self.changes[place] = now
                        self.values[place].add(now)
            self.state = frozenset(self.changes.items())
            self.poll_anew()

    def number(self) -> int:
        """For all that is watched, as it is now."""
        self.refresh()
        key = self.state, _settings(), self.surroundings.of_this_thread()
        return (
            self.numbers[key] if key in self.numbers else self.numbers.setdefault(key, self.next_serial() + 1)
        )


_WATCHER = _Watcher()


def _can_be_hooked(weight: Any) -> bool:
    with torch_modes.no_torch_functions():
        return isinstance(weight, torch.nn.Parameter) and weight.is_leaf and weight.requires_grad


def _is_followed_by_name(x: Any) -> bool:
    """Whether `Surroundings` watches just those of its attributes that the code names."""
    is_container = isinstance(x, (*MUTABLE, tuple)) or hasattr(type(x), "_flaxbridge_polled")
    return bool(type(x).__weakrefoffset__) and not is_container and follows_attributes(type(x))


def _settings() -> Hashable:
    """Those of torch that change a trace."""
    precisions = [torch_ops.float32_precision("cuda", kind) for kind in ("matmul", "conv")]
    return autocast.dtype_on(None), torch.get_default_dtype(), *precisions, torch_surroundings()


def torch_surroundings() -> Hashable:
    """The user's own modes with their state, and torch's other switches that change what an operator gives."""
    modes = tuple(_state_of(x) for x in torch_modes.other_modes() if torch_modes.is_users(x))
    return modes, torch_modes.default_device(), torch.backends.mha.get_fastpath_enabled()


def _state_of(mode: Any) -> Any:
    with torch_modes.no_torch_functions():
        tensors, spec = trees.flatten(vars(mode), trees.is_tensor)
        return type(mode), spec, tuple((id(x), torch_tensor.version(x)) for x in tensors)


def _is_unconcerned(frame: types.FrameType | None) -> bool:
    """Whether JAX is being asked for a program that no change can concern."""
    while frame is not None:
        if (home := str(frame.f_globals.get("__name__"))).startswith(_UNCONCERNED):
            return True
        frame = frame.f_back if home.startswith("jax.") else None
    return False


class _Key:
    """Equal to the present number, until a cache hashes it in order to keep it. From then on it stays that number.

    JAX skips the comparison of an object with itself, so a new one takes its place then.
    """

    number: int | None = None

    def __hash__(self) -> int:
        if self.number is None:
            self.number = _NO_NUMBER if _is_unconcerned(sys._getframe(1)) else _WATCHER.number()
            jax_core.set_globally(_CONTEXT, _Key())
        return self.number

    def __eq__(self, other: object) -> bool:
        theirs = other.number if isinstance(other, _Key) else other
        if self.number is not None and theirs is not None:
            return self.number == theirs
        return _is_unconcerned(sys._getframe(1)) or _WATCHER.number() == (
            theirs if self.number is None else self.number
        )


def _report(module: Module) -> None:
    if (key := id(namespaces.shared_namespace(module))) in _WATCHER.modules:
        _WATCHER.dirty.add(key)


def is_reporting(x: Any) -> bool:
    """Whether `x` is a method that the watcher has put on a class, which it does while that class is traced."""
    return type(x) is types.FunctionType and x.__globals__ is globals()


def _reporting(cls: Any, name: str) -> Callable[..., Any]:
    own = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def method(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        result = own(module, *args, **kwargs) if own else getattr(super(cls, module), name)(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            _report(module)
        return result

    return method
