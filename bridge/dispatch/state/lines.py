"""Reports each line of the user's code as it is about to run, with the names that it uses."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, TypeVar

from flaxbridge.base.compat import jax_core, torch_compiler
from flaxbridge.dispatch.state import exact_types, outside

# Their state is their own business. Model libraries, such as transformers, are the user's code.
_LIBRARIES = {"flaxbridge", "torch", "functorch", "triton", "jax", "jaxlib", "flax", "optax", "chex", "absl"}
_LIBRARIES |= {"numpy", "scipy", "sympy", "mpmath", "ml_dtypes", "opt_einsum", "typing_extensions", "_pytest"}
_LIBRARIES |= {"torchgen", "_distutils_hack"}
_REFLECTIVE = {
    "vars",
    "__dict__",
    "globals",
    "attrgetter",
    "asdict",
    "astuple",
    "replace",
    "copy",
    "deepcopy",
}
_LOWERINGS = "flaxbridge.ops.", "flaxbridge.kernels."
# They call other packages, as JAX's persistent cache does to read files, and the user's own listeners.
_COMPILERS = {*jax_core.COMPILER_MODULES, torch_compiler.FRAME_CONVERTER, "triton.compiler.compiler"}
_BY_STRING = {"getattr", "hasattr", "setattr", "delattr"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_OPERAND = r"LOAD_(CONST|FAST|FAST_CHECK|DEREF|GLOBAL)( LOAD_ATTR)*"
_FORMATS_ATTRIBUTE = re.compile(r"\{\w*\.\w")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_METHOD = "LOAD_(ATTR|METHOD)"
_SPELLS_NAME = f"{_OPERAND} LOAD_CONST (LOAD_CONST )?(PRE)?CALL"
T = TypeVar("T")
Use = Literal["load", "item", "store", "append", "append to item", "store item", "increment"]


@dataclasses.dataclass(eq=False)
class Line:
    globals: set[str] = dataclasses.field(default_factory=set)
    names: set[str] = dataclasses.field(default_factory=set)
    """Attributes, variables of closures, and strings that may name an attribute."""
    uses: set[tuple[str, Use]] = dataclasses.field(default_factory=set)
    """An "item" has a key that the line spells out. The later kinds leave the code ignorant of the name's value."""
    imports: set[str] = dataclasses.field(default_factory=set)
    reflective: bool = False
    """It may use attributes that it does not spell out."""
    mutates: bool = False
    identified: set[tuple[str, bool]] = dataclasses.field(default_factory=set)
    """The names on either side of an `is` that has no constant, and whether each is an attribute."""
    identifies_a_result: bool = False
    """One side is a call's result or an item, which may be any object."""
    compares_class: bool = False
    """As `type(x) is torch.Tensor` does."""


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


def _starts(steps: list[dis.Instruction], pattern: str) -> bool:
    return bool(re.match(pattern, " ".join(step.opname for step in steps[:10])))


def _is_name(constant: Any) -> bool:
    return type(constant) is str and constant.isidentifier()


def _use_of(step: dis.Instruction, rest: list[dis.Instruction]) -> Use:
    if step.opname.startswith(("STORE", "DELETE")):
        return "store" if step.opname.startswith("STORE") else "load"
    if _starts(rest, _METHOD) and rest[0].argval in ("append", "extend"):
        return "append"
    if _starts(rest, f"{_OPERAND} BINARY_SUBSCR {_METHOD}"):
        after = rest[[x.opname for x in rest].index("BINARY_SUBSCR") + 1]
        if after.argval in ("append", "extend"):
            return "append to item"
    gets = _starts(rest, f"{_METHOD} LOAD_CONST ({_OPERAND} )?(PRE)?CALL") and rest[0].argval == "get"
    if (gets or _starts(rest, "LOAD_CONST BINARY_SUBSCR")) and _is_name(rest[gets].argval):
        return "item"
    return "store item" if _starts(rest, f"{_OPERAND} STORE_SUBSCR") else "load"


def _note_operands_of_is(line: Line, before: list[dis.Instruction]) -> None:
    left = next((i for i in reversed(range(len(before))) if before[i].opname != "LOAD_ATTR"), 0) - 1
    is_plain = left >= 0 and "LOAD_" in before[left + 1].opname  # Otherwise the left side ends farther back.
    ends = before[-1:] + before[left : left + 1] * is_plain
    if any(x.opname == "LOAD_CONST" for x in ends) or "type" in line.globals:
        return
    if is_computed := not (is_plain and "LOAD_" in ends[-1].opname):
        ends = [x for x in before if "LOAD_FAST" in x.opname]
    line.identifies_a_result |= is_computed
    line.identified |= {(x.argval, x.opname == "LOAD_ATTR") for x in ends if type(x.argval) is str}


def _analyse(steps: list[dis.Instruction]) -> Line:
    line, uses = Line(), list[tuple[str, Use]]()
    for i, step in enumerate(steps):
        name, kind = step.argval, step.opname.partition("_")[2]
        if step.opname == "IMPORT_NAME":
            line.imports |= {name, name.partition(".")[0]}
        elif kind in ("GLOBAL", "NAME", "ATTR", "METHOD", "SUPER_ATTR", "DEREF", "FROM"):
            (line.globals if kind in ("GLOBAL", "NAME") else line.names).add(name)
            uses.append((name, _use_of(step, steps[i + 1 :])))
            line.reflective |= name in _BY_STRING and not _starts(steps[i + 1 :], _SPELLS_NAME)
            if uses[-1][1] == "store" and steps[i - 1].argrepr in ("+=", "-=") and (name, "load") in uses:
                uses.pop()
                uses[uses.index((name, "load"))] = name, "increment"
        elif step.opname == "IS_OP":
            _note_operands_of_is(line, steps[:i])
        elif kind == "CONST" and _is_name(name):
            line.names.add(name)
            is_nested = _starts(steps[i + 1 :], "BINARY_SUBSCR") and _use_of(step, steps[i + 2 :]) == "item"
            uses.append((name, "item" if is_nested else "load"))
        elif kind == "CONST" and type(name) is str:
            line.reflective |= bool(_FORMATS_ATTRIBUTE.search(name))
    line.uses, operations = set(uses), {step.opname for step in steps}
    line.reflective |= bool((line.names | line.globals) & _REFLECTIVE or line.globals & {"eval", "exec"})
    line.reflective |= "MATCH_CLASS" in operations
    if (line.names | line.globals) & {"modules", "import_module", "__import__"}:
        line.imports |= {x.argval for x in steps if x.opname == "LOAD_CONST" and type(x.argval) is str}
    if line.globals & _BY_STRING - {"getattr", "hasattr"} or "__setattr__" in line.names:
        line.uses |= {(name, "store") for name in line.names}
    line.mutates = bool(line.names & _MUTATORS or operations & {"STORE_SUBSCR", "DELETE_SUBSCR"})
    line.compares_class = bool(
        ("type" in line.globals or "__class__" in line.names)
        and (line.names | line.globals) & {"Tensor", "Parameter"}
        and operations & {"IS_OP", "COMPARE_OP", "CONTAINS_OP"}
    )
    return line


@functools.lru_cache(4096)
def _lines_of(code: CodeType) -> dict[int | None, Line]:
    steps: dict[int | None, list[dis.Instruction]] = {}
    for step in dis.get_instructions(code):
        found = steps.setdefault(step.positions and step.positions.lineno, [])
        if step.opname.count("LOAD_FAST") == 2 or step.opname == "STORE_FAST_LOAD_FAST":  # From Python 3.13.
            names = step.argval[step.opname.startswith("STORE") :]
            found += [step._replace(opname="LOAD_FAST", argval=name) for name in names]
        elif step.opname not in ("EXTENDED_ARG", "SWAP"):
            found.append(step)
    return {number: _analyse(found) for number, found in steps.items()}


def all_lines(code: CodeType) -> Iterator[Line]:
    """Those of the functions inside it too."""
    yield from _lines_of(code).values()
    for inner in code.co_consts:
        yield from all_lines(inner) if isinstance(inner, CodeType) else ()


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
            listener.meets(act, caller)
    return None


def _on_line(frame: FrameType, event: str, arg: Any) -> Any:
    _thread.after_line.close()
    if event == "line" and (line := _lines_of(frame.f_code).get(frame.f_lineno)) is not None:
        for listener in _thread.listeners:
            listener.before_line(line, frame)
        if line.compares_class and _thread.listeners:
            exact_types.as_in_torch(frame, line.globals | line.names, _thread.after_line)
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
