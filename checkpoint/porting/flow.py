"""A trace of the Flax model, in which the input and the output of each layer can be found."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr

from flaxbridge.base import trees
from flaxbridge.program.graph import Graph, equations


class Flow:
    def __init__(self, run: Callable[..., Any], weights: Any, args: Any, kwargs: Any) -> None:
        """`run(weights, args, kwargs, listener)` calls the model. The trace ends where a guessed input fails."""
        self.is_whole = False

        def mark(name: str, layer: Any, call: Any, result: Any) -> None:
            for side, tree in ("input", call), ("output", result):
                for x in [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)][:1]:
                    checkpoint_name(x, f"{side} of {name}")

        inputs, spec = trees.flatten((args, kwargs), lambda x: hasattr(x, "shape") and hasattr(x, "dtype"))

        def traced(weights: Any, inputs: Any) -> None:
            with contextlib.suppress(Exception):
                run(weights, *trees.unflatten(spec, inputs), mark)
                self.is_whole = True

        closed = jax.make_jaxpr(traced)(weights, inputs)
        self._ends: dict[str, tuple[Graph, int]] = {}
        for graph in map(Graph, [closed, *_bodies(closed)]):
            for step in (step for step in graph.steps if step.name == "name"):
                self._ends.setdefault(step.equation.params["name"], (graph, step.inputs[0]))

    def __len__(self) -> int:
        return len(self._ends)

    def find(self, side: str, name: str) -> tuple[Graph, int] | None:
        """The "input" or the "output" of the first call of a layer, as a value of a graph."""
        return self._ends.get(f"{side} of {name}")


def _bodies(closed: Any) -> Iterator[Any]:
    """Those of loops and checkpoints. A `Graph` writes out the others."""
    for equation in equations(closed):
        for inner in jax.tree.leaves(equation.params) if equation.primitive.name != "jit" else ():
            if hasattr(inner, "eqns") and any(x.primitive.name == "name" for x in equations(inner)):
                yield inner if hasattr(inner, "consts") else ClosedJaxpr(inner, [None] * len(inner.constvars))
