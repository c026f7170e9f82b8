"""The switches of `env.config`."""

from __future__ import annotations

import dataclasses

import torch


@dataclasses.dataclass(slots=True)
class Configuration:
    debug_print_each_op: bool = False
    """Print the name of every operator."""
    debug_print_each_op_operands: bool = False
    """Print every operator with the shapes and dtypes of its operands."""
    debug_accuracy_for_each_op: bool = False
    """Also run every eager operator in plain torch on the CPU, and raise where the two differ."""
    debug_mixed_tensor: bool = False
    """Raise where an eager operator mixes plain and bridge tensors, instead of copying the plain ones in."""
    allow_mixed_math_with_scalar_tensor: bool = True
    """Let plain 0-d tensors mix with bridge tensors, as they do with CUDA tensors in torch."""
    use_dlpack_for_data_conversion: bool = True
    """Move CUDA tensors on the device. False sends them through the host."""
    treat_cuda_as_jax_device: bool | None = None
    """Read "cuda" as "jax". None: only where torch has no CUDA device."""
    internal_respect_torch_return_dtypes: bool = True
    """Accepted from torchax programs. Results have torch's dtypes whatever it says."""
    use_int32_for_index: bool = False
    """Accepted from torchax programs. Indices are stored in 32 bits exactly when JAX's x64 is off."""

    def cuda_means_jax(self) -> bool:
        choice = self.treat_cuda_as_jax_device
        return not torch.cuda.is_available() if choice is None else choice

    def wants_debugging(self) -> bool:
        return (
            self.debug_print_each_op
            or self.debug_print_each_op_operands
            or self.debug_accuracy_for_each_op
            or self.debug_mixed_tensor
            or not self.allow_mixed_math_with_scalar_tensor
        )
