"""Operators whose result aliases their input: how each reads its base, and how a write goes back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from flaxbridge.base.compat import jax_core
from flaxbridge.ops import sizes
from flaxbridge.ops.pointwise.elementwise import Out, with_tangents
from flaxbridge.ops.promotion import cast
from flaxbridge.ops.shape.positions import broadcast, take
from flaxbridge.ops.table import aten, decomposition, lowering, use_torch_composition, view


def scatter_back(get: Callable[[Array], Array], base: Array, new: Array) -> Array:
    """`base` with `new` at the positions that `get` reads, for any `get` that only moves elements."""
    positions = get(jnp.arange(base.size).reshape(base.shape))
    return base.reshape(-1).at[positions].set(new).reshape(base.shape)


def _put_reshaped(base: Array, new: Array, *args: Any) -> Array:
    return sizes.reshaped(new, base.shape)


@view(aten.view.default, aten.squeeze, aten.unsqueeze, aten.alias, aten._reshape_alias, put=_put_reshaped)
@view(aten._unsafe_view, put=_put_reshaped)
def reshape(base: Array, *args: Any, out: Out) -> Array:
    return sizes.reshaped(base, out.shape)


def _put_permuted(base: Array, new: Array, dims: Sequence[int]) -> Array:
    return new.transpose(np.argsort([d % base.ndim for d in dims]).tolist())


@view(aten.permute, put=_put_permuted)
def permute(base: Array, dims: Sequence[int], *, out: Out) -> Array:
    return base.transpose(dims)


def _swap(x: Array, first: int = 0, second: int = -1) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@view(aten.transpose.int, aten.t, put=lambda base, new, *dims: _swap(new, *dims))
def transpose(base: Array, *dims: int, out: Out) -> Array:
    return _swap(base, *dims)


@view(aten.expand)
def expand(base: Array, size: Sequence[int], *, out: Out) -> Array:
    return broadcast(base, out.shape)


def _take_range(x: Array, dim: int, positions: range) -> Array:
    if not positions:
        return lax.slice_in_dim(x, 0, 0, axis=dim)
    if len(positions) == x.shape[dim]:
        return x
    if positions.step == 1 and jax_core.current_trace() is None and len(x.devices()) == 1:
        # A loop over x[i] then compiles once, not once for each i.
        return lax.dynamic_slice_in_dim(x, positions.start, len(positions), dim)
    return lax.slice_in_dim(x, positions.start, positions[-1] + 1, positions.step, dim)


def _put_range(base: Array, new: Array, dim: int, positions: range) -> Array:
    if not positions:
        return base
    if len(positions) == base.shape[dim]:
        return new
    if positions.step == 1:
        return lax.dynamic_update_slice_in_dim(base, new, positions.start, dim)
    return base.at[(*[slice(None)] * dim, slice(positions.start, positions.stop, positions.step))].set(new)


def _check_source(new: torch.Tensor, target: torch.Tensor) -> None:
    if new.shape != target.shape:
        raise RuntimeError(
            "expected src to have a size equal to the slice of self. "
            f"src size = {list(new.shape)}, slice size = {list(target.shape)}"
        )


def _scatter_meta(take: Any) -> Callable[..., torch.Tensor]:
    def meta(base: torch.Tensor, new: torch.Tensor, *args: Any) -> torch.Tensor:
        _check_source(new, take(base, *args))
        return torch.empty_like(base)

    return meta


@lowering(aten.slice_scatter, meta=_scatter_meta(aten.slice.Tensor))
def _put_slice(base: Array, new: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    dim, new = dim % base.ndim, cast(new, base.dtype)
    if sizes.symbolic(base.shape[dim], start, end, step):
        return sizes.put_span(base, new, dim, sizes.position(start or 0, base.shape[dim]), step)
    return _put_range(base, new, dim, range(base.shape[dim])[start:end:step])


@view(aten.slice.Tensor, put=_put_slice)
def slice_(base: Array, dim: int, start: int | None, end: int | None, step: int, *, out: Out) -> Array:
    dim %= base.ndim
    if sizes.symbolic(base.shape[dim], start, end, step):
        return sizes.take_slice(base, dim, slice(start, end, step), out.shape[dim])
    return _take_range(base, dim, range(base.shape[dim])[start:end:step])


@lowering(aten.select_scatter, meta=_scatter_meta(aten.select.int))
def _put_selected(base: Array, new: Array, dim: int, index: int) -> Array:
    dim, index = dim % base.ndim, sizes.position(index, base.shape[dim])
    return _put_slice(base, jnp.expand_dims(new, dim), dim, index, index + 1, 1)


@view(aten.select.int, put=_put_selected)
def select(base: Array, dim: int, index: int, *, out: Out) -> Array:
    dim, index = dim % base.ndim, sizes.position(index, base.shape[dim])
    if sizes.symbolic(base.shape[dim], index):
        return sizes.take_span(base, dim, index, 1, 1).squeeze(dim)
    return _take_range(base, dim, range(index, index + 1)).squeeze(dim)


@view(aten.diagonal.default)
def diagonal(base: Array, offset: int, dim1: int, dim2: int, *, out: Out) -> Array:
    steps = jnp.arange(out.shape[-1])
    return jnp.moveaxis(base, (dim1, dim2), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)]


@lowering(aten.diagonal_scatter, meta=_scatter_meta(aten.diagonal.default))
def diagonal_scatter(base: Array, new: Array, offset: int, dim1: int, dim2: int) -> Array:
    out = Out(new.shape, base.dtype)
    return scatter_back(lambda x: diagonal(x, offset, dim1, dim2, out=out), base, cast(new, base.dtype))


@view(aten.unfold)
def unfold(base: Array, dim: int, size: int, step: int, *, out: Out) -> Array:
    if not base.ndim:
        return base.reshape(1)[:size]
    dim %= base.ndim
    if not math.prod(out.shape):
        return jnp.zeros(out.shape, base.dtype)
    positions = step * jnp.arange(out.shape[dim])[:, None] + jnp.arange(size)
    return jnp.moveaxis(take(base, positions, dim), dim + 1, -1)


def strided_positions(shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """Where in a flat storage each element of a strided tensor lies."""
    positions = jnp.full(shape, offset, int)
    for dim, stride in enumerate(strides):
        positions += stride * lax.broadcasted_iota(positions.dtype, tuple(shape), dim)
    return positions


def read_strided(flat: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    return take(flat, strided_positions(shape, strides, offset), 0)


def view_as_complex(base: Array, *, out: Out | None = None) -> Array:
    return lax.complex(base[..., 0], base[..., 1])


@view(aten.view_as_real, put=lambda base, new: view_as_complex(new))
def view_as_real(base: Array, *, out: Out | None = None) -> Array:
    return jnp.stack([base.real, base.imag], axis=-1)


view(aten.view_as_complex, put=lambda base, new: view_as_real(new))(view_as_complex)


@view(aten._conj, put=lambda base, new: new.conj())
def conjugate(base: Array, *, out: Out) -> Array:
    return base.conj()


@view(aten._neg_view, put=lambda base, new: -new)
def negate(base: Array, *, out: Out) -> Array:
    return -base


def _reinterpret(x: Array, shape: Sequence[int], dtype: np.dtype) -> Array:
    if x.dtype == dtype:
        return lax.stop_gradient(x)
    if not x.size:
        return jnp.zeros(shape, dtype)
    return lax.stop_gradient(x).reshape(-1).view(dtype).reshape(shape)


@view(aten.view.dtype, put=lambda base, new, dtype: _reinterpret(new, base.shape, base.dtype))
def reinterpret(base: Array, dtype: torch.dtype, *, out: Out) -> Array:
    return _reinterpret(base, out.shape, out.dtype)


@decomposition(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def split_with_sizes(x: torch.Tensor, lengths: Sequence[int], dim: int) -> list[torch.Tensor]:
    if min(lengths, default=0) < 0 or sum(lengths) != x.size(dim):
        raise RuntimeError(
            f"split_with_sizes expects split_sizes to be non-negative and to sum exactly to {x.size(dim)} "
            f"(input tensor's size at dimension {dim}), but got split_sizes={list(lengths)}"
        )
    ends = itertools.accumulate(lengths)
    return [aten.slice.Tensor(x, dim, end - size, end) for size, end in zip(lengths, ends, strict=True)]


@decomposition(aten.split.Tensor, aten.unsafe_split)
def split(x: torch.Tensor, size: int, dim: int) -> list[torch.Tensor]:
    length = x.size(dim)
    if size < 0 or (size == 0 and length):
        raise RuntimeError(f"split expects a positive split_size for a dimension of {length}, but got {size}")
    parts = (length + size - 1) // size if length else 1
    starts = [part * size for part in range(parts)]
    return [aten.slice.Tensor(x, dim, *span) for span in itertools.pairwise([*starts, None])]


@decomposition(aten.unbind.int)
def unbind(x: torch.Tensor, dim: int) -> list[torch.Tensor]:
    return [aten.select.int(x, dim, index) for index in range(x.size(dim))]


@lowering(aten.as_strided_scatter, meta=lambda x, *_: torch.empty_like(x))
def _scatter_into_storage(flat: Array, new: Array, size: Any, stride: Any, offset: int | None) -> Array:
    def part(x: Array) -> Any:
        return x.at[strided_positions(size, stride, offset or 0)]

    # This is torch's gradient, though not the derivative: it goes to the elements that were overwritten.
    return with_tangents(
        lambda flat, new: part(flat).set(new),
        lambda t, *_: jnp.where(part(jnp.zeros(t.shape, bool)).set(True), t, 0),
        lambda t, result, *_: part(jnp.zeros_like(result)).add(t),
    )(flat, cast(new, flat.dtype))


@decomposition(aten.as_strided_scatter)
def as_strided_scatter(x: torch.Tensor, new: torch.Tensor, size: Any, stride: Any, offset: Any) -> Any:
    _check_source(new, x.as_strided(size, stride, offset))
    # The offset counts from the start of x's storage, so the whole storage is copied.
    length = x.untyped_storage().nbytes() // x.element_size()
    if (x.shape, x.stride()) == ((length,), (1,)):
        return NotImplemented
    start = x.storage_offset()
    flat = aten.as_strided_scatter(
        x.as_strided((length,), (1,), 0), new, size, stride, start if offset is None else offset
    )
    return flat.as_strided(x.shape, x.stride(), start)


for _name in (
    *("view", "squeeze", "unsqueeze", "alias", "permute", "transpose", "t", "expand", "slice", "select"),
    *("diagonal", "unfold", "as_strided", "view_as_real", "view_as_complex", "_conj", "_neg_view", "detach"),
    *("split", "split_with_sizes", "unbind", "narrow", "lift_fresh"),
):
    use_torch_composition(getattr(aten, f"{_name}_copy"))
