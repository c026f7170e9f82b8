"""A dispatch key of our own for autocast, and the functions through which Python code switches autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from flaxbridge.base.compat import torch_ops

_C: Any = torch._C
# The autocast key of a device that torch no longer supports, so it has no kernels.
SPARE_DEVICE, _KEY = "ipu", _C.DispatchKey.AutocastIPU
# One whose setting applies to no tensor here.
IDLE_DEVICE = "xla"
# What `torch.amp.custom_fwd` casts its inputs with.
INPUT_CAST = torch.amp.autocast_mode, "_cast"
enter_autocast: Any = torch.amp.autocast_mode._enter_autocast


@functools.cache
def _libraries(kernel: Callable[..., Any]) -> Any:
    operators, vision, others = (
        torch.library.Library(n, "IMPL", _KEY.name) for n in ("aten", "torchvision", "_")
    )
    others.fallback(torch.library.fallthrough_kernel)

    def run(op: Any, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEY)), _C.DisableTorchFunction():
            return kernel(op, args, kwargs)

    for op in torch_ops.all_aten_overloads():
        if _C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCUDA"):
            operators.impl(op, functools.partial(run, op))
    # A kernel may be registered before its operator is defined, so torchvision need not be imported yet.
    for name in ("nms", "roi_align", "deform_conv2d"):
        vision.impl(name, lambda *args, name=name: run(getattr(torch.ops.torchvision, name).default, *args))
    return operators, vision, others


def in_place_of_cuda(kernel: Callable[..., Any]) -> Any:
    """A context in which `kernel(op, args, kwargs)` runs the operators that CUDA's autocast has a rule for.

    It applies to tensors of any device, on this thread, while autocast is enabled for `SPARE_DEVICE`.
    """
    _libraries(kernel)
    return _C._IncludeDispatchKeyGuard(_KEY)
