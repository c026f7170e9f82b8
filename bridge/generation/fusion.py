"""Puts the matmuls of a step at batch 1 into few kernels.

Matmuls that share a vector become one kernel, which also takes over the arithmetic on both sides of them. No model is
known here by name, but a Llama's layer comes out as four: norm and QKV; output and residual; norm, gate, up and
activation; down and residual.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from flaxbridge.kernels.decoding import DTYPES, matvec
from flaxbridge.kernels.decoding.matvec import Line
from flaxbridge.program.graph import Graph, Step


def fused(fn: Callable[..., Any], capability: tuple[int, ...]) -> Callable[..., Any]:
    """`fn`, a function of trees of arrays, with its matmuls rewritten."""

    @functools.wraps(fn)
    def run(*args: Any) -> Any:
        closed, results = jax.make_jaxpr(fn, return_shape=True)(*args)
        graph = Graph(closed)
        steps = _Planner(graph, capability).steps()
        found = graph.run(dict(zip(graph.inputs, jax.tree.leaves(args), strict=True)), graph.outputs, steps)
        return jax.tree.unflatten(jax.tree.structure(results), found)

    return run


class _Planner:
    """Steps are known by their positions in the graph."""

    def __init__(self, graph: Graph, capability: tuple[int, ...]) -> None:
        self.graph, self.capability, self.old = graph, capability, graph.steps
        self.makers = {value: i for i, step in enumerate(self.old) for value in step.outputs}
        self.users = collections.defaultdict[int, set[int]](set, {value: {-1} for value in graph.outputs})
        for i, step in enumerate(self.old):
            for value in step.inputs:
                self.users[value].add(i)
        self.new: dict[int, list[Step]] = {}
        """What stands in place of each step that a kernel has taken over."""

    def steps(self) -> list[Step]:
        groups = collections.defaultdict[Any, dict[int, int]](dict)
        for i, step in enumerate(self.old):
            if (matrix := self._matrix(step)) is not None:
                groups[step.inputs[0], self._type(step.outputs[0]).dtype][i] = matrix
        for (vector, _), matrices in groups.items():
            self._replace(vector, matrices)
        return [new for i, step in enumerate(self.old) for new in self.new.get(i, [step])]

    def _type(self, value: int) -> Any:
        return self.graph.types[value] or jax.typeof(self.graph.constants[value])

    def _matrix(self, step: Step) -> int | None:
        """The weight, if the step is a linear layer's matmul for one row."""
        if step.name != "dot_general" or step.inputs[1] not in self.makers:
            return None
        view, (vector, matrix) = self.old[self.makers[step.inputs[1]]], map(self._type, step.inputs)
        fits = (
            step.equation.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
            and view.name == "transpose"
            and view.equation.params["permutation"] == (1, 0)
            and view.inputs[0] not in self.makers
            and vector.shape == (1, vector.size)
            and min(matrix.shape) > 1
            and vector.size <= matvec.LONGEST
            and {vector.dtype.name, matrix.dtype.name} <= set(DTYPES)
        )
        return view.inputs[0] if fits else None

    def _is_free(self, i: int, size: int, *, sums: bool = False) -> bool:
        """Whether a kernel can take over a step, on vectors of this size and single numbers."""
        step = self.old[i]
        if i in self.new or step.name not in matvec.OPERATIONS or step.equation.params.get("y", 2) != 2:
            return False
        types = [self._type(value) for value in (*step.inputs, *step.outputs)]
        if step.name == "reduce_sum" and not (sums and [x.size for x in types] == [size, 1]):
            return False
        dtypes = matvec.OPERATIONS[step.name][1]
        return all(x.dtype.name in dtypes and x.size == max((1, *x.shape)) in (1, size) for x in types)

    def _with_sources(self, steps: Iterable[int], values: Iterable[int], size: int, sums: bool) -> set[int]:
        """Adds the steps that make `values` and serve no others."""
        taken, waiting = set(steps), {self.makers[x] for x in values if x in self.makers}
        while waiting:
            waiting.remove(i := max(waiting))
            if self._is_free(i, size, sums=sums) and self.users[self.old[i].outputs[0]] <= taken:
                taken.add(i)
                waiting |= {self.makers[x] for x in self.old[i].inputs if x in self.makers}
        return taken

    def _consumers(self, matmuls: set[int]) -> set[int]:
        """The most steps that lead from the products to a single vector, with nothing between needed elsewhere."""
        sizes = {self._type(self.old[i].outputs[0]).size for i in matmuls}
        taken, best = set(matmuls), set[int]()
        while len(sizes) == 1:
            made = [self.old[i].outputs[0] for i in taken]
            if (
                sum(not self.users[x] <= taken for x in made) == 1
                and self.users[self.old[max(taken)].outputs[0]]
            ):
                best = set(taken)
            free = [i for x in made for i in self.users[x] - taken - {-1} if self._is_free(i, *sizes)]
            if not free:
                break
            taken.add(min(free))
        given = [x for i in best - matmuls for x in self.old[i].inputs]
        return self._with_sources(best, given, max(sizes), sums=False)

    def _formula(self, steps: set[int], result: int, matmuls: list[int], operands: list[int]) -> list[Line]:
        """Adds what it reads to `operands`."""
        lines: list[Line] = []

        @functools.cache
        def line(value: int) -> int:
            maker, constant = self.makers.get(value), self.graph.constants.get(value)
            if maker in steps and maker in matmuls:
                found: Any = "product", (matmuls.index(maker),)
            elif maker in steps:
                found = self.old[maker].name, tuple(map(line, self.old[maker].inputs))
            elif constant is not None and not isinstance(constant, jax.Array) and np.size(constant) == 1:
                found = "number", (repr(float(np.asarray(constant).item())),)
            else:
                found = "operand", (len(operands),)
                operands.append(value)
            lines.append(Line(found[0], found[1], self._type(value).dtype.name))
            return len(lines) - 1

        line(result)
        return lines

    def _replace(self, vector: int, matrices: dict[int, int]) -> None:
        matmuls, operands = list(matrices), list[int]()
        first = self._with_sources(matmuls, [vector], self._type(vector).size, sums=True) - set(matmuls)
        self.new |= {i: [] for i in (*first, *matmuls)}
        last = self._consumers(set(matmuls))
        self.new |= {i: [] for i in last}
        results = [self.old[i].outputs[0] for i in ([max(last)] if last else matmuls)]
        before = self._formula(first, vector, matmuls, operands)
        after = self._formula(last, results[0], matmuls, operands) if last else []

        def kernel(*arrays: Any) -> list[Any]:
            types, count = [self._type(x) for x in results], len(matmuls)
            out = matvec.multiply(
                arrays[:count], arrays[count:], before, after, types[0].dtype, self.capability
            )
            parts = jax.lax.split(out, [x.size for x in types])
            return [part.reshape(x.shape) for part, x in zip(parts, types, strict=True)]

        name = -1 - len(self.new)  # For the list of results, which the graph has no value for.
        self.new[max(last) if last else matmuls[0]] = [
            Step("matvec", None, [*matrices.values(), *operands], [name], kernel),
            *(Step("result", None, [name], [x], operator.itemgetter(i)) for i, x in enumerate(results)),
        ]
