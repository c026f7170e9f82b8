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
    check_traced_values: bool = True
    """Run torch's checks of values, such as an index's range, in compiled programs and under `jax.jit`."""
    internal_respect_torch_return_dtypes: bool = True
    """Accepted from torchax programs. Results have torch's dtypes whatever it says."""
    use_int32_for_index: bool = False
    """Accepted from torchax programs. Indices have torch's dtypes whatever it says."""
    _cuda_is_jax: bool | None = dataclasses.field(default=None, repr=False)

    @property
    def treat_cuda_as_jax_device(self) -> bool:
        """Read "cuda" as "jax". By default only where torch has no CUDA device."""
        # Asked late, since the question initialises CUDA's driver.
        return not torch.cuda.is_available() if self._cuda_is_jax is None else self._cuda_is_jax

    @treat_cuda_as_jax_device.setter
    def treat_cuda_as_jax_device(self, choice: bool | None) -> None:
        self._cuda_is_jax = choice

    def wants_debugging(self) -> bool:
        return (
            self.debug_print_each_op
            or self.debug_print_each_op_operands
            or self.debug_accuracy_for_each_op
            or self.debug_mixed_tensor
            or not self.allow_mixed_math_with_scalar_tensor
        )
