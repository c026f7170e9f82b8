"""`explain`: what one call compiles to."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flaxbridge.base import errors
from flaxbridge.compilation.modes import compile
from flaxbridge.program import graph, trace
from flaxbridge.program.compiled import PythonCall
from flaxbridge.program.program import Program
from flaxbridge.tensor.context import context


class Break(NamedTuple):
    """A place where Python needed a tensor's value."""

    file: str
    line: int
    reason: str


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
        return "\n".join([*lines, f"recompiled: {f'because {self.recompiled}' if self.recompiled else 'no'}"])

    def _add(self, program: Program, inputs: list[Any], device: torch.device | None) -> None:
        jaxpr = program.staged.jaxpr
        self.programs, self.recompiled = self.programs + 1, program.reason or self.recompiled
        self.jaxprs.append(jaxpr)
        if (guard := program.guard) is not None:
            moving = (
                f"it reads and changes {min(guard.moving)}" if guard.moving and not guard.served else None
            )
            self.python = self.python or (
                (why := guard.side_effect or moving) and f"{why}, unless only to set up"
            )
        self.operators.update(x.params.get("name") or x.primitive.name for x in jaxpr.eqns)
        scopes = {str(x.source_info.name_stack) for x in graph.equations(jaxpr)}
        self.kernels = sorted({*self.kernels, *re.findall(r"kernel:(\w+)", " ".join(scopes))})
        with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
            passes = program.launch(program.operands(inputs, device), device).passes
        for saved in passes.saved_types if passes else ():
            self.saved.append(f"{saved.dtype}{list(saved.shape)}")
            self.saved_bytes += saved.size * saved.dtype.itemsize


class _Explained(BaseException):
    """Ends the call before its one program runs."""


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces one call, and reports its programs, breaks and kernels, and what it saves for the backward pass.

    It takes a compiled function or module, a `FlaxNNModule` or a training step. Anything else is compiled first.
    The program is not run, unless Python needs its results, as in mode "dynamo".

    Example:
        print(explain(fast, batch))
    """
    report, fn, breaks = Explanation(), fn_or_module, list[Break]()
    if not (hasattr(fn, trace.COMPILED) or hasattr(fn, "_torchdynamo_orig_callable")):
        fn = compile(fn)

    def observe(event: Any, *call: Any) -> None:
        if isinstance(event, PythonCall):
            report.python = event.reason
        elif isinstance(event, Program):
            report._add(event, *call)
        else:
            breaks.append(event)
        if not breaks:
            raise _Explained

    outer, context.observer = context.observer, observe
    try:
        with contextlib.suppress(_Explained):
            fn(*args, **kwargs)
    except errors.TracedValueError as error:
        breaks.append(errors.place_of(error))
    finally:
        context.observer = outer
    report.breaks = [Break(*found) for found in dict.fromkeys(breaks) if found]
    return report
