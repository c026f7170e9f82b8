"""Torch's type promotion on arrays. JAX's own rules differ, so lowerings never rely on them."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from flaxbridge.base import dtypes


def result_type(*operands: Any) -> np.dtype:
    """The dtype in which torch combines these arrays and Python numbers."""
    probes: Any = tuple(
        type(x) if isinstance(x, bool | int | float | complex) else (x.dtype, x.ndim > 0)
        for x in operands
        if x is not None
    )
    return dtypes.canonical(_promote(probes, torch.get_default_dtype()))


@functools.cache
def _promote(probes: tuple[Any, ...], default: torch.dtype) -> torch.dtype:
    numbers = {bool: torch.bool, int: torch.int64, float: default, complex: default.to_complex()}
    result = None
    # Tensors with dimensions outrank 0-d ones, which outrank numbers, unless these are of a higher kind.
    for rank in (
        [dtypes.torch_dtype(p[0]) for p in probes if isinstance(p, tuple) and p[1]],
        [dtypes.torch_dtype(p[0]) for p in probes if isinstance(p, tuple) and not p[1]],
        [numbers[p] for p in probes if not isinstance(p, tuple)],
    ):
        if not rank:
            continue
        dtype = functools.reduce(torch.promote_types, rank)
        if result is None:
            result = dtype
        elif dtype.is_complex and result.is_floating_point:
            result = result.to_complex()
        elif _kind(dtype) > _kind(result):
            result = torch.promote_types(result, dtype)
    assert result is not None
    return result


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def math_dtype(dtype: Any) -> np.dtype:
    """The dtype that torch computes in: float32 for the 8 and 16-bit floats, else the dtype itself."""
    dtype = np.dtype(dtype)
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def widen(x: jax.Array) -> jax.Array:
    """`x` in its `math_dtype`."""
    return cast(x, math_dtype(x.dtype))


def cast(x: Any, dtype: Any) -> jax.Array:
    """An array or a Python number as an array of `dtype`, converted as torch converts."""
    dtype = np.dtype(dtype)
    if isinstance(x, bool | int | float | complex):
        # NumPy wraps an integer that is out of range and rounds a huge float to infinity, as torch does.
        with np.errstate(over="ignore", invalid="ignore"):
            return jnp.asarray(np.asarray(x).astype(dtype))
    if x.dtype == dtype:
        return x
    if x.dtype.itemsize == 1 and jnp.issubdtype(x.dtype, jnp.floating):
        # On a GPU, XLA drops a conversion to a narrower float and back. For a float8 that is more than rounding.
        x = jax.lax.optimization_barrier(x)
    if dtype == np.bool_:
        return x != 0
    if x.dtype == np.bool_ and jnp.issubdtype(dtype, jnp.inexact):
        # XLA turns a product with a converted mask into a selection, where NaN times 0 is 0.
        x = x.astype(jnp.uint8)
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        x = x.real
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
        # XLA saturates at a small integer's bounds, where torch wraps around.
        x = x.astype(jnp.int32)
    return x.astype(dtype)
