"""Function modes, dispatch modes and the other state that a thread runs torch in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flaxbridge.base import versions
from flaxbridge.base.compat import torch_compiler

versions.require("torch")

_C: Any = torch._C
_Key = _C.DispatchKey
no_subclass_functions: Any = _C.DisableTorchFunctionSubclass
no_torch_functions: Any = _C.DisableTorchFunction
no_dispatch_modes: Any = _disable_current_modes
_DEFAULT_DEVICE = "torch.utils._device"
_LAZY_VALUE_KEYS = _C.DispatchKeySet(_Key.Conjugate).add(_Key.Negative).add(_Key.ZeroTensor)


def lazy_values_resolved() -> Any:
    """Inside `__torch_dispatch__` torch stops resolving lazily conjugated, negated and zero tensors."""
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VALUE_KEYS
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Runs torch as if no mode, autocast or default device were active."""
    with no_torch_functions(), lazy_values_resolved(), _C._DisableAutocast():
        if _C._len_torch_dispatch_stack():
            with _disable_current_modes():
                yield
        else:
            yield


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Torch's wrapper that hides the handler from Dynamo would import Dynamo and slow every operator.
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__torch_dispatch__ = torch_compiler.hidden_from_dynamo(cls.__torch_dispatch__)  # type: ignore[method-assign]


@contextlib.contextmanager
def dispatch_mode_on(mode: DispatchMode) -> Iterator[None]:
    """Has `mode` on this thread's stack once. Unlike `with mode:`, it sets no process-wide flag."""
    if any(x is mode for x in _dispatch_modes()):
        yield
        return
    _under_users_modes(_C._push_on_torch_dispatch_stack, mode)
    try:
        yield
    finally:
        _under_users_modes(_C._pop_torch_dispatch_stack, None)


def _under_users_modes(change: Callable[[Any], Any], argument: Any) -> None:
    """Ours hands no operator on, so the user's own modes must get each one first."""
    lifted = []
    while (count := _C._len_torch_dispatch_stack()) and is_users(_C._get_dispatch_stack_at(count - 1)):
        lifted.append(_C._pop_torch_dispatch_stack(None))
    change(argument)
    for mode in reversed(lifted):
        _C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def function_mode_on(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Has `mode` on this thread's stack once, and torch functions overridable."""
    with _C._EnableTorchFunction():
        if any(_C._get_function_stack_at(i) is mode for i in range(_C._len_torch_function_stack())):
            yield
        else:
            with mode:
                yield


@contextlib.contextmanager
def modes_removed(*modes: Any) -> Iterator[None]:
    """Takes these function and dispatch modes off this thread's stacks, wherever they stand."""

    def replace(functions: list[Any], dispatches: list[Any]) -> None:
        for _ in range(_C._len_torch_function_stack()):
            _C._pop_torch_function_stack()
        for _ in range(_C._len_torch_dispatch_stack()):
            _C._pop_torch_dispatch_stack(None)
        for mode in functions:
            _C._push_on_torch_function_stack(mode)
        for mode in dispatches:
            _C._push_on_torch_dispatch_stack(mode)

    stacks = function_modes(), _dispatch_modes()
    replace(*([mode for mode in stack if mode not in modes] for stack in stacks))
    try:
        yield
    finally:
        replace(*stacks)


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def _dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def is_users(mode: Any) -> bool:
    return not type(mode).__module__.startswith(("flaxbridge.", "torch."))


def other_modes() -> list[Any]:
    """The modes on this thread that may watch or change any operator: all but ours and the default device's."""
    if not (_C._len_torch_function_stack() or _C._len_torch_dispatch_stack()):
        return []
    modes = *function_modes(), *_dispatch_modes()
    return [x for x in modes if not type(x).__module__.startswith(("flaxbridge.", _DEFAULT_DEVICE))]


def default_device() -> torch.device | None:
    """The device of `with torch.device(...)` or `torch.set_default_device`, if one is set."""
    modes = function_modes() if _C._len_torch_function_stack() else ()
    return next((x.device for x in reversed(modes) if type(x).__module__ == _DEFAULT_DEVICE), None)


def is_dispatch_mode(x: Any) -> bool:
    return isinstance(x, TorchDispatchMode)


def has_own_dispatch(cls: type) -> bool:
    """Whether a subclass of `torch.Tensor` gives operators a meaning of its own."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def has_own_functions(cls: type) -> bool:
    """Whether torch's functions ask this class for their results. `nn.Parameter` has that switched off."""
    return cls is not torch.Tensor and cls.__torch_function__ is not _C._disabled_torch_function_impl  # type: ignore[attr-defined]
