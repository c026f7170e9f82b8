"""Triangular, LU and Cholesky factorizations, with the solves, inverses and determinants built on them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from flaxbridge.base.compat import torch_ops
from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.ops.linalg.failures import check_info, first_true
from flaxbridge.ops.pointwise.elementwise import with_tangents
from flaxbridge.ops.table import aten, decomposition, lowering

Arrays = tuple[jax.Array, ...]


def adjoint(a: jax.Array) -> jax.Array:
    return jnp.conj(a.mT)


def diagonal(a: jax.Array) -> jax.Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def identity_like(a: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)


def broadcast_batches(*matrices: jax.Array) -> list[jax.Array]:
    batch = jnp.broadcast_shapes(*(a.shape[:-2] for a in matrices))
    return [jnp.broadcast_to(a, batch + a.shape[-2:]) for a in matrices]


def hermitian_from(a: jax.Array, upper: bool) -> jax.Array:
    """The Hermitian matrix that one triangle stands for. As in torch, both triangles share the gradient."""

    def fill(a: jax.Array) -> jax.Array:
        strict = jnp.triu(a, 1) if upper else jnp.tril(a, -1)
        return strict + adjoint(strict) + jnp.triu(jnp.tril(a)).real

    return with_tangents(fill, lambda t, *_: (t + adjoint(t)) / 2)(a)


@lowering(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: jax.Array, b: jax.Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> jax.Array:
    a, b = broadcast_batches(a, b)
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@lowering(aten.triangular_solve.default)
def triangular_solve(b: jax.Array, a: jax.Array, upper: bool, transpose: bool, unitriangular: bool) -> Arrays:
    a, b = broadcast_batches(a, b)
    return solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    ), a


# LU


@lowering(aten.linalg_lu_factor_ex.default)
def lu_factor(a: jax.Array, *, pivot: bool = True, check_errors: bool = False) -> Arrays:
    if not pivot:
        raise RuntimeError("LU without pivoting is not implemented. Pass pivot=True.")
    lu, pivots, _ = lax.linalg.lu(a)
    return lu, pivots + 1, first_true(diagonal(lu) == 0)


def _permutation(pivots: jax.Array, rows: int) -> jax.Array:
    return lax.linalg.lu_pivots_to_permutation(pivots.astype(jnp.int32) - 1, rows)


def _check_pivots(lu: jax.Array, pivots: jax.Array, *_: Any, **__: Any) -> Checks:
    rows = lu.shape[-2]
    yield Check(
        outside(pivots, 1, rows + 1), f"LU pivots must be between 1 and {rows}, as lu_factor returns them."
    )


def _check_unpack(lu: jax.Array, pivots: jax.Array, unpack_data: bool, unpack_pivots: bool) -> Checks:
    if unpack_pivots:
        yield from _check_pivots(lu, pivots)


@lowering(aten.lu_unpack.default, check=_check_unpack)
def lu_unpack(lu: jax.Array, pivots: jax.Array, unpack_data: bool, unpack_pivots: bool) -> Arrays:
    rows, rank = lu.shape[-2], min(lu.shape[-2:])
    p = lower = upper = jnp.zeros(0, lu.dtype)
    if unpack_pivots:
        p = jax.nn.one_hot(_permutation(pivots, rows), rows, dtype=lu.dtype).mT
    if unpack_data:
        lower, upper = (jnp.tril(lu, -1) + identity_like(lu))[..., :rank], jnp.triu(lu)[..., :rank, :]
    return p, lower, upper


@lowering(aten.linalg_lu.default)
def linalg_lu(a: jax.Array, *, pivot: bool) -> Arrays:
    lu, pivots, _ = lu_factor(a, pivot=pivot)
    return lu_unpack(lu, pivots, True, True)


@lowering(aten.linalg_lu_solve.default, check=_check_pivots)
def lu_solve(lu: jax.Array, pivots: jax.Array, b: jax.Array, *, left: bool, adjoint: bool) -> jax.Array:
    if not left:
        return jnp.conj(lu_solve(lu, pivots, jnp.conj(b.mT), left=True, adjoint=not adjoint).mT)
    lu, order, b = broadcast_batches(lu, _permutation(pivots, lu.shape[-1])[..., None], b)
    if b.size == 0:
        return b
    if adjoint:
        lu = jnp.conj(lu.mT)
        x = solve_triangular(lu, solve_triangular(lu, b, upper=False), upper=True, unitriangular=True)
        return jnp.take_along_axis(x, jnp.argsort(order, -2), -2)
    x = solve_triangular(lu, jnp.take_along_axis(b, order, -2), upper=False, unitriangular=True)
    return solve_triangular(lu, x, upper=True)


@lowering(aten._linalg_solve_ex.default)
def solve(a: jax.Array, b: jax.Array, *, left: bool = True, check_errors: bool = False) -> Arrays:
    lu, pivots, info = lu_factor(lax.stop_gradient(a))
    vector = b.ndim == 1 or b.shape == a.shape[:-1]
    a, b = broadcast_batches(a, b[..., None] if vector else b)
    x = lax.custom_linear_solve(
        lambda x: a @ x if left else x @ a,
        b,
        solve=lambda _, b: lu_solve(lu, pivots, b, left=left, adjoint=False),
        transpose_solve=lambda _, b: lu_solve(jnp.conj(lu), pivots, b, left=left, adjoint=True),
    )
    return x[..., 0] if vector else x, lu, pivots, info


@lowering(aten.linalg_inv_ex.default)
def inverse(a: jax.Array, *, check_errors: bool) -> Arrays:
    x, _, _, info = solve(a, identity_like(a))
    return x, info


@lowering(aten._linalg_det.default)
def det(a: jax.Array) -> Arrays:
    lu, pivots, _ = lu_factor(lax.stop_gradient(a))
    return jnp.linalg.det(a) if a.size else jnp.ones(a.shape[:-2], a.dtype), lu, pivots


@lowering(aten._linalg_slogdet.default)
def slogdet(a: jax.Array) -> Arrays:
    lu, pivots, _ = lu_factor(lax.stop_gradient(a))
    return *jnp.linalg.slogdet(a), lu, pivots


def _factor_the_transpose(op: Any) -> None:
    # Torch factors the transpose of a contiguous real matrix, and its backward formulas count on that.
    @decomposition(op)
    def transposed(a: torch.Tensor) -> Any:
        if a.dim() < 2 or a.is_complex() or not a.is_contiguous() or a.mT.is_contiguous():
            return NotImplemented
        return op(a.mT)


_factor_the_transpose(aten._linalg_det.default)
_factor_the_transpose(aten._linalg_slogdet.default)


# Cholesky


def _lower_factor(a: jax.Array) -> jax.Array:
    return lax.linalg.cholesky(a, symmetrize_input=False)


def _has_failed(factor: jax.Array) -> jax.Array:
    return jnp.isnan(diagonal(factor)).any(-1)


def _first_bad_minor(a: jax.Array) -> jax.Array:
    """The order of the first leading minor that is not positive definite, which JAX does not report."""
    size = a.shape[-1]
    reach = jnp.maximum(*jnp.indices((size, size), sparse=True))

    def halve(_: jax.Array, interval: Arrays) -> Arrays:
        good, bad = interval
        middle = (good + bad) // 2
        fails = _has_failed(_lower_factor(jnp.where(reach < middle[..., None, None], a, identity_like(a))))
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    zero = jnp.zeros_like(a, jnp.int32, a.shape[:-2])
    return lax.fori_loop(0, size.bit_length(), halve, (zero, zero + size))[1]


def _partial_factor(a: jax.Array, info: jax.Array) -> jax.Array:
    """What LAPACK leaves: the columns before the failure, the pivot that was not positive, and the rest of `a`."""
    (row, column), done = jnp.indices(a.shape[-2:], sparse=True), info[..., None, None] - 1
    leading = _lower_factor(jnp.where(jnp.maximum(row, column) < done, a, identity_like(a)))
    columns = jnp.where(column < done, solve_triangular(adjoint(leading), a, upper=True, left=False), 0)
    pivots = a - jnp.sum(columns * jnp.conj(columns), -1, keepdims=True)
    return jnp.tril(jnp.where(column < done, columns, jnp.where((row == done) & (column == done), pivots, a)))


def _cholesky_tangent(t: jax.Array, factor: jax.Array, *_: jax.Array) -> jax.Array:
    inner = solve_triangular(
        adjoint(factor), solve_triangular(factor, t, upper=False), upper=True, left=False
    )
    return factor @ (jnp.tril(inner) + jnp.tril(adjoint(inner), -1)) / 2


@lowering(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: jax.Array, *, upper: bool, check_errors: bool) -> Arrays:
    full = hermitian_from(lax.stop_gradient(a), upper)
    failed = _has_failed(factor := _lower_factor(full))

    def as_far_as_it_goes() -> Arrays:
        info = jnp.where(failed, _first_bad_minor(full), 0)
        return jnp.where(failed[..., None, None], _partial_factor(full, info), factor), info

    found, info = lax.cond(failed.any(), as_far_as_it_goes, lambda: (factor, failed.astype(jnp.int32)))
    factor = with_tangents(lambda _, found: found, _cholesky_tangent, None)(a, found)
    return adjoint(factor) if upper else factor, info


@decomposition(aten.cholesky.default)
def cholesky(a: torch.Tensor, upper: bool) -> torch.Tensor:
    return torch.linalg.cholesky(a, upper=upper)


@lowering(aten.cholesky_solve.default)
def cholesky_solve(b: jax.Array, factor: jax.Array, upper: bool) -> jax.Array:
    return _solve_with_factor(b, factor, upper, as_full=not torch_ops.is_at_least(2, 16))


def _solve_with_factor(b: jax.Array, factor: jax.Array, upper: bool, *, as_full: bool) -> jax.Array:
    """With `as_full`, the gradient treats the factor as a full matrix, as most of torch's do."""

    def apply(b: jax.Array, lower: jax.Array) -> jax.Array:
        return solve_triangular(adjoint(lower), solve_triangular(lower, b, upper=False), upper=True)

    def along_factor(t: jax.Array, x: jax.Array, b: jax.Array, lower: jax.Array) -> jax.Array:
        t = t if as_full else jnp.tril(t)
        change = (t @ adjoint(lower) + lower @ adjoint(t)) @ x
        return -_solve_with_factor(change, lower, False, as_full=as_full)

    solve = with_tangents(apply, lambda t, x, b, lower: apply(t, lower), along_factor)
    return solve(b, adjoint(factor) if upper else factor)


def _check_invertible(factor: jax.Array, upper: bool) -> Checks:
    return check_info(first_true(diagonal(factor) == 0), "inverse from a factor", is_matrix=factor.ndim == 2)


@lowering(aten.cholesky_inverse.default, check=_check_invertible)
def cholesky_inverse(factor: jax.Array, upper: bool) -> jax.Array:
    return _solve_with_factor(identity_like(factor), factor, upper, as_full=True)
