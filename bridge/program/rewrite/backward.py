"""Patterns in a backward pass that XLA does not improve by itself. Each is a function in `REWRITES`."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from flaxbridge.program.graph import VIEWS, Graph, Makers, Step


def _widen_last_matmuls(graph: Graph, makers: Makers) -> None:
    """Has the matmul for a weight's gradient write float32 itself, which under autocast saves a pass over it."""
    uses = collections.Counter([*graph.outputs, *(i for step in graph.steps for i in step.inputs)])
    for index in graph.outputs:
        if (
            not (cast := _made_by(makers, index, "convert_element_type"))
            or graph.types[index].dtype != np.float32
        ):
            continue
        index = cast.inputs[0]
        while uses[index] == 1 and (view := _made_by(makers, index, *VIEWS)):
            index = view.inputs[0]
        step = _made_by(makers, index, "dot_general")
        if step and uses[index] == 1 and graph.types[index].dtype.itemsize == 2:
            params = step.equation.params | {"preferred_element_type": np.dtype(np.float32)}
            step.equation = step.equation.replace(params=params)


def _skip_one_hot_sums(graph: Graph, makers: Makers) -> None:
    """The gradient of cross-entropy sums rows that have one entry each, over the whole vocabulary."""
    for total in graph.steps:
        if total.name != "reduce_sum" or not (negated := _made_by(makers, total.inputs[0], "neg")):
            continue
        if not (choice := _made_by(makers, negated.inputs[0], "select_n")) or len(choice.inputs) != 3:
            continue
        test = _made_by(makers, choice.inputs[0], "eq")
        places = test and _made_by(makers, test.inputs[0], "iota")
        zeros, entries = (_made_by(makers, i, "broadcast_in_dim") for i in choice.inputs[1:])
        if not (test and places and zeros and entries) or graph.types[choice.outputs[0]].ndim != 2:
            continue
        (rows, classes), label, entry = (
            graph.types[choice.outputs[0]].shape,
            test.inputs[1],
            entries.inputs[0],
        )
        axes = *total.equation.params["axes"], places.equation.params["dimension"]
        if (
            (*axes, *entries.equation.params["broadcast_dimensions"]) == (1, 1, 0)
            and [getattr(graph.types[i], "shape", None) for i in (label, entry)] == [(rows, 1), (rows,)]
            and np.array_equal(graph.constants.get(zeros.inputs[0], 1), 0)
        ):
            total.inputs, total.function = [label, entry], _sum_of_entries(classes)


def _sum_of_entries(classes: int) -> Callable[..., Any]:
    return lambda labels, entries: jnp.where((labels[:, 0] >= 0) & (labels[:, 0] < classes), -entries, 0)


def _made_by(makers: Makers, index: int, *names: str) -> Step | None:
    return makers[index] if index in makers and makers[index].name in names else None


REWRITES = _widen_last_matmuls, _skip_one_hot_sums


def rewrite(graph: Graph) -> None:
    makers = {i: step for step in graph.steps for i in step.outputs}
    for apply in REWRITES:
        apply(graph, makers)
