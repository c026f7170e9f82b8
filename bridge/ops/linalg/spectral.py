"""Eigenvalues, singular values, and the functions of a matrix that rest on them or on its powers."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import torch
from jax import lax

from flaxbridge.ops.linalg.failures import require_finite
from flaxbridge.ops.linalg.solve import Arrays, adjoint, diagonal, hermitian_from, identity_like
from flaxbridge.ops.pointwise.elementwise import (
    Out,
    at_full_precision,
    divide_or_zero,
    with_tangents,
    zero_where,
)
from flaxbridge.ops.table import aten, decomposition, lowering

# Reverse-mode differentiation needs a loop of fixed length. This one serves norms up to 2 ** 48.
_MOST_SQUARINGS = 48


@lowering(aten._linalg_eigh.default)
def eigh(a: jax.Array, triangle: str, compute_vectors: bool) -> Arrays:
    vectors, values = lax.linalg.eigh(hermitian_from(a, triangle.upper() == "U"), symmetrize_input=False)
    return values, vectors if compute_vectors else jnp.zeros(0, a.dtype)


@jax.custom_jvp
def _eig(a: jax.Array) -> Arrays:
    return tuple(lax.linalg.eig(a, compute_left_eigenvectors=False))


@_eig.defjvp
@at_full_precision
def _eig_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    values, vectors = _eig(*primals)
    projected = jnp.linalg.solve(vectors, tangents[0].astype(vectors.dtype) @ vectors)
    moved = vectors @ divide_or_zero(projected, values[..., None, :] - values[..., None])
    # The vectors keep their unit length.
    moved -= vectors * jnp.sum(jnp.conj(vectors) * moved, -2, keepdims=True).real
    return (values, vectors), (diagonal(projected), moved)


@lowering(aten.linalg_eig.default, check=require_finite)
def eig(a: jax.Array) -> Arrays:
    return _eig(a)


@lowering(aten._linalg_eigvals.default, aten.linalg_eigvals.default, check=require_finite)
def eigvals(a: jax.Array) -> jax.Array:
    return jnp.linalg.eigvals(a)


@lowering(aten._linalg_svd.default, check=require_finite)
def svd(
    a: jax.Array, full_matrices: bool, compute_uv: bool, *, driver: str | None, out: tuple[Out, ...]
) -> Arrays:
    if not compute_uv:
        return jnp.zeros(out[0].shape, a.dtype), jnp.linalg.svdvals(a), jnp.zeros(out[2].shape, a.dtype)
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    if full_matrices and a.shape[-2] != a.shape[-1]:
        # The extra vectors are any basis of what remains, and have no gradient.
        all_u, _, all_vh = jnp.linalg.svd(lax.stop_gradient(a))
        rank = s.shape[-1]
        u, vh = jnp.concatenate([u, all_u[..., rank:]], -1), jnp.concatenate([vh, all_vh[..., rank:, :]], -2)
    return u, s, vh


def _undo_square(root: jax.Array, t: jax.Array) -> jax.Array:
    """The tangent of a Hermitian `root`, given that of its square. Repeated eigenvalues do no harm."""
    vectors, values = lax.linalg.eigh(root)
    return (
        vectors
        @ (adjoint(vectors) @ t @ vectors / (values[..., None] + values[..., None, :]))
        @ adjoint(vectors)
    )


@lowering(aten.linalg_matrix_sqrth.default)
def hermitian_root(a: jax.Array) -> jax.Array:
    def root(a: jax.Array) -> jax.Array:
        values, vectors = eigh(a, "L", True)
        return vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :] @ adjoint(vectors)

    return with_tangents(root, lambda t, root, _: _undo_square(root, (t + adjoint(t)) / 2))(a)


@jax.custom_jvp
def _polar(a: jax.Array) -> Arrays:
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return u @ vh, adjoint(vh) * s[..., None, :] @ vh


@_polar.defjvp
@at_full_precision
def _polar_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    (a,), (t,), (u, h) = primals, tangents, _polar(*primals)
    moved = _undo_square(h, adjoint(a) @ t + adjoint(t) @ a)
    return (u, h), (adjoint(jnp.linalg.solve(h, adjoint(t - u @ moved))), moved)


@lowering(aten.linalg_polar.default, check=require_finite)
def polar(a: jax.Array) -> Arrays:
    return _polar(a)


def _pinv_tangent(t: jax.Array, p: jax.Array, a: jax.Array, *_: jax.Array) -> jax.Array:
    """Golub and Pereyra's formula, which holds while the rank stays the same."""

    def product(x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
        # The square in between is the smaller of the two.
        return x @ y @ z if a.shape[-2] >= a.shape[-1] else x @ (y @ z)

    left, right = product(p, adjoint(p), adjoint(t)), product(adjoint(t), adjoint(p), p)
    return left - product(left, a, p) + right - product(p, a, right) - product(p, t, p)


def _pinv_meta(a: torch.Tensor, **_: object) -> torch.Tensor:
    if a.dim() < 2 or a.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise RuntimeError(
            f"linalg.pinv: expected matrices of float or complex type, got {a.dtype} {a.shape}"
        )
    return a.new_empty(a.mT.shape)


@lowering(aten.linalg_pinv.atol_rtol_tensor, meta=_pinv_meta, check=require_finite)
def pinv(a: jax.Array, *, atol: jax.Array | None, rtol: jax.Array | None, hermitian: bool) -> jax.Array:
    if a.size == 0:
        return a.mT
    absolute = jnp.asarray(0.0 if atol is None else atol)
    if rtol is None:
        rtol = jnp.where(absolute > 0, 0, jnp.finfo(a.dtype).eps * max(a.shape[-2:]))

    def invert(a: jax.Array, absolute: jax.Array, relative: jax.Array) -> jax.Array:
        u, s, vh = jnp.linalg.svd(hermitian_from(a, False) if hermitian else a, False, hermitian=hermitian)
        cutoff = jnp.maximum(absolute[..., None], relative[..., None] * s[..., :1])
        return adjoint(vh) * zero_where(s <= cutoff, 1 / s)[..., None, :] @ adjoint(u)

    return with_tangents(invert, _pinv_tangent, None, None)(a, absolute, rtol)


@decomposition(aten.linalg_lstsq.default)
def lstsq(
    a: torch.Tensor, b: torch.Tensor, rcond: float | None, *, driver: str | None
) -> tuple[torch.Tensor, ...]:
    """Every driver but gels goes through the SVD. As in torch, the driver decides which results are filled in."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(
            "torch.linalg.lstsq: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)"
        )
    if a.dim() < 2 or b.dim() < 1 or not 0 <= a.dim() - b.dim() <= 1 or a.dtype != b.dtype:
        raise RuntimeError("torch.linalg.lstsq: expected matrices, and matrices or vectors of the same dtype")
    vector = b.dim() == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if vector else b
    rows, columns = a.shape[-2:]
    if b.shape[-2] != rows:
        raise RuntimeError("torch.linalg.lstsq: input.size(-2) should match other.size(-2)")
    rank, values = a.new_empty(0, dtype=torch.int64), a.real.new_empty(0)
    if driver == "gels":
        # LAPACK takes a matrix of zeros for solved.
        is_zero = (a == 0).all((-2, -1), keepdim=True)
        b = b.masked_fill(is_zero, 0)
        solution = _solve_by_qr(a + is_zero * torch.eye(rows, columns, dtype=a.dtype, device=a.device), b)
    else:
        eps = torch.finfo(a.dtype).eps
        rtol = eps * max(rows, columns) if rcond is None else eps if rcond < 0 else rcond
        solution, values = torch.linalg.pinv(a, rtol=rtol) @ b, torch.linalg.svdvals(a.detach())
        rank = (values > rtol * values[..., :1]).sum(-1)
    residuals = values.new_empty(0)
    if rows > columns and (driver == "gels" or (driver != "gelsy" and bool((rank == columns).all()))):
        residuals = (a @ solution - b).abs().square().sum(-2)
    values = values.new_empty(0) if driver == "gelsy" else values
    return solution.squeeze(-1) if vector else solution, residuals, rank, values


def _solve_by_qr(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if is_tall else a.mH)
    good = (r.diagonal(0, -2, -1).abs() > 0).cumprod(-1).sum(-1)
    info = torch.where(good < r.shape[-1], good + 1, 0).int()
    aten._linalg_check_errors(info, "torch.linalg.lstsq", is_matrix=a.dim() == 2)
    if is_tall:
        return torch.linalg.solve_triangular(r, q.mH @ b, upper=True)
    return q @ torch.linalg.solve_triangular(r.mH, b, upper=False)


@lowering(aten.linalg_matrix_exp.default)
def matrix_exp(a: jax.Array) -> jax.Array:
    if a.shape[-1] <= 1 or a.size == 0:
        return jnp.exp(a)
    # Scaling and squaring. Below a norm of 2, Taylor's series is exact to float64 after 24 terms.
    norm = lax.stop_gradient(jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True))
    halvings = jnp.maximum(jnp.frexp(norm)[1] - 1, 0)
    small = a * jnp.ldexp(jnp.ones_like(norm), -halvings)
    excess = lax.fori_loop(
        0, 24, lambda k, e: (small + small @ e) / (24 - k).astype(a.dtype), jnp.zeros_like(a)
    )

    def square(k: jax.Array, x: jax.Array) -> jax.Array:
        def where_needed(x: jax.Array) -> jax.Array:
            operand = zero_where(k >= halvings, x)
            return jnp.where(k < halvings, operand @ operand, x)

        return lax.cond(k < halvings.max(), where_needed, lambda x: x, x)

    result = lax.fori_loop(0, _MOST_SQUARINGS, square, excess + identity_like(a))
    return jnp.where(halvings > _MOST_SQUARINGS, jnp.nan, result)
