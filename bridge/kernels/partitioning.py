"""Tells XLA how to divide a kernel among devices. Left alone, it would gather the operands onto each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from flaxbridge.base.mesh_axes import axes_of, device_count

Axes = dict[str, tuple[str, ...]]
"""For each letter of a rule, the mesh axes that split that dimension."""


def partitioned(
    run: Callable[..., Sequence[Array]], rule: str, order: str, *arrays: Array, summed: str = ""
) -> Sequence[Array]:
    """`run(axes, *parts)` on each device's part of the arrays.

    Args:
        rule: the dimensions of operands and results, as in "mk,kn->mn".
        order: the dimensions that may be split. Where two want one mesh axis, the earlier gets it.
        summed: the dimensions whose parts give terms of a sum, in each result that lacks them.
    """
    inputs, outputs = (side.split(",") for side in rule.split("->"))
    whole = {letter: () for letter in rule if letter.isalpha()}

    def partition(mesh: Any, given: Any, results: Any) -> tuple[Any, ...]:
        axes: Axes = dict(whole)
        for letter in order:
            for letters, x in zip(inputs + outputs, (*given, *results), strict=True):
                if letter in letters and not axes[letter]:
                    place, taken = letters.index(letter), sum(axes.values(), ())
                    entry = (*getattr(x.sharding, "spec", ()), *[None] * len(letters))[place]
                    free = tuple(axis for axis in axes_of(entry) if axis not in taken)
                    axes[letter] = () if x.shape[place] % device_count(mesh, free) else free

        def one_part(*parts: Array) -> tuple[Array, ...]:
            over = [sum((axes[letter] for letter in summed if letter not in kept), ()) for kept in outputs]
            return tuple(lax.psum(x, names) for x, names in zip(run(axes, *parts), over, strict=True))

        def shardings(side: list[str]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, P(*(axes[letter] or None for letter in x))) for x in side)

        return mesh, one_part, shardings(outputs), shardings(inputs)

    # It takes no function with constants, and `jit` hides them.
    kernel = custom_partitioning(jax.jit(lambda *arrays: tuple(run(whole, *arrays))))
    kernel.def_partition(
        partition,
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (inputs, outputs)),
        need_replication_factors=tuple(letter for letter in whole if letter not in order),
    )
    return kernel(*arrays)


def start_of_part(axes: tuple[str, ...], size: int) -> Any:
    """Where this device's part, of `size` elements, starts in a dimension that `axes` split."""
    return lax.axis_index(axes) * size if axes else 0
