"""Flax modules inside torch, and the attention function for Flax's layers."""

from flaxbridge.nn.attention import dot_product_attention
from flaxbridge.nn.flax_in_torch import FlaxNNModule

__all__ = ["FlaxNNModule", "dot_product_attention"]
