"""Torch functions that are lowered whole, before torch takes them apart into CPU-only operators."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import torch

from flaxbridge.base import trees, wide
from flaxbridge.base.compat import torch_autograd, torch_modes, torch_ops
from flaxbridge.dispatch import autocast, lowering, randomness, signatures, torch_kernels
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.signatures import Args, Kwargs, Template
from flaxbridge.dispatch.special import repeated_heads
from flaxbridge.dispatch.state import jit_cache
from flaxbridge.ops.nn.attention import AttentionSettings
from flaxbridge.ops.table import COMPOSITES, TABLE, aten
from flaxbridge.tensor import meshes
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor

if TYPE_CHECKING:
    from flaxbridge.dispatch.environment import Override

FUNCTIONS: dict[Any, Any] = {
    function: packet
    for packet in COMPOSITES
    for function in (packet, *torch_ops.overloads(packet), torch_ops.python_binding(packet))
}

_MAX_SIGNATURES = 1024
_functions: dict[Hashable, JaxFunction] = {}


def _overload(packet: Any, args: Args, kwargs: Kwargs) -> Any:
    # Torch prints the arguments for each overload that does not fit, which must be no break.
    reader, context.reader = context.reader, None
    try:
        with torch_modes.no_torch_functions():
            return torch_ops.resolve_overload(packet, args, kwargs)
    finally:
        context.reader = reader


def run(func: Any, args: Args, kwargs: Kwargs, *, in_jax: bool = False) -> Any:
    op = func if torch_ops.is_overload(func) else _overload(FUNCTIONS[func], args, kwargs)
    args, kwargs = signatures.bind(op, args, kwargs)
    if (decomposition := TABLE[op].decomposition) is not None:
        with context.environment:
            return decomposition(*args, **kwargs)
    rule = TABLE[op].lowering
    assert rule is not None
    with torch_modes.no_torch_functions():
        names = [a.name for a in torch_ops.schema(op).positional]
        args = tuple(
            np.asarray(x.tolist()) if n == "batch_sizes" else x for n, x in zip(names, args, strict=True)
        )
        given = dict(zip(names, args, strict=True))
        is_attention = op.overloadpacket is aten.scaled_dot_product_attention
        copies = repeated_heads.count(*args[:3]) if is_attention else 1
        if torch.is_autocast_enabled("cpu"):
            args, kwargs = autocast.cast(args, kwargs, torch.get_autocast_dtype("cpu"))
        inputs: list[Any] = list(signatures.tensors_in(args, kwargs))
        if is_attention and not in_jax and (device := _rare_on(inputs, given)):
            out = torch_kernels.run_whole(op, args, kwargs, device, _drops_out(given))
            again = functools.partial(_lowered_again, func, Template.of(args, kwargs))
            return out if _drops_out(given) else _Rederived.apply(out, again, *inputs)
        template = Template.of(*lowering.lowering_arguments(op, rule, args, kwargs))
        if "key" in rule.keywords and _drops_out(given):
            inputs.append(randomness.next_key())
    env, precision = context.environment, lowering.precision_of(rule.precision)
    settings = AttentionSettings(env.mesh, env.use_flash_attention)

    def on_arrays(*operands: jax.Array, **changed: Any) -> list[jax.Array]:
        positional, keywords = template.fill(operands)
        extras = {"key": lambda: operands[-1], "settings": settings}
        keywords |= {name: value for name, value in extras.items() if name in rule.keywords}
        with lowering.precision_context(precision, operands):
            return jax.tree.leaves(rule.fn(*positional, **keywords | changed))

    def lowered(*operands: jax.Array) -> list[jax.Array]:
        # Attention splits itself over a mesh, for which it must see the operands' shardings.
        fn = on_arrays if "settings" in rule.keywords else functools.partial(meshes.call, on_arrays)
        return wide.keeping(fn, *operands)

    def grouped(q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        k, v = (repeated_heads.distinct(x, copies) for x in (k, v))
        return wide.keeping(functools.partial(on_arrays, enable_gqa=True), q, k, v, *rest)

    for fn in (lowered, grouped):
        fn.__name__ = fn.__qualname__ = torch_ops.schema(op).name
    signature = op, copies, trees.flatten((args, kwargs))[1], settings, precision, jit_cache.jax_settings()
    if len(_functions) >= _MAX_SIGNATURES:
        _functions.clear()
    function = JaxFunction(lowered, {}, shortcut=grouped if copies > 1 else None)
    results = autograd.apply(_functions.setdefault(signature, function), inputs)
    if op.overloadpacket is aten.gru:
        # Autocast lowers only its products, which are then mixed with the state in the state's dtype.
        results = [x.to(torch.promote_types(x.dtype, given["hx"].dtype)) for x in results]
    return results[0] if torch_ops.schema(op).returns == 1 else tuple(results)


def _rare_on(tensors: list[Any], arguments: Kwargs) -> torch.device | None:
    """The device whose torch kernel should run this attention, if one should."""
    if not torch_kernels.are_wanted(tensors) or torch_autograd.needs_transformable_function():
        return None
    return (
        torch_kernels.device_for(tensors) if torch_kernels.may_draw() or not _drops_out(arguments) else None
    )


def _lowered_again(func: Any, template: Template, tensors: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return run(func, *template.fill(tensors), in_jax=True)


class _Rederived(torch.autograd.Function):
    """Under `create_graph=True` the gradient is our lowering's, since torch's fused kernels have no second one."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, again: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.again = again
        ctx.save_for_backward(*inputs)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if not torch.is_grad_enabled():
            return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
        inputs = [x.view_as(x) for x in ctx.saved_tensors]  # One tensor may be the query and the key.
        moving = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(ctx.again(inputs), moving, gradient, create_graph=True))
        return None, None, *(next(found) if x.requires_grad else None for x in inputs)


def _drops_out(arguments: Kwargs) -> bool:
    return bool(arguments.get("dropout_p") or (arguments.get("dropout") and arguments.get("train")))


def users_override(func: Any) -> Override | None:
    """The user's definition of a torch function, or of an ATen operator that never reaches the dispatcher."""
    env = context.environment
    if func in context.overriding or torch_ops.is_overload(func) or torch_ops.is_packet(func):
        return None
    if func in env.overrides:
        return env.overrides[func]
    packet = getattr(aten, func.__name__, None) if torch_ops.is_builtin_function(func) else None
    if not torch_ops.is_packet(packet):
        return None
    candidates = [op for op in torch_ops.overloads(packet) if not torch_ops.schema(op).outs]
    if not all(map(torch_ops.is_taken_apart, candidates)):
        return None
    return next((env.overrides[op] for op in (*candidates, packet) if op in env.overrides), None)


def run_override(func: Any, override: Override, args: Args, kwargs: Kwargs) -> Any:
    context.overriding.append(func)
    try:
        return trees.map_leaves(Tensor.wrap, override.impl(*args, **kwargs), trees.is_torch_compatible_array)
    finally:
        context.overriding.pop()
