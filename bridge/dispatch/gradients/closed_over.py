"""The weights that torch code closes over when a JAX function calls it back, as the body of a loop does.

They are no inputs of that function, so its node in torch's graph does not lead to them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from flaxbridge.base import dtypes, trees
from flaxbridge.dispatch.gradients import autograd, grad_attribute
from flaxbridge.tensor.context import context

_NO_GRADIENT = (
    "Torch code that a JAX function calls closes over weights, which would get no gradient. Pass them as "
    "arguments, freeze them with requires_grad_(False), or put flaxbridge.compile around the call."
)


@contextlib.contextmanager
def collecting() -> Iterator[dict[int, torch.Tensor]]:
    outer, context.closed_over = context.closed_over, {}
    try:
        yield context.closed_over
    finally:
        context.closed_over = outer


def behind(results: Any) -> dict[int, torch.Tensor]:
    """The older tensors that the gradient of the running scope's results reaches, by id."""
    if context.scope is None or not (
        weights := [x for x in context.scope.captured.values() if x.requires_grad]
    ):
        return {}
    starts = [x.grad_fn for x in trees.flatten(results, trees.is_tensor)[0] if x.grad_fn is not None]
    reached = grad_attribute.upstream(starts, ())
    return {id(x): x for x in weights if torch.autograd.graph.get_gradient_edge(x).node in reached}


def note(results: Any) -> None:
    """To be called at the end of the torch code's scope."""
    if context.closed_over is not None:
        context.closed_over |= behind(results)


def linked(results: Any, weights: dict[int, torch.Tensor], error: str | None = None) -> Any:
    """In a trace, JAX has the weights' gradient. Otherwise a backward pass that asks for it raises."""
    sources, error = list(weights.values()), error or (None if context.tracing() else _NO_GRADIENT)

    def link(x: torch.Tensor) -> torch.Tensor:
        if not dtypes.is_inexact(x.dtype):
            return x
        return x + autograd.link([x.new_full((), -0.0)], sources, error)[0]

    if not (sources and torch.is_grad_enabled()):
        return results
    return trees.map_leaves(link, results, trees.is_tensor)
