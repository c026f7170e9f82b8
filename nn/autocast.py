"""`torch.autocast` for Flax: the layers that torch would run in half precision get that `dtype`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from flax import linen, nnx

_LAYERS = (
    *(linen.Dense, linen.DenseGeneral, linen.Einsum, linen.Conv, linen.ConvLocal, linen.ConvTranspose),
    *(nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose),
)


def _is_open(layer: Any) -> bool:
    return isinstance(layer, _LAYERS) and layer.dtype is None


def set_in_nnx(module: nnx.Module, dtype: Any) -> None:
    for _, node in nnx.iter_graph(module):
        if _is_open(node):
            node.dtype = dtype


@functools.cache
def _trace_setting() -> Any:
    """Part of JAX's cache keys, so that a layer under `linen.jit` is traced again for another dtype."""
    return jax.make_user_context()


@contextlib.contextmanager
def in_linen(dtype: Any) -> Iterator[None]:
    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if not _is_open(layer):
            return method(*args, **kwargs)
        object.__setattr__(layer, "dtype", dtype)  # The bound layer is this call's own copy.
        try:
            return method(*args, **kwargs)
        finally:
            object.__setattr__(layer, "dtype", None)

    with _trace_setting()(dtype), linen.intercept_methods(intercept):
        yield
