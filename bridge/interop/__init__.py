"""Torch functions and modules under JAX's transformations, and JAX functions on tensors."""

from flaxbridge.runtime.calls import call_jax, call_torch, jax_view, torch_view

__all__ = ["call_jax", "call_torch", "jax_view", "torch_view"]
