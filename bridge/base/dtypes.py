"""Torch's dtypes beside JAX's, and what the user's JAX code gets for 64-bit types while x64 is off."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

_SHARED_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_TO_JAX: dict[torch.dtype, np.dtype] = {getattr(torch, n): np.dtype(getattr(jnp, n)) for n in _SHARED_NAMES}
_TO_TORCH = {jax_type: torch_type for torch_type, jax_type in _TO_JAX.items()}
_NARROWED = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}

ACCURACY_HINT = "To hand 64-bit values to JAX code, call flaxbridge.enable_accuracy_mode() first."
DOES_NOT_FIT = f"An integer does not fit in JAX's {{}}. {ACCURACY_HINT}"


def x64_enabled() -> bool:
    return bool(jax.enable_x64.value)


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The JAX dtype with the same bits, whatever x64 says."""
    if dtype not in _TO_JAX:
        raise TypeError(f"JAX has no counterpart of {dtype}. Convert the tensor to another dtype first.")
    return _TO_JAX[dtype]


def torch_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype with the same bits."""
    if dtype not in _TO_TORCH:
        if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or np.dtype(dtype) not in _TO_TORCH:
            raise TypeError(f"torch has no counterpart of {dtype}. Convert the array to another dtype first.")
        dtype = np.dtype(dtype)
    return _TO_TORCH[dtype]


def has_torch_dtype(array: Any) -> bool:
    """False for random keys, `float0` gradients and other arrays that torch can't hold."""
    return array.dtype in _TO_TORCH


def is_key(x: Any) -> bool:
    """Whether `x` is an array of JAX's random keys, or stands for one."""
    is_array = isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    return is_array and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_narrowed(dtype: torch.dtype) -> bool:
    """Whether the user's JAX code gets tensors of this dtype in half their width right now."""
    return dtype in _NARROWED and not x64_enabled()


def canonical(dtype: torch.dtype) -> np.dtype:
    """The dtype in which the user's JAX code gets such a tensor."""
    return jax_dtype(_NARROWED[dtype] if is_narrowed(dtype) else dtype)


def as_jax_reads(array: np.ndarray) -> np.ndarray:
    """NumPy's floats in the width that `jax.jit` would give them. Integers are kept whole."""
    return (
        array.astype(canonical(torch_dtype(array.dtype)), copy=False) if array.dtype.kind in "fc" else array
    )


def is_double(dtype: torch.dtype) -> bool:
    return dtype in (torch.float64, torch.complex128)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def narrow(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor in its canonical dtype. Integers that don't fit raise."""
    if not is_narrowed(tensor.dtype):
        return tensor
    result = tensor.to(_NARROWED[tensor.dtype])
    if not is_inexact(tensor.dtype) and not torch.equal(result.to(tensor.dtype), tensor):
        raise OverflowError(DOES_NOT_FIT.format(canonical(tensor.dtype)))
    return result
