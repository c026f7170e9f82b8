"""Torch functions and modules under JAX's transformations, and JAX functions on tensors."""

from flaxbridge.interop.modules import JittableModule, extract_jax
from flaxbridge.interop.transforms import (
    gradient_checkpoint,
    j2t_autograd,
    jax_jit,
    jax_shard_map,
    jax_value_and_grad,
)
from flaxbridge.runtime.calls import call_jax, call_torch, jax_view, torch_view

__all__ = [
    "JittableModule",
    "call_jax",
    "call_torch",
    "extract_jax",
    "gradient_checkpoint",
    "j2t_autograd",
    "jax_jit",
    "jax_shard_map",
    "jax_value_and_grad",
    "jax_view",
    "torch_view",
]
