"""Pairwise distances between rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.base.compat import jax_core
from flaxbridge.ops import sizes
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, lowering

# The most differences that are held at a time, unless a single row has more.
_HELD = 2**22


def _power(difference: Array, p: float) -> Array:
    """What one coordinate contributes to a distance."""
    size = jnp.abs(difference)
    if p == 0:
        return jnp.minimum(jnp.ceil(size), 1)
    return size if p in (1, math.inf) else jnp.square(difference) if p == 2 else size**p


def _root(total: Array, p: float) -> Array:
    return total if p in (0, 1, math.inf) else jnp.sqrt(total) if p == 2 else total ** (1 / p)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _length(difference: Array, p: float) -> Array:
    powers = _power(difference, p)
    return _root(powers.max(-1, initial=0) if p == math.inf else powers.sum(-1), p)


def _slope(difference: Array, length: Array, p: float) -> Array:
    """Zero at the kinks. For the maximum, each tie gets the full gradient, unlike in `torch.norm`."""
    length = length[..., None]
    if p == 0:
        return jnp.zeros_like(difference)
    if p == 1:
        return jnp.sign(difference)
    if p == math.inf:
        gap = jnp.abs(difference) - length
        return jnp.where(jnp.isnan(gap), gap, jnp.where(gap == 0, jnp.sign(difference), 0))
    ratio = difference / jnp.where(length == 0, 1, length)
    return ratio if p == 2 else jnp.sign(ratio) * jnp.where(ratio == 0, 1, jnp.abs(ratio)) ** (p - 1)


@_length.defjvp
def _length_jvp(p: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    length = _length(primals[0], p)
    return length, (_slope(primals[0], length, p) * tangents[0]).sum(-1)


def _for_each_row(fn: Callable[..., Array], a: Array, b: Array, *others: Array) -> Array:
    """`fn` of the differences between a row of `a` and all rows of `b`, and of that row of `others`.

    The differences outnumber the distances by the rows' length, so a gradient computes them again, some at a time.
    """
    a, b = widen(a), widen(b)
    per_row = math.prod(jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    if sizes.symbolic(per_row, a.shape[-2]) or per_row * a.shape[-2] <= _HELD:
        return fn(a[..., :, None, :] - b[..., None, :, :], *others)
    of_row = jax.checkpoint(lambda row: fn(row[0][..., None, :] - b, *row[1:]))
    rows = [jnp.moveaxis(x, -2, 0) for x in (a, *others)]
    return jnp.moveaxis(lax.map(of_row, rows, batch_size=max(1, _HELD // per_row)), 0, -2)


def _cdist_meta(a: torch.Tensor, b: torch.Tensor, p: float, mode: Any) -> torch.Tensor:
    if a.dtype != b.dtype:
        raise RuntimeError(f"expected scalar type {a.dtype} but found {b.dtype}")
    return aten._cdist_forward(a, b, p, mode)


@lowering(aten._cdist_forward, meta=_cdist_meta)
def cdist(a: Array, b: Array, p: float, compute_mode: int | None) -> Array:
    return _for_each_row(lambda differences: _length(differences, p), a, b)


@lowering(aten._cdist_backward)
def cdist_backward(grad: Array, a: Array, b: Array, p: float, distances: Array, *, out: Any) -> Array:
    if 0 in (a.size, b.size):
        return jnp.zeros(out.shape, out.dtype)

    def pull_back(differences: Array, grad: Array) -> Array:
        return (grad[..., None] * _slope(differences, _length(differences, p), p)).sum(-2)

    return _for_each_row(pull_back, a, b, widen(grad))


@lowering(aten._euclidean_dist, precision="matmul")
def euclidean_distances(a: Array, b: Array) -> Array:
    a, b = widen(a), widen(b)
    squares = jnp.square(a).sum(-1)[..., None] - 2 * (a @ b.mT) + jnp.square(b).sum(-1)[..., None, :]
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))


def _accumulate(combine: Any, term: Callable[..., Array], total: Array, unroll: int, *arrays: Array) -> Array:
    """Combines `term` of each row of `arrays`. On the CPU, this is several times faster than a reduction."""

    def add(total: Array, rows: Any) -> Array:
        return combine(total, functools.reduce(combine, map(term, *map(jnp.unstack, rows))))

    whole = len(arrays[0]) // unroll * unroll
    if whole:
        blocks = [x[:whole].reshape(-1, unroll, *x.shape[1:]) for x in arrays]
        total, _ = lax.scan(lambda total, rows: (add(total, rows), None), total, blocks)
    return add(total, [x[whole:] for x in arrays]) if whole < len(arrays[0]) else total


def _larger(a: Array, b: Array) -> Array:
    """Absolute values, NaN included, are ordered as their bits are, which compare several times faster."""
    bits = f"int{8 * a.dtype.itemsize}"
    return jnp.maximum(a.view(bits), b.view(bits)).view(a.dtype)


def _pair(first: Array, second: Array | int, count: int) -> Array:
    """The place of two rows among all pairs, counted from 1."""
    return (first * (2 * count - 3 - first) >> 1) + second


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _pdist_on_cpu(x: Array, p: float) -> Array:
    count, combine = len(x), _larger if p == math.inf else jnp.add
    square = jnp.zeros((count, count), x.dtype)
    square = _accumulate(combine, lambda column: _power(column[:, None] - column, p), square, 8, x.T)

    def put_row(done: Array, pairs: Array) -> Array:
        # From the last row up, so that what lies left of the diagonal is overwritten.
        row = count - 2 - done
        return lax.dynamic_update_slice_in_dim(pairs, square[row], _pair(row, 0, count), 0)

    return _root(lax.fori_loop(0, count - 1, put_row, jnp.zeros(1 + math.comb(count, 2), x.dtype))[1:], p)


def _pdist_gradient(p: float, saved: tuple[Array, Array], grad: Array) -> tuple[Array]:
    x, lengths = saved
    rows = jnp.arange(len(x))

    def square(pairs: Array) -> Array:
        first, second = jnp.minimum(rows[:, None], rows), jnp.maximum(rows[:, None], rows)
        return jnp.where(first == second, 0, jnp.take(pairs, _pair(first, second, len(x)) - 1, mode="clip"))

    def term(row: Array, weights: Array, lengths: Array | None = None) -> Array:
        difference = x - row
        return weights[:, None] * (difference if lengths is None else _slope(difference, lengths, p))

    # The usual distance divides once for each pair, not for each coordinate.
    pairs = [jnp.where(lengths == 0, 0, grad / lengths)] if p == 2 else [grad, lengths]
    return (_accumulate(jnp.add, term, jnp.zeros_like(x), 16, x, *map(square, pairs)),)


_pdist_on_cpu.defvjp(lambda x, p: (y := _pdist_on_cpu(x, p), (x, y)), _pdist_gradient)


@lowering(aten._pdist_forward, meta=lambda x, p: x.new_empty(x.shape[0] * (x.shape[0] - 1) // 2))
def pdist(x: Array, p: float) -> Array:
    if jax_core.default_platform() == "cpu" and not sizes.symbolic(*x.shape) and 1 < len(x) ** 2 < 2**31:
        return _pdist_on_cpu(widen(x), p)
    return cdist(x, x, p, None)[jnp.triu_indices(x.shape[0], 1)]


@lowering(aten._pdist_backward, meta=lambda grad, x, *_: x.new_empty(x.shape))
def pdist_backward(grad: Array, x: Array, p: float, distances: Array) -> Array:
    return jax.vjp(lambda x: pdist(x, p), x)[1](widen(grad))[0]
