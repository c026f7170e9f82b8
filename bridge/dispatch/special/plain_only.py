"""What a plain tensor has and a traced one lacks: a count of writes, a place in memory, a sparse gradient."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_tensor
from flaxbridge.dispatch.devices import call_natively
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.state import lines
from flaxbridge.tensor.context import context
from flaxbridge.tensor.layout import MARKER

_VERSION = torch_tensor.getter("_version")
_QUESTIONS = {_VERSION: "_version", torch_tensor.getter("_base"): "_base"}
_QUESTIONS |= {torch.Tensor.is_pinned: "is_pinned()", torch.Tensor.is_inference: "is_inference()"}
_STRIDING = torch.as_strided, torch.Tensor.as_strided
_LOOKING_UP = F.embedding, F.embedding_bag, torch.gather, torch.Tensor.gather


def check(func: Any, args: Args, kwargs: Kwargs, *, is_users: bool) -> None:
    """Under JAX's transformations the tensors are on "jax", and only a cache that trusts `_version` goes wrong."""
    home, what = context.call_device(), None
    if func in _QUESTIONS and is_users and (home is not None or func == _VERSION):
        what = f"reads a tensor's {_QUESTIONS[func]}"
    elif func in _STRIDING and is_users and home is not None:
        has_offset = (args[3] if len(args) > 3 else kwargs.get("storage_offset")) is not None
        what = "gives as_strided an offset, which an argument may have too" if has_offset else None
    elif (
        func in _LOOKING_UP
        and home not in (None, MARKER)
        and (kwargs.get("sparse") or kwargs.get("sparse_grad"))
    ):
        is_tracked = any(x.requires_grad for x in trees.flatten(args, trees.is_tensor)[0])
        what = "asks for a sparse gradient" if is_tracked and torch.is_grad_enabled() else None
    if what is not None:
        error = errors.StateError(
            f"Traced code {what}{errors.users_line()}\nA program takes and gives only dense values. Do that "
            "outside the call."
        )
        raise eager.would_run(error, what)


def _checked(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if context.tracing():
        check(func, args, kwargs, is_users=lines.is_users_call())
    return call_natively(func, args, kwargs)


HANDLERS: dict[Any, Any] = dict.fromkeys((*_QUESTIONS, *_STRIDING, *_LOOKING_UP), _checked)
