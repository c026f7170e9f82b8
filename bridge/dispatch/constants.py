"""Keeps XLA from merging the constants of neighbouring operators.

It would turn `(1 - s) + 1e-8` into `1 - s`, `x * 1e30 * 1e30` into `x * inf`, and `0 / tiny / tiny` into `0 / 0`.
A selection that changes nothing stops that. An optimization barrier would split the kernel, and on a GPU XLA removes
a `reduce_precision` that changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxbridge.base import wide
from flaxbridge.ops.table import aten

_SUMS = frozenset({aten.add, aten.sub, aten.rsub, aten.addcmul, aten.addcdiv, aten.lerp})
# Between these, the product of a few constants is only rounded differently.
_SMALL, _LARGE = 1e-9, 1e9


@jax.custom_jvp
def _same(x: jax.Array) -> jax.Array:
    return jax.lax.select(x == x, x, jnp.full_like(x, jnp.nan))


_same.defjvp(lambda primals, tangents: (_same(*primals), tangents[0]))


@jax.jit
def fence(x: jax.Array) -> jax.Array:
    return wide.keeping(_same, x)


def _fenced(x: jax.Array) -> jax.Array:
    return fence(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def kept_apart(op: Any, fn: Callable[..., Any], args: Sequence[Any], operands: Sequence[Any]) -> Any:
    """`fn`, the lowering of a traced call, with a fence on each side where merging would be more than rounding."""
    traced = [isinstance(x, jax.core.Tracer) for x in operands]
    numbers = [x for x in args[:2] if isinstance(x, int | float)]
    if op.overloadpacket in _SUMS:
        matters = bool(numbers) or not all(traced)
    elif op.overloadpacket is aten.mul:
        matters = any(not _SMALL < abs(x) < _LARGE for x in numbers)
    else:
        matters = op.overloadpacket is aten.div and not any(_SMALL < abs(x) < _LARGE for x in numbers)
    if not (matters and any(traced)):
        return fn
    return lambda *arrays: list(
        map(_fenced, fn(*(_fenced(x) if here else x for x, here in zip(arrays, traced, strict=True))))
    )
