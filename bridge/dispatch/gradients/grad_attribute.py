"""Torch's graph inside a trace: `.grad`, which neither enters a program nor leaves it, and cuts in place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import jax_core, torch_autograd, torch_modes
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.state import lines
from flaxbridge.tensor.context import Scope, context
from flaxbridge.tensor.storage import Detach
from flaxbridge.tensor.tensor import is_traced


def _check_local(tensor: torch.Tensor, action: str) -> None:
    if not is_traced(tensor) or any(id(tensor) in scope.arguments for scope in context.scopes()):
        error = errors.StateError(
            f"Traced code {action} the .grad of a tensor from outside the trace{errors.users_line()}\n"
            "Inside a compiled function, take gradients with torch.autograd.grad or jax_value_and_grad, "
            "and pass them as arguments and results."
        )
        raise eager.would_run(error, f"{action} the .grad of an older tensor")


def is_older(tensor: torch.Tensor) -> bool:
    """Whether a compiled call has met it in a closure or a global."""
    is_new = is_traced(tensor) or torch_autograd.func_unwrapped(tensor) is not tensor
    return not is_new and context.call_device() is not None


def for_python(what: str) -> Exception:
    error = errors.StateError(f"The compiled code {what}{errors.users_line()}\nDo that outside the call.")
    return eager.would_run(error, what)


def get_grad(func: Any, args: Args, kwargs: Kwargs) -> Any:
    with torch_modes.no_subclass_functions():
        may_have_one = args[0].requires_grad or (context.call_device() is not None and lines.is_users_call())
        if jax_core.current_trace() is not None and may_have_one:
            _check_local(args[0], "reads")
        return func(*args)


def get_grad_fn(func: Any, args: Args, kwargs: Kwargs) -> Any:
    with torch_modes.no_subclass_functions():
        node, scope = func(*args), context.scope
    if node is not None and scope is not None and lines.is_users_call():
        for x in {node, *(parent for parent, _ in node.next_functions)} - {None} - scope.nodes.keys():
            scope.nodes[x] = torch_autograd.count_hooks(x)
    return node


def check_nodes(scope: Scope) -> None:
    """JAX differentiates the trace without torch's graph."""
    for node, count in scope.nodes.items():
        if torch_autograd.count_hooks(node) > count:
            error = errors.StateError(
                f"Traced code puts a hook on the grad_fn {node.name()}, which JAX's backward pass does not have. "
                "Use the tensor's own register_hook."
            )
            raise eager.would_run(error, "hooks a grad_fn")


def check_saved(results: Iterable[Any]) -> None:
    """Torch's backward pass reads what `.data` has written over a saved tensor, and JAX's reads the old values."""
    if context.scope is None or not (last := dict(context.scope.data_writes)):
        return
    for node in upstream([x.grad_fn for x in results if trees.is_tensor(x) and x.grad_fn is not None], ()):
        saved = torch_autograd.saved_by(node).items()
        # In training, batch norm saves its running statistics without using them.
        for x in (
            x for name, held in saved for x in held if is_traced(x) and not name.startswith("running_")
        ):
            if last.get(x._view.storage, -1) > torch_autograd.node_number(node):
                error = errors.StateError(
                    f"Traced code writes through .data to a tensor that {node.name()} has saved, which would "
                    "change torch's gradient. Write to it before it is used, or to a clone()."
                )
                raise eager.would_run(error, "writes through .data to a tensor that is saved for backward")


def set_grad(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Setting `.grad`, or a hook on it."""
    with torch_modes.no_subclass_functions():
        if context.call_device() is not None and args[0].requires_grad:
            _check_local(args[0], "sets or hooks")
        return func(*args, **kwargs)


def cut_in_place(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`detach_()` and `requires_grad_(False)`, which never reach the dispatcher."""
    tensor = args[0]
    with torch_modes.no_subclass_functions():
        was_tracked, was_leaf = tensor.requires_grad, tensor.is_leaf
        result = func(*args, **kwargs)
        if not is_traced(tensor):
            if tensor.requires_grad != was_tracked and is_older(tensor):
                tensor.requires_grad = was_tracked
                raise for_python("changes requires_grad of an older tensor")
            return result
        view = tensor._view
        if context.scope and tensor.requires_grad and not (was_tracked or view.was_read or view.parent):
            context.scope.tracked_from_start.add(id(tensor))
        if tensor.requires_grad and view.parent is not None and getattr(view.step, "freezes", False):
            tensor._view = view.parent
        elif not tensor.requires_grad and (was_tracked or func in (torch.Tensor.detach_, torch.detach_)):
            tensor._view = view.then(Detach(freezes=was_tracked and was_leaf))
    return result


def check_backward(roots: Any, inputs: Any) -> None:
    """Raises if `backward()` from these tensors would put a gradient where it is lost."""
    if context.backward_depth:
        raise NotImplementedError(
            "A custom autograd.Function calls backward() inside its own backward, and JAX can't follow "
            "gradients that arrive through .grad. Use torch.autograd.grad and return them."
        )
    if jax_core.current_trace() is None:
        return
    targets = trees.flatten(inputs, trees.is_tensor)[0]
    if not targets:
        starts = [
            root.grad_fn for root in trees.flatten(roots, trees.is_tensor)[0] if root.grad_fn is not None
        ]
        targets = [node.variable for node in upstream(starts, ()) if hasattr(node, "variable")]
    for target in targets:
        _check_local(target, "accumulates into")


def upstream(starts: list[Any], ends: Any) -> set[Any]:
    """The nodes of torch's graph that lead to `starts`, looking no further than the nodes in `ends`."""
    seen, pending = set(starts), list(starts)
    while pending:
        if (node := pending.pop()) not in ends:
            fresh = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= fresh
            pending += fresh
    return seen
