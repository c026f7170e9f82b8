"""Reports each line of the user's code as it is about to run, with the names that it uses."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, TypeVar

from flaxbridge.base.compat import jax_core, torch_compiler
from flaxbridge.dispatch.state import bytecode, exact_types, outside

# Their state is their own business. Model libraries, such as transformers, are the user's code.
_LIBRARIES = {"flaxbridge", "torch", "functorch", "triton", "jax", "jaxlib", "flax", "optax", "chex", "absl"}
_LIBRARIES |= {"numpy", "scipy", "sympy", "mpmath", "ml_dtypes", "opt_einsum", "typing_extensions", "_pytest"}
_LIBRARIES |= {"torchgen", "_distutils_hack"}
_LOWERINGS = "flaxbridge.ops.", "flaxbridge.kernels."
# They call other packages, as JAX's persistent cache does to read files, and the user's own listeners.
_COMPILERS = {*jax_core.COMPILER_MODULES, torch_compiler.FRAME_CONVERTER, "triton.compiler.compiler"}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
T = TypeVar("T")


@functools.cache
def is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES or package.startswith("namedtuple_")
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith((sysconfig.get_path("stdlib"), sys.base_exec_prefix))


def is_installed(owner: Any) -> bool:
    """Whether it is a library's own function, class or dict of globals."""
    if type(owner) is FunctionType:
        owner = owner.__globals__
    if isinstance(owner, type):
        owner = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    elif type(owner) is not dict:
        return False
    return is_library(owner.get("__name__")) or bool(_INSTALLED.search(str(owner.get("__file__"))))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Any] = []
        self.after_line = contextlib.ExitStack()


_thread = _Thread()
_quiet: set[Any] = set()


def listeners() -> list[Any]:
    """Those of this thread, outermost first."""
    return _thread.listeners


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and not is_library(frame.f_globals.get("__name__"))


def is_users_call(depth: int = 5) -> bool:
    """For a handler of `run_function`. Behind that stand `__torch_function__`, its wrapper, and the caller."""
    return _is_users(sys._getframe(depth))


def _on_call(frame: FrameType, event: str, arg: Any) -> Any:
    if (module := frame.f_globals.get("__name__")) in _quiet:  # Nearly every call of a trace ends here.
        return None
    if frame.f_code.co_name == "<module>" or module in _COMPILERS:
        return _paused(frame)
    if not is_library(module):
        if torch_compiler.compile_is_watching():  # The code is Dynamo's, made for `torch.cond` in an export.
            return None
        origin = str(frame.f_back and frame.f_back.f_globals.get("__name__"))
        return _paused(frame) if origin.startswith(_LOWERINGS) else _on_line
    if str(module) not in outside.MODULES:
        _quiet.add(module)
    elif (act := outside.act_of(frame)) and _is_users(caller := outside.caller_of(frame)):
        for listener in _thread.listeners:
            listener.meets(outside.as_called(act, caller), caller)
    return None


def _on_line(frame: FrameType, event: str, arg: Any) -> Any:
    _thread.after_line.close()
    if event == "line" and (line := bytecode.lines_of(frame.f_code).get(frame.f_lineno)) is not None:
        for listener in _thread.listeners:
            listener.before_line(line, frame)
        if line.compares_class and _thread.listeners:
            exact_types.as_in_torch(frame, line, _thread.after_line)
    return _on_line


def _paused(frame: FrameType) -> Any:
    """What an import or a compiler does is no part of the call, nor what a lowering does, which JAX caches."""
    paused, _thread.listeners, frame.f_trace_lines = _thread.listeners, [], False

    def resume(frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            _thread.listeners = paused
        return resume

    return resume


@contextlib.contextmanager
def reported_to(listener: Any) -> Iterator[None]:
    """A debugger's or a coverage tool's trace function rests meanwhile. `breakpoint()` works."""
    outer, tracer = _thread.listeners, sys.gettrace()
    _thread.listeners = [*outer, listener]
    sys.settrace(_on_call)
    try:
        yield
    finally:
        replaced = sys.gettrace() is not _on_call
        sys.settrace(tracer)
        _thread.after_line.close()
        _thread.listeners = outer
        if replaced:
            listener.act = listener.act or outside.Act("is being debugged", "traced")


def unwatched(fn: Callable[..., T]) -> Callable[..., T]:
    """For code that runs none of the user's. Under a trace function, Python takes twice as long."""

    @functools.wraps(fn)
    def call(*args: Any) -> T:
        if not _thread.listeners or sys.gettrace() is not _on_call:
            return fn(*args)
        sys.settrace(None)
        try:
            return fn(*args)
        finally:
            sys.settrace(_on_call)

    return call
