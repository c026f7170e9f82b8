"""`torch.hash_tensor`: the exclusive or of the elements' bits, widened to 64."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxbridge.ops.table import aten, lowering


@lowering(aten.hash_tensor.default)
def hash_tensor(
    x: jax.Array, dims: Sequence[int], *, keepdim: bool, mode: int, out: jax.ShapeDtypeStruct
) -> jax.Array:
    if jnp.iscomplexobj(x):
        raise NotImplementedError(
            f"hash_tensor is not implemented for {x.dtype}. Use torch.view_as_real first."
        )
    wide = lax.stop_gradient(x).astype(np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else np.int64)
    axes = [dim % x.ndim for dim in dims] if dims and x.ndim else range(x.ndim)
    bits = lax.bitcast_convert_type(wide, np.uint64)
    return lax.reduce(bits, np.uint64(0), lax.bitwise_xor, tuple(axes)).reshape(out.shape)
