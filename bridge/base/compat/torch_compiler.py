"""Dynamo, symbolic sizes and exported programs."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flaxbridge.base import patching

_C: Any = torch._C


def hidden_from_dynamo(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing Dynamo in a program that never uses it."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or compile_is_watching():
            return torch.compiler.disable(fn)(*args, **kwargs)
        return fn(*args, **kwargs)

    return call


def dynamo_captures_rnns() -> Any:
    """A context in which an RNN stays in Dynamo's graph. By default it is a break, and runs in torch."""
    return torch._dynamo.config.patch(allow_rnn=True)


def _force_eager(undo: contextlib.ExitStack) -> None:
    if "torch._dynamo" in sys.modules:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        return
    # Setting the stance would import Dynamo, so it waits for the first `torch.compile`.
    compile, waiting = torch.compile, [True]

    @functools.wraps(compile)
    def first(*args: Any, **kwargs: Any) -> Any:
        if waiting and waiting.pop():
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        return compile(*args, **kwargs)

    undo.callback(waiting.clear)
    undo.enter_context(patching.replaced(torch, "compile", first))


_FORCED_EAGER = patching.Shared(_force_eager)


def compile_ignored() -> Any:
    """A context in which code under `torch.compile` runs as plain Python."""
    return contextlib.nullcontext() if compile_is_watching() else _FORCED_EAGER


def said_to_be_compiling() -> contextlib.AbstractContextManager[None]:
    """A block in which `torch.compiler.is_compiling()` is true, so that libraries read no tensor's value."""
    return patching.replaced(torch.compiler, "_is_compiling_flag", True)


def noting_custom_functions(note: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """A block in which Dynamo calls `note` when it traces an `autograd.Function`."""
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    def call_apply(*args: Any, original: Any = AutogradFunctionVariable.call_apply, **kwargs: Any) -> Any:
        note()
        return original(*args, **kwargs)

    return patching.replaced(AutogradFunctionVariable, "call_apply", call_apply)


FRAME_CONVERTER = "torch._dynamo.convert_frame"
# True while torch.compile looks at every Python frame that starts.
compile_is_watching: Any = _C._dynamo.eval_frame.get_eval_frame_callback


class SymbolTable:
    """Torch's `ShapeEnv`: symbols with example values and ranges, and the guards that code put on them."""

    def __init__(self) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env: Any = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(
            shape_env=self.env, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )

    def new(self, example: int, low: int, high: int | None) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"size_{len(self.env.var_to_range)}")
        symbol = self.env.create_symbol(example, source, DimDynamic.DYNAMIC)
        self.env._constrain_range(symbol, low, sys.maxsize - 1 if high is None else high)
        return symbol

    def size(self, expression: Any) -> Any:
        return self.env.create_symintnode(expression, hint=None)

    def assume(self, condition: Any) -> None:
        self.env.evaluate_expr(condition)

    def guards(self, start: int) -> list[Any]:
        return [guard.expr for guard in self.env.guards[start:]]

    def is_fixed(self, symbol: Any) -> bool:
        return bool(self.env.replace(symbol).is_number)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Meta kernels take symbolic sizes only from fake tensors."""
        with self.mode, symbolic_kernels(), self.env.suppress_guards():
            yield


def symbolic_kernels() -> Any:
    """A context in which torch prefers its Python kernels, since many in C++ would fix a symbolic size."""
    return _C._EnablePythonDispatcher()


def expression_of(number: Any) -> Any:
    """The SymPy expression of a `SymInt`, `SymFloat` or `SymBool`."""
    return number.node.expr


def example_of(size: Any) -> int | None:
    return size.node.hint


def guards_around(size: Any) -> list[Any]:
    """All that the trace which made this `SymInt` assumed of its symbols."""
    env = size.node.shape_env
    return [env.replace(guard.expr) for guard in env.guards]


def unflatten_inputs(program: Any, leaves: list[Any]) -> Any:
    """The `(args, kwargs)` of an exported program, from one value for each of its inputs."""
    return program.call_spec.in_spec.unflatten(leaves)


def break_after(graph: Any) -> tuple[str, int, str] | None:
    """The file, the line and the reason of the break that ended one of Dynamo's graphs."""
    cause = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break or not cause.user_stack:
        return None
    return cause.user_stack[-1].filename, cause.user_stack[-1].lineno, cause.reason.strip().partition("\n")[0]


def code_names(name: str) -> bool:
    """In a back end: whether the code that Dynamo went through names such a global or attribute anywhere."""
    tracing = torch._guards.TracingContext.try_get()
    return tracing is not None and any(name in code.co_names for code in tracing.traced_code)


def graph_number() -> tuple[Any, int]:
    """In a back end: the number of the code that Dynamo has captured, and how often it had done so before."""
    found = torch._guards.CompileContext.current_compile_id()
    return getattr(found, "frame_id", None), getattr(found, "frame_compile_id", None) or 0


def guard_empty_hooks() -> None:
    """In a back end: has Dynamo notice a module's first hook, which by default it would never run."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    if (tracing := torch._guards.TracingContext.try_get()) is not None:
        for guard in list(tracing.guards_context.dynamo_guards):
            if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
                install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
