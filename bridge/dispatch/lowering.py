"""Runs a lowering: torch's meta kernel gives the results' layouts, and `jax.jit` their values.

Both are cached by the call's signature, so a warm operator costs one look-up and one jitted call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from flaxbridge.base import dtypes, wide
from flaxbridge.base.compat import jax_core, torch_modes, torch_ops
from flaxbridge.base.failures import Checks, Outcome
from flaxbridge.dispatch import constants, determinism, names, randomness, signatures, torch_kernels, widths
from flaxbridge.dispatch.signatures import Args, Kwargs, Template
from flaxbridge.dispatch.special import assertions, repeated_heads
from flaxbridge.dispatch.state import by_hand, lines
from flaxbridge.ops import sizes
from flaxbridge.ops.promotion import cast
from flaxbridge.ops.table import Lowering, Precision, ViewLowering, aten
from flaxbridge.tensor import checks, meshes, symbols, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.layout import Layout
from flaxbridge.tensor.storage import Step
from flaxbridge.tensor.tensor import Tensor, bridged, from_value, from_view, layout_of, value_of

# A number that changes with every call, such as Adam's step size, must not compile a program each time.
_PROGRAMS_PER_SIGNATURE = 3
_MAX_SIGNATURES = 8192
_SETTINGS = {"matmul": "matmul", "convolution": "conv"}
_NUMBERS = int, float, complex
_ON_REQUEST = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_READ_ONLY_THE_SHAPE = frozenset(
    {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.zero}
    | {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
)
_RESHAPES = aten.view.default, aten._unsafe_view.default
_SPLIT_LIKE_THE_OPERAND = frozenset(
    {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like}
)
# The layers that meet a weight, each with the position of the argument that holds the batch.
_LAYERS = {aten.mm: 0, aten.addmm: 1, aten.embedding: 1, aten.convolution: 0}


@dataclasses.dataclass
class _Plan:
    layouts: list[Layout | None]
    container: type | None
    fn: Callable[..., Sequence[jax.Array]]
    template: Template
    finds_positions: bool


_plans: dict[Hashable, dict[Hashable, _Plan]] = {}
# Kept apart, so that a run over many lengths does not push the compiled operators out.
_rare_plans: dict[Hashable, dict[Hashable, _Plan]] = {}
_view_steps: dict[Hashable, tuple[Layout, Step]] = {}


def precision_of(kind: Precision | None) -> str:
    """JAX's name for the precision of float32 products: JAX's own setting if it has one, else torch's."""
    if (chosen := jax.default_matmul_precision.value) is not None:
        return str(chosen)
    if kind is None:
        return "highest"
    return "tensorfloat32" if torch_ops.float32_precision("cuda", _SETTINGS[kind]) == "tf32" else "highest"


def precision_context(precision: str, operands: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    if any(x.dtype in (jnp.float32, jnp.complex64) for x in operands):
        return jax.default_matmul_precision(precision)
    return contextlib.nullcontext()


def lowering_arguments(op: Any, rule: Lowering, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The bound arguments that the lowering asked for."""
    given = (a.name for a in torch_ops.schema(op).positional)
    if symbols.active():
        args = tuple(x if i in _scalar_slots(op) else symbols.for_jax(x) for i, x in enumerate(args))
    return (
        tuple(value for name, value in zip(given, args, strict=True) if name != "generator"),
        {
            k: v
            for k, v in kwargs.items()
            if k != "generator" and (k in rule.keywords or k not in _ON_REQUEST)
        },
    )


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return layout_of(value)
    if isinstance(value, list | tuple):
        return tuple([_describe(item, tensors) for item in value])
    if isinstance(value, float | complex):
        return repr(value)  # Tells -0.0 from 0.0, and makes NaN equal itself.
    return torch.Generator if isinstance(value, torch.Generator) else (type(value), value)


@functools.cache
def _scalar_slots(op: Any) -> frozenset[int | str]:
    schema = torch_ops.schema(op)
    scalar = ("number", "float", "Tensor", "Optional[number]", "Optional[float]")
    positions = (i for i, a in enumerate(schema.positional) if a.type in scalar)
    return frozenset(
        (*positions, *(a.name for a in (*schema.positional, *schema.keywords) if a.type in scalar))
    )


def _signature(op: Any, args: Args, kwargs: Kwargs) -> tuple[list[Hashable], list[Any], list[torch.Tensor]]:
    """What the call looks like apart from its scalars; those scalars; and its tensors."""
    slots = _scalar_slots(op)
    shape: list[Any] = [op, dtypes.x64_enabled(), torch.get_default_dtype(), *kwargs]
    scalars: list[Any] = []
    tensors: list[torch.Tensor] = []
    for slot, value in (*enumerate(args), *kwargs.items()):
        if type(value) is Tensor:
            shape.append(value._layout)
            tensors.append(value)
        elif slot in slots and isinstance(value, _NUMBERS):
            shape.append(type(value))
            scalars.append(value)
        else:
            shape.append(_describe(value, tensors))
    return shape, scalars, tensors


def run_meta(op: Any, args: Args, kwargs: Kwargs, meta: Callable[..., Any] | None = None) -> Any:
    """The call's result on meta tensors, or torch's error."""
    with torch_modes.plain_torch(), symbols.for_meta_kernels():
        if meta is not None:
            args, kwargs = signatures.bind(op, args, kwargs)
        args, kwargs = signatures.substitute(args, kwargs, torch.Tensor, lambda t: layout_of(t).meta())
        args, kwargs = signatures.substitute(args, kwargs, torch.Generator, lambda generator: None)
        if any(a.name == "device" for a in torch_ops.schema(op).keywords):
            if kwargs.get("layout") not in (None, torch.strided):
                raise NotImplementedError(f"The jax device has only dense tensors, not {kwargs['layout']}.")
            kwargs |= {"device": torch.device("meta")} | (
                {"pin_memory": None} if "pin_memory" in kwargs else {}
            )
        return (meta or op)(*args, **kwargs)


def _make_plan(
    op: Any, rule: Lowering, args: Args, kwargs: Kwargs, precision: str, like: _Plan | None, batch: Any
) -> _Plan:
    if like is not None:
        layouts, container = like.layouts, like.container
    else:
        result = run_meta(op, args, kwargs, rule.meta)
        container = None if isinstance(result, torch.Tensor) else list if isinstance(result, list) else tuple
        results = [result] if container is None else result or ()
        layouts = [None if r is None else Layout.of(r)._replace(offset=0) for r in results]
    args, kwargs = signatures.bind(op, args, kwargs)
    call, computed = widths.choose(op, args, kwargs, layouts)
    structs = [layout and layout.struct() for layout in computed]
    template = Template.of(*lowering_arguments(op, rule, args, kwargs))
    takes_key = "key" in rule.keywords
    strides = [layout_of(x).strides for x in signatures.tensors_in(args, kwargs)]

    def on_arrays(*operands: jax.Array) -> list[jax.Array]:
        positional, keywords = template.fill(operands)
        if symbols.active():
            positional, keywords = signatures.substitute(
                positional, keywords, symbols.SYMBOLIC, symbols.as_array
            )
        if takes_key:
            keywords["key"] = operands[-1]
        if "out" in rule.keywords:
            keywords["out"] = tuple(structs) if container else structs[0]
        if "strides" in rule.keywords:
            keywords["strides"] = strides
        with precision_context(precision, operands):
            results = rule.fn(*positional, **keywords)
        pairs = zip(results or () if container else [results], structs, strict=True)
        return [_conform(op, array, struct) for array, struct in pairs if struct is not None]

    def lowered(*operands: jax.Array) -> list[jax.Array]:
        results = call(functools.partial(meshes.call, on_arrays), *operands)
        return results if batch is None else list(map(batch.place, results))

    lowered.__name__ = lowered.__qualname__ = names.name_for(op, (*args, *kwargs.values()))
    return _Plan(layouts, container, lowered, template, computed != layouts)


def _conform(op: Any, array: Any, struct: jax.ShapeDtypeStruct) -> jax.Array:
    array = cast(array, struct.dtype)
    if array.shape != struct.shape and (array := sizes.respelled(array, struct.shape)).shape != struct.shape:
        raise RuntimeError(
            f"The lowering of {op} gave shape {array.shape}, where torch gives {struct.shape}."
        )
    return jax.lax.convert_element_type(array, struct.dtype)  # Drops a weak type.


def _find_plan(
    op: Any, rule: Lowering, args: Args, kwargs: Kwargs
) -> tuple[_Plan, list[torch.Tensor], torch.device | None]:
    """The plan, the call's tensors, and the device whose torch kernel should run it, if one should."""
    shape, scalars, tensors = _signature(op, args, kwargs)
    device = torch_kernels.device_for(tensors) if torch_kernels.are_wanted(tensors) else None
    plans = _plans if device is None else _rare_plans
    precision = precision_of(rule.precision)
    if (batch := meshes.batch.get()) is not None:
        place = _LAYERS.get(op.overloadpacket, len(args))
        batch = batch if place < len(args) and isinstance(value_of(args[place]), values.Tracer) else None
    signature, numbers = symbols.hashable((*shape, precision, batch)), repr(scalars)
    variants = plans.get(signature)
    if variants is None:
        if len(plans) >= _MAX_SIGNATURES:
            plans.clear()
        variants = plans[signature] = {}
    plan = variants.get(numbers)
    if plan is None:
        same_layouts = torch.Tag.pointwise in op.tags and all(type(s) is float or s == 1 for s in scalars)
        like = next(iter(variants.values()), None) if same_layouts else None
        plan = _make_plan(op, rule, args, kwargs, precision, like, batch)
        if len(variants) < _PROGRAMS_PER_SIGNATURE:
            # An operand that is only read for its shape still says which devices the result belongs on.
            plan.fn = determinism.jit(plan.fn, keep_unused=True)
            variants[numbers] = plan
    return plan, tensors, device


@lines.unwatched
def run_lowering(op: Any, rule: Lowering, args: Args, kwargs: Kwargs) -> Any:
    plan, tensors, device = _find_plan(op, rule, args, kwargs)
    if device is not None:
        if rule.check and device.type == "cuda":  # A failed check in CUDA's kernel would end the process.
            _run_check(rule.check, plan.template, tensors, [value_of(tensor) for tensor in tensors])
        if found := torch_kernels.run(op, args, kwargs, plan.layouts, device, "key" in rule.keywords):
            return plan.container(found) if plan.container else found[0]
    if op.overloadpacket in _READ_ONLY_THE_SHAPE and (
        context.tracing() or not isinstance(tensors[0], Tensor)
    ):
        struct = layout_of(tensors[0]).struct()
        operands = [values.compute(lambda: wide.full(struct.shape, 0, struct.dtype))]
    else:
        operands = [value_of(tensor) for tensor in tensors]
    outcome = rule.check and _run_check(rule.check, plan.template, tensors, operands)
    if outcome and context.reader is not None and any(assertions.is_handled(x.error) for x in outcome.causes):
        _raise_now(outcome)
    if "key" in rule.keywords:
        generators = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator))
        operands.append(randomness.next_key(next(generators, None)))
    results: Sequence[Any]
    if op is aten._to_copy.default and _only_arrives(args[0], plan):
        results = operands
    elif jax_core.current_trace() is None:
        with context.environment.placing():
            results = plan.fn(*map(values.stage, operands))
        if op.overloadpacket in _SPLIT_LIKE_THE_OPERAND:
            results = [meshes.kept_split(operands[0], results[0])]
    else:
        results = checks.report(outcome, _run_traced(op, plan, tensors, operands, args))
        results = list(map(checks.note_fit, results)) if plan.finds_positions else results
    remaining = iter(results)
    wrapped = [layout and from_value(next(remaining), layout) for layout in plan.layouts]
    if op is aten.clone.default and context.tracing():
        repeated_heads.note_copy(args[0], wrapped[0])
    return (plan.container(wrapped) if wrapped else None) if plan.container else wrapped[0]


def _raise_now(outcome: Outcome) -> None:
    """A break, so that the code's own `except` gets the error."""
    if values.concrete(outcome.code[0] != 0):
        Outcome(values.concrete(outcome.code), outcome.causes).raise_if_failed()


def _only_arrives(source: torch.Tensor, plan: _Plan) -> bool:
    """Whether this is `.to("jax")`, whose operand is a new copy already and needs no program."""
    is_plain = not isinstance(source, Tensor) and not context.tracing()
    return is_plain and all(x and x.dtype == source.dtype for x in plan.layouts)


def _run_check(check: Callable[..., Checks], template: Template, tensors: Any, operands: Any) -> Any:
    def on_arrays(*arrays: Any) -> Checks:
        args, kwargs = template.fill(arrays)
        return check(*args, **kwargs)

    # A lazy float is data, which may be large, and is not worth computing for the check.
    pairs = zip(tensors, operands, strict=True)
    return checks.run(on_arrays, *(values.stage(x) if dtypes.is_inexact(t.dtype) else x for t, x in pairs))


def _run_traced(
    op: Any, plan: _Plan, tensors: list[torch.Tensor], operands: list[Any], args: Args
) -> Sequence[Any]:
    by_hand.watch_callers()
    weights = any(tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) for tensor in tensors)
    if weights and op.overloadpacket not in _READ_ONLY_THE_SHAPE:
        # Otherwise a model whose weights are constants of the trace could be run by reading its output.
        operands = [values.stage(x) for x in operands]
    if context.blocks_gradient():
        operands = list(map(values.under_no_grad, operands))
    bases = [x._view.storage.value if isinstance(x, Tensor) else None for x in tensors]
    fn = constants.kept_apart(op, plan.fn, args, operands, bases)
    results = values.compute_many(fn, operands, sum(layout is not None for layout in plan.layouts))
    constants.note_product(op, bases, results)
    return results


@lines.unwatched
def run_view(op: Any, rule: ViewLowering, args: Args, kwargs: Kwargs) -> Tensor:
    shape, scalars, _ = _signature(op, args, kwargs)
    signature = symbols.hashable((*shape, *scalars))
    if (known := _view_steps.get(signature)) is None:
        if len(_view_steps) >= _MAX_SIGNATURES:
            _view_steps.clear()
        known = _view_steps[signature] = _make_step(op, rule, args, kwargs)
    return view_of(args[0], *known)


def _make_step(op: Any, rule: ViewLowering, args: Args, kwargs: Kwargs) -> tuple[Layout, Step]:
    layout = Layout.of(run_meta(op, args, kwargs))
    given = signatures.bind(op, args, kwargs)[0][1:]
    rest, put = symbols.for_jax(given), rule.put
    dtype = layout.struct().dtype  # view(dtype) may widen.
    return layout, Step(
        lambda base: wide.making(dtype, lambda x: rule.get(x, *rest, out=layout.struct()), base),
        put and (lambda base, new: put(base, new, *rest)),
        changes_values=op.overloadpacket in (aten._conj, aten._neg_view),
        in_torch=lambda x: (aten.reshape if op in _RESHAPES else op)(x, *given),
    )


def view_of(base: torch.Tensor, layout: Layout, step: Step) -> Tensor:
    view = bridged(base)._view.then(step)
    return alias(base, view.detached(by_no_grad=True) if context.blocks_gradient() else view, layout)


def alias(base: torch.Tensor, view: Any, layout: Layout) -> Tensor:
    """A tensor for a view of `base`, of the kind that torch expects: an inference tensor only if that is."""
    if torch.is_inference_mode_enabled() != (wanted := base.is_inference()):
        with torch.inference_mode(wanted):
            return from_view(view, layout)
    return from_view(view, layout)
