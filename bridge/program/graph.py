"""A jaxpr as a flat list of steps, which is easier to analyse and to run in parts."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters import ad

from flaxbridge.base import raising, wide

VIEWS = {"reshape", "squeeze", "transpose", "copy", "stop_gradient"}
WITH_OWN_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call")
_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "max", "min", "clamp", "select_n", "lt", "le", "gt", "ge")
# A view is taken anew at each use, and autocast casts a tensor for each layer that reads it.
_OFTEN_REPEATED = VIEWS | {"convert_element_type", "slice"}


@dataclasses.dataclass
class Step:
    name: str
    equation: Any
    inputs: list[int]
    outputs: list[int]
    function: Callable[..., Any] | None = None
    """What a rewrite has put in place of the equation."""
    is_wide: bool = False


Makers = dict[int, Step]
"""Values, each with the step that makes it."""


class Graph:
    """Values are numbered, nested calls are written out, and equal views and casts are one value."""

    def __init__(self, closed: Any, *, keeps_derivatives: bool = False, opens_wide: bool = False) -> None:
        """With `keeps_derivatives`, a function that has a derivative of its own stays one step.

        So does code with 64-bit types, unless `opens_wide`.
        """
        self.keeps_derivatives, self.opens_wide = keeps_derivatives, opens_wide
        self.steps: list[Step] = []
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self._made: dict[Any, list[int]] = {}
        self.inputs = [self._value(aval) for aval in closed.in_avals]
        self.outputs = self._add(closed, self.inputs)

    def _value(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _constant(self, value: Any) -> int:
        self.constants[index := self._value(None)] = value
        return index

    def _body(self, equation: Any) -> Any:
        name, params = equation.primitive.name, equation.params
        if name == "jit":
            shardings = *params["in_shardings"], *params["out_shardings"]
            return None if any(isinstance(x, jax.sharding.Sharding) for x in shardings) else params["jaxpr"]
        return params["call_jaxpr"] if name in WITH_OWN_DERIVATIVE and not self.keeps_derivatives else None

    def _add(self, closed: Any, inputs: list[int]) -> list[int]:
        jaxpr = closed.jaxpr
        given = [*map(self._constant, closed.consts), *inputs]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atoms: Any) -> list[int]:
            return [self._constant(x.val) if isinstance(x, Literal) else known[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands = read(equation.invars)
            if equation.primitive is wide.primitive and self.opens_wide:
                first, results = len(self.steps), self._add(equation.params["jaxpr"], operands)
                for step in self.steps[first:]:
                    step.is_wide = True
            elif (body := self._body(equation)) is not None:
                results = self._add(body, operands)
            else:
                results = self._step(equation, operands)
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _step(self, equation: Any, operands: list[int]) -> list[int]:
        name = equation.primitive.name
        if name == "unrecorded" and not self.keeps_derivatives:
            return operands[:1]
        key = (name, *operands, *equation.params.items()) if name in _OFTEN_REPEATED else object()
        if key not in self._made:
            self._made[key] = [self._value(x.aval) for x in equation.outvars]
            self.steps.append(Step(name, equation, operands, self._made[key]))
        return self._made[key]

    def run(
        self, given: Mapping[int, Any], wanted: Iterable[int], steps: Sequence[Step] | None = None
    ) -> Any:
        """The `wanted` values, from the `given` ones."""
        values = self.constants | dict(given)
        for step in self.steps if steps is None else steps:
            for index, result in zip(step.outputs, bind(step, [values[i] for i in step.inputs]), strict=True):
                values.setdefault(index, result)
        return [values[i] for i in wanted]

    def run_backward(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """The outputs of a backward pass. As in torch, what only cotangents of None reach adds to no gradient."""
        count = len(saved)
        return self._pull([*saved, *cotangents], [i >= count for i in range(len(self.inputs))])

    def _pull(self, operands: Sequence[Any], are_cotangents: Sequence[bool]) -> list[Any]:
        values = self.constants | dict(zip(self.inputs, operands, strict=True))
        linear = set(itertools.compress(self.inputs, are_cotangents))
        missing = {i for i in linear if values[i] is None}

        def cleared(index: int) -> Any:
            return ad.zeros_like_aval(self.types[index]) if index in missing else values[index]

        values |= {i: cleared(i) for i in missing}
        for step in self.steps:
            carried = [i for i in step.inputs if i in linear]
            present = [i for i in carried if i not in missing]
            if step.name == "add_any" and len(carried) > len(present) == 1:
                results = [values[present[0]]]
            elif step.equation.params.get("differentiated") and len(carried) > len(present) > 0:
                # A checkpoint's backward pass. The barrier keeps it from recomputing before its cotangents come.
                given = jax.lax.optimization_barrier(
                    [None if i in missing else values[i] for i in step.inputs]
                )
                body = Graph(ClosedJaxpr(step.equation.params["jaxpr"], ()))
                results = body._pull(given, [i in linear for i in step.inputs])
            else:
                # A custom backward may do any arithmetic with its zeros. XLA drops what no gradient needs.
                read = cleared if present and step.name not in _ARITHMETIC else values.__getitem__
                results = bind(step, list(map(read, step.inputs)))
            values.update(zip(step.outputs, results, strict=True))
            linear.update(step.outputs if carried else ())
            missing.update(step.outputs if carried and not present else ())
        return list(map(cleared, self.outputs))

    def dependencies(self) -> list[frozenset[int]]:
        """For each output, the positions of the inputs that its gradient may reach."""
        reach = {index: frozenset([i]) for i, index in enumerate(self.inputs)}
        for step in self.steps:
            if step.name != "stop_gradient":
                followed = step.inputs[step.name == "unrecorded" :]
                found = frozenset().union(*(reach.get(i, ()) for i in followed))
                reach.update((i, found) for i in step.outputs if self.is_inexact(i))
        return [reach.get(i, frozenset()) for i in self.outputs]

    def is_inexact(self, index: int) -> bool:
        return jnp.issubdtype(getattr(self.types[index], "dtype", bool), jnp.inexact)

    def size(self, index: int) -> int:
        """In bytes."""
        return self.types[index].size * self.types[index].dtype.itemsize


def bind(step: Step, operands: list[Any]) -> list[Any]:
    if step.function is not None:
        return [step.function(*operands)]
    primitive = step.equation.primitive
    with step.equation.ctx.manager:
        fn = functools.partial(primitive.bind, **primitive.get_bind_params(step.equation.params))
        results = wide.call(fn, *operands) if step.is_wide else fn(*operands)
    return results if primitive.multiple_results else [results]


def equations(jaxpr: Any) -> Iterable[Any]:
    """At every depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


def may_raise(jaxpr: Any) -> bool:
    """Whether it has a check that fails inside the program, and not through its results."""
    return any(x.primitive is raising.primitive for x in equations(jaxpr))
