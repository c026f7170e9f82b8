"""The attention dispatcher as an `attention_fn` for Flax's layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn import dtypes
from jax import Array
from jax.sharding import Mesh

from flaxbridge.kernels.attention import scores
from flaxbridge.kernels.attention.call import Call, make_call
from flaxbridge.kernels.attention.dispatcher import dispatch


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
    mesh: Mesh | None = None,
    backend: str | None = None,
) -> Array:
    """Flax's `dot_product_attention`, Linen's and NNX's alike, on the best back end that can serve.

        layer = linen.MultiHeadDotProductAttention(num_heads=8, attention_fn=dot_product_attention)

    `query`, `key` and `value` are (batch..., length, heads, head_dim). `bias` and `mask`, which is nonzero to
    attend, broadcast to (batch..., heads, q_len, kv_len). `mesh` and `backend` are those of
    `flaxbridge.kernels.attention`.

    Unlike in Flax, the softmax is always in float32 or wider, and a random key gives another dropout mask.
    """
    # Linen drops the options that a signature lacks, so those that can't be honoured are named to be refused.
    unsupported = {
        "sow_weights=True": module,
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for option, given in unsupported.items():
        if given is not None:
            raise NotImplementedError(
                f"{option} needs the matrix of attention weights, which a fused kernel never forms. "
                "Use Flax's own attention_fn for this layer."
            )
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    batch = query.shape[:-3]
    if min(query.ndim, key.ndim, value.ndim) < 3 or not batch == key.shape[:-3] == value.shape[:-3]:
        raise ValueError(
            "query, key and value must be (batch..., length, heads, head_dim) with the same batch axes, "
            f"got {query.shape}, {key.shape} and {value.shape}."
        )
    rate = 0.0 if deterministic else dropout_rate
    if rate and dropout_rng is None:
        raise ValueError("Dropout needs dropout_rng. Pass a key, or deterministic=True.")

    if bias is not None:
        bias = _one_batch_axis("bias", jnp.asarray(bias, jnp.result_type(bias, query)), batch)
    if mask is not None:
        mask = _one_batch_axis("mask", jnp.asarray(mask, bool), batch)
    q, k, v = (array.reshape(math.prod(batch), *array.shape[-3:]) for array in (query, key, value))
    call = make_call(
        q, k, v, bias=bias, mask=mask, causal=is_causal, dropout_rate=rate, dropout_key=dropout_rng
    )
    if broadcast_dropout and call.row_draws is not None and call.column_draws is not None:
        call = call.replace(row_draws=call.row_draws[:1, :1], column_draws=call.column_draws[:1, :1])
    if precision is not None:
        call = call.replace(precision=precision)
    out = dispatch(call, mesh, backend)
    if mask is not None:
        fill: Any = _with_masked_queries
        if (sharding := jax.typeof(out).sharding).mesh.explicit_axes:
            fill = jax.sharding.auto_axes(fill, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
        out = fill(call, out)
    return out.reshape(*batch, *out.shape[1:])


def _with_masked_queries(call: Call, out: Array) -> Array:
    """Flax weighs all keys equally for a query that sees none, where the kernels give zeros."""
    (batch, heads, _, kv_len), (rows, columns) = call.score_shape, scores.positions(call)
    first_seen = jnp.where(call.mask, columns, kv_len).min(-1, initial=kv_len)  # type: ignore[arg-type]
    last = kv_len - 1 if call.highest is None else jnp.minimum(rows + call.highest, kv_len - 1)
    # One row of weights serves all such queries of a head, so they share a dropout mask.
    row = call.replace(
        q=call.q[:, :1], row_draws=None if call.row_draws is None else call.row_draws[:, :, :1]
    )
    weights = scores.drop_out(row, jnp.ones((batch, heads, row.q.shape[1], kv_len), call.score_dtype))
    mean = scores.sum_over_keys(row, weights, call.v) / jnp.maximum(kv_len, 1)
    return jnp.where((first_seen > last).swapaxes(1, 2)[..., None], mean.astype(out.dtype), out)


def _one_batch_axis(name: str, array: Array, batch: tuple[int, ...]) -> Array:
    """Merge the batch axes of a mask or bias, without expanding one that the whole batch shares."""
    leading, rest = array.shape[:-3], array.shape[-3:]
    if all(size == 1 for size in leading):
        return array.reshape(rest)
    pairs = zip(reversed(leading), reversed(batch), strict=False)
    if len(leading) > len(batch) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{name} must broadcast to (batch..., heads, q_len, kv_len), batch {batch}, got {array.shape}."
        )
    return jnp.broadcast_to(array, batch + rest).reshape(math.prod(batch), *rest)
