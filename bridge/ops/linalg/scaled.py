"""Matmuls of float8 matrices with scales, as torchao's float8 training calls them."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, decomposition, lowering

# Of `torch.nn.functional.ScalingType`.
_TENSORWISE, _ROWWISE = 0, 1
_SUPPORTED = (
    "The jax device takes float32 scales for whole matrices, or for the rows of mat_a and columns of mat_b"
)


def _meta(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, scale_result: Any, dtype: Any, _: bool
) -> Any:
    # Torch's meta kernel checks the layouts and alignment that cuBLAS wants, which XLA sees to.
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})")
    if not all(x.is_floating_point() and x.element_size() == 1 and "float8" in str(x.dtype) for x in (a, b)):
        raise RuntimeError(f"Expected mat1 and mat2 to be Float8 matrices, got {a.dtype} and {b.dtype}")
    whole = scale_a.numel() == scale_b.numel() == 1
    by_rows = (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1]))
    if not (whole or by_rows) or {scale_a.dtype, scale_b.dtype} != {torch.float32}:
        found = " and ".join(f"{x.dtype} {list(x.shape)}" for x in (scale_a, scale_b))
        raise RuntimeError(f"Invalid scaling configuration. {_SUPPORTED}, but got {found}.")
    if bias is not None and bias.numel() != b.shape[1]:
        raise RuntimeError(f"Bias must be size {b.shape[1]} but got {bias.numel()}")
    return a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)


@lowering(aten._scaled_mm.default, meta=_meta)
def scaled_mm(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None,
    scale_result: Array | None,
    dtype: Any,
    use_fast_accum: bool,
    *,
    out: Any,
) -> Array:
    """XLA runs a dot of float8 operands on the GPU's float8 units. The scales then fuse into the result's readers."""
    # Unscaled sums need float32's range, which bfloat16 has too.
    sums = jnp.bfloat16 if out.dtype == jnp.bfloat16 else jnp.float32
    precision = lax.Precision.DEFAULT if use_fast_accum else lax.Precision.HIGHEST
    y = widen(lax.dot(a, b, precision=precision, preferred_element_type=sums))
    y = y * (scale_a.reshape(-1, 1) * scale_b.reshape(1, -1))
    y = y if bias is None else y + widen(bias).ravel()
    if out.dtype.itemsize > 1:
        return y
    largest = float(jnp.finfo(out.dtype).max)
    return jnp.clip(y if scale_result is None else y / scale_result.reshape(()), -largest, largest)


@decomposition(aten._scaled_mm_v2.default)
def scaled_mm_by_recipes(
    a: Any, b: Any, scale_a: Any, recipe_a: Any, _: Any, scale_b: Any, recipe_b: Any, __: Any, *rest: Any
) -> torch.Tensor:
    bias, dtype, contracted, use_fast_accum = rest
    if list(recipe_a) != list(recipe_b) or list(recipe_a) not in ([_TENSORWISE], [_ROWWISE]):
        raise NotImplementedError(f"{_SUPPORTED}, and has no scales for blocks.")
    if contracted and [dim % 2 for dim in contracted] != [1, 0]:
        raise NotImplementedError(
            f"scaled_mm contracts dimensions (1, 0), not {contracted}. Transpose the matrices."
        )
    return aten._scaled_mm(a, b, scale_a[0], scale_b[0], bias, None, dtype, use_fast_accum)
