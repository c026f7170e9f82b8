"""An optax update under torch's conventions: a weight without a gradient keeps its value, its state and its count."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flaxbridge.train import stages, states
from flaxbridge.train.states import Path

Live = bool | jax.Array

_UNREACHED = (
    "A stage of the transformation, such as Muon or Adam, is hidden in an object, where "
    "flaxbridge can't {}. Compose it with optax.chain, or call its `update` from a plain function."
)


def apply(
    transformation: Any,
    weights: Any,
    gradients: Any,
    state: Any,
    skipped: frozenset[Path],
    earlier: Collection[frozenset[Path]],
    adapt: Callable[[stages.Function], stages.Function] = lambda update: update,
    /,
    **extra_args: Any,
) -> tuple[Any, Any]:
    """The new weights and state, in a trace.

    Args:
        gradients: like `weights`, with zeros for those that have none.
        skipped: the paths of the weights that have no gradient.
        earlier: the sets of weights that earlier updates of this state may have skipped.
        adapt: as for `Rewrite`.
    """
    paths = states.paths_of(weights)
    found = states.stages_of(state, paths).values()
    before, structure = jax.tree.flatten(state)
    live: dict[Path, Live] = {path: path not in skipped for path in paths}
    for stage in found:
        owners = frozenset(stage.owned)
        if len({pattern & owners for pattern in (skipped, *earlier)} - {owners}) > 1:
            for i in stage.counts:
                before[i] = states.count_vector(stage, before, i)
        for weight in skipped & owners if stage.accumulates else ():
            # As with torch's accumulated `.grad`, a gradient from earlier in the window counts.
            begun = before[stage.shared[0]] > 0
            live[weight] |= begun & ~states.is_marked([before[i] for i in stage.owned[weight]])

    run = _Run(live, uneven=len({skipped, *earlier} - {frozenset(paths)}) > 1)
    try:
        update = stages.Rewrite(run.wrap, adapt).stage(transformation.update)
        updates, state = update(gradients, jax.tree.unflatten(structure, before), weights, **extra_args)
    except (TypeError, ValueError) as error:
        if any(jnp.ndim(before[i]) for stage in found for i in stage.counts):
            error.add_note("The state has a count for each weight, which a hidden stage can't take.")
        raise
    if optax.contrib.MuonState in {stage.kind for stage in found} - run.reached:
        raise ValueError(_UNREACHED.format("tell it that torch's weights are (out, in)"))
    if any(jnp.ndim(before[i]) and s.kind not in run.reached for s in found for i in s.counts):
        raise ValueError(_UNREACHED.format("count the updates of each weight by itself"))
    new = optax.apply_updates(weights, updates)
    if not skipped:
        return new, state
    after, structure = jax.tree.flatten(state)
    for stage in found:
        _keep_skipped(stage, live, before, after)
    new = jax.tree.map_with_path(lambda path, a, b: _pick(live[path], a, b), new, weights)
    return new, jax.tree.unflatten(structure, after)


def _pick(live: Live, new: Any, old: Any) -> Any:
    return (new if live else old) if isinstance(live, bool) else jnp.where(live, new, old)


def _keep_skipped(stage: states.Stage, live: dict[Path, Live], before: list[Any], after: list[Any]) -> None:
    flags = [live[weight] for weight in stage.owned]
    anyone = any(flag is True for flag in flags) or functools.reduce(operator.or_, flags, False)
    one_count = bool(stage.counts) and not jnp.ndim(before[stage.counts[0]])
    marks = stage.accumulates or (one_count and any(flag is True for flag in flags))
    for flag, own in zip(flags, stage.owned.values(), strict=True):
        for i in own if flag is not True else ():
            after[i] = _pick(flag, after[i], states.marked(before[i]) if marks else before[i])
    # A schedule has no part for each weight, and runs on as torch's schedulers do.
    for i in stage.shared if stage.owned and not stage.accumulates else ():
        after[i] = _pick(
            jnp.array(flags) if i in stage.counts and not one_count else anyone, after[i], before[i]
        )


@dataclasses.dataclass
class _Run:
    """One update's way through the stages."""

    live: dict[Path, Live]
    uneven: bool
    """It is not always the same weights that are skipped."""
    reached: set[type] = dataclasses.field(default_factory=set)

    def wrap(self, update: stages.Function, holds_stages: bool) -> stages.Function:
        def wrapped(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
            call = functools.partial(update, **extra_args)
            self.reached.add(type(state))
            owners = [self._owner(path) for path in states.paths_of(updates)]
            stage = states.stages_of(state, self.live).get(())
            if self.uneven and None in owners and not holds_stages and jax.tree.leaves(state):
                raise ValueError(
                    "A weight has a gradient in only some steps, but the transformation keeps one state for "
                    "all the weights together, as optax.flatten does. Use it without that wrapper."
                )
            # A wrapper that hands its state on as it is leaves the counts to the stage inside.
            passes_on = holds_stages and not (stages.is_from_optax(update) and update.__name__ == "update_fn")
            passes_on &= stages.is_from_optax(update) or stages.is_from_optax(type(state))
            if (
                stage is None
                or passes_on
                or not any(jnp.ndim(jax.tree.leaves(state)[i]) for i in stage.counts)
            ):
                updates, state = call(updates, state, params)
            else:
                updates, state = _with_own_counts(call, stage, owners, updates, state, params)
            # What a skipped weight's momentum gives must not reach a later stage, such as a global norm.
            return jax.tree.map_with_path(self._zero_if_skipped, updates), state

        return wrapped

    def _owner(self, path: Path) -> Path | None:
        return next((path[:n] for n in range(len(path), -1, -1) if path[:n] in self.live), None)

    def _zero_if_skipped(self, path: Path, update: Any) -> Any:
        live = self.live.get(self._owner(path), True)  # type: ignore[arg-type]
        return update if live is True else _pick(live, update, jnp.zeros_like(update))


def _with_own_counts(
    call: Any, stage: states.Stage, owners: list[Any], updates: Any, state: Any, params: Any
) -> tuple[Any, Any]:
    """Runs a stage whose counts are vectors, so that each weight sees its own."""
    tree: Any
    (leaves, structure), (parts, tree) = jax.tree.flatten(state), jax.tree.flatten(updates)
    row = {weight: k for k, weight in enumerate(stage.owned)}
    field_of = [getattr(path[0], "name", "") for path in states.paths_of(state)]
    names, trees = (
        [field_of[i] for i in stage.counts],
        {field_of[i] for i in next(iter(stage.owned.values()))},
    )
    muon, known = (
        stage.kind is optax.contrib.MuonState,
        all(map(stages.is_from_optax, (call.func, stage.kind))),
    )
    if not (known and (muon or len(names) + len(trees) == len(state))):
        # This stage may tie the weights together, so it sees them all, under each weight's count.
        def under(counts: dict[int, jax.Array]) -> Any:
            return call(
                updates,
                jax.tree.unflatten(structure, [counts.get(i, x) for i, x in enumerate(leaves)]),
                params,
            )

        results, rows = jax.vmap(under)({i: leaves[i] for i in stage.counts})
        for i, (path, x) in enumerate(jax.tree.leaves_with_path(rows)):
            leaves[i] = x if i in stage.counts else x[row.get(states.locate(path, row)[1], 0)]  # type: ignore[arg-type]
        parts = [x[row[owner]] for x, owner in zip(jax.tree.leaves(results), owners, strict=True)]
        return tree.unflatten(parts), jax.tree.unflatten(structure, leaves)

    def alone(j: int, x: Any) -> Any:
        # Muon looks its dimension numbers up in the whole tree.
        return tree.unflatten([x if k == j else optax.MaskedNode() for k in range(len(parts))]) if muon else x

    def taken(j: int, x: Any) -> Any:
        return tree.flatten_up_to(x)[j] if muon else x

    fields = {name: tree.flatten_up_to(getattr(state, name)) for name in trees}
    counts: dict[str, list[Any]] = {name: [None] * len(row) for name in names}
    weights = jax.tree.leaves(params) or [None] * len(parts)
    for j, owner in enumerate(owners):
        own = {name: alone(j, field[j]) for name, field in fields.items()}
        own |= {name: getattr(state, name)[row[owner]] for name in names}
        result, new = call(alone(j, parts[j]), state._replace(**own), alone(j, weights[j]))
        parts[j] = taken(j, result)
        for name, field in fields.items():
            field[j] = taken(j, getattr(new, name))
        for name in names:
            counts[name][row[owner]] = getattr(new, name)
    whole = {name: tree.unflatten(field) for name, field in fields.items()}
    return tree.unflatten(parts), state._replace(**whole, **{k: jnp.array(x) for k, x in counts.items()})
