"""Every use of JAX's private API, so that a new JAX release breaks one file. Imports no torch."""

from __future__ import annotations

import functools
import inspect
import itertools
import traceback
from collections.abc import Hashable, Iterator
from typing import Any

from flaxbridge.base import versions

versions.require("jax")  # First, since an older release may lack what is imported next.

# ruff: noqa: E402
import jax
from jax._src import config, core, dispatch, xla_bridge
from jax._src.interpreters import batching, partial_eval
from jax._src.lib import _jax, xla_client
from jax.extend.core import primitives

# Raised by a comparison of symbolic sizes that has no one answer. `jax.errors` lacks it in jax 0.10.0.
Inconclusive = core.InconclusiveDimensionOperation
# Where JAX starts a back end, compiles or loads a program, and reports how long that took.
COMPILER_MODULES = "jax._src.xla_bridge", "jax._src.compiler", "jax._src.monitoring"
ARRAY_METHODS = "jax._src.numpy.array_methods"


def current_trace() -> Any:
    """The innermost JAX transformation running on this thread, or None."""
    trace = core.trace_ctx.trace
    return None if isinstance(trace, core.EvalTrace) else trace


def is_tracer_of(trace: Any, x: Any) -> bool:
    return isinstance(x, core.Tracer) and x._trace is trace


def staging_traces() -> Iterator[Any]:
    """The running transformations that record a program (`jit`, `scan`, `remat`), innermost first."""
    trace = core.trace_ctx.trace
    while trace is not None:
        if isinstance(trace, partial_eval.DynamicJaxprTrace):
            yield trace
        trace = getattr(trace, "parent_trace", None)


def staging_trace() -> Any:
    """The innermost of those, or None."""
    return next(staging_traces(), None)


def varies_in_scan(x: Any) -> bool:
    """Whether `x` is computed in a scan's body, from its carry or from what is scanned."""
    frame: Any = isinstance(x, partial_eval.DynamicJaxprTracer) and x._trace.frame
    if not frame or frame.debug_info.traced_for != "scan":
        return False
    return any(tracer.val is var for tracer in _origins([x]) for var in frame.invars)


def passed_through(x: Any) -> Any:
    """The earliest tracer of which `x` is only what a `jit`, `remat` or `scan` has handed back."""
    while (step := getattr(x, "parent", None)) is not None:
        if (i := _operand_behind(step, x.val)) is None:
            break
        x = step.in_tracers[i]
    return x


def _operand_behind(step: Any, result: Any) -> int | None:
    if step.primitive not in (primitives.jit_p, primitives.remat_p, primitives.scan_p):
        return None
    body = getattr(step.params["jaxpr"], "jaxpr", step.params["jaxpr"])
    var = body.outvars[position := step.outvars.index(result)]
    for inner in reversed(body.eqns):
        if any(var is x for x in inner.outvars):
            if (i := _operand_behind(inner, var)) is None:
                return None
            var = inner.invars[i]
    i = next((i for i, x in enumerate(body.invars) if x is var), None)
    if i is None or step.primitive is not primitives.scan_p:
        return i
    # Slices that are stacked again. JAX itself sees a carry that stays as it is.
    operands = getattr(step, "in_tracers", None) or step.invars
    return i if operands[i].aval.shape == result.aval.shape != body.outvars[position].aval.shape else None


def _origins(tracers: list[Any]) -> list[Any]:
    """Those of a program that is being recorded, and all that they are computed from."""
    found = {id(x): x for x in tracers}
    for tracer in (pending := list(tracers)):
        new = {id(y): y for y in getattr(tracer.parent, "in_tracers", ()) if id(y) not in found}
        found |= new
        pending += new.values()
    return pending


def is_computed_from(results: list[Any], sources: list[Any]) -> bool:
    def recorded(x: Any) -> Any:
        while isinstance(x, core.Tracer) and not isinstance(x, partial_eval.DynamicJaxprTracer):
            x = x.primal if "primal" in dir(type(x)) else getattr(x, "val", None)  # type: ignore[attr-defined]
        return x

    tracers = [x for x in map(recorded, results) if isinstance(x, core.Tracer)]
    return not {id(recorded(x)) for x in sources}.isdisjoint(map(id, _origins(tracers)))


def is_inside_tracing() -> bool:
    """Whether a program is being recorded, even while one of its rules has set the current trace aside."""
    frames = traceback.walk_stack(None)
    return any(frame.f_globals is vars(partial_eval) for frame, _ in frames)


def eagerly() -> Any:
    """A context in which operations on concrete arrays run at once, even inside a trace."""
    return core.eval_context()


def with_axes(sizes: dict[str, int]) -> Any:
    """A context in which collectives over these named axes are recorded as they are."""
    return core.extend_axis_env_nd(sizes.items())


def trace_settings() -> Hashable:
    """The JAX settings that change a trace, as `jax.jit` keys its own cache on them."""
    return config.trace_context()


def default_platform() -> str:
    """The platform that new arrays and programs go to, `jax.default_device` included."""
    device = config.default_device.value
    return xla_bridge.default_backend() if device is None else str(getattr(device, "platform", device))


def has_started() -> bool:
    """Whether JAX has set up its devices, after which their memory settings are fixed."""
    return bool(xla_bridge.backends_are_initialized())


@functools.cache
def inline_cpu_device() -> Any:
    """A CPU device, outside `jax.devices()`, whose programs run on the calling thread.

    JAX's own hand each program to a worker thread, which doubles the cost of a small one that is waited for.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def on_one_device(device: Any) -> Any:
    """The sharding of an array on one device. Its class is deprecated since jax 0.12."""
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device)


# The DLPack capsule of an array on one device, once it is computed. A third of the time of `__dlpack__`.
to_capsule: Any = _jax.buffer_to_dlpack_managed_tensor


def cudnn_attention_passes(
    operands: tuple[Any, ...], *, scale: float, causal: bool, window: int | None
) -> tuple[Any, Any]:
    """cuDNN's attention on `(q, k, v, bias, q_lengths, kv_lengths)`, the last three optional, as two passes.

    `forward()` gives `(out, log_sums)`, and `backward(out, log_sums, d_out, with_bias)` the gradients.
    `jax.nn.dot_product_attention` binds the same primitives, behind a `custom_vjp` that has no forward mode.
    """
    from jax._src import numpy as jnp
    from jax._src.cudnn import fused_attention_stablehlo as fused

    q, _, _, bias, lengths, _ = operands
    # The last four are the offsets of packed sequences and the page tables.
    arrays = [jnp.zeros(0, q.dtype) if x is None else x for x in (*operands, None, None, None, None)]
    masks = ("NO_MASK", "CAUSAL") if lengths is None else ("PADDING", "PADDING_CAUSAL")
    params = {
        "scale": scale,
        "seed": 42,
        "dropout_rate": 0.0,
        "mask_type": fused.MaskType[masks[causal]],
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if "score_mod" in inspect.signature(fused._dot_product_attention_fwd_rule).parameters:  # Since jax 0.12.
        params["score_mod"] = None

    def forward() -> tuple[Any, ...]:
        bind = fused._dot_product_attention_fwd_p_wrapper.bind
        return tuple(bind(*arrays, variadic_args=(bias is not None, False), is_training=True, **params))

    def backward(out: Any, log_sums: Any, d_out: Any, with_bias: bool) -> tuple[Any, ...]:
        bind = fused._dot_product_attention_bwd_p_wrapper.bind
        return tuple(
            bind(*arrays, log_sums, out, d_out, variadic_args=(bias is not None, with_bias), **params)
        )

    return forward, backward


def call_ptx(
    ptx: str,
    name: str,
    inputs: Any,
    results: Any,
    aliases: dict[int, int],
    *,
    blocks: int,
    threads: int,
    shared_bytes: int,
) -> list[Any]:
    """Launch a PTX kernel whose parameters point to the inputs and then to the results, through XLA's own hook."""
    sizes = {"grid_x": blocks, "grid_y": 1, "grid_z": 1, "block_x": threads, "block_y": 1, "block_z": 1}
    call = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", results, input_output_aliases=aliases)
    return list(
        call(*inputs, name=name, kernel_type="ptx", kernel_data=ptx, shared_mem_bytes=shared_bytes, **sizes)
    )


def weakly_typed(array: Any) -> Any:
    """The same values, promoting as a Python number does. JAX's public casts all give strong types."""
    from jax._src.lax import lax

    return lax._convert_element_type(array, array.dtype, weak_type=True)


def replace_buffer(array: Any, other: Any) -> None:
    """Gives an array, even a deleted one, the values of another."""
    array._replace_with(other)


def used_inputs(jaxpr: Any) -> list[bool]:
    """For each input of a jaxpr, whether any result depends on it."""
    return list(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])


def without_unused(jaxpr: Any) -> Any:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def equation_for(old: Any, fn: Any, operands: list[Any]) -> Any:
    """A call of `jax.jit(fn)` on these variables of a jaxpr, which gives the results of the equation `old`."""
    (equation,) = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in operands)).eqns
    return equation.replace(invars=operands, outvars=old.outvars, source_info=old.source_info)


def outside_gradients(x: Any) -> Any:
    """The value that a tracer of a finished `jax.grad` stands for. Anything else stays as it is."""
    while isinstance(x, core.Tracer) and x._trace is not current_trace() and "primal" in dir(type(x)):
        x = x.primal  # type: ignore[attr-defined]
    return x


def distributed_runtime() -> tuple[Any, int, int]:
    """The client of `jax.distributed` (None if it is off), this process's number, and how many there are.

    Unlike `jax.process_count`, it starts no back end.
    """
    from jax._src.distributed import global_state

    return global_state.client, global_state.process_id, global_state.num_processes


@functools.cache
def shape_assertion() -> Any:
    """A primitive that passes a condition on, and has an exported program refuse the sizes that make it false.

    JAX's own has an effect, with which a program can't be serialized.
    """
    from jax._src.export import shape_poly
    from jax._src.interpreters import mlir

    def lower(context: Any, condition: Any, *, message: str) -> list[Any]:
        shape_poly._shape_assertion_lowering_rule(context, condition, error_message=message)
        return [condition]

    primitive = core.Primitive("assert_of_shapes")
    primitive.def_abstract_eval(lambda condition, message: condition)
    mlir.register_lowering(primitive, lower)
    return primitive


def differentiating_trace(x: Any) -> Any:
    """The `grad` or `jvp` that follows `x`, if that is the innermost transformation of it."""
    from jax._src.interpreters import ad

    return x._trace if isinstance(x, ad.JVPTracer | ad.LinearizeTracer) else None


def batching_trace() -> Any:
    """The innermost transformation if that is a `vmap`, or else None."""
    return trace if isinstance(trace := core.trace_ctx.trace, batching.BatchTrace) else None


def batch_index() -> Any:
    """`jax.lax.axis_index` of that `vmap`, which needs no name for it."""
    trace = batching_trace()
    with core.set_current_trace(trace.parent_trace):
        return batching.BatchTracer(trace, jax.numpy.arange(trace.axis_data.size), 0)


def tracks_varying_axes() -> bool:
    """Whether the running `shard_map` has `check_vma=True`."""
    return bool(config._check_vma.value)


def with_results(jaxpr: Any, results: list[Any]) -> Any:
    return jaxpr.replace(outvars=results, debug_info=jaxpr.debug_info.with_unknown_names())


def without_unused_inputs(jaxpr: Any) -> tuple[Any, list[bool]]:
    """The jaxpr with its constants as its first inputs, less those that nothing reads; and which it kept."""
    return partial_eval.dce_jaxpr(partial_eval.convert_constvars_jaxpr(jaxpr), [True] * len(jaxpr.outvars))


def recorded_for(tracer: Any) -> tuple[Any, list[Any], list[int]]:
    """A jaxpr for a value of a trace that is still being recorded.

    It takes these constants, and then the inputs of the trace that have these positions.
    """
    trace = tracer._trace
    whole, constants = trace.to_jaxpr([tracer], trace.frame.debug_info.with_unknown_names(), None)
    jaxpr, used = without_unused_inputs(whole)
    kept = [i - len(constants) for i, is_used in enumerate(used) if is_used]
    return jaxpr, [constants[i] for i in kept if i < 0], [i for i in kept if i >= 0]


def lowering_target(context: Any) -> tuple[bool, int]:
    """Whether a primitive is lowered for `jax.export` or another platform, and for how many devices to split."""
    module = context.module_context
    is_foreign = module.lowering_parameters.for_export or module.get_backend(optional=True) is None
    return is_foreign, getattr(module.axis_context, "num_devices", 1)


def lowering_device(context: Any) -> Any:
    """A device of the kind that a primitive is lowered for, or None if the program is to run elsewhere."""
    return None if lowering_target(context)[0] else context.module_context.get_backend().local_devices()[0]


# Runs a primitive outside any trace, as a program of its own.
apply_primitive: Any = dispatch.apply_primitive
# Lets a primitive's lowering use `custom_partitioning`.
lower_with_devices: Any = dispatch.prim_requires_devices_during_lowering.add


def with_wide_sizes(context: Any) -> Any:
    """A lowering context for code under x64, in a module whose symbolic sizes have 32 bits.

    The module's cached functions take those sizes as arguments, so the code gets caches of its own.
    """
    from jax._src.interpreters import mlir

    if not context.dim_var_values:
        return context
    wide = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(64))
    sizes = [mlir.hlo.convert(wide, size) for size in context.dim_var_values]
    module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
    return context.replace(module_context=module, dim_var_values=sizes)


def set_globally(user_context: Any, value: Any) -> None:
    """Sets it for all threads. In jax 0.10.0, only the object inside it can."""
    (user_context if hasattr(user_context, "set_global") else user_context._obj).set_global(value)


def lower_whole(primitive: Any) -> None:
    """Has JAX leave the program in a primitive's parameters to its lowering rule.

    If that program has high-level operations, jax 0.12 would ask the primitive to expand them beforehand.
    """
    primitive.is_high = lambda *types, **parameters: False


def linearize_by(primitive: Any, jvp: Any) -> None:
    """Gives a primitive another rule for `jax.grad` and `jax.vjp` than the one that `jax.jvp` uses."""
    from jax._src.interpreters import ad

    ad.primitive_jvps[twin := core.Primitive(primitive.name)] = jvp
    ad.primitive_linearizations[primitive] = functools.partial(ad.fallback_linearize_rule, twin)


def notes_of_outermost_call() -> dict[Any, Any]:
    """A dict that lasts until this thread's outermost call of JAX returns, since its frame holds it."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    return _notes_of(next((x for x in reversed(frames) if _home(x).startswith("jax.")), None))


def notes_of_traced_function() -> dict[Any, Any]:
    """Likewise, until the innermost function that JAX traces returns. So it may hold tracers."""
    for frame, caller in itertools.pairwise(frame for frame, _ in traceback.walk_stack(None)):
        if _home(caller).startswith("jax.") and not _home(caller).endswith(".traceback_util"):
            return _notes_of(frame)
    return {}


def _home(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def _notes_of(frame: Any) -> dict[Any, Any]:
    return {} if frame is None else frame.f_locals.setdefault("<flaxbridge notes>", {})
