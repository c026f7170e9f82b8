"""Flax modules inside torch, torch modules inside Flax, and the attention function for Flax's layers."""

# First, so that a JAX that is too old or too new is refused by name before Flax fails on it.
from flaxbridge.base import versions

versions.require("jax")
versions.require_nnx()

# ruff: noqa: E402
from flaxbridge.nn.attention import dot_product_attention
from flaxbridge.nn.flax_module import FlaxNNModule
from flaxbridge.nn.jax_module import JaxModule
from flaxbridge.nn.pretrained import PretrainedModel, from_pretrained
from flaxbridge.nn.torch_in_linen import TorchToLinen
from flaxbridge.nn.torch_in_nnx import TorchToNNX

__all__ = [
    "FlaxNNModule",
    "JaxModule",
    "PretrainedModel",
    "TorchToLinen",
    "TorchToNNX",
    "dot_product_attention",
    "from_pretrained",
]
