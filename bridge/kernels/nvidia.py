"""What our kernels ask of an NVIDIA GPU."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

from jax import lax

_OLDEST_TRITON = (3, 6)
# JAX's names for the matmul precisions that a GPU's TF32 units meet.
_FAST = {None, "default", "fastest", "bfloat16", "high", "bfloat16_3x", "tensorfloat32"}


def compute_capability(device: Any) -> tuple[int, ...]:
    """Such as (9, 0) for an H100; empty for anything but an NVIDIA GPU."""
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return ()
    return tuple(int(part) for part in device.compute_capability.split("."))


def refusal(device: Any, *, is_symbolic: bool = False, needs_triton: bool = True) -> str | None:
    """Why a kernel can't run on this device, if it can't."""
    capability = compute_capability(device)
    if not capability:
        return f"it needs an NVIDIA GPU, and this call runs on {device.device_kind}"
    if capability < (8, 0):
        return f"it needs compute capability 8.0 or later, and this GPU has {capability[0]}.{capability[1]}"
    if is_symbolic:
        return "it needs sizes that are known when the program is traced"
    if needs_triton and _triton_version() < _OLDEST_TRITON:
        return "it needs Triton 3.6 or later, which torch's CUDA builds bring: pip install triton"
    return None


def triton_capability(device: Any) -> tuple[int, ...]:
    """The compute capability of a GPU that runs our Triton programs; empty for any other device."""
    return () if refusal(device) else compute_capability(device)


def is_exact(dtype: Any, precision: Any) -> bool:
    """Whether float32 matmuls must keep all their bits, which three TF32 matmuls do."""
    sides = precision if isinstance(precision, tuple) else (precision,)
    names = {side.name.lower() if isinstance(side, lax.Precision) else side for side in sides}
    return dtype.name == "float32" and not names <= _FAST


@functools.cache
def _triton_version() -> tuple[int, ...]:
    if importlib.util.find_spec("triton") is None:
        return ()
    import triton

    return tuple(int(part) for part in triton.__version__.split(".")[:2])
