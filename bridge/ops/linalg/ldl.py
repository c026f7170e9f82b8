"""Bunch and Kaufman's LDL factorization of indefinite matrices, which JAX lacks, in LAPACK's packed format.

A positive pivot `p` marks a 1 x 1 block whose row was swapped with row `p`, counted from 1. Two negative
pivots mark a 2 x 2 block whose second row was swapped with row `-p`. Swaps leave earlier columns alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.ops.linalg.failures import first_true
from flaxbridge.ops.linalg.solve import Arrays, broadcast_batches, diagonal, solve_triangular
from flaxbridge.ops.pointwise.elementwise import divide_or_zero
from flaxbridge.ops.table import aten, lowering

# The threshold for a 1 x 1 pivot that bounds the growth of the entries best.
_ALPHA = (1 + math.sqrt(17)) / 8

Mirror = Callable[[jax.Array], jax.Array]


def _mirror(hermitian: bool) -> Mirror:
    return (lambda a: jnp.conj(a.T)) if hermitian else (lambda a: a.T)


def _swapped(size: int, i: jax.Array, j: jax.Array) -> jax.Array:
    index = jnp.arange(size)
    return jnp.where(index == i, j, jnp.where(index == j, i, index))


def _choose_pivot(a: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the block at `k` is 2 x 2, and the row to bring into it."""
    index = jnp.arange(len(a))
    size = jnp.abs(a.real) + jnp.abs(a.imag)
    column = jnp.where(index > k, size[:, k], 0)
    row, largest = column.argmax(), column.max()
    rival = jnp.where((index >= k) & (index != row), size[row], 0).max()
    stays = (size[k, k] >= _ALPHA * largest) | (size[k, k] >= _ALPHA * largest * (largest / rival))
    return ~stays & (size[row, row] < _ALPHA * rival), jnp.where(stays, k, row)


def _factor(a: jax.Array, hermitian: bool) -> Arrays:
    size, mirror = len(a), _mirror(hermitian)
    index = jnp.arange(size)

    def eliminate(state: Arrays) -> Arrays:
        k, rest, packed, pivots = state
        double, row = _choose_pivot(rest, k)
        last = k + double
        order = _swapped(size, last, row)
        rest = rest[order][:, order]
        pair = jnp.stack([k, last])
        used = jnp.array([True, double])
        below = jnp.where((index > last)[:, None] & used, rest[:, pair], 0)
        block = jnp.where(used[:, None] & used, rest[pair][:, pair], jnp.eye(2, dtype=a.dtype))
        adjugate = jnp.array([[block[1, 1], -block[0, 1]], [-block[1, 0], block[0, 0]]])
        multipliers = divide_or_zero(below @ adjugate, block[0, 0] * block[1, 1] - block[0, 1] * block[1, 0])
        columns = jnp.where(index == k, multipliers[:, :1], multipliers[:, 1:])
        current = (index == k) | (index == last)
        packed = jnp.where(current, jnp.where((index > last)[:, None], columns, rest), packed)
        pivots = jnp.where(current, jnp.where(double, -row - 1, row + 1), pivots)
        return last + 1, rest - multipliers @ mirror(below), packed, pivots

    strict = jnp.tril(a, -1)
    full = strict + mirror(strict) + jnp.diag(diagonal(a).real if hermitian else diagonal(a))
    start: Arrays = (jnp.zeros((), index.dtype), full, jnp.zeros_like(a), jnp.zeros_like(index))
    _, _, packed, pivots = lax.while_loop(lambda state: state[0] < size, eliminate, start)
    return jnp.tril(packed), pivots


@lowering(aten.linalg_ldl_factor_ex.default)
def ldl_factor(a: jax.Array, *, hermitian: bool, check_errors: bool) -> Arrays:
    if a.size == 0:
        packed, pivots = a, jnp.zeros(a.shape[:-1], jnp.int32)
    else:
        factor = jnp.vectorize(lambda a: _factor(a, hermitian), signature="(n,n)->(n,n),(n)")
        packed, pivots = factor(lax.stop_gradient(a))
    return packed, pivots, first_true((diagonal(packed) == 0) & (pivots > 0))


def _solve(hermitian: bool, packed: jax.Array, pivots: jax.Array, b: jax.Array) -> jax.Array:
    size, mirror = len(packed), _mirror(hermitian)
    index = jnp.arange(size)
    opens = (pivots < 0) & (jnp.cumsum(pivots < 0) % 2 == 1)
    corner = jnp.where(opens & (index[:, None] == index + 1), packed, 0)
    blocks = jnp.diag(diagonal(packed)) + corner + mirror(corner)

    def swap(k: jax.Array, state: Arrays) -> Arrays:
        # Applying each swap to the earlier columns too leaves one triangular matrix and one permutation.
        lower, order = state
        rows = _swapped(size, k, jnp.where(opens[k], k, jnp.abs(pivots[k]) - 1))
        start = k - (pivots[k] < 0)
        return jnp.where(index < start, lower[rows], lower), order[rows]

    lower, order = lax.fori_loop(0, size, swap, (jnp.tril(packed, -1) - corner, index))
    x = jnp.linalg.solve(blocks, solve_triangular(lower, b[order], upper=False, unitriangular=True))
    return solve_triangular(mirror(lower), x, upper=True, unitriangular=True)[jnp.argsort(order)]


def _check_pivots(packed: jax.Array, pivots: jax.Array, b: jax.Array, **_: Any) -> Checks:
    size = packed.shape[-1]
    yield Check(outside(abs(pivots), 1, size + 1), f"LDL pivots must be between 1 and {size} in size.")


@lowering(aten.linalg_ldl_solve.default, check=_check_pivots)
def ldl_solve(packed: jax.Array, pivots: jax.Array, b: jax.Array, *, hermitian: bool) -> jax.Array:
    if packed.size == 0 or b.size == 0:
        return broadcast_batches(packed, b)[1]
    solve = jnp.vectorize(lambda *args: _solve(hermitian, *args), signature="(n,n),(n),(n,k)->(n,k)")
    return solve(packed, pivots, b)
