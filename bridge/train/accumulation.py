"""Gradient accumulation: a step's batch is taken in parts, and gives the loss and gradients of the whole.

The loss is a function of totals over the batch, which are inputs of a part's trace (see `totals`). One loop over the
parts finds the gradients and the totals, and the loss is computed from those afterwards. Totals that the gradients
depend on get an earlier loop. That runs only the steps that they need, so for a count of labels it skips the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.sharding import Mesh

from flaxbridge.base import trees, wide
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch import calls, randomness
from flaxbridge.dispatch.state import lines
from flaxbridge.program.compiled import Compiled, Input
from flaxbridge.program.graph import Graph, Step, equations
from flaxbridge.tensor import checks, meshes
from flaxbridge.tensor.tensor import Tensor, array_of
from flaxbridge.train import placement
from flaxbridge.train.rows import mixing
from flaxbridge.train.totals import MARK, Totals

# A total that needs another total costs one more loop over the parts.
_MOST_EARLIER_LOOPS = 4


def _batch_size(tensors: list[Any], parts: int) -> int:
    sizes = {x.shape[0] for x in tensors if x.ndim} - {1}
    if len(sizes) != 1 or (size := sizes.pop()) % parts:
        raise ValueError(
            f"accumulate={parts} splits the first dimension of `args` and `label`, so that must have one size, "
            f"which {parts} divides. The shapes are {[tuple(x.shape) for x in tensors]}."
        )
    return size


class _Part:
    """The trace of one part, with its values by their numbers in a graph."""

    def __init__(self, closed: Any, operands: Any, results: Any) -> None:
        self.closed, self.graph = closed, Graph(closed, opens_wide=True)
        self._structures: tuple[Any, Any] = jax.tree.structure(operands), jax.tree.structure(results)
        self.state, self.rows, self.totals = jax.tree.unflatten(self._structures[0], self.graph.inputs)
        self.reported, self.gradients, self.written, self.shares, self.outcome = jax.tree.unflatten(
            self._structures[1], self.graph.outputs
        )

    def behind(self, wanted: Any) -> tuple[set[int], list[Step]]:
        """The values that those in the tree `wanted` are computed from, and the steps that do so."""
        read, steps = set(jax.tree.leaves(wanted)), []
        for step in reversed(self.graph.steps):
            if not read.isdisjoint(step.outputs):
                read.update(step.inputs)
                steps.append(step)
        return read, steps[::-1]

    def totals_behind(self, wanted: Any) -> set[int]:
        read = self.behind(wanted)[0]
        return {i for i in self.shares if self.totals[i] in read}

    def reads_rows(self, wanted: Any) -> bool:
        return not self.behind(wanted)[0].isdisjoint(jax.tree.leaves(self.rows))

    def some(self, wanted: Any, state: list[Any], rows: Any, totals: dict[int, Any]) -> Any:
        """Runs only the steps that the tree `wanted` needs."""
        given = dict(zip(self.state, state, strict=True)) | {self.totals[i]: x for i, x in totals.items()}
        given |= {} if rows is None else dict(zip(*map(jax.tree.leaves, (self.rows, rows)), strict=True))
        leaves, structure = jax.tree.flatten(wanted)
        found = self.graph.run(given, leaves, self.behind(wanted)[1])
        return jax.tree.unflatten(structure, map(_as_array, found))

    def all(self, *operands: Any) -> Any:
        results = jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *jax.tree.leaves(operands))
        return self._structures[1].unflatten(results)

    def zeros(self, wanted: Any) -> Any:
        types = dict(zip(self.graph.outputs, self.closed.out_avals, strict=True))
        return jax.tree.map(
            lambda i: wide.making(types[i].dtype, functools.partial(_zeros, types[i])), wanted
        )

    def gradient_sources(self) -> tuple[Any, dict[int, Any]]:
        """For the loss and for each share: whether its gradient reaches the state, and the totals that it reaches."""
        reach = Graph(self.closed, keeps_derivatives=True).dependencies()
        reported, _, _, shares, _ = self._structures[1].unflatten(reach)
        state, _, totals = self._structures[0].unflatten(range(len(self.graph.inputs)))

        def sources(found: frozenset[int]) -> tuple[bool, set[int]]:
            return not found.isdisjoint(state), {i for i in shares if totals[i] in found}

        return sources(reported[0]), {i: sources(found) for i, found in shares.items()}


def _closure(first: Iterable[int], needs: Callable[[int], Iterable[int]]) -> list[int]:
    found = list(first)
    for i in found:
        found += [j for j in needs(i) if j not in found]
    return sorted(found)


def _refuse_inexact(part: _Part, totals: Totals, live: Collection[int], once: Any) -> None:
    for step in part.behind([part.reported, part.gradients, once, [part.shares[i] for i in live]])[1]:
        inner = [x for p in jax.tree.leaves(step.equation.params) if hasattr(p, "eqns") for x in equations(p)]
        for name in (str(x.params.get("name")) for x in (step.equation, *inner)):
            if name.startswith(MARK):
                raise mixing(name.removeprefix(MARK))
    if part.reads_rows([part.reported, once]):
        raise mixing(
            "a metric that is not reduced over the batch, a reduction in JAX code, or a random factor."
        )
    (_, in_loss), shares = part.gradient_sources()
    for i in in_loss:
        if shares[i][0] and totals.calls[i].kind in ("max", "min"):
            raise mixing(f"the gradient of {totals.lines[i]}")
        for j in (j for j in shares[i][1] if shares[j][0]):
            raise mixing(f"the gradient that each example gets through the others, by {totals.lines[j]}")


def _loops_for(first: Collection[int], needs: dict[int, set[int]], totals: Totals) -> list[list[int]]:
    """The totals that each earlier loop finds, so that those in `first` are known."""
    loops, left = list[list[int]](), _closure(first, needs.__getitem__)
    while left:
        if len(loops) == _MOST_EARLIER_LOOPS:
            raise mixing(f"a long chain of totals that each need the last, up to {totals.lines[left[0]]}")
        loops.append([i for i in left if needs[i].isdisjoint(left)])
        left = [i for i in left if i not in loops[-1]]
    return loops


def accumulated(
    loss_of: Callable[..., Any], value_and_grad: Callable[..., Any], parts: int, mesh: Mesh | None
) -> Callable[..., Any]:
    """Takes `loss_of(weights, buffers, args, label, mode, totals) -> loss, (metrics, shares)`, and its gradient."""

    def whole(weights: Any, buffers: Any, args: Any, label: Any) -> Any:
        state, state_spec = trees.flatten((weights, buffers), trees.is_tensor)
        batch, batch_spec = trees.flatten((args, label), trees.is_tensor)
        size, found = _batch_size(batch, parts), list[Any]()
        totals = Totals(size, parts)
        is_pure, change_batch = _trace_whole(loss_of, (weights, buffers), (args, label), totals)
        stacks = {
            i: _stacked(array_of(x), parts, mesh) for i, x in enumerate(batch) if x.shape[:1] == (size,)
        }
        start = list(map(array_of, state))
        keys = jax.random.split(randomness.next_key(), parts) if randomness.can_draw() else None

        def one_part(arrays: list[jax.Array], rows: Any, given: dict[int, jax.Array]) -> Any:
            for reads in lines.listeners() if is_pure else ():  # Or the set-up would be blamed on this loop.
                reads.traces.append(jax_core.current_trace())
            with checks.collecting() as ledger, calls.torch_scope(key=rows[1]):
                held = [Input(Tensor.wrap(x)) for x in arrays]
                own = trees.unflatten(state_spec, [x.tensor for x in held])
                part = [Tensor.wrap(rows[0][i] if i in stacks else array_of(x)) for i, x in enumerate(batch)]
                (loss, (metrics, shares)), gradients = value_and_grad(
                    *own, *trees.unflatten(batch_spec, part), totals.on_part, jax.tree.map(Tensor.wrap, given)
                )
                reported, spec = trees.flatten((loss, metrics), trees.is_tensor)
                gradients, gradient_spec = trees.flatten(gradients, trees.is_tensor)
                found.append((spec, gradient_spec, [x.dtype for x in gradients]))
                written = {i: x.tensor for i, x in enumerate(held) if x.was_written()}
                return *jax.tree.map(array_of, (reported, gradients, written, shares)), ledger.take()

        first = jax.tree.map(
            lambda x: wide.keeping(functools.partial(meshes.call, _first), x), (stacks, keys)
        )
        with meshes.batch_of(size // parts, mesh and placement.batch_sharding(mesh, [size // parts])):
            operands = start, first, totals.blanks()
            closed, results = jax.make_jaxpr(one_part, return_shape=True)(*operands)
        reported, sums, written = _run(_Part(closed, operands, results), totals, start, (stacks, keys))
        with torch.no_grad():
            for i, array in written.items():
                state[i].copy_(Tensor.wrap(array))
        change_batch()
        spec, gradient_spec, kinds = found[0]
        gradients = [(Tensor.wrap(x) / parts).to(kind) for x, kind in zip(sums, kinds, strict=True)]
        return trees.unflatten(spec, map(Tensor.wrap, reported)), trees.unflatten(gradient_spec, gradients)

    return whole


def _trace_whole(
    loss_of: Callable[..., Any], state: Any, batch: Any, totals: Totals
) -> tuple[bool, Callable[[], None]]:
    """Whether the code leaves Python's state alone from now on. It may set things up once, as Hugging Face does.

    The function makes the code's changes to the batch, of which the parts have only copies.
    """

    def prepared(batch: Any) -> tuple[Any, Any]:
        given = *trees.map_leaves(torch.clone, state, trees.is_tensor), *batch, totals.on_whole, None
        return Compiled(loss_of).prepare(given, {}), given

    def run(call: Any, given: Any) -> None:
        with checks.collecting() as ledger:
            call.run(given, {})  # Nothing reads its loss, so XLA drops that.
            ledger.take()

    call, given = prepared(batch)
    if call.program.guard.effects.changes:
        run(*prepared(trees.map_leaves(torch.clone, batch, trees.is_tensor)))
        call, given = prepared(batch)
    own = set(map(id, trees.flatten(batch)[0]))
    changes = call.program.changes_arguments or any(id(call.inputs[i]) in own for i, _ in call.program.writes)
    return not call.program.guard.effects.changes, lambda: run(call, given) if changes else None


def _run(part: _Part, totals: Totals, start: list[Any], rows: Any) -> tuple[Any, Any, dict[int, Any]]:
    """The loss and the metrics, the sums of the parts' gradients, and the state that was written."""
    # A buffer that follows a total is written once. Any other is written by each part, as by a call of the model.
    once = {i: x for i, x in part.written.items() if part.totals_behind(x) and not part.reads_rows(x)}
    carried = {i: x for i, x in part.written.items() if i not in once}
    needs = {i: part.totals_behind(x) for i, x in part.shares.items()}
    in_loop = part.totals_behind([part.gradients, carried, part.outcome])
    live = _closure(in_loop | part.totals_behind([part.reported, once]), needs.__getitem__)
    _refuse_inexact(part, totals, live, once)
    known: dict[int, jax.Array] = {}

    def loop(wanted: list[int], carries: Collection[int], sums: Any, run: Callable[..., Any]) -> Any:
        def add(carry: Any, rows: Any) -> Any:
            gradients, written, shares, outcome = run([carry[1].get(i, x) for i, x in enumerate(start)], rows)
            sums = [wide.keeping(_plus, *pair) for pair in zip(carry[0], gradients, strict=True)]
            written = {i: meshes.split_like(start[i], written[i]) for i in carries}
            return (sums, written), ({i: shares[i] for i in wanted}, outcome)

        (sums, written), (shares, outcome) = jax.lax.scan(add, (sums, {i: start[i] for i in carries}), rows)
        for i, stack in shares.items():
            combine = functools.partial(meshes.call, functools.partial(_combined, totals.calls[i].kind))
            known[i] = meshes.split_like(totals.blank(i), wide.keeping(combine, stack))
        checks.report(outcome and outcome.of_rows())
        return sums, written

    def state_behind(wanted: Any) -> list[int]:
        read = part.behind(wanted)[0]
        return [i for i in carried if part.state[i] in read]

    def with_blanks() -> dict[int, jax.Array]:
        return {i: known[i] if i in known else totals.blank(i) for i in part.totals}

    for wanted in _loops_for(in_loop.union(*(needs[i] for i in live)), needs, totals):
        shares = {i: part.shares[i] for i in wanted}
        carries = _closure(state_behind(shares), lambda i: state_behind(carried[i]))
        if unknown := part.totals_behind([carried[i] for i in carries]) - known.keys():
            raise mixing(f"a buffer that both feeds and follows {totals.lines[min(unknown)]}")
        results: Any = [], {i: carried[i] for i in carries}, shares, None
        loop(wanted, carries, [], functools.partial(part.some, results, totals=dict(known)))
    sums, written = loop(
        [i for i in live if i not in known],
        carried,
        part.zeros(part.gradients),
        lambda state, rows: part.all(state, rows, with_blanks())[1:],
    )
    reported, last = part.some((part.reported, once), start, None, known)
    return reported, sums, written | last


def _combined(kind: str, shares: jax.Array) -> jax.Array:
    if kind in ("max", "min"):
        return getattr(jnp, kind)(shares, axis=0)
    is_half = jnp.issubdtype(shares.dtype, jnp.floating) and shares.dtype.itemsize < 4
    return getattr(jnp, kind)(shares, axis=0, dtype=jnp.float32 if is_half else None).astype(shares.dtype)


def _as_array(x: Any) -> jax.Array:
    """A graph keeps a literal as it is."""
    return x if isinstance(x, jax.Array) else wide.keeping(jnp.asarray, x)


def _first(stack: jax.Array) -> jax.Array:
    return stack[0]


def _stacked(array: jax.Array, parts: int, mesh: Mesh | None) -> jax.Array:
    """Each part is split over the devices as a batch of its size is."""
    shape = array.shape[0] // parts, *array.shape[1:]

    def stack(array: jax.Array) -> jax.Array:
        stacked = meshes.call(lambda x: x.reshape(parts, *shape), array)
        if mesh is None:
            return stacked
        sharding = placement.batch_sharding(mesh, shape)
        return meshes.constrain(stacked, sharding.update(spec=jax.P(None, *sharding.spec)))

    return wide.keeping(stack, array)


def _zeros(aval: Any) -> jax.Array:
    """Half types are summed in float32."""
    split = {"out_sharding": aval.sharding} if aval.sharding.mesh.explicit_axes else {}
    return jnp.zeros(aval.shape, jnp.promote_types(aval.dtype, jnp.float32), **split)


def _plus(total: jax.Array, x: jax.Array) -> jax.Array:
    return total + x.astype(total.dtype)
