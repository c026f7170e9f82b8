"""Tensor subclasses, and what a tensor keeps besides its values."""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from flaxbridge.base.compat.torch_modes import has_own_dispatch, no_torch_functions, plain_torch

_C: Any = torch._C
_Key = _C.DispatchKey
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
refuse_address: Any = torch._C._set_throw_on_mutable_data_ptr
no_torch_function: Any = _C._disabled_torch_function_impl
parse_to: Any = _C._nn._parse_to
set_data: Any = _C.TensorBase.data.__set__
set_requires_grad: Any = _C.TensorBase.requires_grad.__set__
get_grad: Any = _C.TensorBase.grad.__get__
set_grad: Any = _C.TensorBase.grad.__set__
can_set_data: Any = torch._has_compatible_shallow_copy_type


def is_users_detach() -> bool:
    """Tells `x.detach()` from the copies that autograd makes of the tensors it saves.

    Both reach `__torch_dispatch__` as `aten.detach`, but only a real call has passed the dispatcher.
    """
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_Key.ADInplaceOrView))


def set_metadata(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives `tensor` the sizes, strides, dtype and device of `like`."""
    with no_torch_functions(), _C._DisableTorchDispatch():
        set_data(tensor, like)


def getter(name: str) -> Any:
    """The function that a torch function mode is given when this property of a tensor is read."""
    return getattr(_C.TensorBase, name).__get__


def address(tensor: torch.Tensor) -> int:
    """Of a dense tensor's first element, or 0 if it has no memory of its own. Torch functions must be switched off."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or has_own_dispatch(type(tensor)))
    return tensor.data_ptr() if is_dense and _C._has_storage(tensor) else 0


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors with one storage, on the meta device too."""
    with no_torch_functions():
        return _C._storage_address(tensor) if _C._has_storage(tensor) else id(tensor)


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been written; inference tensors keep no count."""
    with no_torch_functions():
        return 0 if tensor.is_inference() else tensor._version


def versions(items: Iterable[Any]) -> list[int]:
    """The `version` of each tensor among `items`. Torch functions must be switched off."""
    return [x._version for x in items if isinstance(x, torch.Tensor) and not x.is_inference()]


def watch_tensors(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test in C++ that tensors have these classes, devices, dtypes, sizes, strides and `requires_grad`."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's twin that doesn't keep the memory alive."""
    storage = _C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage).view(tensor.shape)


_detached: dict[int, int] = {}


def _version_once_detached(table: dict[str, Any]) -> int:
    """Python 3.13.0 tells nobody of a new attribute value that lies inside its object. `popitem` moves them out."""
    if type(table) is dict and _detached.get(id(table)) != _C._dynamo.guards.dict_version(table):
        table["<flaxbridge>"] = None
        table.popitem()
    _detached[id(table)] = found = _C._dynamo.guards.dict_version(table)
    return found


# A number that changes whenever a dict's entries do.
dict_version: Any = (
    _version_once_detached if sys.version_info[:3] == (3, 13, 0) else _C._dynamo.guards.dict_version
)
PARAMETER_FLAG = "_is_param"


def become(tensor: torch.Tensor, twin: torch.Tensor) -> None:
    """Turns `tensor` into `twin`, class included, while it keeps its identity and its hooks.

    Unlike `torch.utils.swap_tensors`, it allows views and old graphs that still use the tensor.
    """

    def refuse(gradients: Any) -> None:
        raise RuntimeError("A tensor changed its device between the forward and the backward pass.")

    with plain_torch():
        if tensor.requires_grad and tensor.is_leaf and _C.TensorBase._use_count(tensor) > 1:
            with torch.inference_mode(False):
                torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(refuse)
        hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
        _C._swap_tensor_impl(tensor, twin)
        tensor.__class__, twin.__class__ = twin.__class__, tensor.__class__
        tensor.__dict__, twin.__dict__ = twin.__dict__, tensor.__dict__
        for name, registered in hooks.items():
            if registered:
                setattr(tensor, name, registered)


def mark_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true of a tensor subclass."""
    setattr(tensor, PARAMETER_FLAG, True)


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    """Those from `register_hook`, in the order in which they run."""
    with no_torch_functions():
        return list((tensor._backward_hooks or {}).values())


hook_tables: Any = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Gives a leaf's two dicts of gradient hooks, or None for each that it lacks."""


def gradient_hook_table(leaf: torch.Tensor) -> dict[int, Any]:
    """The dict that `register_hook` adds to. An empty one is made if there is none, as unpickling does too."""
    with no_torch_functions():
        if leaf._backward_hooks is None:
            leaf._backward_hooks = collections.OrderedDict()
        return leaf._backward_hooks


def wants_gradient(tensor: torch.Tensor) -> bool:
    """Whether `retain_grad` or `register_hook` was called on it."""
    with no_torch_functions():
        return tensor.retains_grad or bool(tensor._backward_hooks)


def is_default_generator(generator: torch.Generator) -> bool:
    return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]


from_capsule: Any = _C._from_dlpack


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`copy_` for each pair, in few kernels."""
    groups: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        groups.setdefault(target.dtype, []).append((target, source.to(target.dtype)))
    for pairs in groups.values():
        if len(pairs) == 1:
            pairs[0][0].copy_(pairs[0][1])
        else:
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


# One flat copy of a list of tensors.
joined: Any = _C._nn.flatten_dense_tensors


def copied_parts(flat: torch.Tensor, like: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The reverse of `joined`, as new tensors. Multiplying by 1 is the one way to clone a list in few kernels."""
    return torch._foreach_mul(_C._nn.unflatten_dense_tensors(flat, like), 1)
