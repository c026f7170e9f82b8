"""Triton kernels for one token of decoding on an NVIDIA GPU. Their modules import Triton, and this one does not."""

from __future__ import annotations

from typing import Any

from flaxbridge.kernels import nvidia

DTYPES = ("bfloat16", "float16", "float32")


def capability_of(device: Any) -> tuple[int, ...]:
    """The compute capability to compile for; empty if the kernels can't run on this device."""
    return nvidia.triton_capability(device)
