"""Custom autograd functions, saved tensors and `torch.func`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint

_C: Any = torch._C


def has_users_backward(node: Any) -> bool:
    """Whether a node of torch's graph is a custom autograd.Function, other than those of `torch.cond` and its kind."""
    return hasattr(node, "_forward_cls") and not node._forward_cls.__module__.startswith(
        "torch._higher_order_ops"
    )


def cpp_function_of(node: Any) -> str | None:
    """The name of a node's custom function, if that is written in C++. Torchvision's have lowerings."""
    name = node.name() if type(node).__name__ == "CppFunction" else ""
    return name if "CppNode<" in name and "vision::" not in name else None


def backward_keeps_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    """Whether `checkpoint`, `save_on_cpu` or the like takes charge of what is saved for backward."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def may_run_again() -> bool:
    """Whether this may be the first or the second run of checkpointed code, which must do the same both times."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    in_checkpoint = hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return in_checkpoint or in_custom_forward() or in_backward()  # The reentrant kind is a custom function.


@contextlib.contextmanager
def outside_callers_autograd() -> Iterator[None]:
    """Hides the block from the saved-tensor hooks and the `torch.func` transformations around it."""
    with contextlib.ExitStack() as stack:
        if in_func_transform():
            from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

            stack.enter_context(temporarily_clear_interpreter_stack())
        if has_saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
        yield


# Until torch 2.13, `Function.apply` ends in `super().apply`, so a method of the parent catches even an alias
# that was bound earlier. Since then it is written in C.
APPLY_IS_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
APPLY_OWNER: Any = (
    torch.autograd.Function if APPLY_IS_NATIVE else torch.autograd.function._SingleLevelFunction
)
FUNCTION_METACLASS = type(torch.autograd.Function)
# The attribute of a function's class that makes its `ctx`.
NODE_CLASS = "_backward_cls"


next_node_number: Any = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return node._sequence_nr()


def saved_by(node: Any) -> dict[str, Any]:
    """The tensors that a node holds for its backward pass, by name. Nothing is unpacked or checked."""
    names = [name for name in dir(node) if name.startswith("_raw_saved_")]
    found = {name.removeprefix("_raw_saved_"): getattr(node, name) for name in names}
    return {name: [x.data for x in (one if type(one) is tuple else [one])] for name, one in found.items()}


def count_hooks(node: Any) -> int:
    """Those that Python has put on a node of torch's graph. Only a further hook's handle leads to them."""
    with node.register_hook(lambda *_: None) as after, node.register_prehook(lambda *_: None) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) - 2


def in_custom_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, for which torch switches forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_func_transform() -> bool:
    return bool(_C._are_functorch_transforms_active())


def needs_transformable_function() -> bool:
    """Whether `torch.func` or forward-mode AD is running, for which a backward method is not enough."""
    return in_func_transform() or torch.autograd.forward_ad._current_level >= 0


def func_unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def native_function_apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    return _C._FunctionBase.__dict__["apply"].__get__(None, cls)(*args, **kwargs)


# Torch's `checkpoint` looks its body up in this attribute at each call, so even an alias that was bound earlier does.
CHECKPOINT_BODY: Any = torch.utils.checkpoint.checkpoint.__wrapped__  # type: ignore[attr-defined]
CHECKPOINT_SLOT = "__dynamo_disable"
