"""The forward and backward passes of our flash attention, as launches of its programs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from flaxbridge.kernels import launch
from flaxbridge.kernels.attention.call import Call
from flaxbridge.kernels.attention.flash import programs
from flaxbridge.kernels.attention.flash.block_mask import list_visits
from flaxbridge.kernels.attention.flash.spec import describe
from flaxbridge.kernels.attention.flash.tilings import choose_tiling, smaller


def forward(call: Call, capability: tuple[int, ...]) -> tuple[Array, tuple[Array, Array]]:
    """The same results as `blockwise.forward`."""
    like_out = jax.ShapeDtypeStruct((*call.q.shape[:3], call.v.shape[3]), call.q.dtype)
    out, peak, total = _run(programs.output, call, capability, [], [like_out, _per_row(call), _per_row(call)])
    return out, (peak, total)


def backward(
    call: Call,
    out: Array,
    statistics: tuple[Array, Array],
    d_out: Array,
    *,
    with_bias: bool,
    capability: tuple[int, ...],
) -> tuple[Array, ...]:
    """The same results as `blockwise.backward`."""
    like_q, like_k, like_v = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (call.q, call.k, call.v))
    peak, total = statistics
    bias = call.bias if with_bias else None
    # A bias that is the same for every key of a row changes no weight, so its gradient stays zero.
    moves = bias is not None and bias.shape[3] > 1
    d_bias = jnp.zeros_like(peak, shape=(1,) if bias is None else bias.shape)
    d_q, log_sums, centres, *updated = _run(
        programs.query_gradient,
        call,
        capability,
        [d_out, peak, total, out, d_bias if moves else peak],
        [like_q, _per_row(call), _per_row(call)],
        with_bias=moves,
    )
    d_k, d_v = _run(
        programs.key_gradients, call, capability, [d_out, peak, log_sums, centres], [like_k, like_v]
    )
    return d_q, d_k, d_v, *([] if bias is None else [(updated[0] if moves else d_bias).astype(bias.dtype)])


def _per_row(call: Call) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*call.score_shape[:3], 1), jnp.float32)


def _run(
    program: Any,
    call: Call,
    capability: tuple[int, ...],
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    with_bias: bool = False,
) -> list[Array]:
    """Launch a program on the call's operands and `inputs`, the last of which it updates if `with_bias`."""
    by_keys = program is programs.key_gradients
    tiling = choose_tiling(program.__name__, call)
    while True:
        counts, visits = list_visits(call, tiling, by_keys)
        spec = describe(call, tiling, counts, with_bias)
        side = spec.k if by_keys else spec.q
        # An absent operand is never read, so any array holds its place.
        operands = [call.q if x is None else x for x in (*_operands(call), counts, visits, *inputs)]
        copies = math.prod((spec.batch, side.heads, side.tiles))
        try:
            updated = len(operands) - 1 if with_bias else None
            schedule = tiling.warps, tiling.stages
            return launch.launch(program, spec, schedule, copies, capability, operands, outputs, updated)
        except launch.TooLargeError:
            if (shrunk := smaller(tiling)) is None:
                raise
            tiling = shrunk


def _operands(call: Call) -> tuple[Array | None, ...]:
    lengths: tuple[Array | None, ...] = None, None
    if call.q_lengths is not None or call.kv_lengths is not None:
        lengths = call.lengths()
    bias = call.bias
    if bias is not None and bias.dtype != call.q.dtype:
        bias = bias.astype(jnp.float32)
    ids = [
        x if x is None else x.astype(f"int{8 * x.dtype.itemsize}")
        for x in (call.q_segment_ids, call.kv_segment_ids)
    ]
    return call.q, call.k, call.v, bias, call.mask, *lengths, *ids, call.row_draws, call.column_draws
