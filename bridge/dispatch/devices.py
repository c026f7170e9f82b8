"""The name "jax", and the torch functions that move a tensor onto that device or off it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from jax import ad_checkpoint

from flaxbridge.base import arrays, errors, wide
from flaxbridge.base.compat import torch_modes, torch_tensor
from flaxbridge.dispatch import calls, operators, signatures
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.state import lines, numpy_memory
from flaxbridge.tensor import host
from flaxbridge.tensor.context import context
from flaxbridge.tensor.layout import MARKER
from flaxbridge.tensor.tensor import Tensor, assign_data, on_jax_device

BACK, _CPU = "moved back", torch.device("cpu")


def call_natively(func: Any, args: Args, kwargs: Kwargs) -> Any:
    with torch_modes.no_subclass_functions():
        return func(*args, **kwargs)


def involves_jax(args: Args, kwargs: Kwargs) -> bool:
    return context.tracing() or any(map(on_jax_device, signatures.tensors_in(args, kwargs)))


def translate(device: Any) -> Any:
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


def moves_to_jax(func: Any, args: Args, kwargs: Kwargs) -> bool:
    if func not in (torch.Tensor.to, torch_tensor.set_data):
        return False
    return any(isinstance(x, Tensor) or translate(x) == MARKER for x in (*args[1:], *kwargs.values()))


def _device(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = args[0] if args else kwargs.get("type")
    if isinstance(name, str) and translate(name) is MARKER:
        return MARKER
    return func(*args, **kwargs)


def _parse_to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return call_natively(
        func, tuple(translate(x) if isinstance(x, str | torch.device) else x for x in args), kwargs
    )


def _to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, rest = args[0], [translate(x) if isinstance(x, str | torch.device) else x for x in args[1:]]
    with torch_modes.no_subclass_functions():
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
            was_on_host = host.holds(tensor)
            stays = was_on_host and (device == _CPU if other is None else host.holds(other))
            options |= {"copy": True} if was_on_host and not stays else {}
            with torch_modes.dispatch_mode_on(operators.MODE):
                result = torch.Tensor.to(tensor, MARKER, dtype if other is None else other.dtype, **options)
            if was_on_host:
                return result if stays else host.left(result)
            return _moved(result, torch.device(device)) if other is None else result
        if device != MARKER and isinstance(tensor, Tensor):
            tensor = _Leave.apply(tensor, device)
        if device != MARKER or isinstance(tensor, Tensor):
            return torch.Tensor.to(tensor, *rest, **kwargs)
    with context.environment, torch_modes.no_torch_functions():
        return torch.Tensor.to(tensor, *rest, **kwargs)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Names a traced value that leaves its call's device or comes back, so that a result off that device shows."""
    home = context.call_device()
    if home is None or not isinstance(tensor, Tensor):
        return tensor
    moves = next(x.moves for x in context.scopes() if x.device is not None)
    if device in (MARKER, home) or (home != MARKER and device == torch.device(home.type)):
        name = BACK if moves else None
    else:
        moves.append(name := f"moves a tensor to {device}{errors.users_line()}")
    mark = functools.partial(wide.keeping, functools.partial(ad_checkpoint.checkpoint_name, name=name))
    return tensor if name is None else calls.call_ours(mark, tensor)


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
    if not involves_jax(args, kwargs):
        return call_natively(func, args, kwargs)
    device = args[1] if len(args) > 1 else kwargs.get("device")
    return _to(func, (args[0], "cuda" if device is None else device), {})


def _type_as(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return _to(func, args, {"tensor": kwargs["other"]} if kwargs else {})


def _type(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A class such as `torch.cuda.FloatTensor`, or its name, stands for a device too."""
    kind, home = args[1] if len(args) > 1 else kwargs.get("dtype"), context.call_device()
    if home is None or home == MARKER or not isinstance(args[0], Tensor) or isinstance(kind, torch.dtype):
        return call_natively(func, args, kwargs)
    if kind is None:
        return call_natively(func, args, kwargs).replace("torch.", "torch." + "cuda." * (home.type == "cuda"))
    kind = operator.attrgetter(kind.removeprefix("torch."))(torch) if isinstance(kind, str) else kind
    if kind is torch.Tensor:
        return _to(func, (args[0], "cpu", torch.get_default_dtype()), {})
    return _to(func, (args[0], "cuda" if kind.is_cuda else "cpu", kind.dtype), {})


def _new(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = call_natively(func, args, kwargs)
    return _to(func, (result, MARKER), {}) if isinstance(args[0], Tensor) else result


def _home(tensor: torch.Tensor) -> torch.device:
    return _CPU if host.holds(tensor) else tensor.device


def _from_data(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.tensor` and its kind, which build on the CPU with the dispatcher switched off."""
    kwargs = dict(kwargs)
    if func is torch.Tensor.new_tensor:
        like, args, func = args[0], args[1:], torch.tensor
        kwargs |= {"dtype": kwargs.get("dtype") or like.dtype, "device": kwargs.get("device") or _home(like)}
    data = args[0] if args else kwargs.pop("data" if "data" in kwargs else "obj")
    device = translate(kwargs.pop("device", None))
    if device is None:
        device = _home(data) if isinstance(data, torch.Tensor) else torch_modes.default_device()
    on_jax = device == MARKER or (context.tracing() and str(device) != "meta")
    if isinstance(data, list | tuple) and _holds_bridge_tensor(data):
        data = _stack(data)
    if not on_jax and not isinstance(data, Tensor):
        return call_natively(func, (data,), kwargs | {"device": device})
    requires_grad, copy = kwargs.pop("requires_grad", False), kwargs.pop("copy", None)
    if not isinstance(data, torch.Tensor):
        with torch_modes.plain_torch():
            data = numpy_memory.lifted(plain := func(data, dtype=kwargs.get("dtype")))
            host.note(data, plain.device if device is None else torch.device(device))
    elif func is torch.tensor:
        data, copy = data.detach(), True
    options = {"dtype": kwargs.get("dtype"), "copy": bool(copy)}
    stays = host.holds(data) and torch.device(device or _CPU) == _CPU
    result = _to(func, (data, MARKER if on_jax and not stays else device or _CPU), options)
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
    if involves_jax(args, kwargs):
        assign_data(*args)
    else:
        call_natively(func, args, kwargs)


def _can_set_data(func: Any, args: Args, kwargs: Kwargs) -> bool:
    # Without the mode nothing would see `plain.data = bridge`, so `Module._apply` must replace the parameter.
    unseen = not isinstance(args[0], Tensor) and isinstance(args[1], Tensor) and not context.environments
    return not unseen and bool(call_natively(func, args, kwargs))


def _as_reported(read: Callable[[torch.device], Any], func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The user's code sees a compiled call's tensors where they are. Torch's own must see the marker."""
    home = context.call_device()
    if isinstance(args[0], Tensor) and home not in (None, MARKER) and lines.is_users_call():
        return read(_CPU if host.holds(args[0]) else home)
    return call_natively(func, args, kwargs)


_ABOUT_DEVICE: dict[Any, Callable[[torch.device], Any]] = {
    torch_tensor.getter("device"): lambda device: device,
    torch_tensor.getter("is_cuda"): lambda device: device.type == "cuda",
    torch_tensor.getter("is_cpu"): lambda device: device.type == "cpu",
    torch.Tensor.get_device: lambda device: -1 if device.index is None else device.index,
}
HANDLERS: dict[Any, operators.Handler] = {
    **{func: functools.partial(_as_reported, read) for func, read in _ABOUT_DEVICE.items()},
    torch.device: _device,
    torch_tensor.parse_to: _parse_to,
    torch.Tensor.to: _to,
    torch.Tensor.cpu: _cpu,
    torch.Tensor.cuda: _cuda,
    torch.Tensor.type: _type,
    torch.Tensor.type_as: _type_as,
    torch.Tensor.new: _new,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor), _from_data),
    torch_tensor.set_data: _set_data,
    torch_tensor.can_set_data: _can_set_data,
}
