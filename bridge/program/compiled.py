"""Compiles a torch function so that calling it still behaves like torch: gradients, writes, randomness."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import torch

from flaxbridge.base import trees
from flaxbridge.base.compat import jax_core, torch_compiler, torch_modes
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.state import jit_cache, refusal
from flaxbridge.program import cache, detours, retained, reuse, trace
from flaxbridge.program.capture import Input, Request, Traced, as_tensor
from flaxbridge.program.guards import Guard
from flaxbridge.program.launch import InPlace
from flaxbridge.program.program import Program
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor

__all__ = ["Call", "Compiled", "Input", "PythonCall", "take_apart"]


class Call(NamedTuple):
    program: Program
    inputs: list[Any]
    device: torch.device | None
    operands: Sequence[jax.Array] = ()
    """The arrays of the first inputs, if they are at hand."""

    def run(self, args: Any, kwargs: Any) -> Any:
        guard: Any = self.program.guard
        result, changed, kept, tracked = self.program.run(self.inputs, self.device, self.operands)
        if tracked is not None and not context.tracing():
            retained.watch(tracked, guard.feeds)
        if changed is not None:
            trees.update_in_place((args, kwargs), changed)
        if kept is not None:
            guard.effects.replay(kept)
        return result


class PythonCall(NamedTuple):
    """A call that runs operator by operator, as it would without compiling."""

    reason: str
    fn: Callable[..., Any]
    inputs: list[Any]
    after: Callable[[Any, Any], None] | None = None

    def run(self, args: Any, kwargs: Any) -> Any:
        if context.observer is not None:
            context.observer(self)
        given = args, kwargs
        if any(map(trees.is_torch_compatible_array, trees.flatten(given)[0])):
            given = trees.map_leaves(as_tensor, given, trees.is_array)
        on_jax = any(isinstance(x, Tensor) for x in self.inputs)
        with context.environment if on_jax else contextlib.nullcontext():
            result = self.fn(*given[0], **given[1])
        if self.after is not None:
            self.after(args, kwargs)
        return result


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
        numbers_vary: bool = False,
    ) -> None:
        """Arrays among the arguments and results become tensors, unless `keeps_arrays`.

        `guard` makes a guard that knows the module whose method `fn` calls. A call that needs its Python code
        runs that as it is, or with `keeps_arrays` or `only_traced`, traces it again. With `numbers_vary`, the
        caller is code that the user asked to compile, so static arguments may be its changing state.
        """
        self.fn, self.keeps_arrays, self.only_traced = fn, keeps_arrays, only_traced or keeps_arrays
        self.name_arguments = name_arguments or functools.partial(cache.by_name, fn)
        self.jit_options = jit_options or {}
        self.donated = donated
        self.transform = transform
        self.guard, self.in_place, self.numbers_vary = guard, in_place, numbers_vary
        self._cache, self._arguments = cache.Cache(), detours.Arguments()
        self._executables = reuse.Executables()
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
        return self.prepare(args, kwargs).run(args, kwargs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | PythonCall:
        """Finds the program for these arguments, or traces it."""
        nested = jax_core.current_trace() is not None
        inputs, spec, pattern = take_apart((args, kwargs), self.keeps_arrays)
        with torch_modes.no_torch_functions():
            device = trace.device_for(inputs)
            key: Any = cache.key_for((spec, pattern), inputs, device)
            # A program made inside another trace may hold that trace's values.
            program = None if nested else self._cache.find(key)
        if program is None:
            stops = not (nested or self.only_traced)
            request = Request(self.fn, spec, pattern, inputs, device, self.guard, self.keeps_arrays, stops)
            if isinstance(found := self._trace(request, None if nested else key, args, kwargs), PythonCall):
                return found
            program = found
        return Call(program, inputs + program.guard.lifted + program.guard.numbers, device)  # type: ignore[union-attr]

    def _trace(self, request: Request, key: Any, args: Any, kwargs: Any) -> Program | PythonCall:
        inputs, stops = request.inputs, request.stops
        if len(self._histories) > cache.MAX_KEYS:
            self._histories.clear()
        history = self._histories.setdefault(key, detours.History()) if key else detours.History()
        if stops and self._arguments.keep_changing(key, key[1:] if self.numbers_vary else request.spec):
            after = None if self.numbers_vary else self.left_as
            return PythonCall("its arguments differ at each call", self.fn, inputs, after)
        if stops and (reason := history.detour()) is not None:
            self._cache.count({history.cause: ""} if history.cause else {}, "could not reuse a program")
            return PythonCall(reason, self.fn, inputs)
        traced = request.trace()
        reason = traced.reason or (history.recurring(traced.guard) if stops else None)
        history.note(traced.guard, reason)
        if reason is not None:
            return PythonCall(reason, self.fn, inputs)
        self._arguments.expected = key[1:] if self.numbers_vary and key else traced.arguments_after
        donated = trees.flatten(self.donated(args, kwargs))[0] if self.donated else []
        position = {id(x): i for i, x in enumerate(inputs)}
        options = {"donate_argnums": [position[id(x)] for x in donated if id(x) in position]}
        program = self._program(traced, inputs + traced.lifted, self.jit_options | options)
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

    def _program(self, traced: Traced, operands: list[Any], options: dict[str, Any]) -> Program:
        staged, outputs = traced.staged, traced.outputs
        function = JaxFunction(
            self.transform(staged.fn) if self.transform else staged.fn,
            options,
            result_dtypes=[x.dtype if isinstance(x, torch.Tensor) else None for x in outputs.values],
            # A training step that takes its own gradients must not be differentiated once more.
            dependencies=[frozenset()] * len(outputs.values)
            if outputs.scope.takes_gradients and self.guard is Guard
            else outputs.dependencies,
            untracked=frozenset(i for i, x in enumerate(operands) if not getattr(x, "requires_grad", False)),
        )
        return Program(
            staged,
            function,
            outputs.spec,
            outputs.sources,
            outputs.writes,
            traced.guard,
            changes_arguments=traced.arguments_after is not None,
            in_place=self.in_place,
            aliases=outputs.aliases,
        )

    def left_as(self, args: Any, kwargs: Any) -> None:
        self._arguments.expected = trees.flatten((args, kwargs))[1]


def take_apart(arguments: Any, keeps_arrays: bool = False) -> tuple[list[Any], trees.Spec, tuple[int, ...]]:
    """The distinct tensors and arrays, the structure around them, and which of them stands at each leaf."""
    leaves, spec = trees.flatten(arguments)
    distinct = {id(x): x for x in leaves}
    position = dict(zip(distinct, itertools.count()))
    inputs = list(distinct.values() if keeps_arrays else map(as_tensor, distinct.values()))
    return inputs, spec, tuple(map(position.__getitem__, map(id, leaves)))
