"""Our own flash attention for NVIDIA GPUs, written in Triton, which loads only when the kernel is used."""

from __future__ import annotations

import functools
from typing import Any

from jax import Array

from flaxbridge.kernels import nvidia
from flaxbridge.kernels.attention.backends import blockwise, fused
from flaxbridge.kernels.attention.call import Call
from flaxbridge.kernels.attention.derivatives import Backward, Forward, attend_with

_LARGEST_HEAD = 256


def refusal(call: Call, device: Any) -> str | None:
    if reason := nvidia.refusal(device, is_symbolic=call.is_symbolic):
        return reason
    if call.q.dtype.name == "float64":
        return "it takes float16, bfloat16 and float32, not float64"
    if (head_dim := max(call.q.shape[3], call.v.shape[3])) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}, got {head_dim}"
    return None


def attend(call: Call, device: Any) -> Array:
    return attend_with(*both_passes(device), call)


def both_passes(device: Any) -> tuple[Forward, Backward]:
    from flaxbridge.kernels.attention.flash import passes

    capability = nvidia.compute_capability(device)
    return fused.both_passes(
        "cuda",
        functools.partial(passes.forward, capability=capability),
        functools.partial(passes.backward, capability=capability),
        blockwise.forward,
        same_statistics=True,
    )
