"""NVIDIA's fused attention, as JAX binds it: when it can serve, and how a call is fitted to it.

cuDNN takes a top-left causal mask, lengths and a left window as ranges. Any other mask becomes a bias.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from flaxbridge.compat_jax import cudnn_attention_passes
from flaxbridge.kernels import blockwise, scores
from flaxbridge.kernels.call import Call
from flaxbridge.kernels.derivatives import attend_with, derived_like

# Head sizes must be multiples of this. So are lengths made beside a bias, where odd ones have no backward.
_ALIGNMENT = 8
# The most elements of dense bias that are made out of smaller masks: 1 GiB.
_LARGEST_EXPANSION = 2**29
# Stands for -inf, which cuDNN's softmax turns into NaN.
_HIDDEN = {"bfloat16": -(2.0**40), "float16": -(2.0**15)}
# Added to a bias below this, a score is lost in float32's rounding.
_SWAMPING = -(2.0**29)


def compute_capability(device: Any) -> tuple[int, ...] | None:
    """Such as (9, 0) for an H100; None for anything but an NVIDIA GPU."""
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    return tuple(int(part) for part in device.compute_capability.split("."))


def refusal(call: Call, device: Any) -> str | None:
    """Why cuDNN can't run both passes of this call, if it can't."""
    capability = compute_capability(device)
    if capability is None:
        return f"it needs an NVIDIA GPU, and this call runs on {device.device_kind}"
    if capability < (8, 0):
        return f"it needs compute capability 8.0 or later, and this GPU has {capability[0]}.{capability[1]}"
    if call.q.dtype.name not in _HIDDEN:
        return f"it takes float16 and bfloat16, not {call.q.dtype.name}"
    if call.dropout_rate:
        return "its dropout has a seed fixed at compile time, so every step would drop the same weights"
    if call.softcap is not None:
        return "it has no softcap"
    if call.scale <= 0:
        return f"it needs a positive scale, got {call.scale}"
    if call.is_symbolic:
        return "it needs sizes that are known when the program is traced"
    head_dim, largest = max(call.q.shape[3], call.v.shape[3]), 256 if capability[0] == 9 else 128
    if head_dim > largest:
        return f"its backward pass takes head sizes up to {largest} on this GPU, got {head_dim}"
    if min(call.score_shape[2:]) < 2:
        return "its backward pass needs at least two queries and two keys"
    if _needs_bias(call):
        size = math.prod(_bias_shape(call))
        if size > max([_LARGEST_EXPANSION, *(x.size for x in (call.bias, call.mask) if x is not None)]):
            return f"it would need these masks as a dense bias of {size:,} elements"
    return None


def attend(call: Call) -> Array:
    fitted, blank = fit(call)
    out = attend_with(_forward, _backward, fitted)[:, : call.q.shape[1], :, : call.v.shape[3]]
    return out if blank is None else jnp.where(blank, 0, out)


def fit(call: Call) -> tuple[Call, Array | None]:
    """An equal call within cuDNN's limits, and the rows of its output to set to zero.

    Every row of the fitted call sees a key, as cuDNN's result for one that sees none is not defined.
    """
    _, _, q_len, kv_len = call.score_shape
    head_dim = _aligned(max(call.q.shape[3], call.v.shape[3]))
    q, k, v = (_pad(array, {3: head_dim}) for array in (call.q, call.k, call.v))
    fitted = call.replace(q=q, k=k, v=v, mask=None, q_segment_ids=None, kv_segment_ids=None)
    blank = None

    if _needs_bias(call):
        bias, peak = _dense_bias(call)
        blank = peak == -jnp.inf
        if call.bias is not None:
            # Plain attention weighs all keys of such a row alike, and the shifted bias alone would not.
            q = jnp.where(peak < _SWAMPING, 0, q)
        bias = _pad(_pad(bias, {3: _aligned(kv_len)}, _HIDDEN[q.dtype.name]), {2: _aligned(q_len)})
        q, k, v = (_pad(array, {1: _aligned(array.shape[1])}) for array in (q, k, v))
        fitted = fitted.replace(
            q=q, k=k, v=v, bias=bias, lowest=None, highest=0 if call.highest == 0 else None
        )

    if call.q_lengths is not None or call.kv_lengths is not None:
        q_lengths, kv_lengths = (
            jnp.full(q.shape[:1], full, jnp.int32) if given is None else given.clip(0, full).astype(jnp.int32)
            for given, full in ((call.q_lengths, q_len), (call.kv_lengths, kv_len))
        )
        # Selecting the inputs also zeroes their gradients in the padding, whatever the kernel leaves there.
        fitted = fitted.replace(
            q=jnp.where(_beyond(q_lengths, q.shape[1]), 0, q),
            k=jnp.where(_beyond(kv_lengths, k.shape[1]), 0, k),
            v=jnp.where(_beyond(kv_lengths, v.shape[1]), 0, v),
            q_lengths=jnp.maximum(q_lengths, 1),
            kv_lengths=jnp.maximum(kv_lengths, 1),
        )
        if blank is None:
            blank = _beyond(jnp.where(kv_lengths > 0, q_lengths, 0), q_len)
    return fitted, blank


def _needs_bias(call: Call) -> bool:
    if any(array is not None for array in (call.bias, call.mask, call.q_segment_ids)):
        return True
    if call.lowest is None:
        return call.highest not in (None, 0)
    # A window is safe alone, under a causal mask, and when it leaves every query a key.
    padded = call.q_lengths is not None or call.kv_lengths is not None
    return call.highest != 0 or padded or call.q.shape[1] > call.k.shape[1]


def _bias_shape(call: Call) -> tuple[int, ...]:
    seen = jax.eval_shape(lambda call: scores.visible(call, *scores.positions(call)), call)
    return jnp.broadcast_shapes(
        (1, 1, *call.score_shape[2:]), *(array.shape for array in (seen, call.bias) if array is not None)
    )


def _dense_bias(call: Call) -> tuple[Array, Array]:
    """The bias and all masks as one bias, and each row's largest entry, laid out like the output."""
    bias = jnp.zeros((), jnp.float32) if call.bias is None else call.bias.astype(jnp.float32)
    seen = scores.visible(call, *scores.positions(call))
    bias = jnp.broadcast_to(bias if seen is None else jnp.where(seen, bias, -jnp.inf), _bias_shape(call))
    peak = lax.stop_gradient(bias).max(-1, keepdims=True)
    # The softmax ignores a shift of its row. With the largest entry at 0, the entries that matter survive
    # the cast to half precision, and the kernel's log-sum-exp keeps its digits.
    bias = jnp.where(peak == -jnp.inf, 0, bias - jnp.where(peak == -jnp.inf, 0, peak))
    hidden = _HIDDEN[call.q.dtype.name]
    return jnp.where(bias < hidden, hidden, bias).astype(call.q.dtype), peak.swapaxes(1, 2)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _pad(array: Array, sizes: dict[int, int], value: float = 0) -> Array:
    widths = [(0, sizes.get(axis, size) - size) for axis, size in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=value) if any(after for _, after in widths) else array


def _beyond(lengths: Array, size: int) -> Array:
    return jnp.arange(size)[None, :, None, None] >= lengths[:, None, None, None]


def _passes(call: Call) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return cudnn_attention_passes(
        (call.q, call.k, call.v, call.bias, call.q_lengths, call.kv_lengths),
        scale=call.scale,
        causal=call.highest == 0,
        window=None if call.lowest is None else 1 - call.lowest,
    )


def _forward(call: Call) -> tuple[Array, Array]:
    def plain(call: Call) -> tuple[Array, Array]:
        return blockwise.forward(call)[0], jnp.zeros_like(call.q, jnp.float32, shape=call.score_shape[:3])

    return _kernel(lambda call: _passes(call)[0](), plain, shares_bias=True)(call)


def _backward(call: Call, out: Array, log_sums: Array, d_out: Array, *, with_bias: bool) -> tuple[Array, ...]:
    def fused(call: Call, *saved: Array) -> tuple[Array, ...]:
        return _passes(call)[1](*saved, with_bias)

    def plain(call: Call, out: Array, log_sums: Array, d_out: Array) -> tuple[Array, ...]:
        return blockwise.backward(call, *blockwise.forward(call), d_out, with_bias=with_bias)

    return _kernel(fused, plain, shares_bias=not with_bias)(call, out, log_sums, d_out)


def _kernel(fused: Callable[..., Any], plain: Callable[..., Any], shares_bias: bool) -> Callable[..., Any]:
    """One pass of cuDNN, made to work under every transformation.

    `plain` gives its derivatives, and stands in if the program is compiled for another platform: traced
    arrays have no device, so that is not known before.
    """
    run = jax.custom_batching.custom_vmap(functools.partial(_on_cuda, fused, plain))

    # JAX's own rule takes axis 0 only, and sums the gradients of a shared bias over the mapped axis.
    @run.def_vmap
    def fold_into_batch(size: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        batch = args[0].q.shape[-4]

        def fold(is_mapped: bool, array: Array) -> Array:
            array = array if is_mapped else array[None]
            rest = array.shape[2:]
            return jnp.broadcast_to(array, (size, batch, *rest)).reshape(size * batch, *rest)

        bias = args[0].bias
        one_bias = bias is not None and bias.shape[-4] == 1
        call, *saved = jax.tree.map(fold, tuple(mapped), args)
        if one_bias and shares_bias and not mapped[0].bias:
            call = call.replace(bias=bias)
        results = [array.reshape(size, batch, *array.shape[1:]) for array in run(call, *saved)]
        if one_bias and not shares_bias:
            results[3] = results[3].sum(1, keepdims=True)
        return tuple(results), (True,) * len(results)

    return derived_like(run, plain)


def _on_cuda(fused: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    return lax.platform_dependent(*args, cuda=fused, default=plain)
