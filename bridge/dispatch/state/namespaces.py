"""A thread's own view of modules: what it puts on them stays its own, and what it reads of them is noted.

A trace fills a module with tensors that only it can use. Other threads may be calling the same module, so those
tensors go into a private copy of the module's `__dict__`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from flaxbridge.base import patching
from flaxbridge.base.compat import torch_modules
from flaxbridge.tensor.tensor import is_traced

_ABSENT = object()
_get, _set, _delete = object.__getattribute__, Module.__setattr__, Module.__delattr__
_construct = Module.__init__
# Their code looks into `__dict__` only for what a module keeps for itself.
_BOOKKEEPERS = (Module.__module__, "flaxbridge.")
_unshareable = threading.RLock()


@dataclasses.dataclass
class Hidden:
    """An attribute that raises when it is read."""

    reason: str


@dataclasses.dataclass
class _View:
    own: dict[str, Any]
    shared: dict[str, Any]
    seen: dict[str, Any]
    """What `shared` held when `own` last took its values."""

    def follow(self, name: str) -> None:
        """Takes over an assignment by `object.__setattr__`, or by another thread if this one has made none."""
        value, seen = self.shared.get(name, _ABSENT), self.seen.get(name, _ABSENT)
        if value is not seen and (self.own.get(name, _ABSENT) is seen or is_traced(value)):
            self.seen[name] = value
            _put(self.own, name, value)


def _put(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value


class _Thread(threading.local):
    def __init__(self) -> None:
        self.views: dict[int, list[_View]] = {}
        self.readers: list[Callable[[Module, str, bool], None]] = []


_thread = _Thread()


def shared_namespace(module: Module) -> dict[str, Any]:
    return _get(module, "__dict__")


def _note(module: Module, name: str, assigns: bool = False) -> None:
    if name not in torch_modules.MODULE_INTERNALS and (readers := _thread.readers):
        _thread.readers = []  # They look at the module too.
        try:
            for reader in readers:
                reader(module, name, assigns)
        finally:
            _thread.readers = readers


def _getattribute(module: Module, name: str) -> Any:
    if name != "__class__" and (
        name != "__dict__" or not sys._getframe(1).f_globals.get("__name__", "").startswith(_BOOKKEEPERS)
    ):
        _note(module, name)
    if not (views := _thread.views.get(id(shared := shared_namespace(module)))):
        return _get(module, name)
    for view in views:
        view.follow(name)
    own = views[-1].own
    if name == "__dict__":
        return own
    if (value := own.get(name, _ABSENT)) is shared.get(name, _ABSENT):
        return _get(module, name)
    if value is _ABSENT:
        return _get(object.__new__(type(module)), name)  # The class may have it.
    if isinstance(value, Hidden):
        raise ValueError(value.reason)
    return value


def _is_private(module: Module, name: str) -> bool:
    """Whether a plain attribute of this name belongs in this thread's view."""
    _note(module, name, True)
    if id(shared_namespace(module)) not in _thread.views or inspect.isdatadescriptor(
        getattr(type(module), name, None)
    ):
        return False
    return not any(
        name in d for d in (*torch_modules.module_slots(module), torch_modules.child_slots(module))
    )


def _setattr(module: Module, name: str, value: Any) -> None:
    if _is_private(module, name) and not isinstance(value, torch.nn.Parameter | torch.nn.Buffer | Module):
        vars(module)[name] = value
    else:
        _set(module, name, value)


def _delattr(module: Module, name: str) -> None:
    if _is_private(module, name) and name in vars(module):
        del vars(module)[name]
    else:
        _delete(module, name)


def _init(module: Module, *args: Any, **kwargs: Any) -> None:
    _note(module, "__init__")
    _construct(module, *args, **kwargs)


def _patch(undo: contextlib.ExitStack) -> None:
    methods = {"__getattribute__": _getattribute, "__setattr__": _setattr, "__delattr__": _delattr}
    for name, method in (methods | {"__init__": _init}).items():
        undo.enter_context(patching.replaced(Module, name, method))


_PATCHES = patching.Shared(_patch)


def is_opaque(module: Module) -> bool:
    """Whether its attributes are out of reach: in TorchScript's C++ object, or behind a look-up of its own."""
    return isinstance(module, torch.jit.ScriptModule) or type(module).__getattribute__ not in (
        _get,
        _getattribute,
    )


@contextlib.contextmanager
def noting(reader: Callable[..., None], *, assignments: bool = False) -> Iterator[None]:
    """Calls `reader(module, name)` before this thread reads or assigns an attribute of any module.

    With `assignments`, a third argument says which of the two it does.
    """
    told = reader if assignments else lambda module, name, _: reader(module, name)
    outer, _thread.readers = _thread.readers, [*_thread.readers, told]
    try:
        with _PATCHES:
            yield
    finally:
        _thread.readers = outer


@contextlib.contextmanager
def private(modules: Iterable[Module]) -> Iterator[None]:
    """Other threads see this one's assignments to the modules only after the block. They wait for opaque ones."""
    views, outer, modules = {}, _thread.views, list(modules)
    with _PATCHES, _unshareable if any(map(is_opaque, modules)) else contextlib.nullcontext():
        for module in (module for module in modules if not is_opaque(module)):
            shared = vars(module)
            slots = {name: dict(shared[name]) for name in torch_modules.SLOT_NAMES}
            views[id(shared_namespace(module))] = _View(shared | slots, shared, dict(shared))
        _thread.views = outer | {key: [*outer.get(key, ()), view] for key, view in views.items()}
        try:
            yield
        finally:
            _thread.views = outer
            for view in views.values():
                for name in (view.own.keys() | view.seen.keys()) - set(torch_modules.SLOT_NAMES):
                    if (value := view.own.get(name, _ABSENT)) is not view.seen.get(name, _ABSENT):
                        _put(view.shared, name, value)


def catch_up(module: Module) -> None:
    """Makes `vars(module)` show what was assigned behind the view's back."""
    for view in _thread.views.get(id(shared_namespace(module)), ()):
        for name in list(view.shared):
            view.follow(name)
