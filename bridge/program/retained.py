"""Notices a wish for the gradient of a result that another result was computed from.

In torch the two are joined by nodes of its graph. A program is one node, so that part of the gradient stays inside it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from flaxbridge.base import errors
from flaxbridge.base.compat import torch_modes, torch_tensor

Feeds = list[tuple[int, list[int]]]
"""The position of each such result among those with a gradient, with those of the results that it feeds."""


def watch(results: Sequence[torch.Tensor], feeds: Feeds) -> None:
    with torch_modes.no_torch_functions():
        if (node := results[0].grad_fn) is not None:
            watched = [(weakref.ref(x), x.output_nr) for x in results]
            node.register_prehook(functools.partial(_check, watched, feeds))


def _check(watched: list[Any], feeds: Feeds, gradients: Sequence[torch.Tensor | None]) -> None:
    for i, fed in feeds:
        if (x := watched[i][0]()) is None or not torch_tensor.wants_gradient(x):
            continue
        if any(gradients[watched[j][1]] is not None for j in fed):
            raise errors.StateError(
                f"retain_grad() or register_hook() was called on a result of shape {tuple(x.shape)} after a "
                "compiled call, which computed another of its results from it. That part of its gradient stays "
                "inside the program. Call either in forward or a forward hook, right where the tensor is made."
            )
