"""What each option means for a rectangle of scores, be it one block or the whole matrix.

A rectangle is a `Call` cut down to it, with `rows` and `columns` its positions in the whole matrix.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array

from flaxbridge.base.compat import jax_core
from flaxbridge.kernels.attention.call import Call


def positions(call: Call) -> tuple[Array, Array]:
    """The rows and columns of the whole matrix."""
    return jnp.arange(call.q.shape[1], dtype=jnp.int32), jnp.arange(call.k.shape[1], dtype=jnp.int32)


def zeros(call: Call, *shape: int) -> Array:
    # Made from q, whose type says over which axes of a `shard_map` it varies.
    return jnp.zeros_like(call.q, call.score_dtype, shape=shape)


def visible(call: Call, rows: Array, columns: Array) -> Array | None:
    """Which keys each query sees, on four axes no larger than they need be; None if it sees all."""
    row, column = rows[None, None, :, None], columns[None, None, None, :]
    conditions = [] if call.mask is None else [call.mask]
    if call.lowest is not None:
        conditions.append(column - row >= call.lowest)
    if call.highest is not None:
        conditions.append(column - row <= call.highest)
    if call.q_lengths is not None:
        conditions.append(row < call.q_lengths[:, None, None, None])
    if call.kv_lengths is not None:
        conditions.append(column < call.kv_lengths[:, None, None, None])
    if call.q_segment_ids is not None and call.kv_segment_ids is not None:
        conditions.append(call.q_segment_ids[:, None, :, None] == call.kv_segment_ids[:, None, None, :])
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def logits(call: Call, seen: Array | None) -> Array:
    """The scores, scaled, capped and biased, with -inf at hidden keys."""
    scores = pair_products(call, call.q, call.k) * call.scale
    if call.softcap is not None:
        scores = call.softcap * jnp.tanh(scores / call.softcap)
    if call.bias is not None:
        scores += call.bias.astype(scores.dtype)
    if (
        seen is None
    ):  # Unless a selection parts them, XLA fuses the scaling into `scores - peak`, which may overflow.
        return jnp.where(scores == scores, scores, jnp.nan)
    return jnp.where(seen, scores, -jnp.inf)


def exp_below(scores: Array, peak: Array) -> Array:
    """`exp(scores - peak)`, and 0 rather than NaN in a row that is -inf throughout."""
    return jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))


def divisor(total: Array) -> Array:
    """The softmax's denominator, made 1 in a row that sees nothing so that its weights are 0."""
    return jnp.where(total == 0, 1, total)


def pair_products(call: Call, per_query: Array, per_key: Array) -> Array:
    """(batch, q_len, heads, dim) and (batch, kv_len, kv_heads, dim) to (batch, heads, q_len, kv_len)."""
    grouped = _group_heads(call, per_query, axis=2)
    return _contract(call, "btngd,bsnd->bngts", grouped, per_key).reshape(call.score_shape)


def sum_over_keys(call: Call, weights: Array, per_key: Array) -> Array:
    """Weighted sums of `per_key`, as (batch, q_len, heads, dim)."""
    sums = _contract(call, "bngts,bsnd->btngd", _group_heads(call, weights, axis=1), per_key)
    return sums.reshape(*call.q.shape[:3], per_key.shape[3])


def sum_over_queries(call: Call, weights: Array, per_query: Array) -> Array:
    """Weighted sums of `per_query`, as (batch, kv_len, kv_heads, dim)."""
    grouped = _group_heads(call, weights, axis=1), _group_heads(call, per_query, axis=2)
    return _contract(call, "bngts,btngd->bsnd", *grouped)


def drop_out(call: Call, weights: Array) -> Array:
    """Apply dropout. A weight's draw is its row's times its column's, wrapped to 32 bits: a multiplicative hash.

    So the mask is the same in both passes, for any block size and on any mesh, and is never stored.
    """
    if call.row_draws is None or call.column_draws is None:
        return weights
    kept = call.row_draws * call.column_draws >= dropout_threshold(call)
    return jnp.where(kept, weights * dropout_gain(call), 0)


def dropout_threshold(call: Call) -> int:
    return min(int(call.dropout_rate * 2**32), 2**32 - 1) - 2**31


def dropout_gain(call: Call) -> float:
    return 0.0 if call.dropout_rate == 1 else 1 / (1 - call.dropout_rate)


def _group_heads(call: Call, array: Array, axis: int) -> Array:
    kv_heads = call.k.shape[2]
    return array.reshape(*array.shape[:axis], kv_heads, call.q.shape[2] // kv_heads, *array.shape[axis + 1 :])


def _contract(call: Call, formula: str, left: Array, right: Array) -> Array:
    # Half-precision operands with a float32 sum are what a GPU's matrix units take. XLA's CPU
    # runtime refuses them in some layouts, and multiplies in float32 anyway.
    operand = call.score_dtype if jax_core.default_platform() == "cpu" else call.q.dtype
    return jnp.einsum(
        formula,
        left.astype(call.q.dtype).astype(operand),
        right.astype(call.q.dtype).astype(operand),
        precision=call.precision,
        preferred_element_type=call.score_dtype,
    )
