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
from flaxbridge.program import trace
from flaxbridge.tensor.context import context

# With fewer weights, a compiled call costs more than it saves. The main parts of a small model get one all the same.
MIN_WEIGHTS, _MAIN_PART = 2**16, 3


class _Thread(threading.local):
    active: tuple[Children, bool] | None = None
    """With the grad mode of its call."""


_thread = _Thread()


class _Call:
    """Stands where torch looks for what to call in place of a module's hooks and `forward`."""

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None or _thread.active is None or context.tracing():
            return None
        children, grad = _thread.active
        # A checkpoint runs its code again after the call, and must meet the same operators then.
        if grad != torch.is_grad_enabled() or torch_autograd.has_saved_tensor_hooks():
            return None
        return children.call_of(module)


_PATCH = patching.Shared(
    lambda undo: undo.enter_context(patching.replaced(torch.nn.Module, torch_modules.COMPILED_CALL, _Call()))
)


class Children:
    def __init__(
        self, parent: torch.nn.Module | None, compile: Callable[..., Any], total: int | None
    ) -> None:
        """`compile(module, total=...)` gives a child's `CompiledMethods`. The whole model has `total` weights."""
        self._parent, self._compile, self._total = parent, compile, total
        self._calls: dict[int, tuple[torch.nn.Module, Any]] = {}
        self._others: dict[int, tuple[weakref.ref[torch.nn.Module], int]] = {}
        """The modules that are no part of the parent, with the turn in which they were first called."""
        self._turn = 0

    def compiled(self) -> contextlib.AbstractContextManager[None]:
        self._turn += 1
        # Watching slows every module's call, so with no child to compile it only looks now and then for a new one.
        if (
            id(self._parent) in self._calls
            and self._turn % 256
            and not any(x for _, x in self._calls.values())
        ):
            return using(None)
        return using((self, torch.is_grad_enabled()))

    def _meet(self, module: torch.nn.Module) -> None:
        first, turn = self._others.get(id(module), (None, 0))
        if first is None or first() is not module:
            own = {} if self._parent is None else {id(x): x for x in self._parent.modules()}
            self._others = {key: x for key, x in self._others.items() if x[0]() is not None}
            if id(module) not in own:  # It may have been made for this one call.
                self._others[id(module)] = weakref.ref(module), self._turn
                return
            total = self._total or _weights(self._parent)
            kept = {key: x for key, x in self._calls.items() if key in own or key in self._others}
            self._calls = kept | {
                key: kept.get(key) or (x, self._prepare(x, total)) for key, x in own.items()
            }
        elif turn < self._turn:  # With no model around it, a small one is no main part.
            self._calls[id(module)] = (
                module,
                self._prepare(module, self._total or max(_weights(module), 8 * MIN_WEIGHTS)),
            )

    def _prepare(self, module: torch.nn.Module, total: int) -> Any:
        if (
            module is self._parent
            or hasattr(module, trace.COMPILED)
            or not any(True for _ in module.children())
        ):
            return None
        is_large = _weights(module) >= MIN_WEIGHTS or eighths(module, total) >= _MAIN_PART
        return self._compile(module, total=total) if is_large else None

    def call_of(self, module: torch.nn.Module) -> Any:
        if id(module) not in self._calls:
            self._meet(module)
        compiled = self._calls.get(id(module), (None, None))[1]
        return compiled and functools.partial(_run, compiled)


def _weights(module: Any) -> int:
    return sum(x.numel() for x in module.parameters() if not torch.nn.parameter.is_lazy(x))


def eighths(module: torch.nn.Module, total: int) -> int:
    """Its share of the model's weights."""
    return 8 * _weights(module) // max(total, 1)


def _run(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    with using(None):
        return compiled("__call__", *args, **kwargs)


@contextlib.contextmanager
def using(active: tuple[Children, bool] | None) -> Iterator[None]:
    outer, _thread.active = _thread.active, active
    try:
        with _PATCH if active else contextlib.nullcontext():
            yield
    finally:
        _thread.active = outer
