"""Chooses what a forward program hands to its backward program.

`jax.vjp` saves every intermediate that a derivative reads, and counts on XLA to fuse most of them away. Across
two programs XLA can't, and a GELU alone would send five activations through memory. So the two are cut where
the fewest bytes cross, and the backward program repeats the cheap operations behind the cut.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph, csr_array

from flaxbridge.base import wide
from flaxbridge.dispatch.gradients.jax_function import pull_back
from flaxbridge.program.graph import VIEWS, Graph, Makers, Step, equations
from flaxbridge.program.rewrite.backward import rewrite

_CHEAP = VIEWS | {
    *(
        "add",
        "add_any",
        "sub",
        "mul",
        "div",
        "neg",
        "abs",
        "max",
        "min",
        "clamp",
        "square",
        "integer_pow",
        "pow",
    ),
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "logistic", "erf", "erfc"),
    *("log2", "one_minus_square", "xor", "shift_right_logical", "reduce_precision"),
    *("and", "or", "not", "select_n", "convert_element_type", "broadcast_in_dim", "iota"),
    *("slice", "split", "concatenate", "pad", "rev"),
}
# Two computed floats are compared only once. Rounded differently, `x == x.max()` could hold nowhere.
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_FUSED = _CHEAP | _COMPARISONS | {"reduce_sum", "reduce_max", "reduce_min", "gather", "sign", "is_finite"}
_FUSED |= {"optimization_barrier"}
_UNCUTTABLE = 2**29


def _is_cheap(graph: Graph, step: Step) -> bool:
    if step.name in _COMPARISONS:
        return len({i for i in step.inputs if graph.is_inexact(i)}) < 2
    if step.equation.primitive is wide.primitive:  # Masks and positions, mostly.
        inner = {x.primitive.name for x in equations(step.equation.params["jaxpr"])} - {"jit"}
        return inner <= _CHEAP | (set() if any(map(graph.is_inexact, step.inputs)) else _COMPARISONS)
    return step.name in _CHEAP


def _repeatable(graph: Graph) -> Makers:
    """The values that are worth computing twice, each with the step that makes it."""
    makers: Makers = {}
    # A value's stage counts the matmuls and other kernels on the longest way to it.
    stages, read_in = collections.Counter[int](), collections.defaultdict(set)
    kernels = []
    for step in graph.steps:
        if is_cheap := _is_cheap(graph, step):
            makers.update(dict.fromkeys(step.outputs, step))
        if is_kernel := not is_cheap and step.name not in _FUSED:
            kernels.append(step)
        stage = max((stages[i] for i in step.inputs), default=0)
        stages.update(dict.fromkeys(step.outputs, stage + is_kernel))
        for i in step.inputs:
            read_in[i].add(stage)

    def keep(index: int, skipped: Collection[str]) -> None:
        while index in makers and makers[index].name in skipped:
            index = makers[index].inputs[0]
        makers.pop(index, None)

    # A kernel reads its operands from memory, in both passes.
    for index in [i for step in kernels for i in step.inputs]:
        keep(index, VIEWS)
    # A value that outlives a kernel is in memory anyway. Repeating a residual stream would sum all earlier layers.
    for index in [i for i, found in read_in.items() if len(found) > 1 and graph.is_inexact(i)]:
        keep(index, VIEWS | {"broadcast_in_dim", "convert_element_type"})
    return makers


def _behind(graph: Graph, targets: Sequence[int], makers: Makers, ends: Collection[int] = ()) -> set[int]:
    """`targets` and what they are repeated from, looking no further than `ends`."""
    seen: set[int] = set()
    pending = list(targets)
    while pending:
        if (index := pending.pop()) not in seen and index not in graph.constants:
            seen.add(index)
            if index in makers and index not in ends:
                pending += makers[index].inputs
    return seen


def _smallest_cut(graph: Graph, targets: Sequence[int], makers: Makers, free: Collection[int]) -> list[int]:
    """The fewest bytes from which `targets` can be repeated; among equals, the least to repeat."""
    values = sorted(_behind(graph, targets, makers))
    if not values:
        return []
    # Of two values of a size, the better one to save is the one that is in memory anyway.
    computed = {i for i in values if i in makers and makers[i].name not in VIEWS}
    sizes = {i: 0 if i in free else graph.size(i) * (33 if i in computed else 32) // 32 for i in values}
    unit = 1 + 2 * sum(sizes.values()) // _UNCUTTABLE  # SciPy's capacities have 32 bits.
    # Value i is the edge from node 2i to node 2i + 1. The flow runs back from the targets, so that the
    # cut is the one nearest to them.
    start, end = 2 * len(graph.types), 2 * len(graph.types) + 1
    edges = {(start, 2 * i): _UNCUTTABLE for i in targets if i in sizes}
    for i in values:
        # A transpose is free inside a matmul, and a pass over memory as a result.
        edges[2 * i, 2 * i + 1] = 1 + sizes[i] // unit + (i in makers and makers[i].name == "transpose")
        sources = [2 * j for j in makers[i].inputs if j in sizes] if i in makers else [end]
        edges.update(((2 * i + 1, source), _UNCUTTABLE) for source in sources)
    places = tuple(np.array(list(edges), np.int32).T)
    capacities = csr_array((np.array(list(edges.values()), np.int32), places), (end + 1, end + 1))
    spare = capacities - csgraph.maximum_flow(capacities, start, end).flow
    reached = set(csgraph.breadth_first_order(spare > 0, start, return_predecessors=False).tolist())
    return [i for i in values if 2 * i in reached and 2 * i + 1 not in reached]


def _image_shapes(graph: Graph) -> set[tuple[int, ...]]:
    """Of what convolutions read and write with channels first.

    XLA keeps those values with channels last, so they are saved that way. Each would be transposed twice if not.
    """
    steps = [step for step in graph.steps if step.name == "conv_general_dilated"]
    first = [step for step in steps if step.equation.params["dimension_numbers"].lhs_spec[1] == 1]
    return {
        graph.types[i].shape for step in first for i in step.inputs + step.outputs if i not in graph.constants
    }


class Passes:
    """`vjp(*inputs) -> (results, pullback)` in two parts, which must not be differentiated again.

    The backward pass reads some inputs and results where they are, and `shared` lists them. It may take any of
    `lasting`, and those of `if_needed` that a derivative reads itself, as a matmul's does. All three give positions
    among the inputs followed by the results.
    """

    _structure: Any

    def __init__(
        self,
        vjp: Callable[..., tuple[Sequence[Any], Any]],
        examples: Sequence[Any],
        lasting: Sequence[int] = (),
        if_needed: Sequence[int] = (),
    ) -> None:
        def flat(*inputs: Any) -> list[Any]:
            results, pullback = vjp(*inputs)
            residuals, self._structure = jax.tree.flatten(pullback)
            return [*results, *residuals]

        self._graph = graph = Graph(jax.make_jaxpr(flat)(*examples))
        count, makers = len(graph.outputs) - self._structure.num_leaves, _repeatable(graph)
        self._results, self._residuals = graph.outputs[:count], graph.outputs[count:]
        ends = graph.inputs + self._results
        views = {index: step for index, step in makers.items() if step.name in VIEWS}
        as_they_are = _behind(graph, self._residuals, views)
        free = {ends[i]: i for i in lasting} | {ends[i]: i for i in if_needed if ends[i] in as_they_are}
        for step in reversed(graph.steps):
            if (
                step.name == "reshape"
                and step.outputs[0] in free
                and step.equation.params["dimensions"] is None
            ):
                free.setdefault(step.inputs[0], free[step.outputs[0]])
        cut = _smallest_cut(graph, self._residuals, makers, free)
        self._saved, self.shared = [i for i in cut if i not in free], [free[i] for i in cut if i in free]
        self._cut = self._saved + [i for i in cut if i in free]
        images = _image_shapes(graph)
        self._turned = {i for i in self._saved if graph.types[i].shape in images}
        self.saved_types = [graph.types[i] for i in self._saved]
        self.saved_shapes = [
            (t.shape[0], *t.shape[2:], t.shape[1]) if t.shape in images else t.shape for t in self.saved_types
        ]
        repeated = _behind(graph, self._residuals, makers, set(cut)) - set(cut)
        self._repeated = [step for step in graph.steps if not repeated.isdisjoint(step.outputs)]

    def forward(self, *inputs: Any) -> list[Any]:
        """The results, and then the arrays that are saved for the backward pass."""
        found = self._graph.run(
            dict(zip(self._graph.inputs, inputs, strict=True)), self._results + self._saved
        )
        saved = zip(self._saved, found[len(self._results) :], strict=True)
        return found[: len(self._results)] + [
            jnp.moveaxis(x, 1, -1) if i in self._turned else x for i, x in saved
        ]

    def backward(self, saved: Sequence[Any], cotangents: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        """The gradients. `saved` ends with the shared arrays, and an unused result's cotangent is None."""

        def whole(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            types = self._graph.types
            given = {
                i: jnp.moveaxis(x, -1, 1) if i in self._turned else x.reshape(types[i].shape)
                for i, x in zip(self._cut, saved, strict=True)
            }
            residuals = self._graph.run(given, self._residuals, self._repeated)
            # A custom gradient may index a constant with a tracer, which NumPy can't.
            residuals = [
                x if isinstance(x, jax.Array) or not jnp.ndim(x) else wide.keeping(jnp.asarray, x)
                for x in residuals
            ]
            return pull_back(jax.tree.unflatten(self._structure, residuals), cotangents)

        graph = Graph(jax.make_jaxpr(whole)(saved, types))
        rewrite(graph)
        return graph.run_backward(saved, cotangents)
