"""Lets a call that is traced anew each time run the executable of an earlier one.

Numbers and arrays that differed between two traces become operands.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr

from flaxbridge.base import dtypes, wide
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.program import trace
from flaxbridge.program.graph import WITH_OWN_DERIVATIVE, Graph, bind, equations
from flaxbridge.program.program import Program
from flaxbridge.tensor.tensor import abstract

_MAX_SHAPES = 16


def _bytes(x: Any) -> bytes:
    return np.asarray(jax.random.key_data(x) if dtypes.is_key(x) else x).tobytes()


def _describe(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    # The constants of inner programs are not in their text.
    steps = equations(value) if hasattr(value, "eqns") else ()
    programs = value, *(x for step in steps for x in jax.tree.leaves(step.params))
    return str(value), *(_bytes(x) for inner in programs for x in getattr(inner, "consts", ()))


def _settings_of(equation: Any) -> list[Any]:
    """A custom derivative's rules are new functions in each trace, so `_gradient_of` compares what they compute."""
    params = equation.params
    return [params["call_jaxpr"]] if equation.primitive.name in WITH_OWN_DERIVATIVE else list(params.items())


def _without_checkpoints(closed: Any, *inputs: Any) -> list[Any]:
    """Runs a program with its checkpoints written out as XLA gets them, so that their numbers are the program's."""
    graph = Graph(closed)
    known = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
    for step in graph.steps:
        operands, params = [known[i] for i in step.inputs], step.equation.params
        if "differentiated" not in params:
            results = bind(step, operands)
        else:
            if params["differentiated"] and params["prevent_cse"]:
                operands = jax.lax.optimization_barrier(operands)
            results = _without_checkpoints(ClosedJaxpr(params["jaxpr"], ()), *operands)
        known.update(zip(step.outputs, results, strict=True))
    return [known[i] for i in graph.outputs]


def _equal(a: Any, b: Any) -> bool:
    return a is b or _bytes(a) == _bytes(b)


@dataclasses.dataclass(eq=False)
class Sharing(Program):
    """A trace's results and effects, on the executable of `shared`."""

    shared: Any = None
    compiles: bool = True
    """It is the first to run that."""

    def launch(self, inputs: list[Any], device: torch.device | None) -> Any:
        return self.shared.launch(inputs, device)


@dataclasses.dataclass
class _Shape:
    graph: Graph
    varying: list[int] = dataclasses.field(default_factory=list)
    program: Any = None
    gradient: Hashable = None
    """Of its backward pass. A custom derivative may hold numbers that the forward pass does not show."""

    def run(self, *inputs: Any) -> list[Any]:
        given = dict(zip([*self.graph.inputs, *self.varying], inputs, strict=True))
        return self.graph.run(given, self.graph.outputs)


def _gradient_of(function: JaxFunction, operands: list[Any]) -> Hashable:
    def both_passes(*inputs: Any) -> Any:
        results, pullback = function.vjp(wanted, *inputs)
        return pullback([x for i, x in enumerate(results) if function.is_differentiable(i, x, wanted)])

    if not any(wanted := function.wanted(operands)):
        return None
    return _describe(jax.make_jaxpr(both_passes)(*map(abstract, operands)))


class Executables:
    def __init__(self, *, differentiable: bool) -> None:
        self._shapes: dict[Hashable, _Shape] = {}
        self._graph = functools.partial(Graph, keeps_derivatives=differentiable, opens_wide=True)
        self._differentiable = differentiable

    def share(
        self, key: Hashable, program: Program, operands: list[Any], device: Any
    ) -> tuple[Program, list[Any]]:
        """A program that does the same, and the operands that it takes after these."""
        graph, function = self._graph(closed := program.staged.jaxpr), program.function
        if not self._differentiable and any("differentiated" in step.equation.params for step in graph.steps):
            opened = functools.partial(_without_checkpoints, closed)
            graph = self._graph(trace.stage(opened, operands, "opened", device).jaxpr)
        steps = [(x.name, *x.inputs, _describe(_settings_of(x.equation))) for x in graph.steps]
        types = *graph.types, *map(jax.typeof, graph.constants.values()), *(function.result_dtypes or ())
        key = key, *steps, *types, *graph.outputs, *program.writes
        shape = self._shapes[key] = self._shapes.pop(key, _Shape(graph))
        if len(self._shapes) > _MAX_SHAPES:
            del self._shapes[next(iter(self._shapes))]
        fixed = sorted(graph.constants.keys() - shape.varying)
        differing = [i for i in fixed if not _equal(shape.graph.constants[i], graph.constants[i])]
        shape.varying += differing
        numbers: list[Any] = [graph.constants[i] for i in shape.varying]
        numbers = [x if dtypes.is_key(x) else np.asarray(x, jax.typeof(x).dtype) for x in numbers]
        numbers = [wide.put(x) if wide.is_wide(x) else x for x in numbers]
        compiles, inputs = bool(differing) or shape.program is None, operands + numbers
        if compiles or self._differentiable:
            staged = trace.stage(_Shape(graph, shape.varying).run, inputs, program.staged.fn.__name__, device)
            function = dataclasses.replace(function, fn=staged.fn, _derived={})
            seeded = inputs + [randomness.seed_like(device)] * staged.draws
            gradient = _gradient_of(function, seeded) if self._differentiable else None
            if compiles := compiles or gradient != shape.gradient:
                shape.program = dataclasses.replace(program, staged=staged, function=function, guard=None)
                shape.gradient = gradient
        sources = [i + len(numbers) * (i >= len(operands)) for i in program.sources]
        own: Any = vars(program) | {"function": shape.program.function, "sources": sources}
        return Sharing(**own, shared=shape.program, compiles=compiles), numbers
