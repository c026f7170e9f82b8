"""Traces one kind of call of a Flax model."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import jax
import torch

from flaxbridge.base import errors, trees, wide
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.nn.flax_models import FlaxModel, Settings
from flaxbridge.program.graph import Graph
from flaxbridge.program.guards import Guard
from flaxbridge.program.program import Program
from flaxbridge.program.snapshots import Snapshot
from flaxbridge.program.trace import stage


def trace(
    model: FlaxModel, inputs: list[Any], spec: trees.Spec, settings: Settings, device: torch.device | None
) -> Program:
    """`inputs` are the model's variables and then the leaves of `spec`, which is of `(args, kwargs)`."""
    try:
        return _trace(model, inputs, spec, settings, device)
    except TypeError as error:
        if settings.autocast is None:
            raise
        reason = str(error).partition("\n")[0]
    program = _trace(model, inputs, spec, settings._replace(autocast=None), device)
    warnings.warn(
        f"{model.name} runs without autocast, since its code can't take {settings.autocast} from its layers: "
        f"{reason} Give those layers a dtype= of their own.",
        stacklevel=1,
    )
    return program


def _trace(
    model: FlaxModel, inputs: list[Any], spec: trees.Spec, settings: Settings, device: torch.device | None
) -> Program:
    count, found = len(model.slots), []

    def flat(key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        args, kwargs = trees.unflatten(spec, operands[count:])
        result, after = model.call(operands[:count], key, settings, args, kwargs)
        results, result_spec = trees.flatten(result, trees.is_array)
        written = [i for i in range(count) if after[i] is not operands[i]]
        for i in written:
            if after[i].shape != operands[i].shape:
                raise errors.StateError(
                    f"The call changes {'.'.join(model.slots[i].path)} from shape {operands[i].shape} "
                    f"to {after[i].shape}. Initialise the module with a sample of this call's shape."
                )
        found.append((result_spec, written, len(results)))
        return [*results, *(jax.lax.stop_gradient(after[i]) for i in written)]

    staged = stage(functools.partial(_in_flax_widths, flat, count), inputs, model.name, device)
    result_spec, written, results = found[0]
    # The jaxpr's first input is the key.
    reach = Graph(staged.jaxpr, keeps_derivatives=True).dependencies()
    function = JaxFunction(staged.fn, {}, dependencies=[frozenset(i - 1 for i in found) for found in reach])
    sources, writes = (
        list(range(len(inputs), len(inputs) + results)),
        [(i, results + n) for n, i in enumerate(written)],
    )
    guard = Guard()
    guard.objects = Snapshot((), model.attributes())
    return Program(staged, function, result_spec, sources, writes, guard, in_place="none")


def _in_flax_widths(fn: Any, count: int, key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """A model whose `count` variables include float64 runs with x64 on. Any other sees what plain Flax would."""
    call = wide.call if any(map(wide.is_double, operands[:count])) else calls.call_narrowed
    return call(functools.partial(fn, key), *operands)
