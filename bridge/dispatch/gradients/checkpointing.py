"""`torch.utils.checkpoint` as `jax.checkpoint`, in code that JAX differentiates.

The checkpointed function may write to any tensor, and hand its own to hooks and caches. So every value that it
makes is a result of `jax.checkpoint`, and JAX drops those that nothing reads.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.utils.checkpoint import noop_context_fn

from flaxbridge.base import errors
from flaxbridge.base.compat import jax_core, torch_autograd, torch_modes
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.state import lines
from flaxbridge.tensor.context import Region, context, next_serial

# The key under which the nodes of an exported graph say which checkpoint they are in.
ANNOTATION = "flaxbridge_checkpoint"


def applies() -> bool:
    return context.is_differentiated() and not torch_autograd.in_func_transform()


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the body of `torch.utils.checkpoint.checkpoint`."""
    exporting = context.scope is not None and torch.compiler.is_exporting()
    if not (applies() or exporting):
        return torch.compiler.disable(torch_autograd.CHECKPOINT_BODY)(function, *args, **kwargs)
    block = kwargs.pop("context_fn", noop_context_fn)()[0]
    for option in ("use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop"):
        kwargs.pop(option, None)
    if exporting:
        with (
            torch.fx.traceback.preserve_node_meta(),
            torch.fx.traceback.annotate({ANNOTATION: next_serial()}),
        ):
            return function(*args, **kwargs)
    # The mode of a selective checkpoint would keep tensors for a second run that never comes.
    with contextlib.nullcontext() if torch_modes.is_dispatch_mode(block) else block:
        return recomputed(function, *args, **kwargs)


def where_differentiated(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as a checkpoint of whichever framework takes its gradient."""
    if not context.tracing():
        return torch.utils.checkpoint.checkpoint(lambda: function(*args), use_reentrant=False)
    return recomputed(function, *args) if applies() else function(*args)


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, whose activations the backward pass computes again."""
    outer, region, draws = context.region, Region(context.owning_trace()), randomness.can_draw()
    key = randomness.next_key() if draws and context.keys is None else None
    found: list[Any] = []

    def body() -> list[jax.Array]:
        region.trace, context.region = jax_core.current_trace(), region
        keys = randomness.continued() if key is None else randomness.keyed(key)
        try:
            with keys if draws else contextlib.nullcontext():
                result = function(*args, **kwargs)
        finally:
            context.region = outer
        found[:] = (
            result,
            [cell for cell in region.cells if jax_core.is_tracer_of(region.trace, getattr(*cell))],
        )
        return [getattr(*cell) for cell in found[1]]

    try:
        values = jax.checkpoint(body)()
    except errors.TracedValueError:
        if jax_core.staging_trace() is not None:
            raise
        # Under `jax.grad` alone the code may read values, which `jax.checkpoint` hides.
        for (holder, name), value in region.cells.items():
            setattr(holder, name, value)
        return function(*args, **kwargs)
    for (holder, name), value in zip(found[1], values, strict=True):
        setattr(holder, name, value)
    for reads in lines.listeners():
        reads.recomputed.update(holder for holder, _ in region.cells)
    if outer is not None:
        outer.cells = region.cells | outer.cells
    return found[0]
