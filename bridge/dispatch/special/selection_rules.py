"""The torch functions that need no size of a selection. A rule gives `NotImplemented` for a call that does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from flaxbridge.base import trees
from flaxbridge.base.compat import torch_ops
from flaxbridge.dispatch.signatures import Args, Kwargs, tensors_in
from flaxbridge.dispatch.special import indexing, selection
from flaxbridge.dispatch.special.checks import require
from flaxbridge.dispatch.special.selection import Mismatch, Part, Rows, Selection, part_of

Rule = Callable[[Any, Args, Kwargs], Any]
Operands = Sequence[tuple[torch.Tensor, int]]

_SIZES = (
    "The size of tensor a ({}) must match the size of tensor b ({}) along the dimension that a mask selects"
)
_BATCH = "Expected input batch_size ({}) to match target batch_size ({})."
_TARGETS = "The target_lengths of ctc_loss add up to {}, but a mask selects {} targets."


def run(func: Any, args: Args, kwargs: Kwargs) -> Any:
    rule = _rule_for(func)
    return (
        NotImplemented if not (rule and args) or kwargs.get("out") is not None else rule(func, args, kwargs)
    )


def _argument(args: Args, kwargs: Kwargs, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def _aligned(args: Args, kwargs: Kwargs, operands: Operands, strict: Mismatch | None, in_place: bool) -> Any:
    """None unless the `operands` are all the call's selections, and have their rows where the rule needs them."""
    lazy = [(x, axis) for x, axis in operands if isinstance(x, Selection)]
    if len(lazy) != len(selection.among((args, kwargs))) or any(part_of(x).axis != axis for x, axis in lazy):
        return None
    if any(not isinstance(x, Selection) and (x.ndim <= axis or not x.shape[axis]) for x, axis in operands):
        return None
    if in_place and operands[0][0] is not args[0]:
        return None
    return selection.align(
        operands, strict or (RuntimeError, _SIZES), broadcasts=not strict, in_place=in_place
    )


def _by_row(
    func: Any, args: Args, kwargs: Kwargs, operands: Operands, axis: int, strict: Mismatch | None = None
) -> Any:
    """For a function that takes each row by itself, and gives it at `axis`."""
    name = func.__name__
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if (found := _aligned(args, kwargs, operands, strict, in_place)) is None:
        return NotImplemented
    return selection.results_of(
        func, args, kwargs, selection.call(func, args, kwargs, *found), axis, found[1]
    )


def _broadcast(args: Args, kwargs: Kwargs) -> tuple[Operands, int]:
    """The operands that have rows when all are broadcast together, and the axis of those in the result."""
    data, axis, _ = part_of(selection.among((args, kwargs))[0])
    tensors, from_end = list(tensors_in(args, kwargs)), data.ndim - axis
    operands = [
        (x, x.ndim - from_end)
        for x in tensors
        if isinstance(x, Selection) or (x.ndim >= from_end and x.shape[-from_end] != 1)
    ]
    return operands, max(x.ndim for x in tensors) - from_end


def _pointwise(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if func is torch.where and len(args) + len(kwargs) == 1:
        return NotImplemented
    return _by_row(func, args, kwargs, *_broadcast(args, kwargs))


def _ignoring_sizes(func: Any, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = trees.map_leaves(
        lambda x: part_of(x).data if isinstance(x, Selection) else x, (args, kwargs), trees.is_tensor
    )
    return func(*args, **kwargs)


def _converted(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = _ignoring_sizes(func, args, kwargs)
    if not (isinstance(args[0], Selection) and isinstance(result, torch.Tensor)):
        return result
    return selection.results_of(func, args, kwargs, result, *part_of(args[0])[1:])


def _on_first(rule: Callable[[Any, Args, Kwargs, Part], Any]) -> Rule:
    return lambda func, args, kwargs: (
        rule(func, args, kwargs, part_of(args[0])) if isinstance(args[0], Selection) else NotImplemented
    )


@_on_first
def _size(func: Any, args: Args, kwargs: Kwargs, part: Part) -> Any:
    dim = _argument(args, kwargs, 1, "dim")
    unknown = dim in (None, part.axis, part.axis - part.data.ndim)
    return NotImplemented if unknown else part.data.size(dim)


@_on_first
def _dropout(func: Any, args: Args, kwargs: Kwargs, part: Part) -> Any:
    if func is not F.dropout:
        return NotImplemented
    if (result := func(part.data, *args[1:], **kwargs)) is part.data:
        return args[0]
    return selection.lazy(part._replace(data=part.rows.filled(part.axis, result)))


def _mixing_last(count: Callable[[Args, Kwargs], float]) -> Rule:
    """For a function of one operand with rows, which mixes only that many of its last dimensions."""

    @_on_first
    def rule(func: Any, args: Args, kwargs: Kwargs, part: Part) -> Any:
        if part.axis >= part.data.ndim - count(args, kwargs):
            return NotImplemented
        return _by_row(func, args, kwargs, [(args[0], part.axis)], part.axis)

    return rule


def _along(position: int, default: int | None = None, *, adds: int = 0, operands: int = 1) -> Rule:
    """For a function along the dimension that it takes at `position`, if that comes after the rows."""

    def rule(func: Any, args: Args, kwargs: Kwargs) -> Any:
        data, axis, _ = part_of(selection.among((args, kwargs))[0])
        dim = _argument(args, kwargs, position, "dim", kwargs.get("axis", default))
        tensors = list(tensors_in(args, kwargs))
        tensors = tensors if isinstance(args[0], list | tuple) else tensors[:operands]
        if (
            type(dim) is not int
            or dim % (data.ndim + adds) <= axis
            or {x.ndim for x in tensors} != {data.ndim}
        ):
            return NotImplemented
        name = func.__name__
        if name == "gather" and len({getattr(_rows_of(x), "origin", None) for x in tensors}) > 1:
            return NotImplemented  # Its index may have fewer rows.
        if name == "cosine_similarity":
            return _by_row(func, args, kwargs, *_broadcast(args, kwargs))
        return _by_row(func, args, kwargs, [(x, axis) for x in tensors], axis, (RuntimeError, _SIZES))

    return rule


def _rows_of(x: torch.Tensor) -> Rows | None:
    return part_of(x).rows if isinstance(x, Selection) else None


@_on_first
def _reshape(func: Any, args: Args, kwargs: Kwargs, part: Part) -> Any:
    """To a shape that starts with -1, and leaves rows whole or splits each."""
    data, axis, rows = part
    if func.__name__ not in ("flatten", "ravel"):
        shape = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
        if not shape or shape[0] != -1 or not math.prod(shape[1:]) or data[0].numel() % math.prod(shape[1:]):
            return NotImplemented
    if axis or not data.numel():
        return NotImplemented
    result = func(data, *args[1:], **kwargs)
    if (pieces := len(result) // len(data)) != 1:
        rows = Rows(rows.mask.repeat_interleave(pieces), (rows.origin, pieces))
    return selection.results_of(func, args, kwargs, result, 0, rows)


def _get_item(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`table[selection]`, `selection[selection > 0]`, and `selection[:, 0]` with its kin."""
    tensor, index = args
    if isinstance(index, Selection) and index.dtype in (torch.int32, torch.int64):
        axis = part_of(index).axis
        return _by_row(func, args, kwargs, [(index, axis)], axis)
    if not isinstance(tensor, Selection):
        return NotImplemented
    if isinstance(index, Selection) and index.dtype == torch.bool and index.ndim == 1:
        if (found := _aligned(args, kwargs, [(tensor, 0), (index, 0)], (IndexError, _SIZES), False)) is None:
            return NotImplemented
        rows = Rows(found[1].mask & found[0][id(index)])
        return selection.lazy(Part(rows.filled(0, found[0][id(tensor)]), 0, rows))
    data, axis, _ = part_of(tensor)
    entries = indexing.spelled_out(index, data.ndim)
    if not all(map(indexing.is_basic, entries)) or entries[: axis + 1] != [slice(None)] * (axis + 1):
        return NotImplemented
    return _by_row(func, args, kwargs, [(tensor, axis)], axis)


def _set_item(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, index, value = args
    return NotImplemented if selection.among((tensor, index)) else indexing.write_back(tensor, index, value)


def _masked_scatter(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) != 3 or selection.among(args[:2]) or (part := part_of(args[2])).axis:
        return NotImplemented
    tensor, mask, _ = args
    wanted = torch.broadcast_tensors(tensor, mask)[1].sum()
    require(
        wanted <= part.rows.count * part.data[0].numel(),
        "Number of elements of source < number of ones in mask",
    )
    return func(tensor, mask, part.packed(len(part.data)))


# Reductions

_NEUTRAL = dict.fromkeys(("sum", "nansum", "any", "count_nonzero"), 0) | {"prod": 1, "all": 1}
_NORMS = "norm", "linalg_vector_norm", "linalg_norm"
_EXTREMES = "max", "amax", "argmax", "min", "amin", "argmin"


def _reduce(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = func.__name__
    if name in ("max", "min") and isinstance(_argument(args, kwargs, 1, "other"), torch.Tensor):
        return _pointwise(func, args, kwargs)
    if not isinstance(args[0], Selection):
        return NotImplemented
    data, axis, rows = part = part_of(args[0])
    dim = _argument(args, kwargs, 2 if name in _NORMS else 1, "dim", kwargs.get("axis"))
    given = range(data.ndim) if dim is None or type(dim) is bool else [dim] if type(dim) is int else dim
    if not isinstance(given, Sequence) or not given or any(type(d) is not int for d in given):
        return NotImplemented
    dims = [d % data.ndim for d in given]

    def of(data: torch.Tensor) -> Any:
        return func(data, *args[1:], **kwargs)

    if axis not in dims:
        result = of(data)
        kept = (result[0] if isinstance(result, tuple) else result).ndim == data.ndim
        axis -= 0 if kept else sum(d < axis for d in dims)
        return selection.results_of(func, args, kwargs, result, axis, rows)
    if name in _NEUTRAL:
        return of(rows.where(axis, data, _NEUTRAL[name]))
    if name in _NORMS:
        order = _argument(args, kwargs, 1, "p", kwargs.get("ord"))
        of_vector = name != "linalg_norm" or len(dims) == 1
        adds_up = order in (None, "fro") or (of_vector and order != "nuc" and 0 <= order < math.inf)
        return of(rows.where(axis, data, 0)) if adds_up else NotImplemented
    if name in _EXTREMES:
        return NotImplemented if "arg" in name and len(dims) > 1 else _extreme(name, of, part, dim is None)
    if name == "logsumexp":
        return of(rows.where(axis, data, -math.inf)) if data.is_floating_point() else NotImplemented
    like = of(data)  # For torch's errors, shape and dtype. XLA drops it.
    wide = data.to(like.dtype if name == "mean" else data.dtype)
    wide = wide.to(torch.promote_types(wide.dtype, torch.float32))
    count = rows.count.to(wide.real.dtype) * math.prod(data.shape[d] for d in dims if d != axis)
    result = rows.where(axis, wide, 0).sum(dims, keepdim=True) / count
    if name != "mean":
        unbiased = dim if type(dim) is bool else _argument(args, kwargs, 2, "unbiased", True)
        correction = int(unbiased) if kwargs.get("correction") is None else kwargs["correction"]
        centred, freedom = rows.where(axis, wide - result, 0), (count - correction).clamp(min=0)
        if name == "var":
            result = (centred * centred.conj()).real.sum(dims) / freedom
        else:
            result = torch.linalg.vector_norm(centred, dim=dims) / freedom.sqrt()
    return result.reshape(like.shape).to(like.dtype, copy=True)


def _extreme(name: str, of: Callable[[torch.Tensor], Any], part: Part, of_all: bool) -> Any:
    data, axis, rows = part
    if data.dtype == torch.bool or data.is_complex():
        limits: Any = 0, 1
    else:
        limits = (-math.inf, math.inf)
        limits = (
            limits if data.is_floating_point() else (torch.iinfo(data.dtype).min, torch.iinfo(data.dtype).max)
        )
    result = of(rows.where(axis, data, limits["min" in name]))
    wanted = "to be specified for input.numel() == 0" if of_all else f"{axis} to have non-zero size"
    error = RuntimeError if of_all and "arg" not in name else IndexError
    require(rows.count > 0, f"{name}(): Expected reduction dim {wanted}.", error)

    def ranks(places: torch.Tensor) -> torch.Tensor:
        return selection.take(rows.mask.cumsum(0) - rows.mask.long(), 0, places.reshape(-1)).view_as(places)

    if isinstance(result, tuple):
        return type(result)((result[0], ranks(result[1])))
    return ranks(result) if "arg" in name else result


# Losses


def _loss(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name, reduction = func.__name__, kwargs.get("reduction")
    if kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        return NotImplemented
    if reduction not in ("none", "mean", "sum") and (name, reduction) != ("kl_div", "batchmean"):
        return NotImplemented
    operands: Operands
    if name in _ROW_LOSSES:
        operands, axis = [(x, 0) for x in args[: _ROW_LOSSES[name]]], 0
        supported = args[0].ndim > 1
    else:
        operands, axis = _broadcast(args, kwargs)
        # The mean of the others is weighted.
        supported = kwargs.get("weight") is None or name.startswith("binary")
    if not supported or (reduction == "batchmean" and (axis or operands[0][0] is not args[0])):
        return NotImplemented
    if (found := _aligned(args, kwargs, operands, _STRICT_LOSSES.get(name), False)) is None:
        return NotImplemented
    data, rows = found
    if rows is None:
        return selection.call(func, args, kwargs, data, None)
    if name in ("cross_entropy", "nll_loss") and reduction != "none" and not args[1].is_floating_point():
        labels = data[id(args[1])]
        labels = labels.long() if labels.dtype == torch.uint8 else labels
        data[id(args[1])] = rows.where(0, labels, kwargs["ignore_index"])
        return selection.call(func, args, kwargs, data, rows)
    each = selection.lazy(
        Part(selection.call(func, args, kwargs | {"reduction": "none"}, data, rows), axis, rows)
    )
    if reduction == "batchmean":
        return each.sum() / rows.count
    return each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()


def _ctc_loss(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Targets that a mask has joined end to end are padded again, to a row for each sample."""
    if func is not F.ctc_loss or [id(x) for x in selection.among((args, kwargs))] != [id(args[1])]:
        return NotImplemented
    log_probs, part = args[0], part_of(args[1])
    if log_probs.ndim != 3 or part.data.ndim != 1 or not (size := len(part.data)):
        return NotImplemented
    lengths = torch.as_tensor(args[3], device=part.data.device).flatten().long()
    require(lengths.sum() == part.rows.count, _TARGETS, RuntimeError, (lengths.sum(), part.rows.count))
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(size, device=lengths.device)
    targets = selection.take(part.packed(size), 0, places.clamp(0, size - 1).flatten()).view_as(places)
    return func(log_probs, targets, *args[2:], **kwargs)


# With how many of their first arguments have rows.
_ROW_LOSSES = dict.fromkeys(("cosine_embedding_loss", "triplet_margin_loss"), 3) | dict.fromkeys(
    (
        "cross_entropy",
        "nll_loss",
        "multi_margin_loss",
        "multilabel_margin_loss",
        "multilabel_soft_margin_loss",
    ),
    2,
)
_STRICT_LOSSES: dict[str, Mismatch] = {
    **dict.fromkeys(("cross_entropy", "nll_loss"), (ValueError, _BATCH)),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), (ValueError, _SIZES)),
    **dict.fromkeys(("multi_margin_loss", "multilabel_margin_loss"), (RuntimeError, _SIZES)),
}
_BINARY = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _BINARY}
_ALL = math.inf
# By the names of functions, methods and properties.
_NAMES: dict[str, Rule] = {
    # Besides the operators that torch tags as pointwise.
    " ".join(f"__{name}__ __r{name}__ __i{name}__" for name in _BINARY): _pointwise,
    "__invert__ __eq__ __ne__": _pointwise,
    "absolute negative multiply divide subtract floor_divide isclose log_sigmoid hardswish hardsigmoid tanhshrink "
    "softsign softshrink leaky_relu gelu _threshold fill zero special_expit": _pointwise,
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss soft_margin_loss hinge_embedding_loss "
    f"margin_ranking_loss {' '.join({**_ROW_LOSSES, **_STRICT_LOSSES})}": _loss,
    f"mean var std logsumexp {' '.join((*_NEUTRAL, *_NORMS, *_EXTREMES))}": _reduce,
    "ctc_loss": _ctc_loss,
    "dtype device layout is_sparse ndim requires_grad is_cuda dim is_floating_point is_complex new_zeros "
    "new_ones new_full": _ignoring_sizes,
    "to type type_as float double half bfloat16 long int bool cpu contiguous detach zeros_like ones_like "
    "full_like": _converted,
    "size": _size,
    "dropout": _dropout,
    "view reshape flatten ravel": _reshape,
    "__getitem__": _get_item,
    "__setitem__": _set_item,
    "masked_scatter masked_scatter_": _masked_scatter,
    "linear": _mixing_last(
        lambda args, kwargs: 1 if getattr(_argument(args, kwargs, 2, "bias"), "ndim", 0) <= 1 else _ALL
    ),
    "matmul __matmul__ mm": _mixing_last(lambda args, kwargs: 1 if args[1:] and args[1].ndim <= 2 else _ALL),
    "layer_norm rms_norm": _mixing_last(
        lambda args, kwargs: len(_argument(args, kwargs, 1, "normalized_shape"))
    ),
    "one_hot": _mixing_last(
        lambda args, kwargs: 0 if _argument(args, kwargs, 1, "num_classes", -1) > 0 else _ALL
    ),
    "embedding": _mixing_last(
        lambda args, kwargs: (
            0 if kwargs.get("max_norm", 1) is None and not kwargs["scale_grad_by_freq"] else _ALL
        )
    ),
    "softmax log_softmax cumsum squeeze unbind cat concat": _along(1),
    "sort argsort glu": _along(1, -1),
    "unsqueeze stack": _along(1, adds=1),
    "normalize chunk split": _along(2),
    "topk": _along(2, -1),
    "gather": _along(1, operands=2),
    "cosine_similarity": _along(2, 1, operands=2),
}
_RULES = {name: rule for names, rule in _NAMES.items() for name in names.split()}


@functools.lru_cache(1024)
def _rule_for(func: Any) -> Rule | None:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
    elif not torch_ops.is_public_function(func):
        return None
    plain = name if name.endswith("__") else name.removesuffix("_")
    if name in _RULES or _RULES.get(plain) is _pointwise:
        return _RULES.get(name, _pointwise)
    packet = getattr(torch.ops.aten, plain, None)
    overloads = torch_ops.overloads(packet) if torch_ops.is_packet(packet) else ()
    tags = {tag for op in overloads for tag in op.tags}
    special = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
    return _pointwise if torch.Tag.pointwise in tags and not tags & special else None
