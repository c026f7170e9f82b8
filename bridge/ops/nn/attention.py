"""Torch's `scaled_dot_product_attention`, handed to the attention dispatcher."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxbridge.base import dtypes
from flaxbridge.base.compat import jax_core
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, composite

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class AttentionSettings:
    mesh: Any
    use_flash_attention: bool | None


def _check(query: Array, keys: Array, value: Array, mask: Array | None, dropout: float, causal: bool) -> None:
    if not query.dtype == keys.dtype == value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got "
            f"query.dtype: {query.dtype} key.dtype: {keys.dtype} and value.dtype: {value.dtype} instead."
        )
    if min(query.ndim, keys.ndim, value.ndim) < 2:
        raise RuntimeError("Expected query, key, and value to all be at least 2 dimensional.")
    if query.shape[-1] != keys.shape[-1] or keys.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            "Expected query and key to have one head size, and key and value one length, but got shapes "
            f"{query.shape}, {keys.shape} and {value.shape}."
        )
    if mask is not None and mask.dtype not in (jnp.bool_, jnp.float32, query.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"attn_mask.dtype: {mask.dtype} and query.dtype: {query.dtype} instead."
        )
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout}")


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError as error:
        raise RuntimeError(
            f"The batch and head dimensions of attention's inputs don't match: {shapes}. "
            "For fewer key heads than query heads, pass enable_gqa=True."
        ) from error


def _with_one_batch_axis(x: Array, batch: tuple[int, ...], heads: int, *, keep_shared: bool = False) -> Array:
    """`(*batch, heads, rows, columns)` as four dimensions. `keep_shared` leaves a broadcast batch at 1."""
    if keep_shared and math.prod(x.shape[:-3]) == 1:
        return x.reshape(1, *x.shape[-3:])
    return jnp.broadcast_to(x, (*batch, heads, *x.shape[-2:])).reshape(math.prod(batch), heads, *x.shape[-2:])


@composite(aten.scaled_dot_product_attention, precision="matmul")
def scaled_dot_product_attention(
    query: Array,
    keys: Array,
    value: Array,
    mask: Array | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    key: Callable[[], Array],
    settings: AttentionSettings,
) -> Array:
    from flaxbridge.kernels.attention import dispatcher

    _check(query, keys, value, mask, dropout, causal)
    rank = max(query.ndim, keys.ndim, value.ndim)
    q, k, v = (x.reshape((1,) * (4 - x.ndim) + x.shape) for x in (query, keys, value))
    if dtypes.x64_enabled() and jax_core.default_platform() == "cpu":
        # The back ends round the weights to a half type, as GPU kernels do. Torch on the CPU mostly does not.
        q, k, v = map(widen, (q, k, v))
    batch = _broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    if enable_gqa:
        heads, kv_heads = q.shape[-3], math.lcm(k.shape[-3], v.shape[-3])
        if not kv_heads or heads % kv_heads:
            raise RuntimeError("Number of heads in key and value must divide the number of heads in query")
        k, v = (jnp.repeat(x, kv_heads // x.shape[-3], -3) if x.shape[-3] != kv_heads else x for x in (k, v))
    else:
        (heads,), (kv_heads,) = (
            _broadcast(*(x.shape[-3:-2] for x in (q, k, v))),
            _broadcast(k.shape[-3:-2], v.shape[-3:-2]),
        )
    shape = (*batch, heads, q.shape[-2], v.shape[-1])
    options: dict[str, Any] = {"causal": causal, "scale": scale, "mesh": settings.mesh}
    if mask is not None:
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        scores = (*shape[:-1], k.shape[-2])
        if _broadcast(mask.shape, scores) != scores:
            raise RuntimeError(f"attn_mask of shape {mask.shape} doesn't broadcast to the scores' {scores}.")
        options["mask" if mask.dtype == jnp.bool_ else "bias"] = _with_one_batch_axis(
            mask, batch, mask.shape[-3], keep_shared=True
        )
    if dropout == 1 or 0 in (*shape, k.shape[-2]):
        return jnp.zeros(shape[len(shape) - rank :], query.dtype)
    if dropout:
        options |= {"dropout_rate": dropout, "dropout_key": key()}
    q, k, v = (
        _with_one_batch_axis(x, batch, n).swapaxes(1, 2)
        for x, n in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    if settings.use_flash_attention:
        result = dispatcher.linear_memory_attention(q, k, v, **options)
    else:
        result = dispatcher.attention(
            q, k, v, backend=None if settings.use_flash_attention is None else "reference", **options
        )
    return result.astype(query.dtype).swapaxes(1, 2).reshape(shape[len(shape) - rank :])


@composite(aten._scaled_dot_product_flash_attention_for_cpu, precision="matmul")
def cpu_kernel(
    query: Array,
    keys: Array,
    value: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
    key: Callable[[], Array],
    settings: AttentionSettings,
) -> tuple[Array, Array]:
    """What a graph traced on the CPU calls. Torch's decomposition has the weights in place of the log-sum-exp."""
    if dropout or not query.ndim == keys.ndim == value.ndim == 4:
        raise RuntimeError("scaled_dot_product_attention_flash_attention: expected 4-d inputs and no dropout")
    result = scaled_dot_product_attention(
        query, keys, value, attn_mask, 0.0, causal, scale=scale, enable_gqa=True, key=key, settings=settings
    )
    # Under jit, the scores are computed only if the second result is used.
    scores = widen(query) @ widen(jnp.repeat(keys, query.shape[1] // keys.shape[1], 1)).mT
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    scores += 0 if attn_mask is None else attn_mask
    totals = jax.nn.logsumexp(
        scores, -1, where=jnp.tril(jnp.ones(scores.shape[-2:], bool)) if causal else None
    )
    return result, jax.lax.stop_gradient(jnp.where(jnp.isneginf(totals), 0, totals))


def in_a_band(
    q: Array,
    k: Array,
    v: Array,
    *,
    band: tuple[int | None, int | None],
    settings: AttentionSettings,
    **options: Any,
) -> Array:
    """Attention in torch's layout, where query i sees key j only if `band[0] <= j - i <= band[1]`."""
    from flaxbridge.kernels.attention import call, dispatcher

    checked = call.make_call(*(x.swapaxes(1, 2) for x in (q, k, v)), **options)
    lowest, highest = call.tight_band(*band, q.shape[2], k.shape[2])
    return dispatcher.dispatch(
        checked.replace(lowest=lowest, highest=highest),
        settings.mesh,
        "reference" if settings.use_flash_attention is False else None,
        linear_memory=bool(settings.use_flash_attention),
    ).swapaxes(1, 2)


def segments(q_ids: Array, q_kept: Array, kv_ids: Array, kv_kept: Array) -> list[Array]:
    """Segment ids of 32 bits, which are equal where the given ones are and both positions are kept."""
    if q_ids.dtype.itemsize < 4:
        q_ranks, kv_ranks = (x.astype(jnp.int32) + 2**16 for x in (q_ids, kv_ids))
    else:
        rank = jax.vmap(lambda ids: jnp.searchsorted(jnp.sort(ids), ids, method="scan_unrolled"))
        q_ranks, kv_ranks = jnp.split(rank(jnp.concatenate([q_ids, kv_ids], 1)), [q_ids.shape[1]], 1)
    return [
        jnp.where(q_kept, q_ranks, -1).astype(jnp.int32),
        jnp.where(kv_kept, kv_ranks, -2).astype(jnp.int32),
    ]
