"""Indexing for which torch would read a traced value: a 0-d index as a number, or a mask for its count."""

from __future__ import annotations

from typing import Any

import torch

from flaxbridge.base import dtypes
from flaxbridge.base.compat import jax_core, torch_autograd, torch_modes
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.special import selection
from flaxbridge.dispatch.special.selection import Part, Rows, Selection
from flaxbridge.tensor import symbols, values
from flaxbridge.tensor.tensor import Tensor, value_of


def _is_traced_integer(x: Any) -> bool:
    if not isinstance(x, Tensor) or x._layout.shape:
        return False
    dtype = x._layout.dtype
    integer = not dtypes.is_inexact(dtype) and dtype not in (torch.bool, torch.uint8)
    return integer and isinstance(value_of(x), values.Tracer)


def _dims_used(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return 0 if entry is None or entry is Ellipsis or isinstance(entry, bool) else 1


def _first_traced(tensor: torch.Tensor, index: Any) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """The dimension that a traced integer selects from, that integer, and the index without it."""
    if jax_core.current_trace() is None:
        return None
    entries = index if isinstance(index, tuple) else (index,)
    for position, entry in enumerate(entries):
        if _is_traced_integer(entry):
            before, after = entries[:position], entries[position + 1 :]
            from_end = any(x is Ellipsis for x in before)
            dim = tensor.dim() - 1 - sum(map(_dims_used, after)) if from_end else sum(map(_dims_used, before))
            return dim, entry, (*before, *after)
    return None


def is_basic(entry: Any) -> bool:
    if isinstance(entry, slice):
        return not any(isinstance(x, torch.Tensor) for x in (entry.start, entry.stop, entry.step))
    return entry is None or type(entry) is int


def spelled_out(index: Any, ndim: int) -> list[Any]:
    """The entries of an index, with slices for its ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for position in [i for i, x in enumerate(entries) if x is Ellipsis][:1]:
        entries[position : position + 1] = [slice(None)] * (ndim - sum(map(_dims_used, entries)))
    return entries


def _is_unknown_mask(x: Any) -> bool:
    if not (isinstance(x, torch.Tensor) and x.dtype == torch.bool and type(x) in _TENSORS):
        return False
    if symbols.active() or torch_autograd.in_func_transform():
        return False
    return values.is_unknown(value_of(x)) and x.numel() > 0


_TENSORS = Tensor, torch.Tensor, torch.nn.Parameter


def _masked(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, int, torch.Tensor] | None:
    """If one unknown mask is the index's only tensor: the view that the rest takes, the mask's axis in it, and it."""
    if jax_core.current_trace() is None:
        return None
    entries = spelled_out(index, tensor.ndim)
    others = [i for i, x in enumerate(entries) if not is_basic(x)]
    if len(others) != 1 or not _is_unknown_mask(mask := entries[others[0]]):
        return None
    before, after = entries[: others[0]], entries[others[0] + 1 :]
    view = tensor[(*before, *[slice(None)] * mask.ndim, *after)]
    axis = sum(type(x) is not int for x in before)
    # Torch raises its own error for a mask of another shape.
    return (view, axis, mask) if view.shape[axis : axis + mask.ndim] == mask.shape else None


def _selected(view: torch.Tensor, axis: int, mask: torch.Tensor) -> Selection:
    data, rows = (
        view.reshape(*view.shape[:axis], mask.numel(), *view.shape[axis + mask.ndim :]),
        Rows.of(mask),
    )
    return selection.lazy(Part(rows.filled(axis, data), axis, rows))


def masked_select(func: Any, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "mask"), args, strict=False)) | kwargs
    with torch_modes.no_subclass_functions():
        lazy = jax_core.current_trace() is not None and not torch_autograd.in_custom_forward()
        if not lazy or given.keys() != {"input", "mask"} or not _is_unknown_mask(mask := given["mask"]):
            return func(*args, **kwargs)
        tensor = given["input"]
        if tensor.shape != mask.shape:
            tensor, mask = torch.broadcast_tensors(tensor, mask)
        return _selected(tensor, 0, mask) if mask.numel() else func(*args, **kwargs)


def write_back(tensor: torch.Tensor, index: Any, value: Selection) -> Any:
    """`tensor[index] = value`, or `NotImplemented` if that needs the value's size."""
    if (found := _masked(tensor, index)) is None:
        return NotImplemented
    (view, axis, mask), part = found, selection.part_of(value)
    trailing = view.ndim - axis - mask.ndim
    if part.data.ndim - part.axis - 1 != trailing or part.axis > axis:
        return NotImplemented
    # For torch's errors about dtypes and the other dimensions. XLA drops it.
    torch.ops.aten.index_put(
        view.detach(), [*[None] * axis, mask], part.data.detach().narrow(part.axis, 0, 1)
    )
    rows = Rows.of(mask)
    mismatch = RuntimeError, "shape mismatch: the mask selects {} places, and the value tensor has {} rows"
    selection.require_as_many(part.rows, rows, mismatch, broadcasts=True)
    data = part.moved_to(rows)
    data = data.reshape(*data.shape[: part.axis], *mask.shape, *data.shape[part.axis + 1 :])
    view.copy_(torch.where(rows.mask.view((*mask.shape, *[1] * trailing)), data, view))
    return None


def get_item(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, index = args
    with torch_modes.no_subclass_functions():
        if (found := _first_traced(tensor, index)) is None:
            # What a custom function's forward returns goes straight to C++ code, which needs its size.
            masked = None if torch_autograd.in_custom_forward() else _masked(tensor, index)
            return func(tensor, index) if masked is None else _selected(*masked)
        dim, position, rest = found
        result = get_item(func, (tensor[(slice(None),) * dim + (position[None],)].squeeze(dim), rest), kwargs)
    # In torch this is a view. Here a write to it would not reach the base, so it is refused.
    if not isinstance(result, Selection):
        result._view.storage.read_only = True
    return result


def set_item(func: Any, args: Args, kwargs: Kwargs) -> None:
    tensor, index, value = args
    with torch_modes.no_subclass_functions():
        if (found := _first_traced(tensor, index)) is None:
            # Torch reads a 0-d mask as a bool.
            if (masked := _masked(tensor, index)) is not None and not masked[2].ndim:
                view, axis, mask = masked
                tensor, index = view.unsqueeze(axis), (*[slice(None)] * axis, mask[None])
            func(tensor, index, value)
            return
        dim, position, rest = found
        where = (slice(None),) * dim + (position[None],)
        part = tensor[where]
        set_item(func, (part.squeeze(dim), rest, value), kwargs)
        tensor[where] = part


def narrow(func: Any, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "dim", "start", "length"), args, strict=False)) | kwargs
    with torch_modes.no_subclass_functions():
        if not _is_traced_integer(given.get("start")):
            return func(*args, **kwargs)
        tensor, dim, start, length = (given[name] for name in ("input", "dim", "start", "length"))
        tensor.narrow(dim, 0, length)  # Torch checks the other arguments.
        start = torch.where(start < 0, start + tensor.size(dim), start)
        result = tensor.index_select(dim, start + torch.arange(length, device=start.device))
    result._view.storage.read_only = True
    return result
