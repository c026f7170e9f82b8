"""A score_mod or mask_mod of `flex_attention` as an expression, any part of which can be computed by itself.

The function runs once, on `Point`s. What it does with other tensors alone is ordinary torch code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flaxbridge.base.compat import torch_modes, torch_ops, torch_tensor
from flaxbridge.dispatch import devices, lowering, signatures
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.ops.table import aten
from flaxbridge.tensor.layout import MARKER

# What an expression may depend on. The first four are the axes of the scores.
BATCH, HEAD, QUERY, KEY, SCORE = range(5)
_FILLED = {aten.new_ones, aten.new_zeros, aten.new_full, aten.ones_like, aten.zeros_like, aten.full_like}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An operator on nodes, tensors and numbers. With no operator, it is the one input that it `reads`."""

    op: Any
    args: Args
    kwargs: Kwargs
    reads: frozenset[int]
    dtype: torch.dtype
    is_scalar: bool = True

    @property
    def name(self) -> str:
        return torch_ops.schema(self.op).name.strip("_") if torch_ops.is_overload(self.op) else ""


def reads(x: Any) -> frozenset[int]:
    return x.reads if isinstance(x, Node) else frozenset()


class Point(torch.Tensor):
    """What a mod sees of a value at one position of the scores."""

    node: Node | torch.Tensor
    has_views = False
    __torch_function__ = torch_tensor.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **options: Any) -> Any:  # type: ignore[override]
        raise RuntimeError("A tensor from inside a score_mod or a mask_mod was used after it had returned.")


def _point(node: Node | torch.Tensor, shape: Sequence[int] = (), strides: Any = None) -> Point:
    point: Point = torch_tensor.make_wrapper(Point, shape, strides, dtype=node.dtype, device=MARKER)
    point.node = node
    return point


def _has_points(args: Args, kwargs: Kwargs) -> bool:
    return any(isinstance(x, Point) for x in signatures.tensors_in(args, kwargs))


class _Functions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if not _has_points(args, kwargs := kwargs or {}):
            return func(*args, **kwargs)
        with torch_modes.no_torch_functions():
            if func is torch.Tensor.__getitem__:
                return _index(args[0], args[1] if isinstance(args[1], tuple | list) else (args[1],))
            if func is torch.Tensor.to:
                args = tuple(devices.translate(x) if isinstance(x, str) else x for x in args)
            return func(*args, **kwargs)


def _index(tensor: torch.Tensor, entries: Sequence[Any]) -> torch.Tensor:
    """`tensor[entries]`, for which torch would read a 0-d index as a Python number."""
    part = tensor[tuple(slice(None) if isinstance(x, Point) else x for x in entries)]
    indices = [x if isinstance(x, Point) else None for x in entries if _leaves_an_axis(x)]
    if any(x is Ellipsis for x in entries):
        at = sum(map(_leaves_an_axis, entries[: [x is Ellipsis for x in entries].index(True)]))
        indices[at : at + 1] = [None] * (part.ndim - len(indices) + 1)
    return aten.index(part, indices) if any(x is not None for x in indices) else part


def _leaves_an_axis(entry: Any) -> bool:
    return isinstance(entry, Point) or not (isinstance(entry, int) or getattr(entry, "ndim", None) == 0)


class _Operators(torch_modes.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        with torch_modes.no_torch_functions():
            return _record(func, args, kwargs) if _has_points(args, kwargs) else func(*args, **kwargs)


def _record(op: Any, args: Args, kwargs: Kwargs) -> Any:
    schema = torch_ops.schema(op)
    if torch.Tag.data_dependent_output in op.tags:
        raise RuntimeError(
            "A score_mod or a mask_mod can't read its arguments in Python, as `if`, `and`, `or` and `item()` "
            "do: that is data-dependent control flow. Use torch.where, `&` and `|`."
        )
    like = lowering.run_meta(op, args, kwargs)
    if schema.in_place or schema.outs:
        target, functional = args[0], signatures.functional_form(op)
        if schema.outs or functional is None or getattr(target, "has_views", True):
            raise RuntimeError(
                f"In a score_mod or a mask_mod, {op} can't write to a captured tensor or to one that has "
                "views. Use its out-of-place form."
            )
        result = _record(functional, args, kwargs)
        target.node = _record(aten._to_copy.default, (result,), {"dtype": target.dtype}).node
        return target
    if op.overloadpacket in _FILLED:
        blank = aten.empty(args[0].shape, dtype=args[0].dtype, device=MARKER)
        return _point(op(blank, *args[1:], **kwargs | {"device": MARKER}), like.shape, like.stride())
    depends = frozenset().union(*(reads(getattr(x, "node", 0)) for x in signatures.tensors_in(args, kwargs)))
    options = {name: x for name, x in kwargs.items() if name != "device"}
    operands = signatures.substitute(args, options, Point, lambda x: x.node)
    if not isinstance(like, torch.Tensor):
        whole = Node(op, *operands, depends, like[0].dtype, False)
        nodes = [Node(_pick, (whole, i), {}, depends, x.dtype, not x.ndim) for i, x in enumerate(like)]
        points = [_point(node, x.shape, x.stride()) for node, x in zip(nodes, like, strict=True)]
    else:
        node = (
            Node(op, *operands, depends, like.dtype, not like.ndim)
            if depends
            else op(*operands[0], **operands[1])
        )
        points = [_point(node, like.shape, like.stride())]
    for x in (args[0], *points) if schema.returns_alias and isinstance(args[0], Point) else ():
        x.has_views = True
    return points[0] if isinstance(like, torch.Tensor) else type(like)(points)


def _pick(results: Sequence[torch.Tensor], index: int) -> torch.Tensor:
    return results[index]


def record(mod: Callable[..., Any], score_dtype: torch.dtype | None = None) -> Node | torch.Tensor:
    """The expression of a mask_mod, or with the dtype of the scores, that of a score_mod."""
    inputs = {} if score_dtype is None else {SCORE: score_dtype}
    inputs |= dict.fromkeys((BATCH, HEAD, QUERY, KEY), torch.int64)
    points = [_point(Node(None, (), {}, frozenset({name}), dtype)) for name, dtype in inputs.items()]
    with _Functions(), torch_modes.dispatch_mode_on(_Operators()):
        result = mod(*points)
    kind = "mask_mod" if score_dtype is None else "score_mod"
    if not isinstance(result, torch.Tensor) or result.ndim:
        found = f"shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
        raise RuntimeError(f"A {kind} must return a tensor with no dimensions, but gave {found}.")
    if score_dtype is None and result.dtype != torch.bool:
        raise RuntimeError(f"A mask_mod must return a boolean tensor, but gave {result.dtype}.")
    return result.node if isinstance(result, Point) else result


def replay(root: Any, inputs: Mapping[int, Any], leaf: Callable[[Any], Any] = lambda x: x) -> Any:
    """The expression's value for these inputs. `leaf` converts the tensors that it has captured."""
    known: dict[Node, Any] = {}

    def value(x: Any) -> Any:
        if not isinstance(x, Node):
            return leaf(x)
        if x.op is None:
            return inputs[min(x.reads)]
        if x not in known:
            args, kwargs = signatures.substitute(x.args, x.kwargs, Node | torch.Tensor, value)
            known[x] = x.op(*args, **kwargs)
        return known[x]

    try:
        return value(root)
    finally:
        known.clear()  # `value` is a reference cycle, which would keep the tensors.


def evaluate(
    root: Any, positions: Sequence[torch.Tensor], scores: torch.Tensor | None = None
) -> torch.Tensor:
    """The expression at all these positions, on four axes. One that it does not depend on has size 1.

    `scores` has all four axes, or none.
    """
    of_scores = 0 if scores is not None and scores.ndim and SCORE in reads(root) else None
    axes = [axis for axis in range(4) if axis in reads(root) or of_scores is not None]
    fn: Any = lambda *inputs: replay(root, dict(enumerate(inputs)))  # noqa: E731
    for axis in reversed(axes):
        fn = torch.vmap(fn, (*(0 if i == axis else None for i in range(4)), of_scores))
    result: torch.Tensor = fn(*positions, scores)
    return result.reshape([x.shape[0] if axis in axes else 1 for axis, x in enumerate(positions)])
