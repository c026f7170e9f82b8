"""Notices a wish for the gradient of a result that another result was computed from.

In torch the two are joined by nodes of its graph. A program is one node, so that part of the gradient stays inside it.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from flaxbridge.base import errors
from flaxbridge.base.compat import torch_modes, torch_tensor

Feeds = list[tuple[int, list[int]]]
"""The position of each such result among a call's leaves, with those of the results that it feeds."""


def watch(leaves: Sequence[Any], feeds: Feeds) -> None:
    with torch_modes.no_torch_functions():
        tracked = [(leaves[i], fed) for i, fed in feeds if leaves[i].grad_fn is not None]
        watched = [(weakref.ref(x), [leaves[j].output_nr for j in fed]) for x, fed in tracked]
        if tracked:
            tracked[0][0].grad_fn.register_prehook(lambda gradients: _check(watched, gradients))


def _check(watched: list[Any], gradients: Sequence[torch.Tensor | None]) -> None:
    for ref, fed in watched:
        if (
            (x := ref()) is not None
            and torch_tensor.wants_gradient(x)
            and any(gradients[i] is not None for i in fed)
        ):
            raise errors.StateError(
                f"retain_grad() or register_hook() was called on a result of shape {tuple(x.shape)} after a compiled "
                "call, which computed another of its results from it. That part of its gradient stays inside the "
                "program. Call either inside forward or a forward hook, right where the tensor is made."
            )
