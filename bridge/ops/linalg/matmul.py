"""Matrix and vector products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from flaxbridge.base import dtypes
from flaxbridge.base.compat import jax_core
from flaxbridge.kernels import grouped
from flaxbridge.ops.promotion import cast, math_dtype, widen
from flaxbridge.ops.shape.positions import broadcast
from flaxbridge.ops.table import aten, decomposition, lowering

_ALIGNMENT, _TILE, _WORTH_PADDING = 8, 64, 512

# Torch's meta kernels for products accept mixed dtypes and addends that are too large, so these replace them.


def _product_meta(rank: int, a: torch.Tensor, b: torch.Tensor, out_dtype: Any = None) -> torch.Tensor:
    names = ("mat1", "mat2") if rank == 2 else ("batch1", "batch2")
    for name, operand in zip(names, (a, b), strict=True):
        if operand.ndim != rank:
            kind = "matrix" if rank == 2 else "3D tensor"
            raise RuntimeError(f"{name} must be a {kind}, got {operand.ndim}-D tensor")
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        shapes = " and ".join("x".join(map(str, operand.shape)) for operand in (a, b))
        raise RuntimeError(f"{names[0]} and {names[1]} shapes cannot be multiplied ({shapes})")
    if a.dtype != b.dtype:
        raise RuntimeError(
            f"{names[0]} and {names[1]} must have the same dtype, but got {a.dtype} and {b.dtype}"
        )
    if a.dtype == torch.bool:
        raise NotImplementedError("Matrix products are not implemented for 'Bool'")
    if out_dtype not in (None, a.dtype) and (out_dtype != torch.float32 or a.element_size() != 2):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=out_dtype)


def _sum_meta(addend: torch.Tensor, product: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
    if addend.dtype not in (operand.dtype, product.dtype):
        raise RuntimeError(
            f"self and mat2 must have the same dtype, but got {addend.dtype} and {operand.dtype}"
        )
    addend.expand(product.shape)
    return product


def _addmm_meta(x: Any, a: Any, b: Any, out_dtype: Any = None, **_: Any) -> torch.Tensor:
    return _sum_meta(x, _product_meta(2, a, b, out_dtype), b)


def _baddbmm_meta(x: Any, a: Any, b: Any, out_dtype: Any = None, **_: Any) -> torch.Tensor:
    return _sum_meta(x, _product_meta(3, a, b, out_dtype), b)


def _addbmm_meta(x: Any, a: Any, b: Any, **_: Any) -> torch.Tensor:
    return _sum_meta(x, a.new_empty(_product_meta(3, a, b).shape[1:]), b)


def _mv_meta(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    if matrix.ndim != 2 or vector.ndim != 1:
        raise RuntimeError(f"vector + matrix @ vector expected, got 1, {matrix.ndim}, {vector.ndim}")
    return _product_meta(2, matrix, vector[:, None]).squeeze(1)


def matmul(a: Array, b: Array, dtype: Any) -> Array:
    if _gains_by_padding(a, b):
        inner, columns = ((0, -size % _TILE if size % _ALIGNMENT else 0) for size in b.shape)
        padded = jnp.pad(a, ((0, 0), inner)), jnp.pad(b, (inner, columns))
        return jnp.matmul(*padded, preferred_element_type=dtype)[:, : b.shape[1]]
    return jnp.matmul(a, b, preferred_element_type=math_dtype(dtype) if _needs_exact_terms(a, b) else dtype)


def _needs_exact_terms(a: Array, b: Array) -> bool:
    """On a GPU, XLA multiplies by a vector elementwise and then sums, so it rounds each half-precision term.

    Exact terms for a matrix with one row would slow decoding by 8%, so that takes accuracy mode.
    """
    if jax_core.default_platform() != "gpu":
        return False
    return min(a.ndim, b.ndim) == 1 or (dtypes.x64_enabled() and 1 in (a.shape[-2], b.shape[-1]))


def _gains_by_padding(a: Array, b: Array) -> bool:
    """A GPU's matrix units load rows that are a multiple of 16 bytes, and others at half the speed or less.

    GPT-2's vocabulary of 50,257 is such a size. Copying an operand pays only if the product is large every way.
    """
    sizes = (*a.shape, *b.shape)
    if jax_core.default_platform() != "gpu" or (a.ndim, b.ndim) != (2, 2) or a.dtype.itemsize != 2:
        return False
    if not jnp.issubdtype(a.dtype, jnp.floating) or any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    return min(sizes) >= _WORTH_PADDING and any(size % _ALIGNMENT for size in b.shape)


@lowering(aten.mm, meta=lambda *args: _product_meta(2, *args), precision="matmul")
@lowering(aten.bmm, meta=lambda *args: _product_meta(3, *args), precision="matmul")
@lowering(aten.mv, meta=_mv_meta)
@lowering(aten.dot, aten._int_mm)
def product(a: Array, b: Array, out_dtype: Any = None, *, out: Any) -> Array:
    return matmul(a, b, out.dtype)


@lowering(aten.vdot)
def vdot(a: Array, b: Array) -> Array:
    return jnp.vdot(a, b)


def _scaled_sum(addend: Array, term: Array, beta: Any, alpha: Any) -> Array:
    if alpha != 1:
        term = term * cast(alpha, term.dtype)
    if beta == 0:
        # The addend may be uninitialised, so that not even its NaNs count.
        return term
    addend = cast(addend, term.dtype)
    return term + broadcast(addend if beta == 1 else addend * cast(beta, term.dtype), term.shape)


def biased_product_dtype(dtype: Any) -> Any:
    """The dtype in which to hand a product to the sum with its bias.

    Accelerators add the bias inside the product's kernel, and a float32 product would make the backward
    products float32 too. The CPU multiplies in float32 anyway, and would round twice.
    """
    return math_dtype(dtype) if jax_core.default_platform() == "cpu" else dtype


@lowering(aten.addmm, meta=_addmm_meta, precision="matmul")
@lowering(aten.baddbmm, meta=_baddbmm_meta, precision="matmul")
@lowering(aten.addmv, meta=lambda x, a, b, **_: _sum_meta(x, _mv_meta(a, b), b))
def add_product(
    x: Array, a: Array, b: Array, out_dtype: Any = None, *, beta: Any, alpha: Any, out: Any
) -> Array:
    term = matmul(a, b, biased_product_dtype(out.dtype))
    if alpha == 0:
        term = jnp.zeros_like(term)
    return _scaled_sum(x, term if alpha == 1 and beta in (0, 1) else widen(term), beta, alpha)


@lowering(aten.addbmm, meta=_addbmm_meta, precision="matmul")
def addbmm(x: Array, a: Array, b: Array, *, beta: Any, alpha: Any) -> Array:
    term = jnp.einsum("bij,bjk->ik", a, b, preferred_element_type=math_dtype(a.dtype))
    return _scaled_sum(x, term, beta, alpha)


@decomposition(aten.addbmm_)
def addbmm_in_place(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> torch.Tensor:
    # Unlike other in-place operators, this one grows its target to the result's shape.
    result = torch.addbmm(x, a, b, **scales)
    return x.resize_(result.shape).copy_(result)


def _trilinear_meta(a: Any, b: Any, c: Any, *dims: Any) -> torch.Tensor:
    if not a.dtype == b.dtype == c.dtype:
        raise RuntimeError(f"expected operands of one dtype, but got {a.dtype}, {b.dtype} and {c.dtype}")
    rank = a.ndim + len(dims[0])
    shapes = []
    for operand, missing in zip((a, b, c), dims, strict=False):
        sizes = dict(zip(_other_axes(rank, missing), operand.shape, strict=True))
        shapes.append([sizes.get(axis, 1) for axis in range(rank)])
    shape = torch.broadcast_shapes(*shapes)
    return a.new_empty([shape[axis] for axis in _other_axes(rank, dims[3])])


def _other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return sorted(set(range(rank)) - {axis % rank for axis in axes})


@lowering(aten._trilinear, meta=_trilinear_meta, precision="matmul")
def trilinear(a: Array, b: Array, c: Array, *dims: Any, out: Any) -> Array:
    rank = a.ndim + len(dims[0])
    axes = [_other_axes(rank, missing) for missing in dims[:4]]
    kept = [axis for axis in axes[3] if any(axis in present for present in axes[:3])]
    return jnp.einsum(widen(a), axes[0], widen(b), axes[1], widen(c), axes[2], kept).reshape(out.shape)


def _grouped_meta(a: Any, b: Any, offsets: Any, bias: Any, out_dtype: Any) -> torch.Tensor:
    # Torch's meta kernel describes the CUDA kernel, which takes only bfloat16.
    if a.ndim not in (2, 3) or b.ndim not in (2, 3):
        raise RuntimeError(f"mat_a and mat_b have to be 2 or 3d, got {a.ndim}d and {b.ndim}d")
    if (offsets is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError("Have to provide offsets if there is a 2d matrix, or no offset if both are 3d")
    if bias is not None:
        raise RuntimeError("Bias not supported yet")
    if out_dtype not in (None, a.dtype):
        raise RuntimeError("Grouped gemm output dtype must match `mat_a` dtype")
    if offsets is None:
        return _product_meta(3, a, b)
    if offsets.ndim != 1 or offsets.dtype != torch.int32:
        raise RuntimeError("Offsets have to be a 1D int32 tensor")
    if any(operand.ndim == 3 and operand.shape[0] != offsets.shape[0] for operand in (a, b)):
        raise RuntimeError("matrix batch sizes have to match")
    matrix = _product_meta(2, a.new_empty(a.shape[-2:]), b.new_empty(b.shape[-2:]))
    return matrix.new_empty((offsets.shape[0], *matrix.shape)) if a.ndim == b.ndim else matrix


@lowering(aten._grouped_mm, meta=_grouped_meta, precision="matmul")
def grouped_mm(
    a: Array, b: Array, offsets: Array | None, bias: None, out_dtype: Any, *, strides: Any
) -> Array:
    if offsets is None:
        return jnp.matmul(a, b)
    if a.ndim == b.ndim:
        return grouped.by_sums(a.T, b, offsets)
    if a.ndim == 3:
        return grouped.by_rows(b.T, a, offsets, transposed=True).T
    # Models store `(experts, out, in)` and pass a transposed view. Turned back, it needs no copy.
    transposed = isinstance(strides[1][1], int) and strides[1][1] == 1
    return grouped.by_rows(a, b.mT if transposed else b, offsets, transposed=transposed)
