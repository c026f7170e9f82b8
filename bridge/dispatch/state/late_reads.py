"""What a gradient hook or a custom `backward` reads of Python's state.

That code is traced along with the forward pass. Torch runs it later, when the state may be another.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_modes, torch_modules, torch_tensor
from flaxbridge.dispatch.state import lines, places
from flaxbridge.dispatch.state.places import ABSENT, Place, same
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, is_traced

_READER = "a gradient hook or a custom backward"


class Read(NamedTuple):
    label: str
    place: Place | None
    """None stands for a tensor that is an input of the program, and `key` is then its position."""
    key: Any
    origin: tuple[int, int] = (0, 0)
    """The id of the object that has the place, and which of its places it is."""
    value: Any = None
    version: Any = None
    is_settled: bool = False
    is_buffer: bool = False
    only_its_form: bool = False
    """It is a traced tensor whose values the code has not used."""

    def now(self, inputs: Sequence[Any] = ()) -> Read:
        place = self.place
        x = inputs[self.key] if place is None else place.kind.read(place.owner).get(self.key, ABSENT)
        return self._replace(value=x, version=_version(x))

    def holds(self) -> bool:
        x = self.value if self.place is None else self.now().value
        if self.only_its_form and isinstance(x, Tensor) and isinstance(self.value, Tensor):
            return x._layout[::3] == self.value._layout[::3]
        return same(x, self.value) and _version(x) == self.version


def _version(x: Any) -> Any:
    if not issubclass(type(x), torch.Tensor):
        return None
    return x._view.storage.version if isinstance(x, Tensor) else torch_tensor.version(x)


def _keys_read(place: Place, reads: Reads) -> set[Any]:
    """Of a container that is read by computed keys, only those that it has now."""
    keys, edges = set(place.counted(contents := place.kind.read(place.owner))), reads.edges[id(place.owner)]
    if "_modules" in keys or any(key in torch_modules.STRUCTURE for _, key in edges.values()):
        keys = contents.keys() & reads.names
    elif place.kind is places.ITEMS and reads.only_uses(place, "item"):
        keys = set(reads.names)
    return {x for x in keys - torch_modules.NOT_ATTRIBUTES if not str(x).startswith("__")}


class _Reads(Reads):
    def __init__(self) -> None:
        super().__init__(handles_effects=False)
        self.read_before: dict[Any, bool] = {}
        """By the views of the traced tensors in reach, whose marks are cleared meanwhile."""

    def _explore(self, x: Any, place: Place | None, key: Any, label: str) -> None:
        if issubclass(type(x), Tensor):
            self.read_before.setdefault(x._view, x._view.was_read)
            x._view.was_read = False
        super()._explore(x, place, key, label)


@contextlib.contextmanager
def watching(*roots: Any) -> Iterator[None]:
    """A block that traces the backward code to which the `roots` lead."""
    reads = _Reads()
    try:
        for root in roots:
            reads.visit(root)
        with lines.reported_to(reads):
            yield
        if context.scope is not None:
            context.scope.late_reads += _found_by(reads)
    finally:
        for view, was_read in reads.read_before.items():
            view.was_read |= was_read


def _found_by(reads: Reads) -> Iterator[Read]:
    traced = {key for key, x in reads.seen.items() if issubclass(type(x), Tensor) and is_traced(x)}
    for holder, group in reads.places.items():
        is_buffer = any(key == torch_modules.SLOT_NAMES[1] for _, key in reads.edges[holder].values())
        for i, place in enumerate(group):
            for key in () if place.kind is places.LIBRARY else _keys_read(place, reads):
                read = Read(place.name(key), place, key, (holder, i), is_buffer=is_buffer).now()
                is_unused = id(read.value) in traced and not read.value._view.was_read
                yield read._replace(only_its_form=is_unused)


def check(found: Sequence[Read]) -> None:
    """To be called when the code that was traced around the backward code has ended."""
    for read in (x for x in found if not (x.is_settled or x.holds())):
        error = errors.StateError(
            f"The traced code changes {read.label} after it has set up {_READER} that reads it. The backward code "
            "is traced at once. Give it the value as a default argument, or on `ctx`."
        )
        raise eager.would_run(error, f"changes {read.label}, which {_READER} reads,")


def settle(found: list[Read]) -> None:
    """After a `check`, a module has got its own tensors back. That is no change by the traced code."""
    found[:] = [x._replace(is_settled=x.is_settled or not x.holds()) for x in found]


def of_the_caller(found: Sequence[Read], call: Reads, inputs: Sequence[Any]) -> list[Read]:
    """Those that the caller can change before the backward pass. `inputs` are the program's traced tensors."""
    positions, kept = {id(x): i for i, x in enumerate(inputs)}, dict[Any, Read]()
    for read in (
        x for x in found if issubclass(type(x.value), (torch.Tensor, *places.ATOMS)) and not x.only_its_form
    ):
        if (group := call.places.get(read.origin[0], ()))[read.origin[1] :]:
            kept[read.origin, read.key] = read._replace(place=group[read.origin[1]], value=None)
        elif id(read.value) in positions:
            kept[None, id(read.value)] = read._replace(place=None, key=positions[id(read.value)], value=None)
    return list(kept.values())


def likely_to_change(found: Sequence[Read]) -> str | None:
    """A reason to run as Python. Constants in capitals, tuples, a library's globals and arguments are not."""
    for read in found:
        owner, is_constant = read.place and read.place.owner, re.split("[ .]", read.label)[-1].isupper()
        if read.is_buffer or not (
            is_constant or isinstance(owner, tuple | None) or lines.is_installed(owner)
        ):
            return f"has {_READER} that reads {read.label}, which may change before the backward pass,"
    return None


def watch_until_backward(found: Sequence[Read], inputs: Sequence[Any], results: Any) -> None:
    with torch_modes.no_torch_functions():
        hook = functools.partial(_check_in_backward, [x.now(inputs) for x in found])
        for node in {x.grad_fn for x in trees.flatten(results, trees.is_tensor)[0]} - {None}:
            node.register_prehook(hook)


def _check_in_backward(found: Sequence[Read], _: Sequence[torch.Tensor | None]) -> None:
    for read in (x for x in found if not x.holds()):
        raise errors.StateError(
            f"Since a compiled call, {read.label} has changed, which {_READER} reads. The program has the value "
            "that it had in the forward pass. Change it before the call, or leave that code uncompiled."
        )
