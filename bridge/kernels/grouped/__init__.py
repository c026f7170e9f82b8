"""A matmul whose rows come in groups, each with a matrix of its own: the experts of a mixture."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from flaxbridge.base.mesh_axes import axes_of
from flaxbridge.kernels import partitioning, primitives
from flaxbridge.kernels.grouped import blockwise, reference
from flaxbridge.kernels.primitives import Target

BACKENDS = ("triton", "blockwise", "reference")


def grouped_matmul(x: Array, weights: Array, group_sizes: Array, *, backend: str | None = None) -> Array:
    """Multiplies each group of rows by its own matrix, in a time that does not grow with the number of groups.

    It works under `jit`, `vmap`, every derivative and `shard_map`. On a mesh, any dimension may be split.

    Args:
        x: `(tokens, in)`, sorted by group.
        weights: `(groups, in, out)`.
        group_sizes: `(groups,)` integers, which may be 0. Rows after the last group give zeros. A negative size, or
            a sum above `tokens`, is an error. Under `jit` it makes every result NaN.
        backend: "triton", "blockwise" or "reference". By default the first on an NVIDIA GPU, the last on a TPU, and
            "blockwise" elsewhere.

    Returns:
        `(tokens, out)`. Float32 follows `jax.default_matmul_precision`.

    Example:
        grouped_matmul(jnp.ones((5, 8)), jnp.ones((3, 8, 4)), jnp.array([2, 0, 3]))
    """
    x, weights, group_sizes = map(jnp.asarray, (x, weights, group_sizes))
    if x.ndim != 2 or weights.ndim != 3 or weights.shape[:2] != (*group_sizes.shape, x.shape[1]):
        raise ValueError(
            "grouped_matmul takes x (tokens, in), weights (groups, in, out) and group_sizes (groups,), but got "
            f"{x.shape}, {weights.shape} and {group_sizes.shape}."
        )
    dtype = jnp.result_type(x, weights)
    if not (jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(group_sizes.dtype, jnp.integer)):
        raise TypeError(
            f"grouped_matmul takes floats and integer group_sizes, but got {dtype} and {group_sizes.dtype}."
        )
    if not isinstance(group_sizes, jax.core.Tracer) and not primitives.is_symbolic(x):
        sizes = np.asarray(group_sizes)
        if (sizes < 0).any() or sizes.sum() > len(x):
            raise ValueError(
                f"group_sizes must not be negative, nor add up to more than the {len(x)} rows of x, but are "
                f"{sizes}. Pass each group's size, not its offset."
            )
    x, weights = x.astype(dtype), weights.astype(dtype)
    primitives.check_backend("grouped_matmul", backend, BACKENDS, x, weights)
    return _by_sizes(x, weights, group_sizes, backend)


@functools.partial(jax.jit, static_argnums=3)
def _by_sizes(x: Array, weights: Array, sizes: Array, backend: str | None) -> Array:
    def run(x: Array, weights: Array, sizes: Array) -> Array:
        ends = sizes.astype(jnp.int32).cumsum(dtype=jnp.int32)
        is_valid = ((sizes >= 0) & (ends >= 0) & (ends <= x.shape[0])).all()
        return by_rows(x, weights, ends, backend=backend) * jnp.where(is_valid, 1, jnp.nan).astype(x.dtype)

    rows, columns = jax.typeof(x).sharding.spec[0], jax.typeof(weights).sharding.spec[2]
    columns = tuple(axis for axis in axes_of(columns) if axis not in axes_of(rows)) or None
    return primitives.with_auto_axes(run, P(rows, columns), x, weights, sizes)


def by_rows(
    x: Array, weights: Array, ends: Array, *, transposed: bool = False, backend: str | None = None
) -> Array:
    """With the row at which each group ends. If `transposed`, the weights are `(groups, out, in)`."""
    with jax.named_scope("kernel:grouped_matmul"):
        return _rows(x, weights, _offsets(ends, x), transposed=transposed, **_options(backend))


def by_sums(a: Array, b: Array, ends: Array) -> Array:
    """`a[rows].T @ b[rows]` for each group's rows, which is the gradient of the weights."""
    with jax.named_scope("kernel:grouped_matmul"):
        return _sums(a, b, _offsets(ends, a), **_options(None))


def _offsets(ends: Array, x: Array) -> Array:
    """Each group's start, and then the last one's end. Whatever the ends are, no kernel leaves its arrays."""
    return jnp.pad(lax.cummax(jnp.clip(ends, 0, x.shape[0]).astype(jnp.int32)), (1, 0))


def _options(backend: str | None) -> dict[str, Any]:
    return {"backend": backend, "precision": jax.default_matmul_precision.value}


def _run(name: str, target: Target, a: Array, b: Array, offsets: Array, **options: Any) -> Array:
    if target.is_split:
        matrices = "gnk" if options.get("transposed") else "gkn"
        rule = f"mk,{matrices},o->mn" if name == "by_rows" else "mk,mn,o->gkn"

        def one_part(axes: partitioning.Axes, a: Array, b: Array, offsets: Array) -> list[Array]:
            count = (len(offsets) - 1) // (lax.axis_size(axes["g"]) if axes["g"] else 1)
            own = lax.dynamic_slice_in_dim(offsets, partitioning.start_of_part(axes["g"], count), count + 1)
            own = jnp.clip(own - partitioning.start_of_part(axes["m"], len(a)), 0, len(a))
            return [_run(name, target.one_part(), a, b, own, **options)]

        # Where experts and rows are split over one axis, the smaller of the two travels.
        weights = (len(offsets) - 1) * a.shape[1] * b.shape[1] if name == "by_sums" else b.size
        columns = b.shape[1] if name == "by_sums" or options["transposed"] else b.shape[2]
        order = "gmnk" if weights > len(a) * (a.shape[1] + columns) else "mgnk"
        return partitioning.partitioned(one_part, rule, order, a, b, offsets, summed="gmk")[0]

    backend = options.pop("backend")
    if target.platform == "tpu" or primitives.is_symbolic(a, b):
        backend = backend or "reference"
    if backend == "reference" or 0 in a.shape + b.shape or offsets.shape == (1,):
        return getattr(reference, name)(a, b, offsets, **options)
    if backend != "blockwise" and target.capability and primitives.fits_triton(a, b):
        from flaxbridge.kernels.grouped import launches

        return getattr(launches, name)(a, b, offsets, target.capability, **options)
    return getattr(blockwise, name)(a, b, offsets, **options)


_rows: primitives.Function = primitives.bilinear(
    "grouped_matmul",
    functools.partial(_run, "by_rows"),
    lambda x, weights, _, transposed, **options: ((x.shape[0], weights.shape[2 - transposed]), x.dtype),
    lambda dy, weights, offsets, transposed, **options: _rows(
        dy, weights, offsets, transposed=not transposed, **options
    ),
    lambda dy, x, offsets, transposed, **options: _sums(
        *((dy, x) if transposed else (x, dy)), offsets, **options
    ),
)
_sums: primitives.Function = primitives.bilinear(
    "grouped_outer_sums",
    functools.partial(_run, "by_sums"),
    lambda a, b, offsets, **options: ((offsets.shape[0] - 1, a.shape[1], b.shape[1]), a.dtype),
    lambda dw, b, offsets, **options: _rows(b, dw, offsets, transposed=True, **options),
    lambda dw, a, offsets, **options: _rows(a, dw, offsets, transposed=False, **options),
)
