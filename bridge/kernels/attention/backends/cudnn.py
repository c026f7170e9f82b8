"""NVIDIA's fused attention, as JAX binds it: when it can serve, and how a call is fitted to it.

cuDNN takes a top-left causal mask, lengths and a left window as ranges. Any other mask becomes a bias.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from flaxbridge.base.compat.jax_core import cudnn_attention_passes
from flaxbridge.kernels import nvidia
from flaxbridge.kernels.attention import scores
from flaxbridge.kernels.attention.backends import blockwise, fused
from flaxbridge.kernels.attention.call import Call, aligned, pad_to
from flaxbridge.kernels.attention.derivatives import attend_with
from flaxbridge.kernels.primitives import varying_like

# Head sizes must be multiples of this. So are lengths made beside a bias, where odd ones have no backward.
_ALIGNMENT = 8
# The most elements of dense bias that are made out of smaller masks: 1 GiB.
_LARGEST_EXPANSION = 2**29
# Stands for -inf, which cuDNN's softmax turns into NaN.
_HIDDEN = {"bfloat16": -(2.0**40), "float16": -(2.0**15)}
# Added to a bias below this, a score is lost in float32's rounding.
_SWAMPING = -(2.0**29)


def refusal(call: Call, device: Any) -> str | None:
    """Why cuDNN can't run both passes of this call, if it can't."""
    if reason := nvidia.refusal(device, is_symbolic=call.is_symbolic, needs_triton=False):
        return reason
    if call.q.dtype.name not in _HIDDEN:
        return f"it takes float16 and bfloat16, not {call.q.dtype.name}"
    if call.dropout_rate:
        return "its dropout has a seed fixed at compile time, so every step would drop the same weights"
    if call.softcap is not None:
        return "it has no softcap"
    if call.scale <= 0:
        return f"it needs a positive scale, got {call.scale}"
    head_dim, largest = (
        max(call.q.shape[3], call.v.shape[3]),
        256 if nvidia.compute_capability(device)[0] == 9 else 128,
    )
    if head_dim > largest:
        return f"its backward pass takes head sizes up to {largest} on this GPU, got {head_dim}"
    if min(call.score_shape[2:]) < 2:
        return "its backward pass needs at least two queries and two keys"
    if needs_bias(call):
        size = math.prod(_bias_shape(call))
        if size > max([_LARGEST_EXPANSION, *(x.size for x in (call.bias, call.mask) if x is not None)]):
            return f"it would need these masks as a dense bias of {size:,} elements"
    return None


def attend(call: Call, device: Any) -> Array:
    fitted, blank = fit(call)
    passes = fused.both_passes("cuda", _forward, _backward, _plain_forward, partitions_itself=True)
    out = attend_with(*passes, fitted)[:, : call.q.shape[1], :, : call.v.shape[3]]
    return out if blank is None else jnp.where(blank, 0, out)


def fit(call: Call) -> tuple[Call, Array | None]:
    """An equal call within cuDNN's limits, and the rows of its output to set to zero.

    Every row of the fitted call sees a key, as cuDNN's result for one that sees none is not defined.
    """
    _, _, q_len, kv_len = call.score_shape
    head_dim = _aligned(max(call.q.shape[3], call.v.shape[3]))
    q, k, v = (pad_to(array, {3: head_dim}) for array in (call.q, call.k, call.v))
    fitted = call.replace(q=q, k=k, v=v, mask=None, q_segment_ids=None, kv_segment_ids=None)
    blank = None

    if needs_bias(call):
        bias, peak = _dense_bias(call)
        blank = peak == -jnp.inf
        if call.bias is not None:
            # Plain attention weighs all keys of such a row alike, and the shifted bias alone would not.
            q = jnp.where(peak < _SWAMPING, 0, q)
        bias = pad_to(pad_to(bias, {3: _aligned(kv_len)}, _HIDDEN[q.dtype.name]), {2: _aligned(q_len)})
        q, k, v = (pad_to(array, {1: _aligned(array.shape[1])}) for array in (q, k, v))
        fitted = fitted.replace(
            q=q, k=k, v=v, bias=bias, lowest=None, highest=0 if call.highest == 0 else None
        )

    if call.q_lengths is not None or call.kv_lengths is not None:
        q_lengths, kv_lengths = call.lengths()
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


def needs_bias(call: Call) -> bool:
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
    return aligned(size, _ALIGNMENT)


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
    # In jax 0.10.0, the results of both passes forget how they vary inside `shard_map`.
    return varying_like(_passes(call)[0](), call.q)


def _plain_forward(call: Call) -> tuple[Array, Array]:
    return blockwise.forward(call)[0], jnp.zeros_like(call.q, jnp.float32, shape=call.score_shape[:3])


def _backward(call: Call, out: Array, log_sums: Array, d_out: Array, *, with_bias: bool) -> tuple[Array, ...]:
    return varying_like(_passes(call)[1](out, log_sums, d_out, with_bias), call.q)
