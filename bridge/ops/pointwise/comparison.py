"""Comparisons, tests of values, and logical and bitwise operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from flaxbridge.ops.pointwise.elementwise import Operand, kept_nonzero, pointwise
from flaxbridge.ops.promotion import cast, result_type
from flaxbridge.ops.table import aten, decomposition, lowering, use_torch_composition


def _in_common_dtype(*operands: Operand) -> list[jax.Array]:
    dtype = result_type(*operands)
    return [cast(kept_nonzero(x, dtype), dtype) for x in operands]


def _comparison(name: str) -> None:
    @lowering(getattr(aten, name).Tensor, getattr(aten, name).Scalar)
    def compare(a: Operand, b: Operand) -> jax.Array:
        a, b = _in_common_dtype(a, b)
        if jnp.iscomplexobj(a) and name not in ("eq", "ne"):
            raise NotImplementedError(f"{name} is not implemented for complex tensors, which have no order.")
        return getattr(operator, name)(a, b)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)


def _predicate(op: Any, fn: Callable[..., jax.Array]) -> None:
    lowering(op.default)(lambda *operands: fn(*operands))


def _logical(op: Any, fn: Callable[..., jax.Array]) -> None:
    lowering(op.default)(lambda *operands: fn(*(cast(x, jnp.bool_) for x in operands)))


_predicate(aten.isnan, jnp.isnan)
_predicate(aten.isinf, jnp.isinf)
_predicate(aten.isposinf, jnp.isposinf)
_predicate(aten.isneginf, jnp.isneginf)
_predicate(aten.signbit, jnp.signbit)
_logical(aten.logical_and, jnp.logical_and)
_logical(aten.logical_or, jnp.logical_or)
_logical(aten.logical_xor, jnp.logical_xor)
_logical(aten.logical_not, jnp.logical_not)

pointwise(jnp.bitwise_and, aten.bitwise_and)
pointwise(jnp.bitwise_or, aten.bitwise_or)
pointwise(jnp.bitwise_xor, aten.bitwise_xor)
pointwise(jnp.bitwise_not, aten.bitwise_not)
pointwise(jnp.left_shift, aten.bitwise_left_shift, aten.__lshift__)
pointwise(jnp.right_shift, aten.bitwise_right_shift, aten.__rshift__)


@lowering(aten.isin)
def isin(elements: Operand, candidates: Operand, *, assume_unique: bool, invert: bool) -> jax.Array:
    elements, candidates = _in_common_dtype(elements, candidates)
    candidates = candidates.ravel()
    if candidates.size <= 64:
        found = (elements[..., None] == candidates).any(-1)
    else:
        ordered = jnp.sort(candidates)
        found = ordered.at[jnp.searchsorted(ordered, elements)].get(mode="clip") == elements
    return found != invert


@decomposition(aten.equal.default)
def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


use_torch_composition(aten.allclose)
