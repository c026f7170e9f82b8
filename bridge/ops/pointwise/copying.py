"""Copies and conversions. JAX arrays never change, so a copy of the same dtype costs nothing."""

from __future__ import annotations

from typing import Any

import jax
import torch

from flaxbridge.ops.promotion import cast
from flaxbridge.ops.shape.positions import broadcast
from flaxbridge.ops.table import aten, lowering


@lowering(aten.clone, aten._lazy_clone, aten._to_copy)
def convert(x: jax.Array, *, out: jax.ShapeDtypeStruct) -> jax.Array:
    return cast(x, out.dtype)


def _copy_meta(target: torch.Tensor, source: Any, non_blocking: bool) -> torch.Tensor:
    if (
        isinstance(source, torch.Tensor)
        and torch.broadcast_shapes(target.shape, source.shape) != target.shape
    ):
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(torch.broadcast_shapes(target.shape, source.shape))}"
        )
    return torch.empty_like(target)


@lowering(aten.copy.default, meta=_copy_meta)
def copy(target: jax.Array, source: Any, non_blocking: bool) -> jax.Array:
    return broadcast(cast(source, target.dtype), target.shape)
