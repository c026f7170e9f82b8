"""The few places in torch that no mode can see, replaced while any thread is inside an environment.

Each replacement behaves as the original unless the call concerns the jax device.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import module_tracker
from torch.utils.hooks import BackwardHook

from flaxbridge.base import eager, errors, mesh_axes, patching
from flaxbridge.base.compat import torch_autograd, torch_modes, torch_modules, torch_ops
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.gradients import checkpointing, custom_gradients, function_alias, module_hooks
from flaxbridge.dispatch.special import control_flow, flex_attention, selection
from flaxbridge.dispatch.state import lines
from flaxbridge.ops.nn import batch_norm
from flaxbridge.tensor import values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of, value_of


def _apply(undo: contextlib.ExitStack) -> None:
    def replace(owner: Any, name: str, value: Any) -> None:
        undo.enter_context(patching.replaced(owner, name, value))

    replace(torch_autograd.APPLY_OWNER, "apply", classmethod(custom_gradients.apply))
    if torch_autograd.APPLY_IS_NATIVE:
        replace(torch_autograd.FUNCTION_METACLASS, "__getattribute__", function_alias.look_up)
    replace(torch_autograd.CHECKPOINT_BODY, torch_autograd.CHECKPOINT_SLOT, checkpointing.checkpoint)
    for (owner, name), replacement in _WRAPPERS.items():
        replace(owner, name, _wrapping(getattr(owner, name), replacement))
    flex_attention.patch(undo)
    if (bias_type := torch_modules.causal_bias_type()) is not None:
        replace(bias_type, "__new__", _wrapping(bias_type.__new__, _in_plain_torch))


APPLIED = patching.Shared(_apply)


def _wrapping(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(value_of(x), values.Tracer)


def _detect_causal_mask(
    original: Any, mask: Any, is_causal: bool | None = None, size: int | None = None
) -> Any:
    # Torch reads the mask only for a hint. Without the hint the mask itself is applied, to the same effect.
    return is_causal is True if _is_traced(mask) else original(mask, is_causal, size)


def _encoder_forward(
    original: Any,
    module: Any,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> Any:
    """For inference torch packs the batch into a nested tensor, and its padding comes back as zeros."""
    arguments = src, mask, src_key_padding_mask, is_causal
    # Inside an environment, torch leaves that path for plain tensors too.
    is_dense = isinstance(src, Tensor) or (type(src) is torch.Tensor and not src.is_nested)
    if not (is_dense and mask is None and _would_nest(module, src, src_key_padding_mask)):
        return original(module, *arguments)
    out = original(types.SimpleNamespace(layers=module.layers, norm=None), *arguments)
    padding = src_key_padding_mask != 0
    is_on_the_right = (padding[:, :-1] <= padding[:, 1:]).all()
    out = out.masked_fill((padding & is_on_the_right).unsqueeze(-1), 0)
    return out if module.norm is None else module.norm(out)


def _would_nest(module: Any, src: torch.Tensor, padding: Any) -> bool:
    first = module.layers[0]
    if padding is None or src.dim() != 3 or first.training or not getattr(module, "use_nested_tensor", False):
        return False
    if torch.is_autocast_enabled() or torch.compiler.is_compiling():
        return False
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
    return torch.backends.mha.get_fastpath_enabled() and not is_tracked


def _batch_norm_forward(original: Any, module: Any, input: torch.Tensor) -> Any:
    """Torch's checkpoint runs it again for the backward pass, which counts the batch twice."""
    result = _batch_norm_once(original, module, input)
    # Under the user's `jax.jit` the buffers are results of the forward pass alone.
    is_whole_step = context.region is not None and any(reads.exact for reads in lines.listeners())
    if is_whole_step and module.training and module.track_running_stats and result.requires_grad:
        _batch_norm_once(original, module, input)
    return result


def _batch_norm_once(original: Any, module: Any, input: torch.Tensor) -> Any:
    """`momentum=None` averages over all batches, for which torch reads the count as a Python number."""
    if not (module.momentum is None and module.training and _is_traced(module.num_batches_tracked)):
        return original(module, input)
    statistics = module.running_mean, module.running_var
    before = [statistic.clone() for statistic in statistics]
    module.momentum = 1.0
    try:
        result = original(module, input)
    finally:
        module.momentum = None
    for statistic, old in zip(statistics, before, strict=True):
        statistic.data.copy_(old + (statistic - old) / module.num_batches_tracked)
    return result


def _sync_batch_norm_forward(original: Any, module: Any, input: torch.Tensor) -> Any:
    """The shards of a `shard_map` are torch's processes. A `process_group` of axis names chooses among them."""
    if not (module.training and _is_traced(input)):
        return original(module, input)
    group, statistics = module.process_group, (module.running_mean, module.running_var)
    channels = [array_of(x) for x in (module.weight, *statistics) if x is not None]
    named = isinstance(group, str | tuple)
    axes = mesh_axes.axes_of(group) if named else mesh_axes.batch_axes(array_of(input), channels)
    if not axes:
        alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        return torch_modules.BatchNormBase.forward(module, input) if alone else original(module, input)
    if group is not None and not named:
        raise ValueError(
            "Under shard_map, a SyncBatchNorm's process_group is a mesh axis's name, or a tuple of them."
        )
    torch_modules.check_batch_norm_input(module, input)
    normalize = functools.partial(batch_norm.across_devices, eps=module.eps, devices=axes)
    result, *batch = calls.call_jax(normalize, input, module.weight, module.bias)
    if module.track_running_stats:
        count = module.num_batches_tracked.add_(1)
        rate = 1 / count if module.momentum is None else module.momentum
        for running, new in zip(statistics, batch, strict=True):
            running.copy_(running + rate * (new.detach() - running))
    return result


def _convert(original: Any, module: torch.nn.Module, fn: Any, recurse: bool = True) -> Any:
    """Even if `module.to(...)` changes no weight, torch sets each anew and reads its `.grad`. A trace can't."""
    with torch.no_grad():
        is_idle = context.tracing() and all(
            fn(x) is x for x in (*module.parameters(False), *module.buffers(False))
        )
    if not is_idle:
        weights = torch_modules.module_slots(module)[0]
        # A weight that changes its class leaves its old tensor behind, which a scripted module holds in C++.
        held = (
            [(*x, type(x[1])) for x in weights.items()] if isinstance(module, torch.jit.ScriptModule) else ()
        )
        original(module, fn, recurse)
        for name, weight, cls in held:
            if type(weight) is not cls:
                weights[name] = weight
        return module
    for child in module.children() if recurse else ():
        getattr(child, torch_modules.CONVERT[1])(fn)
    return module


def _call_script(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not control_flow.runs_on_jax(args, kwargs):
        return original(script, *args, **kwargs)
    selection.materialize((args, kwargs))
    # An optimised plan detaches its inputs and differentiates by itself, out of JAX's sight.
    with torch_modules.unoptimised(script):
        return original(script, *args, **kwargs)


def _enter_saved_tensor_hooks(original: Any, hooks: Any) -> None:
    if context.scope is not None and context.scope.differentiable and _is_users(hooks.pack_hook):
        error = errors.StateError(
            "saved_tensors_hooks can't apply in a trace, where JAX decides what is saved. To save memory, use "
            "torch.utils.checkpoint."
        )
        raise eager.would_run(error, "uses saved_tensors_hooks")
    original(hooks)


def _is_users(fn: Any) -> bool:
    return not lines.is_library(getattr(fn, "__module__", None) or "torch")


def _track_gradients(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """`FlopCounterMode` follows the modules of torch's backward pass, of which a trace's are no part."""
    return original(() if context.tracing() else tensors, *args, **kwargs)


def _in_plain_torch(original: Any, *args: Any, **kwargs: Any) -> Any:
    # Under any dispatch mode, `torch.Tensor`'s constructor can't build a subclass.
    with torch_modes.plain_torch():
        return original(*args, **kwargs)


_WRAPPERS: dict[tuple[Any, str], Callable[..., Any]] = {
    torch_modules.CAUSAL_MASK_DETECTOR: _detect_causal_mask,
    torch_modules.BATCH_NORM_FORWARD: _batch_norm_forward,
    torch_modules.CONVERT: _convert,
    (torch.nn.TransformerEncoder, "forward"): _encoder_forward,
    (torch.nn.SyncBatchNorm, "forward"): _sync_batch_norm_forward,
    (torch.autograd.graph.saved_tensors_hooks, "__enter__"): _enter_saved_tensor_hooks,
    (torch.autograd.function.FunctionCtx, "set_materialize_grads"): custom_gradients.set_materialize_grads,
    (module_tracker, "register_multi_grad_hook"): _track_gradients,
    (BackwardHook, "setup_input_hook"): module_hooks.on_inputs,
    (BackwardHook, "setup_output_hook"): module_hooks.on_outputs,
    torch_modules.LEGACY_BACKWARD_HOOK: module_hooks.refuse_legacy,
    **dict.fromkeys(torch_modules.SCRIPT_CALLS, _call_script),
    **dict.fromkeys(torch_ops.COND, control_flow.cond),
    **dict.fromkeys(torch_ops.WHILE_LOOP, control_flow.while_loop),
}
