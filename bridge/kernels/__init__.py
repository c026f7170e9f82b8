"""Fast kernels in pure JAX, each with several back ends. Imports no torch."""

from flaxbridge.kernels.attention.dispatcher import attention, explain, flash_attention
from flaxbridge.kernels.cross_entropy import linear_cross_entropy
from flaxbridge.kernels.grouped import grouped_matmul

__all__ = ["attention", "explain", "flash_attention", "grouped_matmul", "linear_cross_entropy"]
