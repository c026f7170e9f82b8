"""Finds what traced code did to its tensors, or to grad mode, that a program's values can't carry to the caller."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.dispatch import devices
from flaxbridge.dispatch.state import lines
from flaxbridge.dispatch.state.effects import hides_tensors
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.dispatch.state.snapshots import identical, tensor_attributes
from flaxbridge.program.graph import Graph, equations
from flaxbridge.tensor.context import Scope
from flaxbridge.tensor.tensor import Tensor


def refuse(what: str) -> NoReturn:
    """A call that can run as Python does so."""
    error = errors.StateError(
        f"The compiled code {what.removesuffix('.')}\nA program takes and gives only values, on one device. "
        "Do that outside the call."
    )
    raise eager.would_run(error, what)


def of_arguments(arguments: Sequence[Any], names: Collection[str]) -> Iterator[str]:
    """A parameter's attributes are guarded, but the traced tensor for any other argument has none."""
    for x in arguments:
        if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter):
            yield from (
                f"reads the attribute {name!r} of a tensor" for name in tensor_attributes(x) if name in names
            )


def of_identities(arguments: Sequence[Any], reads: Reads) -> Iterator[str]:
    """Any older tensor counts, since a later call may be given that very one."""
    tensors, numbers = reads.identities.found(reads, reads.uses)
    if tensors or reads.identities.of_an_argument or not numbers.isdisjoint(map(id, arguments)):
        yield "recognises a tensor by `is`, by id() or as a key"


def of_tensors(
    scope: Scope, inputs: Sequence[Any], traced: Sequence[Any], results: Sequence[Any]
) -> Iterator[str]:
    for given, x in zip(inputs, traced, strict=True):
        if isinstance(x, Tensor):
            before, now = (
                tensor_attributes(given) if isinstance(given, torch.nn.Parameter) else {},
                tensor_attributes(x),
            )
            if now.keys() != before.keys() or not identical(map(now.get, before), before.values()):
                yield "sets an attribute of an argument or a weight"
            if x.is_leaf and x.requires_grad != given.requires_grad and id(x) not in scope.tracked_from_start:
                yield "changes requires_grad of an argument or a weight"
    known = set(map(id, traced))
    for x in results:
        if isinstance(x, Tensor) and id(x) not in known and x._view.serial > scope.first_serial:
            if x.is_leaf and x.requires_grad:
                yield "gives out a new leaf that requires grad"
            if tensor_attributes(x):
                yield "sets an attribute of a result"


def made_anew(result: trees.Spec, older: Collection[int]) -> trees.Spec:
    """The spec, from which each call builds the user's new objects again, since the caller may change them."""
    if isinstance(result, trees.Static) and id(x := result.value) not in older:
        if isinstance(x, np.ndarray | set | bytearray | types.GeneratorType) or hides_tensors(x):
            refuse(f"returns a new {type(x).__name__}")
        if isinstance(result.key, trees.Node) and not lines.is_installed(type(x)):
            result = result.key
    if not isinstance(result, trees.Node):
        return result
    return dataclasses.replace(result, children=tuple(made_anew(x, older) for x in result.children))


def moves(scope: Scope, closed: Any, count: int) -> Iterator[str]:
    """Those that take one of the first `count` results off the device. A tensor may leave to be read, or come back."""
    if not scope.moves:
        return
    graph, away = Graph(closed, opens_wide=True), dict[int, str]()
    for step in graph.steps:
        bodies = (x for x in step.equation.params.values() if hasattr(x, "eqns"))
        names = [
            x.params.get("name") for x in (step.equation, *(x for body in bodies for x in equations(body)))
        ]
        move = next((x for x in (*names, *map(away.get, step.inputs)) if x in scope.moves), None)
        if move is not None and names[0] != devices.BACK:
            away |= dict.fromkeys(step.outputs, move)
    yield from (away[i] for i in graph.outputs[:count] if i in away)
