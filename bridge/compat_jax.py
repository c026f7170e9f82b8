"""Every use of JAX's private API, so that a new JAX release breaks one file. Imports no torch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from jax._src import config, core, tree_util
from jax._src.interpreters import partial_eval


def current_trace() -> Any:
    """The innermost JAX transformation running on this thread, or None."""
    trace = core.trace_ctx.trace
    return None if isinstance(trace, core.EvalTrace) else trace


def staging_traces() -> Iterator[Any]:
    """The running transformations that record a program (`jit`, `scan`, `remat`), innermost first."""
    trace = core.trace_ctx.trace
    while trace is not None:
        if isinstance(trace, partial_eval.DynamicJaxprTrace):
            yield trace
        trace = getattr(trace, "parent_trace", None)


def eagerly() -> Any:
    """A context in which operations on concrete arrays run at once, even inside a trace."""
    return core.eval_context()


def trace_settings() -> Hashable:
    """The JAX settings that change a trace, as `jax.jit` keys its own cache on them."""
    return config.trace_context()


def is_pytree_node(cls: type) -> bool:
    return cls in tree_util._registry
