"""Keeps XLA from merging the constants of neighbouring operators.

It would turn `(1 - s) + 1e-8` into `1 - s`, `x * 1e30 * 1e30` into `x * inf`, and `0 / tiny / tiny` into `0 / 0`.
It would also fuse `y = x * scale` into `y - y.max()`, which then gives the product's rounding error in place of zero.
For a masked row that error is large enough to overflow a softmax.

A selection that changes nothing stops both. An optimization barrier would split the kernel, and on a GPU XLA removes
a `reduce_precision` that changes nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxbridge.base import wide
from flaxbridge.ops.table import aten

_SUMS = frozenset({aten.add, aten.sub, aten.rsub, aten.addcmul, aten.addcdiv, aten.lerp})
_SUBTRACT_THE_PEAK = frozenset({aten._softmax, aten._safe_softmax, aten._log_softmax, aten.logsumexp})
# Between these, the product of a few constants is only rounded differently.
_SMALL, _LARGE = 1e-9, 1e9
_products: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By their ids, the traced results of multiplications."""


@jax.custom_jvp
def _same(x: jax.Array) -> jax.Array:
    return jax.lax.select(x == x, x, jnp.full_like(x, jnp.nan))


_same.defjvp(lambda primals, tangents: (_same(*primals), tangents[0]))


@jax.jit
def fence(x: jax.Array) -> jax.Array:
    return wide.keeping(_same, x)


def _fenced(x: jax.Array) -> jax.Array:
    return fence(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def note_product(op: Any, bases: Sequence[Any], results: Sequence[Any]) -> None:
    """`bases` are the values of the operands' storages."""
    passes_on = op.overloadpacket in (aten.clone, aten.neg) and id(bases[0]) in _products
    if (op.overloadpacket is aten.mul or passes_on) and isinstance(results[0], jax.core.Tracer):
        _products[id(results[0])] = results[0]


def kept_apart(
    op: Any, fn: Callable[..., Any], args: Sequence[Any], operands: Sequence[Any], bases: Sequence[Any]
) -> Any:
    """`fn`, the lowering of a traced call, with a fence on each side where merging would be more than rounding."""
    traced = [isinstance(x, jax.core.Tracer) for x in operands]
    numbers = [x for x in args[:2] if isinstance(x, int | float)]
    # A half type's product is rounded before anything reads it.
    is_product = (
        any(traced[:1]) and bool(bases) and id(bases[0]) in _products and operands[0].dtype.itemsize > 2
    )
    if op.overloadpacket in _SUBTRACT_THE_PEAK and is_product:
        # It stays one equation with the operator's name, for the rewrites.
        return jax.jit(functools.wraps(fn, updated=())(lambda x: fn(_fenced(x))))
    if op.overloadpacket in _SUMS and not any(traced):
        matters = not any(x == 0 or 1e-3 < abs(x) < 1e3 for x in numbers)
    elif op.overloadpacket in _SUMS:
        matters = bool(numbers) or not all(traced)
        matters = matters or (
            op.overloadpacket is aten.sub and is_product and len({x.shape for x in operands}) > 1
        )
    elif op.overloadpacket is aten.mul:
        matters = any(not _SMALL < abs(x) < _LARGE for x in numbers)
    else:
        matters = op.overloadpacket is aten.div and not any(_SMALL < abs(x) < _LARGE for x in numbers)
    if not matters:
        return fn
    # The program computes what depends on no input too, such as `1 - torch.eye(n) + 1e-8`.
    chosen = [here or not any(traced) for here in traced]
    return lambda *arrays: list(
        map(_fenced, fn(*(_fenced(x) if here else x for x, here in zip(arrays, chosen, strict=True))))
    )
