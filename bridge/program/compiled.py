"""Compiles a torch function so that calling it still behaves like torch: gradients, writes, randomness."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import jax_core, torch_autograd, torch_compiler, torch_modes
from flaxbridge.base.errors import Break
from flaxbridge.dispatch import torch_kernels
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.state import jit_cache, refusal
from flaxbridge.program import breaks, cache, detours, graph, reuse, trace
from flaxbridge.program.calls import Call, PythonCall
from flaxbridge.program.capture import Input, Request, Traced, as_tensor
from flaxbridge.program.children import Children, is_wary
from flaxbridge.program.guards import Guard
from flaxbridge.program.launch import InPlace
from flaxbridge.program.program import Program
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor

__all__ = ["Compiled", "Input", "take_apart"]


class Compiled:
    """`fn` as one JAX program for each kind of call. Tensors are traced; all other arguments are static."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        jit_options: dict[str, Any] | None = None,
        donated: Callable[[Any, Any], Any] | None = None,
        transform: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
        guard: Callable[[], Guard] = Guard,
        name_arguments: Callable[[Any, Any], dict[str, Any]] | None = None,
        keeps_arrays: bool = False,
        in_place: InPlace = "saved",
        only_traced: bool = False,
        fullgraph: bool = False,
        children: Children | None = None,
        share: float | None = None,
    ) -> None:
        """Arrays among the arguments and results become tensors, unless `keeps_arrays`.

        `guard` makes a guard that knows the module whose method `fn` calls. A call that needs its Python code
        runs that as it is, or with `keeps_arrays`, `only_traced` or `fullgraph`, traces it again.
        `share` is for `Forms`.
        """
        self.fn, self.keeps_arrays, self.fullgraph = fn, keeps_arrays, fullgraph
        self.only_traced = only_traced or keeps_arrays or fullgraph
        self.name_arguments = name_arguments or functools.partial(cache.by_name, fn)
        self.jit_options = jit_options or {}
        self.donated = donated
        self.transform = transform
        self.guard, self.in_place, self.children, self.is_child = guard, in_place, children, share is not None
        self._cache, self.forms = cache.Cache(), detours.Forms(share)
        self._varying = children.varying if children else set[Break]()
        self._executables = reuse.Executables(differentiable=fullgraph)
        self._histories: dict[Hashable, detours.History] = {}

    @torch_compiler.hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.transform is None and jax_core.current_trace() is not None:
            with (
                context.environment,
                jit_cache.watching() if context.scope is None else contextlib.nullcontext(),
            ):
                run = functools.partial(self.fn, *args, **kwargs)
                return refusal.without_effects(run, self.fn, arguments=(args, kwargs))
        missed: list[Program] = []
        while True:
            try:
                return self.prepare(args, kwargs, missed).run(args, kwargs)
            except breaks.Miss as miss:
                missed.append(miss.program)

    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], missed: Sequence[Program] = ()
    ) -> Call | PythonCall:
        """Finds the program for these arguments, or traces it. This call has tried those that have `missed`."""
        nested = jax_core.current_trace() is not None
        inputs, spec, pattern = take_apart((args, kwargs), self.keeps_arrays)
        stops = not (nested or self.only_traced)
        with torch_modes.no_torch_functions():
            if stops and (reason := trace.needs_operators(inputs)):
                return self._in_python(reason, inputs)
            try:
                device = trace.device_for(inputs)
            except trace.SeveralDevices:
                if not stops:
                    raise
                return self._in_python("its tensors are on several devices", inputs)
            key: Any = cache.key_for((spec, pattern), inputs, device, is_torch_code=True)
            # A program made inside another trace may hold that trace's values.
            program: Any = None if nested else self._cache.find(key, missed)
        if missed and breaks.may_assume():
            guesses = [x for x in self._cache.under(key) if x.assumptions]
            if detours.keeps_missing(guesses, needs_another=program is None) or missed[-1] not in guesses:
                self._stop_assuming(key, missed[-1])
                program = None
        if program is None:
            varying = self._varying if stops and breaks.may_assume() else None
            options = self.guard, self.keeps_arrays, stops, varying, self.fullgraph
            request = Request(self.fn, spec, pattern, inputs, device, *options)
            program = self._trace(request, None if nested else key, args, kwargs)
        if stops and context.observer is not None:
            context.observer(self.forms)
        if isinstance(program, PythonCall):
            # Python draws other numbers. A second chance at each miss would make the usual path too likely.
            if missed and missed[-1].staged.draws and breaks.may_assume():
                self._stop_assuming(key, missed[-1])
            return program
        if program.switches_on:
            for i in program.switches_on:
                inputs[i].requires_grad_()
            return self.prepare(args, kwargs, missed)
        return Call(program, inputs + program.guard.lifted + program.guard.numbers, device)

    def _stop_assuming(self, key: Hashable, missed: Program) -> None:
        self._varying.update(x.place for x in missed.assumptions)
        self._cache.keep(key, [x for x in self._cache.under(key) if not x.assumptions])

    def _in_python(self, reason: str, inputs: list[Any], met: Sequence[Break] = ()) -> PythonCall:
        # A gradient that is kept inside the call may be of a tensor inside a child.
        children = None if "retain_grad" in reason else self.children
        return PythonCall(reason, self.fn, any(isinstance(x, Tensor) for x in inputs), met, children)

    def _if_rare(self, request: Request, key: Any, args: Any, kwargs: Any) -> PythonCall | None:
        with torch_modes.no_torch_functions():
            shapes = tuple(x.shape for x in request.inputs)
        is_known = self.forms.has_shapes(shapes)
        # Without torch's kernels each operator would be compiled for new shapes, which takes longer than one program.
        anyway = request.device is None and not is_known and not torch_kernels.can_serve(request.inputs)
        if self.forms.admits(shapes, request.spec, anyway=anyway, wary=self.is_child and is_wary()):
            return None
        if not self.is_child:
            self._cache.pass_over(key, functools.partial(self.name_arguments, args, kwargs))
        call = self._in_python(f"its {'arguments' if is_known else 'shapes'} are rare", request.inputs)
        return call._replace(has_rare_shapes=not is_known)

    def _trace(self, request: Request, key: Any, args: Any, kwargs: Any) -> Program | PythonCall:
        inputs, stops = request.inputs, request.stops
        if stops and (call := self._if_rare(request, key, args, kwargs)):
            return call
        if len(self._histories) > cache.MAX_KEYS:
            self._histories.clear()
        history = detours.History()
        history = self._histories.setdefault((key, request.varying is None), history) if key else history
        if stops and (reason := history.detour()) is not None:
            self._cache.count({history.cause: ""} if history.cause else {}, "could not reuse a program")
            lasts = history.breaks and request.varying is not None and not self._cache.under(key)
            return self._in_python(reason, inputs, history.breaks)._replace(
                guard=history.guard if lasts else None
            )
        traced = request.trace()
        traced.reason = traced.reason or (history.recurring(traced.guard) if stops else None)
        if traced.reason is None:
            program = self._program(traced, request, args, kwargs)
        note = functools.partial(
            history.note, traced.guard, traced.reason, traced.breaks(), lasting=traced.stopped_at is not None
        )
        if traced.error is not None:  # If Python raises too, the fault was in this call's arguments.
            after = functools.partial(_report, traced.error, note)
            return self._in_python(str(traced.reason), inputs, traced.breaks())._replace(after=after)
        note()
        if traced.reason is not None:
            return self._in_python(traced.reason, inputs, traced.breaks())
        traced.guard.feeds = traced.outputs.feeds
        if (
            key is not None
            and self.only_traced
            and (history.traces > 1 or traced.guard.side_effect or traced.guard.moving)
        ):
            program, traced.guard.numbers = self._executables.share(
                key, program, inputs + traced.lifted, request.device
            )
        if key is not None:
            self._cache.add(
                key, program, self.name_arguments(args, kwargs), counts=getattr(program, "compiles", True)
            )
        return program

    def _program(self, traced: Traced, request: Request, args: Any, kwargs: Any) -> Program:
        """If its backward pass can't be traced, `traced` is told."""
        staged, outputs, operands = traced.staged, traced.outputs, request.inputs + traced.lifted
        # After a miss, or an error from inside the program, the caller needs its arguments again.
        may_abort = self.donated is not None and graph.may_raise(staged.jaxpr)
        gives = self.donated(args, kwargs) if self.donated and not (traced.assumptions or may_abort) else ()
        donated = set(map(id, trees.flatten(gives)[0]))
        options = {"donate_argnums": [i for i, x in enumerate(request.inputs) if id(x) in donated]}
        function = JaxFunction(
            self.transform(staged.fn) if self.transform else staged.fn,
            self.jit_options | options,
            result_dtypes=[x.dtype if isinstance(x, torch.Tensor) else None for x in outputs.values],
            # A training step that takes its own gradients must not be differentiated once more.
            dependencies=[frozenset()] * len(outputs.values)
            if outputs.scope.takes_gradients and self.guard is Guard
            else outputs.dependencies,
            untracked=frozenset(i for i, x in enumerate(operands) if not getattr(x, "requires_grad", False)),
        )
        program = Program(
            staged,
            function,
            outputs.spec,
            outputs.sources,
            outputs.writes,
            traced.guard,
            changes_arguments=traced.arguments_after is not None,
            in_place=self.in_place,
            aliases=outputs.aliases,
            assumptions=traced.assumptions,
            may_abort=may_abort,
            switches_on=traced.switched_on(),
        )
        if request.stops and not torch_autograd.needs_transformable_function():
            try:
                program.launch(operands, request.device)
            except Exception as error:  # noqa: BLE001  Python gets its turn, and then this is reported.
                traced.fail(error)
        return program


def _report(error: Exception, note: Callable[[], None]) -> None:
    note()
    warning = errors.NotTraced(
        f"A compiled function runs as Python, since tracing it raised {type(error).__name__}"
        f"{errors.users_line(error)}\n{error}"
    )
    warning.__cause__ = error
    warnings.warn(warning, stacklevel=2)


def take_apart(arguments: Any, keeps_arrays: bool = False) -> tuple[list[Any], trees.Spec, tuple[int, ...]]:
    """The distinct tensors and arrays, the structure around them, and which of them stands at each leaf."""
    leaves, spec = trees.flatten(arguments)
    distinct = {id(x): x for x in leaves}
    position = dict(zip(distinct, itertools.count()))
    inputs = list(distinct.values() if keeps_arrays else map(as_tensor, distinct.values()))
    return inputs, spec, tuple(map(position.__getitem__, map(id, leaves)))
