"""CUDA's autocast for a trace that will run on a GPU.

Traced tensors look like host tensors, so torch would give them the CPU's policy, and would ignore a model's own
`torch.autocast("cuda")` blocks. So CUDA's policy is applied here. To code that sees the marker as its tensors'
device, "cpu" means CUDA's setting too.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from flaxbridge.base import patching
from flaxbridge.base.compat import jax_core, torch_autocast, torch_ops
from flaxbridge.dispatch import signatures
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.state import lines
from flaxbridge.tensor.context import context

_BLOCKS = "torch.amp", "torch.cpu.amp", "contextlib"
# The other operators that torch has a rule for run in float32.
_IN_LOWER_PRECISION = {
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "prelu", "linear", "einsum"),
    *(
        "conv_transpose1d",
        "conv_transpose2d",
        "conv_transpose3d",
        "cudnn_convolution",
        "cudnn_convolution_transpose",
    ),
    *("matmul", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm", "linalg_vecdot"),
    *("chain_matmul", "linalg_multi_dot", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
}
_IN_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put"),
    *("tensordot", "scatter_add"),
}


def is_eligible(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


def cast(args: Args, kwargs: Kwargs, dtype: torch.dtype) -> tuple[Args, Kwargs]:
    return signatures.substitute(args, kwargs, torch.Tensor, lambda x: x.to(dtype) if is_eligible(x) else x)


def _by_cuda_policy(op: Any, args: Args, kwargs: Kwargs) -> Any:
    schema, dtype = torch_ops.schema(op), torch.float32
    if schema.name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Drop the "
            "sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )
    # A sum or a softmax that is given a dtype keeps it.
    names = [a.name for a in schema.positional]
    if (dict(zip(names, args, strict=False)) | kwargs).get("dtype") is not None:
        return op(*args, **kwargs)
    if schema.name in _IN_LOWER_PRECISION:
        dtype = torch.get_autocast_dtype("cuda")
    elif schema.name in _IN_WIDEST:
        found = {x.dtype for x in signatures.tensors_in(args, kwargs) if is_eligible(x)}
        dtype = found.pop() if len(found) == 1 else dtype
    given, (args, kwargs) = args, cast(args, kwargs, dtype)
    result = op(*args, **kwargs)
    return result.to(given[0].dtype) if schema.name in ("roi_align", "deform_conv2d") else result


def _means_the_cpu() -> bool:
    """Whether "cpu" comes from code that sees its tensors on CUDA. Torch's own code sees the marker."""
    if (device := context.call_device()) is None or device.type != "cuda":
        return False
    homes = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return not lines.is_library(next(x for x in homes if not x.startswith(_BLOCKS)))


def _as_cuda(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if context.autocast_device != "cuda":
        return original(*args, **kwargs)
    given = [*args, *kwargs.values()]
    name = given.pop(0) if given and isinstance(given[0], str) else "cuda"
    if name not in ("cpu", "cuda"):
        return original(*args, **kwargs)
    if name == "cpu" and _means_the_cpu():  # The real setting would apply to traced tensors.
        return original(torch_autocast.IDLE_DEVICE, *given)
    if original.__name__ == "set_autocast_enabled":
        original(torch_autocast.SPARE_DEVICE, *given)
    return original("cuda", *given)


def _cast_inputs(original: Any, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    traced = (
        context.autocast_device == "cuda" == device_type and isinstance(value, torch.Tensor) and value.is_cpu
    )
    return original(value, "cpu" if traced else device_type, dtype)


def _patch(undo: contextlib.ExitStack) -> None:
    names = "is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"
    wrappers = {(torch, name): _as_cuda for name in names} | {torch_autocast.INPUT_CAST: _cast_inputs}
    for (owner, name), wrapper in wrappers.items():
        undo.enter_context(patching.replaced(owner, name, functools.partial(wrapper, getattr(owner, name))))


_PATCHES = patching.Shared(_patch)


def dtype_on(device: torch.device | None) -> torch.dtype | None:
    """Autocast's dtype for a call on `device`, or None if it is off. None as a device means JAX's hardware."""
    if device is not None:
        kind = device.type
    elif torch.is_autocast_enabled("cpu") or not torch.is_autocast_enabled("cuda"):
        kind = "cpu"
    else:
        kind = "cuda" if _hardware() == "cuda" else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _hardware() -> str:
    return "cuda" if jax_core.default_platform() in ("gpu", "cuda") else "cpu"


@contextlib.contextmanager
def as_on(device: torch.device | None) -> Iterator[None]:
    """Gives traced code the autocast of the device that it will run on. The outermost block decides."""
    if context.autocast_device is not None:
        yield
        return
    kind, dtype = _hardware() if device is None else device.type, dtype_on(device)
    with contextlib.ExitStack() as stack:
        if kind == "cuda":
            for name, enabled in (
                ("cpu", False),
                ("cuda", bool(dtype)),
                (torch_autocast.SPARE_DEVICE, bool(dtype)),
            ):
                stack.callback(torch.set_autocast_enabled, name, torch.is_autocast_enabled(name))
                torch.set_autocast_enabled(name, enabled)
            stack.callback(torch.set_autocast_dtype, "cuda", before := torch.get_autocast_dtype("cuda"))
            torch.set_autocast_dtype("cuda", dtype or before)
            stack.enter_context(_PATCHES)
            stack.enter_context(torch_autocast.in_place_of_cuda(_by_cuda_policy))
        stack.callback(setattr, context, "autocast_device", None)
        context.autocast_device = kind
        yield
