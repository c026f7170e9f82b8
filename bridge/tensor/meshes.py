"""Operators on arrays that are split over a mesh.

Along Explicit axes JAX wants to be told the sharding of every ambiguous result, and torch code can't say. So a
lowering runs with the axes turned Auto. Its results get the sharding that JAX's own rules give, or else that of its
operands.

Along Auto axes the compiler chooses, and often splits a layer's result as its weight is, which gathers the batch.
So where the batch's layout is known, a layer's result is given that.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from flaxbridge.base import wide
from flaxbridge.base.compat import jax_core
from flaxbridge.base.mesh_axes import LENGTH_AXES, MODEL_AXES, axes_of


class Batch(NamedTuple):
    """How many samples the running code has, and the Auto axes that split them."""

    size: int
    mesh: Any
    axes: tuple[str, ...]

    def place(self, rows: jax.Array) -> jax.Array:
        """A layer's result, whose first dimension is the batch, or that flattened with the next ones."""
        if not rows.ndim or rows.shape[0] % self.size or jax.sharding.get_abstract_mesh().manual_axes:
            return rows
        spec = P(self.axes, *[P.UNCONSTRAINED] * (rows.ndim - 1))
        return jax.lax.with_sharding_constraint(rows, NamedSharding(self.mesh, spec))


batch: contextvars.ContextVar[Batch | None] = contextvars.ContextVar("batch", default=None)


@contextlib.contextmanager
def batch_of(size: int, sharding: Any) -> Iterator[None]:
    """A block of torch code on a batch with this sharding, or with None on one that is not split."""
    mesh: Any = getattr(sharding, "mesh", None)
    spec: Any = getattr(sharding, "spec", ())
    axes = tuple(axis for axis in axes_of(spec[0]) if axis in mesh.auto_axes) if mesh and spec else ()
    # Rows that are flattened with a split length have a layout that no spec can state.
    is_plain = size and axes and not any(spec[1:]) and not set(LENGTH_AXES) & set(mesh.axis_names)
    token = batch.set(Batch(size, mesh, axes) if is_plain else None)
    try:
        yield
    finally:
        batch.reset(token)


def _explicit_mesh(operands: Sequence[Any]) -> AbstractMesh | None:
    for operand in operands:
        sharding = jax.typeof(operand).sharding
        if sharding.mesh.explicit_axes and any(sharding.spec):
            return sharding.mesh
    return None


def _as_auto(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def call(fn: Callable[..., Any], *operands: Any) -> Any:
    """`fn(*operands)`, however the operands are split."""
    if _explicit_mesh(operands) is None:
        return fn(*operands)
    return (_call_jitted if jax_core.current_trace() is None else _call_with_auto_axes)(fn, *operands)


def _call_with_auto_axes(fn: Callable[..., Any], *operands: Any) -> Any:
    mesh: Any = _explicit_mesh(operands)
    auto, avals = _as_auto(mesh), list(map(jax.typeof, operands))
    with jax.sharding.use_abstract_mesh(auto):
        results = fn(*jax.sharding.reshard(operands, NamedSharding(auto, P())))
    with jax.sharding.use_abstract_mesh(mesh):
        try:
            typed = jax.make_jaxpr(fn)(*operands).out_avals
            specs = [aval.sharding.spec for aval in typed]
        except Exception:  # noqa: BLE001 - It has just run, so all that is missing is a sharding rule.
            specs = [_spec_from(avals, result.shape) for result in jax.tree.leaves(results)]
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        return jax.sharding.reshard(results, jax.tree.unflatten(jax.tree.structure(results), shardings))


_call_jitted = jax.jit(_call_with_auto_axes, static_argnums=0)


def _spec_from(avals: Sequence[Any], shape: tuple[int, ...]) -> P:
    """Splits each dimension like an operand's of the same size and place. The first has first pick of the axes."""
    if len(avals) > 1:
        a, b = avals[-2:]
        if (
            a.ndim == b.ndim == 2
            and a.shape[1] == b.shape[0]
            and b.dtype == a.dtype
            and shape == (a.shape[0], b.shape[1])
        ):
            # A product, whose summed dimension may have the same size. Of the columns' axes only the outer can stay.
            rows = axes_of(a.sharding.spec[0])
            columns = tuple(itertools.takewhile(lambda axis: axis not in rows, axes_of(b.sharding.spec[1])))
            return P(rows or None, columns or None)
        if (
            a.ndim == 2 and jax.dtypes.issubdtype(b.dtype, np.integer) and shape == (*b.shape, a.shape[1])
        ):  # An embedding.
            return P(*b.sharding.spec, None)
    entries: list[Any] = []
    for dim, size in enumerate(shape):
        taken = {axis for entry in entries for axis in axes_of(entry)}
        candidates = (
            aval.sharding.spec[place]
            for aval in avals
            for place in (dim, dim + aval.ndim - len(shape))
            if 0 <= place < aval.ndim and aval.shape[place] == size
        )
        entries.append(next((c for c in candidates if c and taken.isdisjoint(axes_of(c))), None))
    return P(*entries)


@contextlib.contextmanager
def readable(operands: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Concrete arrays in a form that any JAX code can compute with inside the block."""
    if _explicit_mesh(operands) is None:
        yield operands
        return
    meshes = [getattr(x.sharding, "mesh", None) for x in operands]
    mesh = next(m for m in meshes if m is not None and m.explicit_axes)
    auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    with jax.set_mesh(auto):
        yield [
            jax.device_put(x, NamedSharding(auto, x.sharding.spec)) if m == mesh else x
            for x, m in zip(operands, meshes, strict=True)
        ]


def entered(operands: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Sets the operands' Explicit mesh if none is set. Without it, `jax.vjp` can't place what it makes eagerly."""
    if jax_core.current_trace() is None and jax.sharding.get_abstract_mesh().empty:
        for operand in operands:
            if _explicit_mesh((operand,)) is not None:
                return jax.set_mesh(operand.sharding.mesh)
    return contextlib.nullcontext()


def split_like(old: Any, new: Any) -> Any:
    """`new` with the Explicit sharding of `old`, for where JAX wants two values of one type."""
    if not isinstance(old, jax.Array) or (mesh := _explicit_mesh((old, new))) is None:
        return new
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(new, NamedSharding(mesh, jax.typeof(old).sharding.spec))


def kept_split(old: Any, new: Any) -> Any:
    """`new`, split over devices as `old` is, if that is split. A trace knows only of Explicit axes."""
    if not (isinstance(old, jax.Array) and isinstance(new, jax.Array)):
        return new
    if jax_core.current_trace() is not None:
        return new if _explicit_mesh((old,)) is None else split_like(old, new)
    sharding = old.sharding
    return new if sharding.is_fully_replicated or new.sharding == sharding else jax.device_put(new, sharding)


def constrain(array: jax.Array, sharding: Any) -> jax.Array:
    """Lays an array out as a `Sharding` or a `PartitionSpec` says, on either kind of axis and in a trace too."""
    if jax_core.current_trace() is None:
        return jax.device_put(array, sharding)
    mesh = jax.sharding.get_abstract_mesh() if isinstance(sharding, P) else getattr(sharding, "mesh", None)
    if mesh is None or not mesh.explicit_axes:
        return jax.lax.with_sharding_constraint(array, sharding)
    spec = sharding if isinstance(sharding, P) else sharding.spec
    only = functools.partial(_restricted, mesh, spec)
    array = jax.sharding.reshard(array, only(mesh.explicit_axes))
    return jax.lax.with_sharding_constraint(array, only(mesh.auto_axes)) if mesh.auto_axes else array


def gathered_if_vector(weight: Any) -> Any:
    """A norm's scale is split only to store it. Along a model axis it would split the activations that it meets."""
    if getattr(weight, "ndim", 0) != 1 or not isinstance(weight, jax.core.Tracer) or wide.is_wide(weight):
        return weight
    mesh = jax.typeof(weight).sharding.mesh
    splits_features = not mesh.manual_axes and set(MODEL_AXES) & set(mesh.axis_names)
    return constrain(weight, NamedSharding(mesh, P())) if splits_features else weight


def with_whole_features(x: jax.Array) -> jax.Array:
    """For Flax's layers, whose products are ambiguous where FSDP's weights have split the features of a whole batch."""
    if x.ndim < 2 or (mesh := _explicit_mesh((x,))) is None:
        return x
    *rows, features = jax.typeof(x).sharding.spec
    if set(axes_of(features)) <= set(MODEL_AXES):
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, NamedSharding(mesh, P(*rows, None)))


def _restricted(mesh: Any, spec: P, axes: Sequence[str]) -> NamedSharding:
    return NamedSharding(mesh, P(*(tuple(a for a in axes_of(entry) if a in axes) or None for entry in spec)))
