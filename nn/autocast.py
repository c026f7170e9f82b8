"""`torch.autocast` for Flax: the layers that torch would run in half precision get that `dtype`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx

_LAYERS = (
    *(linen.Dense, linen.DenseGeneral, linen.Einsum, linen.Conv, linen.ConvLocal, linen.ConvTranspose),
    *(nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose),
)


class Policy(NamedTuple):
    dtype: Any
    restores: bool = False
    """Each layer's result is cast back to the dtype of its input, since a loop's carry must keep its own."""


def applies_to(layer: Any) -> bool:
    return isinstance(layer, _LAYERS) and layer.dtype is None


def finish(policy: Policy | None, result: Any, arguments: Any) -> Any:
    if policy is None or not policy.restores or not isinstance(result, jax.Array):
        return result
    return result.astype(
        jnp.result_type(result, *(x for x in jax.tree.leaves(arguments) if hasattr(x, "dtype")))
    )
