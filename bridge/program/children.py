"""Keeps the large modules that some code calls compiled, while that code runs as Python."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flaxbridge.base import patching
from flaxbridge.base.compat import torch_autograd, torch_modules
from flaxbridge.base.errors import Break
from flaxbridge.program import trace
from flaxbridge.tensor.context import context

# With fewer weights, a compiled call costs more than it saves. The main parts of a small model get one all the same.
MIN_WEIGHTS, _MAIN_PART = 2**16, 3 / 8


class _Thread(threading.local):
    active: tuple[Children, bool] | None = None
    """With the grad mode of its call."""
    inside: tuple[int, ...] = ()
    """The ids of the children that are running."""
    wary = False
    """The code around them runs as Python since its shapes are rare, so theirs may well be."""


_thread = _Thread()


@contextlib.contextmanager
def _setting(**values: Any) -> Iterator[None]:
    before = {name: getattr(_thread, name) for name in values}
    vars(_thread).update(values)
    try:
        with _PATCH if values["active"] else contextlib.nullcontext():
            yield
    finally:
        vars(_thread).update(before)


def none_compiled() -> contextlib.AbstractContextManager[None]:
    return _setting(active=None)


def is_wary() -> bool:
    return _thread.wary


class _Call:
    """Stands where torch looks for what to call in place of a module's hooks and `forward`."""

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None or _thread.active is None or id(module) in _thread.inside or context.tracing():
            return None
        children, grad = _thread.active
        # A checkpoint runs its code again after the call, and must meet the same operators then.
        if grad != torch.is_grad_enabled() or torch_autograd.has_saved_tensor_hooks():
            return None
        # Under `torch.func` a program gives zeros where torch gives no gradient.
        return None if torch_autograd.needs_transformable_function() else children.call_of(module)


_PATCH = patching.Shared(
    lambda undo: undo.enter_context(patching.replaced(torch.nn.Module, torch_modules.COMPILED_CALL, _Call()))
)


class Children:
    """All the modules below `parent`, and any others that outlast a call."""

    def __init__(self, parent: torch.nn.Module | None, compile: Callable[..., Any]) -> None:
        """`compile(module, children=..., share=...)` gives the `CompiledMethods` of a child."""
        self._parent, self._compile, self._turn = parent, compile, 0
        self.varying: set[Break] = set()
        """The breaks whose values keep changing. What the parent has found out, its children need not."""
        self._calls: dict[int, tuple[torch.nn.Module, Any]] = {}
        self._others: dict[int, tuple[weakref.ref[torch.nn.Module], int]] = {}
        """The modules that are no part of the parent, with the turn in which they were first called."""

    def compiled(self, *, wary: bool = False) -> contextlib.AbstractContextManager[None]:
        self._turn += not _thread.inside
        # Watching slows every module's call, so with no child to compile it only looks now and then for a new one.
        if (
            id(self._parent) in self._calls
            and self._turn % 256
            and not any(x for _, x in self._calls.values())
        ):
            return none_compiled()
        return _setting(active=(self, torch.is_grad_enabled()), wary=wary)

    def _meet(self, module: torch.nn.Module) -> None:
        first, turn = self._others.get(id(module), (None, 0))
        if first is None or first() is not module:
            own = {} if self._parent is None else {id(x): x for x in self._parent.modules()}
            self._others = {key: x for key, x in self._others.items() if x[0]() is not None}
            if id(module) not in own:  # It may have been made for this one call.
                self._others[id(module)] = weakref.ref(module), self._turn
                return
            total = _weights(self._parent)
            kept = {key: x for key, x in self._calls.items() if key in own or key in self._others}
            self._calls = kept | {
                key: kept.get(key) or (x, self._prepare(x, total)) for key, x in own.items()
            }
        elif turn < self._turn:
            self._calls[id(module)] = module, self._prepare(module, None)

    def _prepare(self, module: torch.nn.Module, total: int | None) -> Any:
        if (
            module is self._parent
            or hasattr(module, trace.COMPILED)
            or not any(True for _ in module.children())
        ):
            return None
        weights = _weights(module)
        share = weights / total if total else 0
        is_large = weights >= MIN_WEIGHTS or share >= _MAIN_PART
        return self._compile(module, children=self, share=share) if is_large else None

    def call_of(self, module: torch.nn.Module) -> Any:
        if id(module) not in self._calls:
            self._meet(module)
        methods = self._calls.get(id(module), (None, None))[1]
        if methods is None or methods.compiled.forms.is_hopeless(_thread.wary):
            return None
        return functools.partial(_run, methods)


def _weights(module: Any) -> int:
    return sum(x.numel() for x in module.parameters() if not torch.nn.parameter.is_lazy(x))


def _run(methods: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _setting(active=None, inside=(*_thread.inside, id(methods.module))):
        return methods("__call__", *args, **kwargs)
