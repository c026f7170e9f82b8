"""A loop in plain JAX over blocks of rows, each within one group. An empty group costs nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from flaxbridge.kernels.primitives import varying_like

_MOST_ROWS = 512


def _walk(visit: Callable[..., Array], result: Array, x: Array, offsets: Array) -> Array:
    """Calls `visit(result, group, first, inside)` for each block, where `inside` marks the group's rows."""
    rows, groups = len(x), len(offsets) - 1
    # A group's last block is half empty on average, and each block reads the group's matrix again.
    size = min(rows, _MOST_ROWS, max(4, 1 << (rows // (3 * groups)).bit_length()))
    counts = -(-jnp.diff(offsets) // size)
    after = counts.cumsum(dtype=jnp.int32)

    def step(block: Array, result: Array) -> Array:
        group = (after <= block).sum(dtype=jnp.int32)
        start = offsets[group] + (block - after[group] + counts[group]) * size
        first = jnp.minimum(start, rows - size)
        places = first + lax.broadcasted_iota(jnp.int32, (size, 1), 0)
        return visit(result, group, first, (places >= start) & (places < offsets[group + 1]))

    return lax.fori_loop(jnp.zeros_like(after[-1]), after[-1], step, varying_like(result, x))


def by_rows(x: Array, weights: Array, offsets: Array, *, transposed: bool, precision: Any) -> Array:
    def visit(y: Array, group: Array, first: Array, inside: Array) -> Array:
        block, old = (lax.dynamic_slice_in_dim(array, first, len(inside)) for array in (x, y))
        new = jnp.matmul(block, weights[group].T if transposed else weights[group], precision=precision)
        return lax.dynamic_update_slice_in_dim(y, jnp.where(inside, new, old), first, 0)

    return _walk(visit, jnp.zeros((len(x), weights.shape[2 - transposed]), x.dtype), x, offsets)


def by_sums(a: Array, b: Array, offsets: Array, *, precision: Any) -> Array:
    dtype = jnp.promote_types(a.dtype, jnp.float32)

    def visit(sums: Array, group: Array, first: Array, inside: Array) -> Array:
        left, right = (jnp.where(inside, lax.dynamic_slice_in_dim(x, first, len(inside)), 0) for x in (a, b))
        term = jnp.matmul(left.T, right, precision=precision, preferred_element_type=dtype)
        return lax.dynamic_update_index_in_dim(sums, sums[group] + term, group, 0)

    return _walk(visit, jnp.zeros((len(offsets) - 1, a.shape[1], b.shape[1]), dtype), a, offsets).astype(
        a.dtype
    )
