"""Every use of Flax's private API."""

from __future__ import annotations

import traceback
from typing import Any

from flax import linen, nnx
from flax.core import lift


class PreparedForSplit:
    """A base of NNX modules whose `_before_split()` runs whenever `nnx.split` or a transformation takes one apart."""

    def _graph_node_flatten(self: Any) -> Any:
        self._before_split()
        return super()._graph_node_flatten()  # type: ignore[misc]


def interceptors() -> tuple[Any, ...]:
    """Those of the `linen.intercept_methods` blocks that this thread is in."""
    return tuple(linen.module._global_interceptor_stack)


def metadata_of(variable: nnx.Variable) -> dict[str, Any]:
    """The very dict that it holds."""
    return variable._var_metadata


def running_linen_modules() -> list[Any]:
    """Those whose methods are running on this thread, innermost first."""
    return [module for module in reversed(linen.module._context.module_stack) if module is not None]


def in_scan_over_parameters() -> bool:
    """Whether a `linen.scan` is running that gives each step its own key for parameters."""
    frames = (x for x, _ in traceback.walk_stack(None) if x.f_globals is vars(lift))
    return any(
        is_split and any("params" in streams for streams in group)
        for names in (x.f_locals for x in frames if "rng_splits" in x.f_code.co_freevars)
        for group, is_split in zip(names["rng_groups"], names["rng_splits"], strict=True)
    )


def collection_of(kind: type) -> str:
    """The name of an NNX variable type's collection in Linen, or else the type's own name. Registers nothing."""
    names = nnx.variablelib.VariableTypeCache
    return next((name for name, known in names.items() if known is kind), kind.__name__)
