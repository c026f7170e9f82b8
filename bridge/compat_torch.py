"""Every use of torch's private API, so that a new torch release breaks one file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as torch_pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

_C: Any = torch._C
_Key = _C.DispatchKey

# Operators and their schemas


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    type: str
    default: Any
    keyword_only: bool
    length: int | None
    written: bool


@dataclasses.dataclass(frozen=True)
class Schema:
    name: str
    positional: tuple[Argument, ...]
    keywords: tuple[Argument, ...]
    outs: tuple[str, ...]
    returns: int
    returns_alias: bool

    @property
    def in_place(self) -> bool:
        return bool(self.positional) and self.positional[0].written


@functools.cache
def schema(op: Any) -> Schema:
    arguments = [
        Argument(
            a.name,
            str(a.real_type),
            a.default_value if a.has_default_value() else None,
            a.kwarg_only,
            a.N,
            a.alias_info is not None and a.alias_info.is_write,
        )
        for a in op._schema.arguments
    ]
    return Schema(
        name=op._schema.name.partition("::")[2],
        positional=tuple(a for a in arguments if not a.keyword_only),
        keywords=tuple(a for a in arguments if a.keyword_only and not a.written),
        outs=tuple(a.name for a in arguments if a.keyword_only and a.written),
        returns=len(op._schema.returns),
        returns_alias=any(r.alias_info is not None for r in op._schema.returns),
    )


def is_packet(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverloadPacket)


def is_overload(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def overloads(packet: Any) -> list[Any]:
    """The overloads that the dispatcher knows; a packet also lists TorchScript's own."""
    candidates = (getattr(packet, name) for name in packet.overloads())
    return [op for op in candidates if _C._dispatch_has_kernel(op.name())]


def all_aten_overloads() -> Iterator[Any]:
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def resolve_overload(packet: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(packet, _C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def torch_decomposition(op: Any) -> Callable[..., Any] | None:
    """Torch's own way to write `op` in terms of other operators, if it has one."""
    if _C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd):
        return op.decompose
    if op.namespace == "prims":
        return explicit_composition(op)
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def explicit_composition(op: Any) -> Callable[..., Any]:
    for key in (_Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional):
        if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return functools.partial(op._op_dk, key)
    raise ValueError(f"{op} has no CompositeExplicitAutograd kernel.")


# Wrapper tensors

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
no_subclass_functions: Any = _C.DisableTorchFunctionSubclass
no_torch_functions: Any = _C.DisableTorchFunction
parse_to: Any = _C._nn._parse_to


def is_users_detach() -> bool:
    """Tells `x.detach()` from the copies that autograd makes of the tensors it saves.

    Both reach `__torch_dispatch__` as `aten.detach`, but only a real call has passed the dispatcher.
    """
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_Key.ADInplaceOrView))


def set_metadata(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives `tensor` the sizes, strides, dtype and device of `like`."""
    with no_torch_functions(), _C._DisableTorchDispatch():
        _C.TensorBase.data.__set__(tensor, like)


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been written; inference tensors keep no count."""
    with no_torch_functions():
        return 0 if tensor.is_inference() else tensor._version


def mark_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true of a tensor subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Runs torch as if no mode, autocast or default device were active."""
    with no_torch_functions(), _C._DisableAutocast():
        if _C._len_torch_dispatch_stack():
            with _disable_current_modes():
                yield
        else:
            yield


push_dispatch_mode: Any = _C._push_on_torch_dispatch_stack


def pop_dispatch_mode() -> None:
    _C._pop_torch_dispatch_stack(None)


def without_override_check(fn: Any, **replaced_globals: Any) -> Callable[..., Any]:
    """A copy of a `torch.nn.functional` function that runs its body instead of calling overrides."""
    scope = {**fn.__globals__, "has_torch_function": lambda tensors: False, **replaced_globals}
    copy = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


# Custom autograd functions

_FunctionParent: Any = torch.autograd.function._SingleLevelFunction


def intercept_function_apply(apply: Callable[..., Any] | None) -> None:
    """Sends every `autograd.Function.apply` to `apply(cls, *args, **kwargs)`; None undoes it."""
    if apply is None:
        del _FunctionParent.apply
    else:
        _FunctionParent.apply = classmethod(apply)


def native_function_apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    return _C._FunctionBase.__dict__["apply"].__get__(None, cls)(*args, **kwargs)


def is_module_backward_hook(cls: type) -> bool:
    return cls is torch.nn.modules._functions.BackwardHookFunction


# Modules and containers


def module_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def non_persistent_buffers(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def torch_pytree_node(cls: type) -> Any:
    """Torch's `flatten_fn` and `unflatten_fn` for a registered container class, or None."""
    return torch_pytree.SUPPORTED_NODES.get(cls)
