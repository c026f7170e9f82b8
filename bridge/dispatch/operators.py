"""The one dispatcher: every ATen operator on the "jax" device comes here, eagerly and while tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from flaxbridge.base import arrays, errors
from flaxbridge.base.compat import torch_modes, torch_ops, torch_tensor
from flaxbridge.dispatch import debugging, foreign, lowering, signatures, torch_kernels, writes
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.state import numpy_memory
from flaxbridge.ops.table import COMPOSITES, Rule, aten, rule_for
from flaxbridge.tensor import host, subclasses, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.layout import MARKER, Layout
from flaxbridge.tensor.storage import Overreach, Step
from flaxbridge.tensor.tensor import Tensor, bridged, from_value, layout_of, to_host, value_of

Handler = Callable[[Any, Args, Kwargs], Any]

# A decomposition may call its own operator on simpler arguments; deeper than this, it is going in circles.
_MAX_SELF_CALLS = 4


class Mode(torch_modes.DispatchMode):
    """Catches the calls that have no bridge tensor among their arguments, yet must give one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if Tensor in types or any(map(subclasses.origin_of, types)):
            return run_operator(func, args, kwargs)
        if not types and (context.environments or context.running) and _belongs_on_jax(func, args, kwargs):
            return run_operator(func, args, kwargs)
        with torch_modes.lazy_values_resolved():
            return func(*args, **kwargs)


MODE = Mode()


def _belongs_on_jax(op: Any, args: Args, kwargs: Kwargs) -> bool:
    if kwargs.get("device") == MARKER:
        return True
    if not (context.running or context.tracing()) or op.namespace not in ("aten", "prims"):
        return False
    return not any(tensor.is_meta for tensor in signatures.tensors_in(args, kwargs))


def run_operator(op: Any, args: Args, kwargs: Kwargs) -> Any:
    with torch_modes.no_torch_functions():
        if op is aten.detach.default:
            return _detach(args[0])
        if op is aten.copy_.default and not isinstance(args[0], Tensor):
            return writes.copy_out(args[0], bridged(args[1]))
        device = kwargs.get("device")
        if device is not None and device != MARKER:
            if device.type == "meta":
                return lowering.run_meta(op, args, kwargs)
            if not (context.running or context.tracing()):
                return _leave(op, args, kwargs)
        if context.environment.config.wants_debugging() and not context.running:
            return debugging.watch(_run, op, args, kwargs)
        result = _run(op, args, kwargs)
        if context.scope is not None and not context.running:
            host.note(result, device, signatures.tensors_in(args, kwargs))
        return result


def _run(op: Any, args: Args, kwargs: Kwargs) -> Any:
    override = context.environment.override_for(op)
    if override is None:
        return _handler(op)(op, args, kwargs)
    if override.is_view_op:
        return _run_users_view(op, override.impl, args, kwargs)
    return _decompose(override.impl, op, args, kwargs)


def _leave(op: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """An operator whose result is asked for on the CPU or on CUDA."""
    result, device = _run(op, args, kwargs | {"device": MARKER}), kwargs["device"]
    plain = arrays.array_near(values.concrete(value_of(result)), device)
    with torch_modes.plain_torch():
        layout = result._layout
        if plain.device == device and Layout.of(plain) == layout:
            return plain
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device).copy_(
            plain
        )


def _detach(tensor: torch.Tensor) -> Tensor:
    users = torch_tensor.is_users_detach()
    source = bridged(tensor)
    return lowering.alias(tensor, source._view.detached() if users else source._view, source._layout)


@functools.cache
def _handler(op: Any) -> Handler:
    if op in _STRUCTURAL or op.overloadpacket in _STRUCTURAL:
        return _STRUCTURAL.get(op) or _STRUCTURAL[op.overloadpacket]
    rule = rule_for(op)
    fallback, own = _plain_handler(op, rule), rule.decomposition
    if own is None:
        return fallback

    def decomposed(op: Any, args: Args, kwargs: Kwargs) -> Any:
        result = _decompose(own, op, *signatures.bind(op, args, kwargs))
        return fallback(op, args, kwargs) if result is NotImplemented else result

    return decomposed


def _plain_handler(op: Any, rule: Rule) -> Handler:
    schema = torch_ops.schema(op)
    if (view := rule.view) is not None:
        return lambda op, args, kwargs: lowering.run_view(op, view, args, kwargs)
    if (function := rule.lowering) is not None and op.overloadpacket not in COMPOSITES:
        if schema.in_place:
            return lambda op, args, kwargs: writes.run_in_place(
                op, args, kwargs, lambda: lowering.run_lowering(op, function, args, kwargs)
            )
        return lambda op, args, kwargs: lowering.run_lowering(op, function, args, kwargs)
    functional = signatures.functional_form(op) if schema.in_place or schema.outs else None
    if functional is not None and schema.outs:
        return lambda op, args, kwargs: writes.run_with_out(op, functional, args, kwargs, _run)
    if functional is not None and torch.Tag.inplace_view in op.tags:
        return lambda op, args, kwargs: writes.point_at(args[0], _run(functional, args, kwargs))
    if functional is not None:
        return lambda op, args, kwargs: writes.run_in_place(
            op, args, kwargs, lambda: _run(functional, args, kwargs)
        )
    if (decomposition := torch_ops.torch_decomposition(op)) is not None:
        return functools.partial(_decompose, decomposition)
    return _missing


def _missing(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if context.tracing() or op.namespace in ("aten", "prims"):
        raise errors.MissingOperatorError(op)
    return foreign.run(op, args, kwargs, _written_tensors(op, args, kwargs))


def only_in_torch(func: Any) -> Any:
    """The operator that a torch function is, if that has neither a lowering nor a decomposition."""
    op = func if hasattr(func, "overloadpacket") else getattr(func, "default", None)
    is_missing = hasattr(op, "overloadpacket") and _handler(op) is _missing
    return op if is_missing and context.environment.override_for(op) is None else None


def _decompose(fn: Callable[..., Any], op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs torch code in place of `op`, and gives its result the aliasing that the schema promises."""
    if context.running.count(op) >= _MAX_SELF_CALLS:
        raise errors.MissingOperatorError(op)
    schema, blocked = torch_ops.schema(op), context.blocks_gradient()
    written = [t for t in _written_tensors(op, args, kwargs) if blocked]
    before = [value_of(tensor) for tensor in written]
    context.running.append(op)
    try:
        with torch_modes.dispatch_mode_on(MODE):
            result = fn(*args, **kwargs)
    finally:
        context.running.pop()
    for tensor, old in zip(written, before, strict=True):
        if values.carries_gradient(new := value_of(tensor)) and getattr(old, "shape", new.shape) == new.shape:
            context.running.append(op)
            bridged(tensor)._view.write(values.under_no_grad(new, old))
            context.running.pop()
    if not schema.returns and result is not NotImplemented:
        return None
    if schema.returns_alias and (schema.in_place or schema.outs or not blocked):
        return result
    keeps_strides = torch.Tag.pointwise in op.tags or op.namespace == "prims" or schema.name.endswith("_like")
    keeps_strides |= "batch_norm" in schema.name

    def fresh(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return (list if isinstance(part, list) else tuple)(map(fresh, part))
        if isinstance(part, jax.Array):
            part = Tensor.wrap(part)
        if not isinstance(part, torch.Tensor):
            return part
        layout = layout_of(part)
        if schema.returns_alias:
            return lowering.alias(part, bridged(part)._view.detached(by_no_grad=True), layout)
        layout = layout.of_copy() if keeps_strides else Layout.contiguous(layout.shape, layout.dtype)
        if (marked := torch_kernels.copy_of(part, layout)) is not None:
            return marked
        return from_value(values.under_no_grad(value_of(part)) if blocked else value_of(part), layout)

    return fresh(result)


def _written_tensors(op: Any, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    schema = torch_ops.schema(op)
    positional = tuple(value for a, value in zip(schema.positional, args, strict=False) if a.written)
    return list(signatures.tensors_in(positional, {name: kwargs[name] for name in schema.outs}))


def _run_users_view(op: Any, impl: Callable[..., Any], args: Args, kwargs: Kwargs) -> Tensor:
    layout, rest = layout_of(args[0]), args[1:]

    def call(array: jax.Array) -> Tensor:
        with torch_modes.no_torch_functions():
            return _decompose(
                lambda x: impl(x, *rest, **kwargs).clone(),
                aten.clone.default,
                (Tensor.wrap(array, layout.dtype),),
                {},
            )

    result = call(values.stage(value_of(args[0])))
    step = Step(lambda array: values.stage(value_of(call(array))))
    return lowering.view_of(args[0], Layout.contiguous(result._layout.shape, result._layout.dtype), step)


# The operators that concern a tensor's storage or its Python value, and so have no lowering.


def _item(op: Any, args: Args, kwargs: Kwargs) -> Any:
    host = to_host(bridged(args[0]))
    with torch_modes.plain_torch():
        return host.item()


def _as_strided(op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    (base, size, stride, offset), _ = signatures.bind(op, args, kwargs)
    source = bridged(base)
    if len(size) != len(stride) or min((*size, *stride, offset or 0), default=0) < 0:
        raise RuntimeError(
            f"as_strided needs one non-negative stride for each size, but got {size} and {stride}"
        )
    layout = Layout(
        tuple(size), tuple(stride), source._layout.offset if offset is None else offset, base.dtype
    )
    view = source._view if layout == source._layout else source._view.as_strided(layout)
    if context.may_differentiate() and (overreach := Overreach.of(view, source._layout, layout)):
        view = view.then(overreach)
    return lowering.alias(base, view.detached(by_no_grad=True) if context.blocks_gradient() else view, layout)


def _resize(op: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    target, size = args[0], args[1].shape if isinstance(args[1], torch.Tensor) else args[1]
    with torch_modes.plain_torch():
        if not isinstance(target, Tensor) and not context.tracing():
            return target.resize_(size, **kwargs)
        resized = layout_of(target).meta().resize_(size, **kwargs)
    return writes.resize(target, Layout.of(resized))


def _set(op: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    if len(args) == 1:
        return writes.point_at(args[0], _run(aten.new_empty.default, (args[0], [0]), {}))
    if len(args) == 2 and isinstance(args[1], torch.Tensor):
        return writes.point_at(*args)
    raise NotImplementedError("A tensor on the jax device can't be set to a torch storage. Use set_(tensor).")


def _same_view(op: Any, args: Args, kwargs: Kwargs) -> bool:
    return all(isinstance(t, Tensor) for t in args) and args[0].alias_key() == args[1].alias_key()


def _from_layout(op: Any, args: Args, kwargs: Kwargs) -> Any:
    return lowering.run_meta(op, args, kwargs)


def _lift(op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    """A tensor that torch has just made from Python data."""
    return args[0] if isinstance(args[0], Tensor) else numpy_memory.lifted(args[0])


_STRUCTURAL: dict[Any, Handler] = {
    aten._local_scalar_dense: _item,
    aten.item: _item,
    aten.as_strided: _as_strided,
    aten.resize_: _resize,
    aten.resize_as_: _resize,
    aten.set_: _set,
    aten.is_set_to: _same_view,
    aten.lift_fresh: _lift,
    aten.is_pinned: lambda op, args, kwargs: False,
    **dict.fromkeys(
        (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, aten.sym_is_contiguous),
        _from_layout,
    ),
    **dict.fromkeys(
        (aten.is_same_size, aten._has_same_storage_numel, aten.dense_dim, aten.sparse_dim), _from_layout
    ),
}
