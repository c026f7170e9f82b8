"""Traces one kind of call of a Flax model."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax
import torch

from flaxbridge.base import errors, trees, wide
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.state.snapshots import Snapshot, identical
from flaxbridge.nn import flax_arguments
from flaxbridge.nn.flax_models import FlaxModel, Settings
from flaxbridge.program.graph import Graph
from flaxbridge.program.guards import Guard
from flaxbridge.program.program import Program
from flaxbridge.program.trace import stage


def trace(
    model: FlaxModel, inputs: list[Any], spec: trees.Spec, settings: Settings, device: torch.device | None
) -> Program:
    """`inputs` are the model's variables and then the leaves of `spec`, which is of `((args, kwargs), objects)`.

    The program gives the result, and a tree like that one if the call changes it.
    """
    try:
        return _trace(model, inputs, spec, settings, device)
    except TypeError:
        if settings.autocast is None:
            raise
    # JAX has no rule for mixed dtypes in a loop's carry, in the branches of a `cond` or in `lax`'s operators.
    return _trace(
        model, inputs, spec, settings._replace(autocast=settings.autocast._replace(restores=True)), device
    )


def _trace(
    model: FlaxModel, inputs: list[Any], spec: trees.Spec, settings: Settings, device: torch.device | None
) -> Program:
    count, found = len(model.slots), []

    def flat(key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        marked, parts = trees.unflatten(spec, operands[count:])
        objects = flax_arguments.merge(parts)
        arguments = flax_arguments.with_objects(objects, marked)
        result, after = model.call(operands[:count], key, settings, *arguments)
        now = flax_arguments.without(objects, arguments), flax_arguments.split(objects)
        leaves, now_spec = trees.flatten(now, trees.is_array)
        same = now_spec == spec and identical(leaves, operands[count:])
        leaves, result_spec = trees.flatten(flax_arguments.without(objects, result), trees.is_array)
        changed, changed_spec = trees.flatten(None if same else now, trees.is_array)
        place = {id(x): i for i, x in enumerate(operands) if i >= count}
        results = leaves + [x for x in changed if id(x) not in place]
        numbers = itertools.count(len(inputs))
        sources = [next(numbers) for _ in leaves] + [
            place[id(x)] if id(x) in place else next(numbers) for x in changed
        ]
        written = [i for i in range(count) if after[i] is not operands[i]]
        for i in written:
            if after[i].shape != operands[i].shape:
                raise errors.StateError(
                    f"The call changes {'.'.join(model.slots[i].path)} from shape {operands[i].shape} "
                    f"to {after[i].shape}. Initialise the module with a sample of this call's shape."
                )
        found.append((trees.Node(tuple, None, (result_spec, changed_spec)), sources, written, len(results)))
        return [*results, *(jax.lax.stop_gradient(after[i]) for i in written)]

    staged = stage(functools.partial(_in_flax_widths, flat, count), inputs, model.name, device)
    result_spec, sources, written, results = found[0]
    # The jaxpr's first input is the key.
    reach = Graph(staged.jaxpr, keeps_derivatives=True).dependencies()
    function = JaxFunction(staged.fn, {}, dependencies=[frozenset(i - 1 for i in found) for found in reach])
    writes = [(i, results + n) for n, i in enumerate(written)]
    guard = Guard()
    guard.objects = Snapshot((), model.attributes())
    return Program(staged, function, result_spec, sources, writes, guard, in_place="none")


def _in_flax_widths(fn: Any, count: int, key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """A model whose `count` variables include float64 runs with x64 on. Any other sees what plain Flax would."""
    call = wide.call if any(map(wide.is_double, operands[:count])) else calls.call_narrowed
    return call(functools.partial(fn, key), *operands)
