"""Results that are views of an input or of another result. Each call takes them anew, so they share its memory."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from flaxbridge.tensor import host, values
from flaxbridge.tensor.layout import Layout
from flaxbridge.tensor.storage import Detach, Step, View
from flaxbridge.tensor.tensor import Tensor, to_host, value_of


@dataclasses.dataclass(eq=False)
class Alias:
    base: int
    """The id that it had in the trace."""
    steps: list[Callable[[Any], Any]]

    def of(self, tensor: Any) -> Any:
        for step in self.steps:
            tensor = step(tensor)
        return tensor


def find(result: Any, bases: Mapping[View, torch.Tensor]) -> Alias | None:
    """How to get from the farthest of the `bases` to `result`, unless it has a gradient of its own."""
    view, found, detached = getattr(result, "_view", None), None, False
    steps: list[Any] = []
    while view is not None and view.parent is not None:
        if isinstance(view.step, Detach) and view.step.carrier is None:
            steps, detached = [torch.detach, *steps], True
        elif (step := getattr(view.step, "in_torch", None)) is not None:
            steps = [step, *steps]
        else:
            break
        base = bases.get(view := view.parent)
        if base is not None and result.requires_grad == (base.requires_grad and not detached):
            found = Alias(id(base), steps)
    return found


def hidden_bases(results: Sequence[Any], inputs: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors that are not returned, but of which several results are views that may overlap."""
    groups: dict[int, list[Any]] = {}
    for x in {id(x): x for x in results if isinstance(x, Tensor) and x._base is not None}.values():
        groups.setdefault(id(x._base), []).append(x)
    known, found = set(map(id, (*results, *inputs))), list[torch.Tensor]()
    for key, group in groups.items():
        derived = among(group, ())
        roots = [x._layout for x in group if id(x) not in derived]
        overlap = any(itertools.starmap(Layout.overlaps, itertools.combinations(roots, 2)))
        if key not in known and overlap and isinstance(group[0]._base, Tensor):
            found.append(group[0]._base)
    return found


def has_unrepeatable(results: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Whether a result overlaps another, or an input, by way of a view that only strides describe."""
    tensors = {id(x): x for x in (*results, *inputs) if isinstance(x, Tensor)}.values()
    return any(
        x is not y and x._view.storage is y._view.storage and x._layout.overlaps(y._layout)
        for x in results
        if isinstance(x, Tensor) and _is_strided(x._view)
        for y in tensors
    )


def _is_strided(view: View) -> bool:
    while view.parent is not None:
        if isinstance(view.step, Step) and view.step.in_torch is None:
            return True
        view = view.parent
    return False


def among(results: Sequence[Any], inputs: Sequence[Any]) -> dict[int, Alias]:
    """By the result's id."""
    bases = {x._view: x for x in (*results, *inputs) if isinstance(x, Tensor)}
    given = set(map(id, inputs))
    found = {id(x): alias for x in results if id(x) not in given and (alias := find(x, bases))}
    return {key: alias for key, alias in found.items() if alias.base not in found}


def as_laid_out(result: Any) -> tuple[torch.Tensor, Alias] | None:
    """A program's results are contiguous. This gives one of which `result` is a view with its own strides."""
    if not isinstance(result, Tensor) or result.is_contiguous():
        return None
    shape, strides = result._layout[:2]
    repeated = [size > 1 and not step for size, step in zip(shape, strides, strict=True)]
    distinct = result._layout._replace(
        shape=tuple(1 if x else n for x, n in zip(repeated, shape, strict=True))
    )
    if (order := distinct.memory_order()) is None or (any(repeated) and result.requires_grad):
        return None
    base = result[tuple(slice(1 if x else None) for x in repeated)].permute(order)
    back = sorted(range(len(order)), key=order.__getitem__)
    steps: list[Any] = [lambda x: x.permute(back), *[lambda x: x.expand(shape)] * any(repeated)]
    # A view that was made under `no_grad` could not take part in a later write that has a gradient.
    return base, Alias(id(base), steps + [torch.detach] * (not result.requires_grad))


def on_the_host(result: Any) -> tuple[torch.Tensor, Alias] | None:
    """Like `as_laid_out`, for a result that torch has on the CPU. A constant needs no wait for the GPU."""
    if not (isinstance(result, Tensor) and host.holds(result)):
        return None
    base = result.clone()
    if isinstance(value_of(result), values.Tracer):
        return base, Alias(id(base), [torch.Tensor.cpu])
    constant = to_host(result)
    return base, Alias(id(base), [lambda _: constant.clone()])


def rebased(views: dict[int, Alias], result: Any, alias: Alias) -> dict[int, Alias]:
    """The `views`, once `result` has become one itself."""
    its = {key: Alias(alias.base, alias.steps + x.steps) for key, x in views.items() if x.base == id(result)}
    return views | its | {id(result): alias}


def taken(leaves: list[Any], aliases: Mapping[int, Alias]) -> list[Any]:
    """The leaves, with the base at each of these positions replaced by its view."""
    views = {alias: alias.of(leaves[i]) for i, alias in aliases.items()}
    return [views[aliases[i]] if i in aliases else x for i, x in enumerate(leaves)]
