"""What must be caught above torch's dispatcher: the name "jax", and functions that torch takes apart too early."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from flaxbridge import arrays, compat_torch
from flaxbridge.runtime import (
    assumptions,
    composites,
    custom_gradients,
    dispatch,
    indexing,
    leaves,
    patches,
    signatures,
)
from flaxbridge.runtime.context import context
from flaxbridge.runtime.signatures import Args, Kwargs
from flaxbridge.runtime.storage import MARKER
from flaxbridge.runtime.tensor import Tensor, assign_data, bridged, from_plain, on_jax_device

Handler = Callable[[Any, Args, Kwargs], Any]


class Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if not context.environments or any(t not in _OWN_TYPES for t in types):
            return func(*args, **(kwargs or {}))
        return run_function(func, args, kwargs or {})


MODE = Mode()
_OWN_TYPES = (Tensor, torch.Tensor, torch.nn.Parameter)


def activate() -> contextlib.ExitStack:
    """Turns both modes and the patches on, until the result is closed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(compat_torch.function_mode_on(MODE))
        stack.enter_context(compat_torch.dispatch_mode_on(dispatch.MODE))
        stack.enter_context(patches.applied())
        return stack.pop_all()


def run_function(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": _translate(kwargs["device"])}
    env = context.environment
    if env.overrides and (override := composites.users_override(func)) is not None and _on_jax(args, kwargs):
        with env:
            return composites.run_override(func, override, args, kwargs)
    return _HANDLERS.get(func, _call)(func, args, kwargs)


def _call(func: Any, args: Args, kwargs: Kwargs) -> Any:
    with compat_torch.no_subclass_functions():
        return func(*args, **kwargs)


def _on_jax(args: Args, kwargs: Kwargs) -> bool:
    return context.tracing() or any(map(on_jax_device, signatures.tensors_in(args, kwargs)))


def _translate(device: Any) -> Any:
    """The marker for a device that means JAX; anything else as it is."""
    kind = device.partition(":")[0] if isinstance(device, str) else getattr(device, "type", None)
    if kind == "jax" and device not in ("jax", "jax:0"):
        raise ValueError(
            f'There is one "jax" device, not {device!r}. Choose hardware with flaxbridge.jax_device.'
        )
    return (
        MARKER
        if kind == "jax" or (kind == "cuda" and context.environment.config.treat_cuda_as_jax_device)
        else device
    )


def _device(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = args[0] if args else kwargs.get("type")
    if isinstance(name, str) and _translate(name) is MARKER:
        return MARKER
    return func(*args, **kwargs)


def _parse_to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return _call(func, tuple(_translate(x) if isinstance(x, str | torch.device) else x for x in args), kwargs)


def _to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, rest = args[0], [_translate(x) if isinstance(x, str | torch.device) else x for x in args[1:]]
    with compat_torch.no_subclass_functions():
        other = next(signatures.tensors_in(tuple(rest), kwargs), None)
        devices = (
            x
            for x in (*rest[:1], kwargs.get("device"))
            if isinstance(x, str | torch.device) or type(x) is int
        )
        device = next(devices, None) if other is None else other.device
        if device is None or (device := torch.device(device)).type == "meta":
            return torch.Tensor.to(tensor, *rest, **kwargs)
        if device == MARKER and not isinstance(tensor, Tensor):
            arrays.check_readable(tensor)
        if context.tracing():
            # A trace has one device, so only the dtype and the other options are left to apply.
            dtype = next((x for x in (*rest, kwargs.get("dtype")) if isinstance(x, torch.dtype)), None)
            options = {k: v for k, v in kwargs.items() if k in ("copy", "memory_format")}
            with compat_torch.dispatch_mode_on(dispatch.MODE):
                return torch.Tensor.to(tensor, MARKER, dtype if other is None else other.dtype, **options)
        if device != MARKER and isinstance(tensor, Tensor):
            tensor = _Leave.apply(tensor, device)
        if device != MARKER or isinstance(tensor, Tensor):
            return torch.Tensor.to(tensor, *rest, **kwargs)
    with context.environment, compat_torch.no_torch_functions():
        return torch.Tensor.to(tensor, *rest, **kwargs)


class _Leave(torch.autograd.Function):
    """To the CPU or to CUDA. Torch's own backward would leave the gradient there when no mode is on."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> torch.Tensor:
        return torch.ops.aten._to_copy(tensor, device=device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _to(None, (gradient, MARKER), {}), None


def _cpu(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return _to(func, (args[0], "cpu"), kwargs)


def _cuda(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if context.environment.config.treat_cuda_as_jax_device:
        return _to(func, (args[0], MARKER), {})
    if not _on_jax(args, kwargs):
        return _call(func, args, kwargs)
    device = args[1] if len(args) > 1 else kwargs.get("device")
    return _to(func, (args[0], "cuda" if device is None else device), {})


def _type_as(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return _to(func, args, {"tensor": kwargs["other"]} if kwargs else {})


def _new(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = _call(func, args, kwargs)
    return _to(func, (result, MARKER), {}) if isinstance(args[0], Tensor) else result


def _from_data(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.tensor` and its kind, which build on the CPU with the dispatcher switched off."""
    kwargs = dict(kwargs)
    if func is torch.Tensor.new_tensor:
        like, args, func = args[0], args[1:], torch.tensor
        kwargs |= {"dtype": kwargs.get("dtype") or like.dtype, "device": kwargs.get("device") or like.device}
    data = args[0] if args else kwargs.pop("data" if "data" in kwargs else "obj")
    device = _translate(kwargs.pop("device", None))
    if device is None:
        device = data.device if isinstance(data, torch.Tensor) else compat_torch.default_device()
    on_jax = device == MARKER or (context.tracing() and str(device) != "meta")
    if isinstance(data, list | tuple) and _holds_bridge_tensor(data):
        data = _stack(data)
    if not on_jax and not isinstance(data, Tensor):
        return _call(func, (data,), kwargs | {"device": device})
    requires_grad, copy = kwargs.pop("requires_grad", False), kwargs.pop("copy", None)
    if not isinstance(data, torch.Tensor):
        with compat_torch.plain_torch():
            data = from_plain(func(data, dtype=kwargs.get("dtype")))
    elif func is torch.tensor:
        data, copy = data.detach(), True
    options = {"dtype": kwargs.get("dtype"), "copy": bool(copy)}
    result = _to(func, (data, MARKER if on_jax else device or "cpu"), options)
    return result.requires_grad_() if requires_grad else result


def _holds_bridge_tensor(data: Any) -> bool:
    return isinstance(data, Tensor) or (
        isinstance(data, list | tuple) and any(map(_holds_bridge_tensor, data))
    )


def _stack(data: Any) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stack(item) for item in data])
    return data.detach().reshape(()) if isinstance(data, torch.Tensor) else torch.tensor(data)


def _set_data(func: Any, args: Args, kwargs: Kwargs) -> None:
    if _on_jax(args, kwargs):
        assign_data(*args)
    else:
        _call(func, args, kwargs)


def _can_set_data(func: Any, args: Args, kwargs: Kwargs) -> bool:
    # Without the mode nothing would see `plain.data = bridge`, so `Module._apply` must replace the parameter.
    unseen = not isinstance(args[0], Tensor) and isinstance(args[1], Tensor) and not context.environments
    return not unseen and bool(_call(func, args, kwargs))


def _read_in_python(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`tolist` and `numpy` of a plain tensor, which would meet bridge tensors halfway through in a trace."""
    if context.scope is not None:
        bridged(args[0])
    with compat_torch.plain_torch():
        return func(*args, **kwargs)


def _with_modes_on(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Functions whose inner calls matter. Torch would run them with this mode off."""
    if not context.environments and not _on_jax(args, kwargs):
        return _call(func, args, kwargs)
    with context.environment:
        return _body_of(func)(*args, **kwargs)


_body_of = functools.cache(compat_torch.without_override_check)


def _backward(func: Any, args: Args, kwargs: Kwargs) -> Any:
    leaves.check_backward(args[0], kwargs.get("inputs"))
    return _with_modes_on(func, args, kwargs)


def _out_by_copy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    # Torch's own `out=` forms go wrong: matmul compares storages, and matrix_rank skips the write under a mode.
    if (out := kwargs.get("out")) is None:
        return _call(func, args, kwargs)
    result = _call(func, args, {name: value for name, value in kwargs.items() if name != "out"})
    if result.dtype != out.dtype and func is not torch.linalg.matrix_rank:
        raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")
    return out.resize_(result.shape).copy_(result)


def _no_nested_tensors(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Keeps `nn.TransformerEncoder` off its fast path, which packs the batch into a nested tensor."""
    return False if _on_jax(args, kwargs) else _call(func, args, kwargs)


def _tensor_split(func: Any, args: Args, kwargs: Kwargs) -> Any:
    # Torch reads the split points from host memory.
    if len(args) > 1 and isinstance(args[1], torch.Tensor) and _on_jax(args, kwargs):
        args = (args[0], args[1].tolist(), *args[2:])
    return _call(func, args, kwargs)


def _linear_cross_entropy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    # With options, torch precomputes the gradients of the inputs that require grad, which JAX's need not.
    return _call(func, args, kwargs | {"options": None} if context.tracing() else kwargs)


def _composite(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return composites.run(func, args, kwargs) if _on_jax(args, kwargs) else _call(func, args, kwargs)


_HANDLERS: dict[Any, Handler] = {
    torch.device: _device,
    compat_torch.parse_to: _parse_to,
    torch.Tensor.to: _to,
    torch.Tensor.cpu: _cpu,
    torch.Tensor.cuda: _cuda,
    torch.Tensor.type_as: _type_as,
    torch.Tensor.new: _new,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor), _from_data),
    compat_torch.set_data: _set_data,
    compat_torch.can_set_data: _can_set_data,
    **dict.fromkeys((torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__), _read_in_python),
    **dict.fromkeys((torch.Tensor.__repr__, torch.Tensor.__format__), _read_in_python),
    F.multi_head_attention_forward: _with_modes_on,
    **dict.fromkeys(compat_torch.IS_ALL_TRUE, assumptions.is_all_true),
    **dict.fromkeys((torch.Tensor.detach_, torch.detach_, torch.Tensor.requires_grad_), leaves.cut_in_place),
    compat_torch.set_requires_grad: leaves.cut_in_place,
    compat_torch.get_grad: leaves.get_grad,
    F.ctc_loss: _with_modes_on,
    compat_torch.can_nest_by_mask: _no_nested_tensors,
    **dict.fromkeys((torch.tensor_split, torch.Tensor.tensor_split), _tensor_split),
    **dict.fromkeys((torch.matmul, torch.linalg.matmul, torch.linalg.matrix_rank), _out_by_copy),
    torch.autograd.grad: _with_modes_on,
    torch.autograd.backward: _backward,
    torch.Tensor.backward: _backward,
    torch.Tensor.register_hook: custom_gradients.register_hook,
    torch.Tensor.__getitem__: indexing.get_item,
    torch.Tensor.__setitem__: indexing.set_item,
    **dict.fromkeys(composites.FUNCTIONS, _composite),
}
if hasattr(F, "linear_cross_entropy"):  # New in torch 2.13.
    _HANDLERS[F.linear_cross_entropy] = _linear_cross_entropy
