"""Lets the stages of an optax transformation that read the whole tree, such as a global norm, see all the groups.

Each parameter group has a program of its own. A first pass measures what reaches each such stage. In the next, the
stage gets the sum of the other groups' measures.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace

from flaxbridge.base import wide
from flaxbridge.base.compat import jax_core
from flaxbridge.train import stages

Measures = dict[tuple[str, int], jax.Array]
"""By the name of a stage, and how many of that name ran before it."""

_BY_NORM = (
    "clip_by_global_norm",
    "normalize_by_update_norm",
    "normalize",
    "scale_by_polyak",
    "skip_large_updates",
)
_IF_FINITE = ("apply_if_finite", "skip_not_finite")


class Meeting:
    """One group's trace."""

    def __init__(self, others: Measures) -> None:
        self._others, self._trace, self._own = others, jax_core.current_trace(), dict[Any, Any]()

    def measures(self) -> Measures:
        return {key: cell[...] for key, cell in self._own.items()}

    def wrap(self, update: stages.Function) -> stages.Function:
        name = getattr(update, "__qualname__", "").partition(".")[0]
        if not stages.is_from_optax(update) or name not in _BY_NORM + _IF_FINITE:
            return update

        @functools.wraps(update)
        def joined(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
            key, leaves = (name, sum(x == name for x, _ in self._own)), jax.tree.leaves(updates)
            with set_current_trace(self._trace):  # The stage may be inside a `cond`.
                self._own[key] = cell = jax.new_ref(jnp.zeros(()))
            rest = self._others.get(key, 0.0)
            if name in _IF_FINITE:
                cell[...] += sum(~jnp.isfinite(x).all() for x in leaves)
                updates = jax.tree.map(lambda x: jnp.where(rest > 0, jnp.nan, x), updates)
                return update(updates, state, params, **extra_args)
            cell[...] += sum(jnp.sum(jnp.abs(x).astype(cell.dtype) ** 2) for x in leaves)
            stand_in = jnp.sqrt(rest).astype(jnp.result_type(float, *leaves))
            result, state = update((updates, stand_in), state, params, **extra_args)
            return result if name == "skip_large_updates" else result[0], state

        return joined


def of_others(passes: Sequence[Callable[[Measures], Measures]]) -> list[Measures]:
    """For each group, the sums of the others' measures. What reaches a stage may depend on an earlier one."""
    others: list[Measures] = [{} for _ in passes]
    rounds, done = int(len(passes) > 1), 0
    while done < rounds:
        found = [measure(given) for measure, given in zip(passes, others, strict=True)]
        others = [{key: _sum(key, own, found) for key in own} for own in found]
        rounds, done = max(map(len, found)), done + 1
    return others


def _sum(key: Any, own: Measures, found: list[Measures]) -> jax.Array:
    """The groups may differ in their devices and in their width."""
    like = own[key]
    terms = [
        wide.put(wide.astype(x[key], like.dtype), like.sharding) for x in found if x is not own and key in x
    ]
    return functools.reduce(
        functools.partial(wide.keeping, jnp.add), terms or [wide.keeping(jnp.zeros_like, like)]
    )
