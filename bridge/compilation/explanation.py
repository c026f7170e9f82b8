"""`explain`: what one call compiles to."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flaxbridge.base import errors, trees
from flaxbridge.base.errors import Break
from flaxbridge.compilation.modes import compile
from flaxbridge.dispatch import names, operators
from flaxbridge.program import graph, trace
from flaxbridge.program.breaks import NEEDS_VALUE
from flaxbridge.program.calls import PythonCall
from flaxbridge.program.detours import Forms
from flaxbridge.program.program import Program
from flaxbridge.tensor.context import context


@dataclasses.dataclass
class Explanation:
    """What `explain` returns. Print it for a summary."""

    programs: int = 0
    """How many programs the call runs, not counting their backward passes."""
    breaks: list[Break] = dataclasses.field(default_factory=list)
    kernels: list[str] = dataclasses.field(default_factory=list)
    """The kernels in use with their back ends, such as "flash_attention"."""
    operators: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    saved: list[str] = dataclasses.field(default_factory=list)
    """The dtype and shape of each array that is kept for the backward pass, besides weights and results."""
    saved_bytes: int = 0
    recompiled: str | None = None
    """Why the call's program was traced, if it was not the function's first."""
    python: str | None = None
    """Why the call's Python code runs again at the next call, if it does."""
    shapes: str | None = None
    """How many shapes have programs, and what a new one must do to get one."""
    jaxprs: list[Any] = dataclasses.field(default_factory=list, repr=False)

    def __str__(self) -> str:
        def counted(counts: collections.Counter[str]) -> str:
            return ", ".join(f"{n} x {name}" for name, n in counts.most_common()) or "none"

        lines = [f"programs: {self.programs}", f"breaks: {len(self.breaks)}"]
        lines += [f"  {file}:{line}: {reason}" for file, line, reason in self.breaks]
        lines += [f"kernels: {', '.join(self.kernels) or 'none'}", f"operators: {counted(self.operators)}"]
        lines += [
            f"saved for backward: {self.saved_bytes:,} bytes, {counted(collections.Counter(self.saved))}"
        ]
        lines += [
            f"runs its Python code: {f'at each call, because {self.python}' if self.python else 'once'}"
        ]
        lines += [f"shapes: {self.shapes}"] if self.shapes else []
        return "\n".join([*lines, f"recompiled: {f'because {self.recompiled}' if self.recompiled else 'no'}"])

    def _add(self, program: Program, inputs: list[Any], device: torch.device | None) -> None:
        jaxpr = program.staged.jaxpr
        self.programs, self.recompiled = self.programs + 1, program.reason or self.recompiled
        self.jaxprs.append(jaxpr)
        self.breaks += [assumption.place for assumption in program.assumptions]
        if (guard := program.guard) is not None:
            moving = (
                f"it reads and changes {min(guard.moving)}" if guard.moving and not guard.served else None
            )
            self.python = self.python or (
                (why := guard.side_effect or moving) and f"{why}, unless only to set up"
            )
        self.operators.update(names.operator_of(x)[0] for x in jaxpr.eqns)
        scopes = {str(x.source_info.name_stack) for x in graph.equations(jaxpr)}
        self.kernels = sorted({*self.kernels, *re.findall(r"kernel:(\w+)", " ".join(scopes))})
        passes = program.launch(inputs, device).passes
        for saved in passes.saved_types if passes else ():
            self.saved.append(f"{saved.dtype}{list(saved.shape)}")
            self.saved_bytes += saved.size * saved.dtype.itemsize


class _Explained(BaseException):
    """Ends the call before its one program runs."""


_READERS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "equal"}
_READERS |= {"allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


class _Breaks(TorchFunctionMode):
    """Finds the breaks of code that runs as Python. Its trace ended at the first."""

    def __init__(self, found: list[Break]) -> None:
        super().__init__()
        self.found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not context.tracing():
            indices = trees.flatten(args[1:], trees.is_tensor)[0] if name == "__getitem__" else ()
            is_masked = any(x.dtype == torch.bool for x in indices)
            if name in _READERS or is_masked or (func is torch.where and len(args) == 1 and not kwargs):
                self.found.append(errors.break_at(NEEDS_VALUE))
            elif (op := operators.only_in_torch(func)) is not None:
                self.found.append(errors.break_at(f"Only torch has {op}"))
        return func(*args, **(kwargs or {}))


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces one call, and reports its programs, breaks and kernels, and what it saves for the backward pass.

    It takes a compiled function or module, a `FlaxNNModule` or a training step. Anything else is compiled first.
    The call has no effect, unless it must run as Python to get past a break, as in mode "dynamo".

    Example:
        print(explain(fast, batch))
    """
    report, fn, goes_on = Explanation(), fn_or_module, False
    if not (hasattr(fn, trace.COMPILED) or hasattr(fn, "_torchdynamo_orig_callable")):
        fn = compile(fn)

    def observe(event: Any, *call: Any) -> Any:
        nonlocal goes_on
        if isinstance(event, Forms):
            report.shapes = report.shapes or str(event)
            return None
        if isinstance(event, Program):
            report._add(event, *call)
        elif isinstance(event, PythonCall):
            report.python = report.python or event.reason
            report.breaks += event.breaks
            goes_on |= bool(event.breaks)
        else:
            report.breaks += [Break(*event)] if event else []
            goes_on = True
        if not goes_on:
            raise _Explained
        return _Breaks(report.breaks) if isinstance(event, PythonCall) else None

    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    outer, context.observer = context.observer, observe
    try:
        with contextlib.suppress(_Explained), torch.random.fork_rng(gpus):
            fn(*args, **kwargs)
    except errors.TracedValueError as error:
        report.breaks.append(errors.break_at(NEEDS_VALUE, error))
    finally:
        context.observer = outer
    first = {place[:2]: place for place in reversed(report.breaks)}
    report.breaks = list(dict.fromkeys(first[place[:2]] for place in report.breaks))
    return report
