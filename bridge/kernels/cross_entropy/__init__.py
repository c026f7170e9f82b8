"""An output projection and its cross-entropy, which never holds the logits of all rows.

The loss is one number, so its gradients are known up to a factor as soon as it is. They are computed with it, a chunk
of rows at a time, and no matmul is repeated.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec as P

from flaxbridge.kernels import primitives
from flaxbridge.kernels.cross_entropy import chunks
from flaxbridge.kernels.cross_entropy.chunks import Options

BACKENDS = ("triton", "blockwise", "reference")
_IGNORED = -100

_passes = primitives.derived_plainly("linear_cross_entropy", chunks.run, chunks.types)


def linear_cross_entropy(
    hidden: Array, weight: Array, labels: Array, *, bias: Array | None = None, backend: str | None = None
) -> Array:
    """The mean cross-entropy of `hidden @ weight.T + bias`, over the labels that are not -100.

    It works under `jit`, `vmap`, every derivative and `shard_map`. On a mesh, the rows and the vocabulary may be split.

    Args:
        hidden: `(..., hidden)`.
        weight: `(vocabulary, hidden)`.
        labels: `(...)` integers. One that is out of range is an error, and under `jit` it gives NaN.
        bias: `(vocabulary,)`.
        backend: "triton", "blockwise" or "reference", which holds all the logits. By default the first on an NVIDIA
            GPU, and "blockwise" elsewhere.

    Returns:
        A number in float32 or wider. As in torch, it is NaN if no label counts, and the gradients are then zero.

    Example:
        linear_cross_entropy(jnp.ones((2, 3, 8)), jnp.ones((50, 8)), jnp.array([[1, 7, -100], [4, 4, 0]]))
    """
    hidden, weight, labels = map(jnp.asarray, (hidden, weight, labels))
    if weight.ndim != 2 or hidden.shape != (*labels.shape, weight.shape[1]) or weight.shape[0] == 0:
        raise ValueError(
            "linear_cross_entropy takes hidden (..., size), weight (vocabulary, size) and labels (...), but got "
            f"{hidden.shape}, {weight.shape} and {labels.shape}."
        )
    if bias is not None and np.shape(bias) != weight.shape[:1]:
        raise ValueError(f"The bias must have shape {weight.shape[:1]}, but has {np.shape(bias)}.")
    dtype = jnp.result_type(hidden, weight)
    if not (jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(labels.dtype, jnp.integer)):
        raise TypeError(
            f"linear_cross_entropy takes floats and integer labels, but got {dtype} and {labels.dtype}."
        )
    if (
        not isinstance(labels, jax.core.Tracer)
        and labels.is_fully_addressable
        and not primitives.is_symbolic(weight)
    ):
        known = np.asarray(labels).astype(np.int64)
        if (bad := known[(known != _IGNORED) & ((known < 0) | (known >= len(weight)))]).size:
            raise IndexError(
                f"The label {bad[0]} is neither -100 nor within the vocabulary of {len(weight)}."
            )
    hidden, weight = hidden.astype(dtype), weight.astype(dtype)
    primitives.check_backend("linear_cross_entropy", backend, BACKENDS, hidden, weight)
    return _mean(hidden, weight, bias, labels, backend)


@functools.partial(jax.jit, static_argnums=4)
def _mean(hidden: Array, weight: Array, bias: Array | None, labels: Array, backend: str | None) -> Array:
    def run(hidden: Array, weight: Array, bias: Array | None, labels: Array) -> Array:
        labels = labels.ravel().astype(jnp.promote_types(labels.dtype, jnp.int32))
        counted, options = labels != _IGNORED, Options(jax.default_matmul_precision.value, backend=backend)
        rows = hidden.reshape(labels.shape[0], hidden.shape[-1])
        return weighted_sum(rows, weight, bias, labels, counted, options) / counted.sum()

    return primitives.with_auto_axes(run, P(), hidden, weight, bias, labels)


def weighted_sum(
    hidden: Array, weight: Array, bias: Array | None, labels: Array, shares: Array, options: Options
) -> Array:
    """The sum of the rows' losses, each times its share. `hidden` is a matrix, and a share of 0 ignores the label."""
    is_valid = (labels >= 0) & (labels < weight.shape[0])
    shares = jnp.where(
        is_valid | (shares == 0), shares.astype(jnp.promote_types(hidden.dtype, jnp.float32)), jnp.nan
    )
    labels = jnp.where(is_valid, labels, 0).astype(jnp.int32)
    operands = (hidden, weight) if bias is None else (hidden, weight, bias.astype(shares.dtype))
    with jax.named_scope("kernel:linear_cross_entropy"):
        return _sum(options, labels, shares, *primitives.varying_like(operands, (labels, shares, operands)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum(options: Options, labels: Array, shares: Array, *operands: Array) -> Array:
    return _passes(labels, shares, *operands, options=options, wanted=())[0].sum()


@functools.partial(_sum.defjvp, symbolic_zeros=True)
def _sum_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Array, Array]:
    moving = {i: tangent for i, tangent in enumerate(tangents[2:]) if not isinstance(tangent, SymbolicZero)}
    losses, *gradients = _passes(*primals, options=options, wanted=tuple(moving))
    pairs = zip(moving.values(), gradients, strict=True)
    total = sum((primitives.widen(tangent) * gradient).sum() for tangent, gradient in pairs)
    # With no label, a mean divides by zero. The selection keeps that infinity from the gradients.
    return losses.sum(), jnp.where((primals[1] != 0).any(), total, jnp.zeros_like(losses, shape=()))
