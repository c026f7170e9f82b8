"""The function mode: which torch functions must be caught above the dispatcher, and what runs for them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from flaxbridge.base import failures, wide
from flaxbridge.base.compat import torch_compiler, torch_modes, torch_modules, torch_ops, torch_tensor
from flaxbridge.dispatch import calls, composites, devices, lowering, operators, patches
from flaxbridge.dispatch.devices import call_natively, involves_jax, translate
from flaxbridge.dispatch.gradients import custom_gradients, grad_attribute
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.special import checks, collectives, indexing, matmul_folding, plain_only
from flaxbridge.ops.nn import losses
from flaxbridge.tensor import meshes, subclasses, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, value_of


class Mode(TorchFunctionMode):
    @torch_compiler.hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if not context.environments:
            return func(*args, **kwargs)
        for cls in types:
            if cls not in _OWN_TYPES and not subclasses.is_like_a_parameter(cls):
                if devices.moves_to_jax(func, args, kwargs):
                    subclasses.refuse_foreign(cls)
                return func(*args, **kwargs)
        return run_function(func, args, kwargs)


MODE = Mode()
_OWN_TYPES = (Tensor, torch.Tensor, torch.nn.Parameter)


def activate() -> contextlib.ExitStack:
    """Turns both modes and the patches on, until the result is closed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_modes.function_mode_on(MODE))
        stack.enter_context(torch_modes.dispatch_mode_on(operators.MODE))
        stack.enter_context(patches.APPLIED)
        stack.enter_context(collectives.patched())
        return stack.pop_all()


def run_function(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": translate(kwargs["device"])}
    env = context.environment
    if (
        env.overrides
        and (override := composites.users_override(func)) is not None
        and involves_jax(args, kwargs)
    ):
        with env:
            return composites.run_override(func, override, args, kwargs)
    if torch_ops.is_torchvisions(func) and context.is_differentiated():
        # Older releases turn grad mode off in C++, which would look like the user's `no_grad`.
        context.running.append(getattr(func, "overloadpacket", func))
        try:
            return call_natively(func, args, kwargs)
        finally:
            context.running.pop()
    return _HANDLERS.get(func, call_natively)(func, args, kwargs)


def _read_in_python(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`tolist` and `numpy` of a plain tensor, which would meet bridge tensors halfway through in a trace."""
    if context.scope is not None and func is not torch.Tensor.__repr__:
        values.concrete(value_of(args[0]))  # It raises if the tensor is an input of the program.
    with torch_modes.plain_torch():
        return func(*args, **kwargs)


def _with_modes_on(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Functions whose inner calls matter. Torch would run them with this mode off."""
    if not context.environments and not involves_jax(args, kwargs):
        return call_natively(func, args, kwargs)
    with context.environment:
        return _body_of(func)(*args, **kwargs)


_body_of = functools.cache(torch_ops.without_override_check)


def _grad(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return _with_modes_on(func, (args[0], custom_gradients.with_originals(args[1]), *args[2:]), kwargs)


def _backward(func: Any, args: Args, kwargs: Kwargs) -> Any:
    grad_attribute.check_backward(args[0], kwargs.get("inputs"))
    return _with_modes_on(func, args, kwargs)


def _out_by_copy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    # Torch's own `out=` forms go wrong: matmul compares storages, and matrix_rank skips the write under a mode.
    run = call_natively if func is torch.linalg.matrix_rank else matmul_folding.matmul
    result = run(func, args, {name: value for name, value in kwargs.items() if name != "out"})
    if (out := kwargs.get("out")) is None:
        return result
    if result.dtype != out.dtype and func is not torch.linalg.matrix_rank:
        raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")
    return out.resize_(result.shape).copy_(result)


def _no_nested_tensors(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Keeps `nn.TransformerEncoder` off its fast path, which packs the batch into a nested tensor."""
    return False if involves_jax(args, kwargs) else call_natively(func, args, kwargs)


def _tensor_split(func: Any, args: Args, kwargs: Kwargs) -> Any:
    # Torch reads the split points from host memory.
    if len(args) > 1 and isinstance(args[1], torch.Tensor) and involves_jax(args, kwargs):
        args = (args[0], args[1].tolist(), *args[2:])
    return call_natively(func, args, kwargs)


def _linear_cross_entropy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """With options, torch precomputes the gradients of the inputs that require grad, which JAX's need not."""
    if (options := kwargs.get("options")) is None or not context.tracing():
        return call_natively(func, args, kwargs)
    # It raises torch's errors, and XLA drops it if it is not used.
    whole = call_natively(func, args, kwargs | {"options": None})
    x, matrix, target = args
    known_sizes = all(isinstance(size, int) for size in (*x.shape, *matrix.shape))
    if matrix.ndim > 2 or target.is_floating_point() or kwargs["label_smoothing"] or not known_sizes:
        return whole
    loss = functools.partial(
        losses.linear_cross_entropy,
        reduction=("none", "mean", "sum").index(kwargs["reduction"]),
        ignore_index=-100 if kwargs["ignore_index"] is None else kwargs["ignore_index"],
        rows=options.batch_chunk_size,
        precision=lowering.precision_of("matmul"),
    )
    bias = matrix.new_zeros(len(matrix)) if kwargs["linear_bias"] is None else kwargs["linear_bias"]
    weight = matrix.new_ones(len(matrix)) if kwargs["weight"] is None else kwargs["weight"]
    return calls.call_ours(_chunked, loss, x, matrix, target, bias, weight)


def _chunked(loss: Any, x: Any, matrix: Any, target: Any, *rest: Any) -> Any:
    return wide.keeping(functools.partial(meshes.call, loss), x, matrix, failures.clipped(target), *rest)


def _composite(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return (
        composites.run(func, args, kwargs)
        if involves_jax(args, kwargs)
        else call_natively(func, args, kwargs)
    )


def _attention(func: Any, args: Args, kwargs: Kwargs) -> Any:
    mask, bias_type = args[3] if len(args) > 3 else kwargs.get("attn_mask"), torch_modules.causal_bias_type()
    if bias_type is None or not isinstance(mask, bias_type):
        return _composite(func, args, kwargs)
    # Such a tensor holds no mask. It calls attention again with one.
    with context.environment:
        return mask.__torch_function__(func, (bias_type,), args, kwargs)


_HANDLERS: dict[Any, operators.Handler] = {
    **devices.HANDLERS,
    **checks.HANDLERS,
    **collectives.HANDLERS,
    **plain_only.HANDLERS,
    **matmul_folding.HANDLERS,
    **dict.fromkeys((torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__), _read_in_python),
    **dict.fromkeys((torch.Tensor.__repr__, torch.Tensor.__format__), _read_in_python),
    F.multi_head_attention_forward: _with_modes_on,
    **dict.fromkeys(
        (torch.Tensor.detach_, torch.detach_, torch.Tensor.requires_grad_), grad_attribute.cut_in_place
    ),
    torch_tensor.set_requires_grad: grad_attribute.cut_in_place,
    torch_tensor.get_grad: grad_attribute.get_grad,
    torch_tensor.getter("grad_fn"): grad_attribute.get_grad_fn,
    torch_tensor.set_grad: grad_attribute.set_grad,
    torch.Tensor.register_post_accumulate_grad_hook: grad_attribute.set_grad,
    F.ctc_loss: _with_modes_on,
    torch_ops.can_nest_by_mask: _no_nested_tensors,
    **dict.fromkeys((torch.tensor_split, torch.Tensor.tensor_split), _tensor_split),
    **dict.fromkeys((torch.matmul, torch.linalg.matmul, torch.linalg.matrix_rank), _out_by_copy),
    torch.autograd.grad: _grad,
    torch.autograd.backward: _backward,
    torch.Tensor.backward: _backward,
    torch.Tensor.register_hook: custom_gradients.register_hook,
    torch.Tensor.__getitem__: indexing.get_item,
    torch.Tensor.__setitem__: indexing.set_item,
    **dict.fromkeys((torch.masked_select, torch.Tensor.masked_select), indexing.masked_select),
    **dict.fromkeys((torch.narrow, torch.Tensor.narrow), indexing.narrow),
    **dict.fromkeys(composites.FUNCTIONS, _composite),
    F.scaled_dot_product_attention: _attention,
}
if hasattr(F, "linear_cross_entropy"):  # New in torch 2.13.
    _HANDLERS[F.linear_cross_entropy] = _linear_cross_entropy
