"""XLA's ragged dot. A TPU has a kernel for it, and elsewhere it is one dense matmul for each group."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def by_rows(x: Array, weights: Array, offsets: Array, *, transposed: bool, precision: Any) -> Array:
    weights = weights.mT if transposed else weights
    y = lax.ragged_dot(jnp.roll(x, -offsets[0], 0), weights, jnp.diff(offsets), precision)
    return jnp.roll(y, offsets[0], 0)


def by_sums(a: Array, b: Array, offsets: Array, *, precision: Any) -> Array:
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    a, b = (jnp.roll(x, -offsets[0], 0) for x in (a, b))
    return lax.ragged_dot_general(a, b, jnp.diff(offsets), numbers, precision)
