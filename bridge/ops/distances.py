"""Pairwise distances between rows."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, lowering


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _length(difference: Array, p: float) -> Array:
    size = jnp.abs(difference)
    if p == 0:
        return jnp.minimum(jnp.ceil(size), 1).sum(-1)
    if p == 1:
        return size.sum(-1)
    if p == 2:
        return jnp.sqrt(jnp.square(difference).sum(-1))
    return size.max(-1, initial=0) if p == math.inf else (size**p).sum(-1) ** (1 / p)


def _slope(difference: Array, length: Array, p: float) -> Array:
    """Zero at the kinks. For the maximum, each tie gets the full gradient, unlike in `torch.norm`."""
    length = length[..., None]
    if p == 0:
        return jnp.zeros_like(difference)
    if p == 1:
        return jnp.sign(difference)
    if p == math.inf:
        return jnp.where(jnp.abs(difference) == length, jnp.sign(difference), 0)
    ratio = difference / jnp.where(length == 0, 1, length)
    return ratio if p == 2 else jnp.sign(ratio) * jnp.where(ratio == 0, 1, jnp.abs(ratio)) ** (p - 1)


@_length.defjvp
def _length_jvp(p: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    length = _length(primals[0], p)
    return length, (_slope(primals[0], length, p) * tangents[0]).sum(-1)


def _differences(a: Array, b: Array) -> Array:
    return widen(a)[..., :, None, :] - widen(b)[..., None, :, :]


def _cdist_meta(a: torch.Tensor, b: torch.Tensor, p: float, mode: Any) -> torch.Tensor:
    if a.dtype != b.dtype:
        raise RuntimeError(f"expected scalar type {a.dtype} but found {b.dtype}")
    return aten._cdist_forward(a, b, p, mode)


@lowering(aten._cdist_forward, meta=_cdist_meta)
def cdist(a: Array, b: Array, p: float, compute_mode: int | None) -> Array:
    return _length(_differences(a, b), p)


@lowering(aten._cdist_backward)
def cdist_backward(grad: Array, a: Array, b: Array, p: float, distances: Array, *, out: Any) -> Array:
    if 0 in (a.size, b.size):
        return jnp.zeros(out.shape, out.dtype)
    differences = _differences(a, b)
    return (widen(grad)[..., None] * _slope(differences, _length(differences, p), p)).sum(-2)


@lowering(aten._euclidean_dist, precision="matmul")
def euclidean_distances(a: Array, b: Array) -> Array:
    a, b = widen(a), widen(b)
    squares = jnp.square(a).sum(-1)[..., None] - 2 * (a @ b.mT) + jnp.square(b).sum(-1)[..., None, :]
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))


@lowering(aten._pdist_forward, meta=lambda x, p: x.new_empty(x.shape[0] * (x.shape[0] - 1) // 2))
def pdist(x: Array, p: float) -> Array:
    return _length(_differences(x, x), p)[jnp.triu_indices(x.shape[0], 1)]


@lowering(aten._pdist_backward, meta=lambda grad, x, *_: x.new_empty(x.shape))
def pdist_backward(grad: Array, x: Array, p: float, distances: Array) -> Array:
    return jax.vjp(lambda x: pdist(x, p), x)[1](widen(grad))[0]
