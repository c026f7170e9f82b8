"""`x[mask]` for a mask that is not known while tracing: all the rows, and the mask, until its size is needed.

A row that is not selected holds a copy of one that is, without its gradient. So whatever is computed row by row
gives no NaN and fails no check that torch's would not.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_compiler, torch_tensor
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.special.checks import require
from flaxbridge.tensor import checks, values
from flaxbridge.tensor.layout import MARKER
from flaxbridge.tensor.tensor import Tensor, array_of, bridged, value_of

# The type of the error for two operands with other numbers of rows, and its message, which takes both numbers.
Mismatch = tuple[type[Exception], str]


class Rows:
    """Which rows are selected. Those of equal `origin` are known to have the same mask."""

    def __init__(self, mask: torch.Tensor, origin: Hashable = None) -> None:
        self.mask, self.origin = mask, origin or object()
        self.count, self.line = mask.sum(), errors.users_line()
        self.size: int | None = None
        """The count, once Python has asked for it."""

    @classmethod
    def of(cls, mask: torch.Tensor) -> Rows:
        view = bridged(mask)._view
        return cls(mask.reshape(-1) != 0, (view, view.storage.version))

    def places(self, size: int) -> torch.Tensor:
        return torch.nonzero_static(self.mask, size=size, fill_value=0)[:, 0]

    def where(self, axis: int, data: torch.Tensor, other: Any) -> torch.Tensor:
        """`data` in the selected rows, and `other` in the rest."""
        other = other if isinstance(other, torch.Tensor) else data.new_full((), other)
        return torch.where(self.mask.view(-1, *[1] * (data.ndim - axis - 1)), data, other)

    def filled(self, axis: int, data: torch.Tensor) -> torch.Tensor:
        first = self.mask.byte().argmax(0, keepdim=True)
        return self.where(axis, data, take(data.detach(), axis, first)).contiguous()


class Part(NamedTuple):
    """Data whose `axis` runs over `rows`."""

    data: torch.Tensor
    axis: int
    rows: Rows

    def packed(self, size: int) -> torch.Tensor:
        """`size` rows, the selected ones first."""
        return take(self.data, self.axis, self.rows.places(size))

    def moved_to(self, rows: Rows) -> torch.Tensor:
        """The data with its n-th selected row at the n-th place that `rows` selects. A single row goes to all."""
        if rows.origin == self.rows.origin:
            return self.data
        places = self.rows.places(len(self.rows.mask))
        ranks = ((rows.mask.cumsum(0) * rows.mask).minimum(self.rows.count) - 1).clamp(min=0)
        moved = take(self.data, self.axis, take(places, 0, ranks))
        return rows.where(self.axis, moved, moved.detach())


def take(data: torch.Tensor, axis: int, positions: torch.Tensor) -> torch.Tensor:
    """For positions that are in range. A check of them would cost the user's `jax.jit` a callback."""
    with checks.collecting() as ledger:
        taken = data.index_select(axis, positions)
        ledger.take()
    return taken


@dataclasses.dataclass
class _State:
    part: Part
    base: Selection | None = None
    views: list[tuple[Callable[[], Any], list[Selection]]] = dataclasses.field(default_factory=list)
    """Each call that took views of it, with those views."""


class Selection(Tensor):
    """Stands for a tensor whose size is not known. At any use that has no rule, it becomes that tensor."""

    _state: _State

    @classmethod
    @torch_compiler.hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from flaxbridge.dispatch.special import selection_rules

        kwargs = kwargs or {}
        if (result := selection_rules.run(func, args, kwargs)) is not NotImplemented:
            return result
        if not materialize((args, kwargs)):
            raise errors.traced_value()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # C++ code got it with torch functions switched off. It is too late to give it a size and a history.
        raise errors.traced_value()

    def __getattr__(self, name: str) -> Any:
        if name not in ("_view", "_layout"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        materialize(self)
        return vars(self)[name]


def lazy(part: Part) -> Selection:
    # With this policy, even C++ code can't read the sizes.
    selection = torch_tensor.make_wrapper(
        Selection, (0,), dtype=part.data.dtype, device=MARKER, dispatch_sizes_strides_policy="sizes"
    )
    selection._state = _State(part)
    return selection


def part_of(selection: Selection) -> Part:
    return selection._state.part


def among(tree: Any) -> list[Selection]:
    return [x for x in trees.flatten(tree, trees.is_tensor)[0] if isinstance(x, Selection)]


def materialize(tree: Any) -> bool:
    """Turns the selections in `tree` into tensors, for which Python reads their sizes. False if it has none."""
    found = among(tree)
    for selection in found:
        if not isinstance(selection, Selection):
            continue
        while selection._state.base is not None:
            selection = selection._state.base
        data, _, rows = part = part_of(selection)
        try:
            rows.size = int(values.concrete(value_of(rows.count))) if rows.size is None else rows.size
        except errors.TracedValueError as error:
            error.add_note(f"It is the number of places that a mask selects{rows.line}")
            raise
        with torch.inference_mode(False), torch.enable_grad():
            _become(selection, part.packed(rows.size), bridged(data)._view.was_read)
    return bool(found)


def _become(selection: Selection, tensor: Any, was_read: bool) -> None:
    state = vars(selection).pop("_state")
    vars(tensor).update(vars(selection))
    tensor._view.was_read = was_read
    torch_tensor.become(selection, tensor)
    for take, views in state.views:
        for view, real in zip(views, trees.flatten(take(), trees.is_tensor)[0], strict=True):
            _become(view, real, was_read)


def results_of(func: Any, args: Args, kwargs: Kwargs, result: Any, axis: int, rows: Rows | None) -> Any:
    """What a call gave for the data of its selections, as selections. With no `rows`, its size is known."""
    if rows is None:
        return result
    source = args[0]
    data: Any = part_of(source).data if isinstance(source, Selection) else None
    if result is data:
        return source
    result = trees.map_leaves(lambda x: lazy(Part(x, axis, rows)), result, trees.is_tensor)
    views = among(result)
    if data is not None and bridged(part_of(views[0]).data)._view.storage is data._view.storage:
        again = torch.enable_grad()(func) if torch.is_grad_enabled() else torch.no_grad()(func)
        source._state.views.append((functools.partial(again, *args, **kwargs), views))
        for view in views:
            view._state.base = source
    return result


def require_as_many(given: Rows, wanted: Rows, mismatch: Mismatch, *, broadcasts: bool) -> None:
    if given.origin != wanted.origin:
        fits = (given.count == wanted.count) | ((given.count == 1) & broadcasts)
        require(fits, mismatch[1], mismatch[0], (wanted.count, given.count))


def _either(first: Rows, second: Rows) -> Rows:
    """The rows of a result for which one operand, if it has a single row, is broadcast to the other."""
    if first.origin == second.origin:
        return first
    length = max(len(first.mask), len(second.mask))
    masks = [F.pad(rows.mask, (0, length - len(rows.mask))) for rows in (second, first)]
    return Rows(torch.where(first.count == 1, masks[0], masks[1]))


def align(
    operands: Sequence[tuple[torch.Tensor, int]], mismatch: Mismatch, *, broadcasts: bool, in_place: bool
) -> tuple[dict[int, torch.Tensor], Rows | None]:
    """By their ids, the data of operands with their rows, along these axes, at the same places; and those rows.

    If an ordinary tensor among them tells how many there are, the data has just those, and the rows are None.
    """
    parts = [
        part_of(x)
        if isinstance(x, Selection)
        else Part(x, axis, Rows(x.new_ones(x.shape[axis], dtype=torch.bool), x.shape[axis] + 1))
        for x, axis in operands
    ]
    known = [part.rows for part, (x, _) in zip(parts, operands, strict=True) if not isinstance(x, Selection)]
    if in_place:
        rows = parts[0].rows
    elif known:
        rows = known[0]
    elif broadcasts:
        rows = functools.reduce(_either, {part.rows.origin: part.rows for part in parts}.values())
    else:
        rows = max(parts, key=lambda part: part.data.numel()).rows
    for part in parts:
        require_as_many(part.rows, rows, mismatch, broadcasts=broadcasts)
    moved = {id(x): part.moved_to(rows) for part, (x, _) in zip(parts, operands, strict=True)}
    return moved, None if rows in known else rows


def call(func: Any, args: Args, kwargs: Kwargs, data: dict[int, torch.Tensor], rows: Rows | None) -> Any:
    """Calls `func` on the aligned `data`. If no row is selected, all hold junk, which must have no effect."""
    if rows is None:
        args, kwargs = trees.map_leaves(lambda x: data.get(id(x), x), (args, kwargs), trees.is_tensor)
        return func(*args, **kwargs)
    some = rows.count > 0

    def operand(x: torch.Tensor) -> torch.Tensor:
        if id(x) in data:
            return data[id(x)]
        learns = torch.is_grad_enabled() and (x.requires_grad or values.carries_gradient(value_of(x)))
        return torch.where(some, x, x.detach()) if learns else x

    args, kwargs = trees.map_leaves(operand, (args, kwargs), trees.is_tensor)
    with checks.collecting(is_ours=getattr(checks.current(), "is_ours", False)) as ledger:
        result, outcome = func(*args, **kwargs), ledger.take()
    checks.report(outcome and dataclasses.replace(outcome, code=outcome.code * array_of(some)))
    return result
