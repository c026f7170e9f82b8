"""Torch functions and modules under JAX's transformations, and JAX functions on tensors."""

from flaxbridge.dispatch.calls import call_jax, call_torch, jax_view, torch_view
from flaxbridge.interop.attributes import extract_all_buffers, set_all_buffers
from flaxbridge.interop.jittable import JittableModule, extract_jax
from flaxbridge.interop.transforms import (
    fori_loop,
    gradient_checkpoint,
    j2t_autograd,
    jax_jit,
    jax_shard_map,
    jax_value_and_grad,
    wrap_jax_jit,
)

jax_view_elem, torch_view_elem = jax_view, torch_view

__all__ = [
    "JittableModule",
    "call_jax",
    "call_torch",
    "extract_all_buffers",
    "extract_jax",
    "fori_loop",
    "gradient_checkpoint",
    "j2t_autograd",
    "jax_jit",
    "jax_shard_map",
    "jax_value_and_grad",
    "jax_view",
    "jax_view_elem",
    "set_all_buffers",
    "torch_view",
    "torch_view_elem",
    "wrap_jax_jit",
]
