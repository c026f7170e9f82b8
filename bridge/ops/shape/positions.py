"""Reading and writing arrays at integer positions, with torch's bounds and gradients.

A program runs on after a failed check. So a position that is out of range reads NaN, and writes NaN to the nearest
element. In an array that has no NaN it reads the dtype's extreme value and writes nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxbridge.ops.promotion import cast, math_dtype, widen

# One entry for each leading axis: positions that broadcast together, or None for the whole axis.
Positions = tuple[jax.Array | None, ...]


def bounded(index: jax.Array, size: int, *, wrap: bool = False) -> jax.Array:
    """Positions in `0..size - 1`, and `size` for those out of range. With `wrap`, -1 is the last."""
    if index.dtype.itemsize < 4:
        index = index.astype(np.int32)
    if wrap:
        index = jnp.where(index < 0, index + size, index)
    return jnp.where((index < 0) | (index > size), size, index)


def along(axis: int, index: jax.Array) -> Positions:
    return (*[None] * axis, index)


def broadcast(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`broadcast_to`, with a gradient that sums half types in float32 as torch does. JAX's would not."""
    return x if x.shape == shape else jnp.broadcast_to(widen(x), shape).astype(x.dtype)


def repeating(select: Callable[..., jax.Array], x: jax.Array, *indices: Any) -> jax.Array:
    """`select(x, *indices)`, which may read an element many times. Its gradient sums half types in float32."""
    if math_dtype(x.dtype) == x.dtype:
        return select(x, *indices)
    wrapped = jax.custom_jvp(lambda x, *indices: select(x, *indices))

    @wrapped.defjvp
    def differentiate(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        x, *indices = primals
        _, tangent = jax.jvp(lambda x: select(x, *indices), (widen(x),), (widen(tangents[0]),))
        return wrapped(*primals), tangent.astype(x.dtype)

    return wrapped(x, *indices)


def nan_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return values
    return jnp.where(valid, values, cast(math.nan, values.dtype))


def ranks(mask: jax.Array) -> jax.Array:
    """For each element of the flattened mask, how many true ones come before it."""
    flat = mask.ravel().astype(np.int32 if mask.size < 2**31 else np.int64)
    return jnp.cumsum(flat, dtype=flat.dtype) - flat


def compact(values: jax.Array, mask: jax.Array, size: int, fill: Any) -> jax.Array:
    """The first `size` values at which the mask is true, in a row that is padded with `fill`."""
    slots = jnp.where(mask.ravel(), ranks(mask), size)
    return jnp.full(size, fill, values.dtype).at[slots].set(values.ravel(), mode="drop")


def true_coordinates(mask: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """One row of `size` coordinates for each axis. Past the last true element they are zero."""
    if not mask.size:
        return (jnp.zeros(size, np.int32),) * mask.ndim
    numbers = lax.iota(np.int32 if mask.size < 2**31 else np.int64, mask.size)
    return jnp.unravel_index(compact(numbers, mask, size, 0), mask.shape)


def _at(x: jax.Array, positions: Positions) -> Any:
    return x.at[tuple(slice(None) if p is None else p for p in positions)]


def selection_layout(shape: tuple[int, ...], positions: Positions) -> tuple[tuple[int, ...], ...]:
    """The shape of what is selected, in three parts: before, made by, and after the positions."""
    axes = [axis for axis, p in enumerate(positions) if p is not None]
    middle = jnp.broadcast_shapes(*(p.shape for p in positions if p is not None))
    others = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    split = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return others[:split], middle, others[split:]


def read(x: jax.Array, positions: Positions) -> jax.Array:
    """The elements at `bounded` positions."""
    if not x.size:
        before, middle, after = selection_layout(x.shape, positions)
        return nan_unless(jnp.asarray(False), jnp.zeros(before + middle + after, x.dtype))
    return repeating(lambda x, p: _at(x, p).get(mode="fill", wrap_negative_indices=False), x, positions)


def read_along(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """For each element of `index`, the one of `x` at that `bounded` position of `axis`."""
    return repeating(lambda x, index: jnp.take_along_axis(x, index, axis, mode="fill"), x, index)


def take(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """The slices at positions of `axis`. One that is out of range gives the nearest."""
    return repeating(lambda x, index: jnp.take(x, index, axis, mode="clip"), x, index)


def write(
    x: jax.Array,
    positions: Positions,
    values: jax.Array,
    reduce: str | None = None,
    include_self: bool = True,
) -> jax.Array:
    """`x` with `values` written at `bounded` positions, or combined by one of `REDUCTIONS`."""
    before, middle, after = selection_layout(x.shape, positions)
    values = broadcast(values, before + middle + after)
    if not (x.size and values.size):
        return x
    if jnp.issubdtype(x.dtype, jnp.inexact):
        pairs = list(zip(positions, x.shape, strict=False))
        valid = functools.reduce(jnp.logical_and, (p < size for p, size in pairs if p is not None))
        values = nan_unless(valid.reshape(middle + (1,) * len(after)), values)
        positions = tuple(None if p is None else jnp.minimum(p, size - 1) for p, size in pairs)
    if reduce is None:
        return _overwrite(x, positions, values)
    return REDUCTIONS[reduce](widen(x), positions, widen(values), include_self)


def _scatter(method: str, x: jax.Array, positions: Positions, values: Any, **options: Any) -> jax.Array:
    if x.dtype == np.bool_:
        method = {"add": "max", "multiply": "min"}.get(method, method)
    return getattr(_at(x, positions), method)(values, mode="drop", wrap_negative_indices=False, **options)


@jax.custom_jvp
def _overwrite(x: jax.Array, positions: Positions, values: jax.Array) -> jax.Array:
    return _scatter("set", x, positions, values)


@_overwrite.defjvp
def _overwrite_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    x, positions, _ = primals
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return _overwrite(*primals), tangents[0]
    # Torch gives the gradient to every writer of an element. JAX would search for the one that won.
    return _overwrite(*primals), _scatter("set", tangents[0], positions, tangents[2], unique_indices=True)


def _start(x: jax.Array, positions: Positions, include_self: bool, identity: Any) -> jax.Array:
    if include_self:
        return x
    written = _scatter("set", jnp.zeros(x.shape, bool), positions, True)
    return jnp.where(written, cast(identity, x.dtype), x)


def _sum(x: jax.Array, positions: Positions, values: jax.Array, include_self: bool) -> jax.Array:
    return _scatter("add", _start(x, positions, include_self, 0), positions, values)


def _mean(x: jax.Array, positions: Positions, values: jax.Array, include_self: bool) -> jax.Array:
    total = _sum(x, positions, values, include_self)
    count = _sum(jnp.ones(x.shape, np.int32), positions, jnp.ones((), np.int32), include_self)
    return total / count.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else total // count


def _prod(x: jax.Array, positions: Positions, values: jax.Array, include_self: bool) -> jax.Array:
    x = _start(x, positions, include_self, 1)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return _multiply(x, positions, values)
    return _scatter("multiply", x, positions, values)


@jax.custom_jvp
def _multiply(x: jax.Array, positions: Positions, values: jax.Array) -> jax.Array:
    return _scatter("multiply", x, positions, values)


@_multiply.defjvp
def _multiply_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # JAX differentiates a product only at unique positions. Zeros are set aside, as nothing divides by them.
    x, positions, values = primals
    is_zero = values == 0
    factors = jnp.where(is_zero, 1, values)
    zeros = _scatter("add", jnp.zeros(x.shape, np.int32), positions, is_zero.astype(np.int32))
    others = jnp.where(
        read(zeros, positions) == is_zero.astype(np.int32),
        read(_multiply(x, positions, factors), positions) / factors,
        0,
    )
    through_x = tangents[0] * _multiply(jnp.ones_like(x), positions, values)
    return _multiply(*primals), _scatter("add", through_x, positions, tangents[2] * others)


def _extreme(
    method: str, x: jax.Array, positions: Positions, values: jax.Array, include_self: bool
) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _float_extreme(method, include_self, x, positions, values)
    start = x if include_self else _scatter("set", x, positions, values)
    return _scatter(method, start, positions, values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _float_extreme(
    method: str, include_self: bool, x: jax.Array, positions: Positions, values: jax.Array
) -> jax.Array:
    start = _start(x, positions, include_self, -math.inf if method == "max" else math.inf)
    return _scatter(method, start, positions, values)


@_float_extreme.defjvp
def _float_extreme_jvp(
    method: str, include_self: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    x, positions, values = primals
    result = _float_extreme(method, include_self, *primals)
    x_won, value_won = (x == result).astype(x.dtype), (values == read(result, positions)).astype(x.dtype)
    # Ties share the gradient. Torch counts `x` among them even when it is not included.
    winners = _scatter("add", x_won, positions, value_won)
    return result, _sum(tangents[0] * x_won, positions, tangents[2] * value_won, include_self) / winners


REDUCTIONS: dict[str, Callable[[jax.Array, Positions, jax.Array, bool], jax.Array]] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _prod,
    "amax": functools.partial(_extreme, "max"),
    "amin": functools.partial(_extreme, "min"),
}
