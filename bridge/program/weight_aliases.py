"""A module's tensor that its code reaches in another way: through a list, a closure, or a view that it has kept."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

import torch

from flaxbridge.base import errors
from flaxbridge.base.compat import torch_modes, torch_tensor
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, bridged, from_view, layout_of


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors with one storage."""
    return tensor._view.storage if isinstance(tensor, Tensor) else torch_tensor.storage_key(tensor)


def _by_memory(own: Mapping[str, torch.Tensor], names: Iterable[str]) -> dict[Hashable, list[str]]:
    found = collections.defaultdict(list)
    for name in names:
        found[_memory_of(own[name])].append(name)
    return found


def _span(tensor: torch.Tensor) -> range:
    """Its bytes in its storage."""
    with torch_modes.no_torch_functions():
        layout = layout_of(tensor)
    return range(layout.offset * layout.dtype.itemsize, layout.end() * layout.dtype.itemsize)


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _view_like(alias: torch.Tensor, name: str, own: torch.Tensor, stand_in: Tensor) -> Tensor:
    part, whole = layout_of(alias), layout_of(own)
    fits = whole._replace(offset=0) == stand_in._layout and whole.dtype == part.dtype
    if not (fits and whole.offset <= part.offset and part.end() <= whole.end()):
        raise errors.StateError(
            f"The traced code reads a tensor of shape {part.shape} that shares memory with {name}, and would keep "
            f"its old values. Take that view inside the call."
        )
    view = stand_in._view.as_strided(layout := part._replace(offset=part.offset - whole.offset))
    return from_view(view if alias.requires_grad or not own.requires_grad else view.detached(), layout)


@contextlib.contextmanager
def followed(own: Mapping[str, torch.Tensor], given: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """A block in which traced code gets the `given` tensors wherever it finds the module's `own` of those names."""
    if (scope := context.scope) is None:
        yield
        return
    names = _by_memory(own, given)
    kept = {name for name, x in given.items() if _memory_of(x) in names}

    def find(tensor: torch.Tensor) -> Tensor | None:
        near = [name for name in names.get(_memory_of(tensor), ()) if name not in kept]
        for name in (x for x in near if own[x] is tensor):
            return bridged(given[name])
        for name in (x for x in near if _overlap(_span(own[x]), _span(tensor))):
            with torch_modes.no_torch_functions():
                return _view_like(tensor, name, own[name], bridged(given[name]))
        return outer and outer(tensor)

    outer, scope.stand_in_for = scope.stand_in_for, find
    try:
        yield
    finally:
        scope.stand_in_for = outer


def refuse_shared(own: Mapping[str, torch.Tensor], changing: Collection[str]) -> None:
    """Each of the module's tensors has an array to itself, so none sees that another is written or trained."""
    for names in _by_memory(own, own if changing else ()).values():
        if len(names) > 1:
            _refuse_overlaps({name: own[name] for name in names}, changing)


def _refuse_overlaps(own: Mapping[str, torch.Tensor], changing: Collection[str]) -> None:
    """Of tensors with one storage."""
    with torch_modes.no_torch_functions():
        # Those with gaps may lie between each other's elements.
        spans = {name: _span(x) for name, x in own.items() if layout_of(x).memory_order() is not None}
    other, before = "", range(0)
    for name, span in sorted(spans.items(), key=lambda x: x[1].start):
        if _overlap(before, span) and own[other] is not own[name] and (name in changing or other in changing):
            raise errors.StateError(
                f"{other} shares its memory with {name}, and JAX would change only one of them. To tie weights, "
                "use one tensor in both places, and take any view of it inside forward. Otherwise clone() one."
            )
        if span.stop > before.stop:
            other, before = name, span
