"""Conversions of one tensor or dtype, under the names that torchax programs import them by."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import torch

import flaxbridge
from flaxbridge.base import dtypes

__all__ = ["j2t", "j2t_dtype", "t2j", "t2j_dtype"]


def t2j(t: torch.Tensor, use_dlpack: bool = True) -> jax.Array:
    """`env.t2j_copy(t)`. `env.config` decides about DLPack, so `use_dlpack` changes nothing."""
    return flaxbridge.default_env().t2j_copy(t)


def j2t(x: jax.Array, use_dlpack: bool = True) -> torch.Tensor:
    """`env.j2t_copy(x)`, which is a plain CPU tensor. `use_dlpack` changes nothing."""
    return flaxbridge.default_env().j2t_copy(x)


def t2j_dtype(dtype: torch.dtype | None) -> np.dtype | None:
    """The JAX dtype with the same bits, whatever JAX's x64 setting is."""
    return None if dtype is None else dtypes.jax_dtype(dtype)


def j2t_dtype(dtype: Any) -> torch.dtype | None:
    """The torch dtype with the same bits."""
    return None if dtype is None else dtypes.torch_dtype(np.dtype(dtype))
