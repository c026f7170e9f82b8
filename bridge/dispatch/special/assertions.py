"""Finds in the caller's source that a condition does nothing but guard a `raise`, which nothing traced can catch."""

from __future__ import annotations

import ast
import builtins
import collections
import contextlib
import dis
import functools
import inspect
import linecache
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from flaxbridge.base.compat import torch_ops

Names = Mapping[str, Any]

# They hand on what the user's code raises, and their context managers suppress nothing.
_LIBRARIES = {"flaxbridge", "torch", "jax", "jaxlib", "flax", "optax"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_TESTS_TRUTH = "POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT"
_PURE = str, repr, format, len, int, float, bool, type, tuple, list, set, sorted, min, max, sum, abs, round


class Assertion(NamedTuple):
    raises_if: bool
    error: type[Exception]
    message: str


@functools.lru_cache(64)
def _parents(source: str) -> dict[Any, Any]:
    """Each node of the source with its parent, outer ones first."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Generated code may name any file.
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _parents_in(filename: str, names: dict[str, Any]) -> dict[Any, Any]:
    return _parents("".join(linecache.getlines(filename, names)))


def _node_at(parents: dict[Any, Any], place: Any) -> Any:
    """The innermost expression or statement around an instruction's position."""
    if place is None or None in place:
        return None
    start, end = (place.lineno, place.col_offset), (place.end_lineno, place.end_col_offset)
    nodes = (x for x in reversed(parents) if isinstance(x, ast.expr | ast.stmt))
    return next(
        (x for x in nodes if (x.lineno, x.col_offset) <= start and end <= (x.end_lineno, x.end_col_offset)),
        None,
    )


def _steps_until(frame: FrameType) -> list[dis.Instruction]:
    steps = dis.get_instructions(frame.f_code)
    return [x for x in steps if x.offset <= frame.f_lasti and x.opname != "EXTENDED_ARG"]


def _names(frame: FrameType) -> Names:
    unbound = dict.fromkeys(frame.f_code.co_varnames)
    return collections.ChainMap(dict(frame.f_locals), unbound, frame.f_globals, vars(builtins))


def _value(node: Any, names: Names) -> Any:
    """Of a constant or a dotted name, found without running any code. Otherwise None."""
    if isinstance(node, ast.Attribute):
        owner = _value(node.value, names)
        return None if owner is None else inspect.getattr_static(owner, node.attr, None)
    return (
        names.get(node.id)
        if isinstance(node, ast.Name)
        else node.value
        if type(node) is ast.Constant
        else None
    )


def find(frame: FrameType, method: str) -> Assertion | None:
    """What follows from the bool that `frame` is getting from a tensor's `method`, if one value only raises."""
    parents, names, steps = (
        _parents_in(frame.f_code.co_filename, frame.f_globals),
        _names(frame),
        _steps_until(frame),
    )
    implicit = method == "__bool__" and steps[-1].opname.startswith(_TESTS_TRUTH)
    # A jump has the position of the whole statement in Python 3.11. The step before it made its operand.
    node = _node_at(parents, steps[-2 if implicit else -1].positions)
    if isinstance(node, ast.Assert) and (implicit or method != "__bool__"):
        node = _rewritten_operand(node, method)
    for value in _possible(node, names, method, implicit, steps[-1]):
        if (found := _consequence(node, value, parents, names, frame)) is not None:
            error, message = found
            return Assertion(value, error, message) if can_defer(error, frame) else None
    return None


def _rewritten_operand(statement: ast.Assert, method: str) -> Any:
    """Pytest's asserts have one position throughout. Any operand will do, if all must have the same truth."""

    def operands(node: ast.expr, wanted: bool) -> Iterator[tuple[ast.expr, bool | None]]:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            yield from operands(node.operand, not wanted)
        elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And if wanted else ast.Or):
            for value in node.values:
                yield from operands(value, wanted)
        else:
            yield node, None if any(isinstance(x, ast.BoolOp | ast.Not) for x in ast.walk(node)) else wanted

    found = dict(operands(statement.test, True))
    calls = [x for x in ast.walk(statement.test) if _method_of(x) == method]
    agree = set(found.values()) in ({True}, {False}) and all(x in found for x in calls)
    return next(iter(calls or found)) if agree else None


def _method_of(node: Any) -> str | None:
    return getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


def _possible(
    node: Any, names: Names, method: str, implicit: bool, step: dis.Instruction
) -> tuple[bool, ...]:
    """The answers of the tensor that are the truth of `node` too."""
    if isinstance(node, ast.Compare) and (implicit or (method, step.opname) == ("__bool__", "COMPARE_OP")):
        # From Python 3.13 on a comparison tests its own result. One of two containers tests their items.
        sides = [node.left, *node.comparators]
        if not implicit and not ("bool" in step.argrepr and any(_is_no_container(x, names) for x in sides)):
            return ()
        return (False, True) if len(node.ops) == 1 else (False,)
    if implicit:
        return (False, True) if isinstance(node, ast.expr) and not isinstance(node, ast.BoolOp) else ()
    if not isinstance(node, ast.Call) or "CALL" not in step.opname:
        return ()
    callee = _value(node.func, names)
    if method != "__bool__":
        return (False, True) if _method_of(node) == method else ()
    if (callee is any or callee is all) and isinstance(
        node.args[0], ast.GeneratorExp | ast.ListComp | ast.List
    ):
        return (callee is any,)
    name = (callee.__module__, callee.__name__) if inspect.isfunction(callee) else None
    return (False, True) if callee is bool or name == torch_ops.TRUTH_OF_VALIDATION else ()


def _is_no_container(node: ast.expr, names: Names) -> bool:
    while isinstance(node, ast.UnaryOp):
        node = node.operand
    reduced = _method_of(node) in ("max", "min", "sum", "mean", "norm", "abs")
    return reduced or isinstance(_value(node, names), int | float | torch.Tensor)


def _consequence(
    node: Any, value: bool, parents: dict[Any, Any], names: Names, frame: FrameType
) -> tuple[Any, str] | None:
    """The error and the message that are raised, with no other effect, once `node` is found to be `value`."""
    parent = parents[node]
    if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
        return _consequence(parent, not value, parents, names, frame)
    if isinstance(parent, ast.BoolOp):
        decides = value == isinstance(parent.op, ast.Or) or node is parent.values[-1]
        return _consequence(parent, value, parents, names, frame) if decides else None
    if isinstance(parent, ast.Call):
        return None if value or not isinstance(node, ast.Call) else _failed_check(parent, node, names)
    if isinstance(parent, ast.Assert) and node is parent.test and not value:
        return _raised_by([parent], names, frame)
    if not isinstance(parent, ast.If):
        return None
    block = next(x for _, x in ast.iter_fields(parents[parent]) if isinstance(x, list) and parent in x)
    branch = parent.body if value else parent.orelse or block[block.index(parent) + 1 :]
    end = next((i for i, x in enumerate(branch) if isinstance(x, ast.Raise)), None)
    return None if end is None else _raised_by(branch[: end + 1], names, frame)


def _raised_by(branch: list[Any], names: Names, frame: FrameType) -> tuple[Any, str] | None:
    *before, last = branch
    targets = [target for x in before for target in getattr(x, "targets", [None])]
    if not all(isinstance(x, ast.Name) and x.id in frame.f_code.co_varnames for x in targets):
        return None
    names = collections.ChainMap({x.id: None for x in targets}, names)  # type: ignore[arg-type,union-attr]
    given: list[Any]
    if isinstance(last, ast.Assert):
        error, given = AssertionError, [last.msg] if last.msg else []
    elif isinstance(last.exc, ast.Call):
        error, given = _value(last.exc.func, names), [*last.exc.args, *last.exc.keywords]
    else:
        error, given = _value(last.exc, names), []
    # The file may have changed since it was imported.
    raises = (x.positions for x in dis.get_instructions(frame.f_code) if x.opname == "RAISE_VARARGS")
    if not any(x and last.lineno <= (x.lineno or 0) <= last.end_lineno for x in raises):  # type: ignore[operator]
        return None
    if any(_has_effect(node, names) for x in (*before, *given) for node in ast.walk(x)):
        return None
    message = _value(given[0], names) if len(given) == 1 else None
    return error, message if isinstance(message, str) else "\n".join(map(ast.unparse, branch))


def _failed_check(call: ast.Call, condition: ast.Call, names: Names) -> tuple[Any, str] | None:
    """Of `torch._check(condition, message)` and its kin."""
    callee, given = _value(call.func, names), [*call.args, *(x.value for x in call.keywords)]
    if not inspect.isfunction(callee) or callee not in torch_ops.CHECKS:
        return None
    error = torch_ops.CHECKS[callee] or _value(given.pop(0), names)
    if given[0] is not condition:
        return None
    # The message is a function, which may read values. So only its literal text is shown.
    message = _value(given[-1], names)
    if isinstance(given[-1], ast.Lambda):
        text = _value(given[-1].body, names)
        return error, text if isinstance(text, str) else ast.unparse(given[-1].body)
    texts = [x for x in message.__code__.co_consts if type(x) is str] if type(message) is FunctionType else []
    return error, "...".join(texts) or "Expected cond to be True, but got False."


def _has_effect(node: ast.AST, names: Names) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
    if not isinstance(node.func, ast.Attribute):
        return not any(_value(node.func, names) is pure for pure in _PURE)
    name, owner = node.func.attr, _value(node.func.value, names)
    if name.endswith("_") or name.startswith(("backward", "register", "retain")):
        return True
    if not (owner is None or owner is torch or isinstance(owner, torch.Tensor | str)):
        return True
    return not (hasattr(torch.Tensor, name) or hasattr(str, name))


def can_defer(error: Any, frame: FrameType | None) -> bool:
    """Whether the program may raise `error` in place of `frame`: no code between it and the trace can catch it."""
    if not (isinstance(error, type) and issubclass(error, Exception)):
        return False
    # Python itself catches the first two, and a constructor of the user's may want more than a message.
    if issubclass(error, AttributeError | StopIteration) or inspect.isfunction(error.__init__):
        return False
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    while frames and _package(frames[-1].f_globals.get("__name__")) != "jax":
        frames.pop()
    return not any(_may_catch(x, error) for x in frames)


def is_handled(error: type[Exception]) -> bool:
    """Whether traced code is in a `try` whose `except` names `error`, and goes on without raising."""
    for frame, _ in traceback.walk_stack(None):
        if (package := _package(frame.f_globals.get("__name__"))) == "jax":
            break
        if frame.f_code.co_exceptiontable and package not in _LIBRARIES:
            parents, names = _parents_in(frame.f_code.co_filename, frame.f_globals), _names(frame)
            node = _node_at(parents, _steps_until(frame)[-1].positions)
            while node in parents and not isinstance(node, _FUNCTIONS):
                node, inner = parents[node], node
                handlers = node.handlers if isinstance(node, ast.Try) and inner in node.body else ()
                for handler in [x for x in handlers if _may_match(x.type, error, names)][:1]:
                    if not isinstance(handler.body[-1], ast.Raise):
                        return True
    return False


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _may_catch(frame: FrameType, error: type[Exception]) -> bool:
    if not frame.f_code.co_exceptiontable or _package(frame.f_globals.get("__name__")) in _LIBRARIES:
        return False
    parents, names = _parents_in(frame.f_code.co_filename, frame.f_globals), _names(frame)
    node = _node_at(parents, _steps_until(frame)[-1].positions)
    if node is None:
        return True
    while node in parents and not isinstance(node, _FUNCTIONS):
        node, inner = parents[node], node
        if isinstance(node, ast.Try | ast.TryStar):
            leaves = (x for statement in node.finalbody for x in ast.walk(statement))
            if any(isinstance(x, ast.Return | ast.Break | ast.Continue) for x in leaves):
                return True
            if inner in node.body and any(_may_match(x.type, error, names) for x in node.handlers):
                return True
        if isinstance(node, ast.With | ast.AsyncWith) and any(
            _may_suppress(x.context_expr, names) for x in node.items
        ):
            return True
    return False


def _may_match(kind: ast.expr | None, error: type[Exception], names: Names) -> bool:
    if isinstance(kind, ast.Tuple):
        return any(_may_match(x, error, names) for x in kind.elts)
    caught = _value(kind, names)
    return not isinstance(caught, type | tuple) or issubclass(error, caught)


def _may_suppress(manager: Any, names: Names, depth: int = 3) -> bool:
    """Of the expression that gives a context manager. The object itself is out of Python's reach."""
    if isinstance(manager, ast.IfExp):
        return any(_may_suppress(x, names, depth) for x in (manager.body, manager.orelse))
    called = isinstance(manager, ast.Call)
    maker = _value(manager.func, names) if called else type(_value(manager, names))
    if maker is contextlib.nullcontext or _package(getattr(maker, "__module__", None)) in _LIBRARIES:
        return False
    function = inspect.unwrap(getattr(maker, "__exit__", None) if isinstance(maker, type) else maker)  # type: ignore[arg-type]
    if not (depth and inspect.isfunction(function)):
        return True
    code = function.__code__
    definitions: Iterator[Any] = (
        x for x in _parents_in(code.co_filename, function.__globals__) if type(x) is ast.FunctionDef
    )
    found = [x for x in definitions if min(y.lineno for y in (x, *x.decorator_list)) == code.co_firstlineno]
    nodes = [x for definition in found for x in ast.walk(definition)]
    inner: list[Any] = [x.value for x in nodes if isinstance(x, ast.Return) and x.value is not None]
    if inspect.isgeneratorfunction(function):
        inner = [x for x in nodes if isinstance(x, ast.ExceptHandler)] + inner
        inner += [x.context_expr for x in nodes if isinstance(x, ast.withitem)]
    scope = function.__globals__ | dict.fromkeys(code.co_varnames + code.co_freevars)
    return not found or any(
        bool(x.value) if isinstance(x, ast.Constant) else _may_suppress(x, scope, depth - 1) for x in inner
    )
