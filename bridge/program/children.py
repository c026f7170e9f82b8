"""Keeps the large children of a module compiled while its own code runs as Python."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flaxbridge.base import errors, patching
from flaxbridge.base.compat import torch_autograd, torch_modules
from flaxbridge.program import trace
from flaxbridge.tensor.context import context

# With fewer weights, a compiled call costs more than it saves.
MIN_WEIGHTS = 2**16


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
    def __init__(self, parent: torch.nn.Module, compile: Callable[[torch.nn.Module], Any]) -> None:
        self._parent, self._compile = parent, compile
        self._calls: dict[int, tuple[torch.nn.Module, Any]] = {}

    @contextlib.contextmanager
    def compiled(self) -> Iterator[None]:
        known = self._calls
        self._calls = {id(x): known.get(id(x)) or (x, self._prepare(x)) for x in self._parent.modules()}
        with _PATCH, _using((self, torch.is_grad_enabled())):
            yield

    def _prepare(self, module: torch.nn.Module) -> Any:
        if (
            module is self._parent
            or hasattr(module, trace.COMPILED)
            or not any(True for _ in module.children())
        ):
            return None
        return self._compile(module) if sum(x.numel() for x in module.parameters()) >= MIN_WEIGHTS else None

    def call_of(self, module: torch.nn.Module) -> Any:
        compiled = self._calls.get(id(module), (None, None))[1]
        return compiled and functools.partial(self._run, module, compiled)

    def _run(self, module: torch.nn.Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with _using(None):
                return compiled("__call__", *args, **kwargs)
        except errors.TracedValueError:  # The trace has left no mark, and Python may read any value.
            self._calls[id(module)] = module, None
        return module(*args, **kwargs)


@contextlib.contextmanager
def _using(active: tuple[Children, bool] | None) -> Iterator[None]:
    outer, _thread.active = _thread.active, active
    try:
        yield
    finally:
        _thread.active = outer
