"""Two ways for the examples of a batch to meet that shapes don't show: positions of rows, and JAX code.

A position fits a part of the batch only if the part made it, by numbering its rows or by sorting them. A sort starts a
new order of the rows. Tensors in different orders must not meet, and positions must be used on the order that they
were made for. Positions that keep the order must stay within their own example.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.extend.core import Literal

from flaxbridge.base import errors, trees
from flaxbridge.dispatch.special.selection import Selection
from flaxbridge.tensor import values
from flaxbridge.tensor.tensor import Tensor, value_of

Lengths = dict[int, int]
"""The sizes of those dimensions of a tensor that hold rows."""

_BATCH, _NOWHERE = "the batch's order", "no order"
_GATHERS = {"index_select", "gather"}
_SCATTERS = {"scatter", "scatter_add", "scatter_reduce"}
_SCATTERS |= {"index_add", "index_copy", "index_fill", "index_reduce"}
# These give constants that may differ from one part to the next.
_NUMBERING = {"arange", "linspace", "logspace", "tensor", "as_tensor", "new_tensor", "eye"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"}
# The statistics of Flax's batch norm, and our checks of values.
_PER_PART = {"_compute_stats", "outcome_of"}
_SHIFTS = {"add", "radd", "iadd", "sub", "isub"}
_WRAPS = {"mod", "imod", "remainder", "fmod", "clamp", "clamp_max", "clip", "rsub"}


class _Rows(NamedTuple):
    tensor: torch.Tensor
    order: Hashable = _BATCH
    """None if it fits any."""
    is_position: bool = False
    target: Hashable = None
    """The order that its positions point into. None stands for that of the rows that they meet."""
    whole: Callable[[], torch.Tensor] | None = None
    """Gives a constant's value for the whole batch."""


class _Call(NamedTuple):
    """What a call's operands say of its results."""

    name: str
    mixes: bool = False
    order: Hashable = None
    positions: Sequence[_Rows] = ()
    """The operands that are positions, other than those that index rows."""
    target: Hashable = None
    misuses: bool = False
    """A traced result would depend on where its row stands in the part."""
    sorts: _Rows | None = None

    def laid_out(self, operands: list[Any], first: Lengths | None, shape: Any, axis: int) -> _Call:
        """A dimension may run through the batch several times, as after `cat([a, b])`. That is another order."""
        if not first or self.order is None:
            return self
        base, runs = self.order if isinstance(self.order, tuple) else (self.order, 1)
        if self.name in _RESHAPES:
            runs *= math.prod(operands[0][: min(first)]) / max(math.prod(shape[:axis]), 1)
        elif self.name in ("repeat", "tile"):
            runs *= shape[axis] / first[min(first)]
        elif self.name in ("cat", "concat", "concatenate", "vstack") and shape[axis] != first[min(first)]:
            runs *= len(operands)
        order = base if runs == 1 else (base, runs)
        return self._replace(order=order, target=order if self.target == self.order else self.target)


class Orders:
    """Follows the order of each tensor's rows through the trace of one part."""

    def __init__(self, size: int, parts: int) -> None:
        self._size, self._parts = size, parts
        self._known: dict[int, _Rows] = {}

    def _of(self, x: torch.Tensor) -> _Rows:
        return self._known.get(id(x), _Rows(x, _BATCH if holds_tracer(x) else None))

    def before(self, name: str, args: Any, kwargs: Any, lengths: dict[int, Lengths], by_size: bool) -> _Call:
        """Looks at the operands, which the call may overwrite. With `by_size`, a number follows the batch's size."""
        given = [self._of(x) for x in trees.flatten((args, kwargs), trees.is_tensor)[0] if lengths.get(id(x))]
        if name == "grad":  # Of a custom function, whose inputs may be in several orders.
            return _Call(name)
        if given and name in ("sort", "argsort") and holds_tracer(key := given[0].tensor):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", -1)
            if dim % key.ndim in lengths[id(key)]:
                return _Call(name, sorts=self._known.setdefault(id(key), given[0]))
        source, indices = _indexing(name if given else "", args, kwargs)
        on_rows = {dim: x for dim, x in indices.items() if dim in lengths.get(id(source), ())}
        others = [x for x in given if not any(x.tensor is index for index in on_rows.values())]
        orders, target = {x.order for x in others if not (on_rows and x.tensor is source)}, None
        positions = [x for x in others if x.is_position]
        mixes = holds_tracer(source) and any(
            x.tensor is index for x in positions for index in indices.values()
        )
        for dim, index in on_rows.items():
            if not trees.is_tensor(index) or not (found := self._of(index)).is_position:
                return _Call(name, mixes=True)
            held = self._of(source).order
            target = found.target or found.order or held
            orders.add(found.order or held)
            mixes |= target == _NOWHERE or held not in (None, target)
            if not mixes and found.order in (None, target):
                mixes = not self._stays_in_example(found, lengths[id(index)], lengths[id(source)][dim])
        orders.discard(None)
        order, reads = next(iter(orders), None), name == "getitem" or name in _GATHERS
        pointed = next((x.target for x in positions if x.target), target if on_rows and reads else order)
        # An offset may be added to positions, but no other value of an example may meet them.
        misuses = name not in _SHIFTS and any(x.order == _BATCH and not x.is_position for x in others)
        misuses |= by_size and name in _WRAPS and pointed == order
        order = target if on_rows and not reads else order
        return _Call(name, mixes or len(orders) > 1, order, positions, pointed, misuses and bool(positions))

    def after(self, call: _Call, results: list[Any], wholes: list[Any]) -> bool:
        """Notes the results, and says whether they mix rows. `wholes` give those that are constants."""
        if (key := call.sorts) is not None:
            # A sort of positions gives the way back to the order that they point into.
            order = key.target if key.is_position and key.target != key.order else id(key.tensor)
            self._known[id(results[0])] = key._replace(tensor=results[0], order=order)
            self._known[id(results[-1])] = _Rows(results[-1], order, True, key.order)
            return call.mixes
        mixes, has_numbers = call.mixes, any(x.tensor.dtype != torch.bool for x in call.positions)
        for x, whole in zip(results, wholes, strict=False):
            if holds_tracer(x):
                mixes |= call.misuses or (has_numbers and x.is_floating_point())
                is_position = has_numbers or (bool(call.positions) and call.order is None)
                self._known[id(x)] = _Rows(x, call.order, is_position, call.target)
            else:
                may_differ = mixes or bool(call.positions) or call.name in _NUMBERING
                target = _NOWHERE if mixes else call.target
                self._known[id(x)] = _Rows(x, None, may_differ and not _repeats(x, whole), target, whole)
        return mixes

    def _stays_in_example(self, index: _Rows, own: Lengths, length: int) -> bool:
        def holds(x: torch.Tensor, examples: int, length: int) -> torch.Tensor:
            x = x.movedim(min(own), -1)
            owners = torch.arange(x.shape[-1], device=x.device) * examples // x.shape[-1]
            return (x.long() * examples // length == owners).all()

        if len(own) != 1:
            return False
        in_part = holds(index.tensor, self._size // self._parts, length)
        if index.whole is not None:
            return bool(in_part and holds(index.whole(), self._size, length * self._parts))
        torch._assert_async(in_part, str(mixing(f"an index into another example{errors.users_line()}")))
        return True


def _repeats(x: torch.Tensor, whole: Any) -> bool:
    """Whether each part's piece of a constant is the same."""
    if whole is None or (value := whole()).ndim != x.ndim:
        return False
    return torch.equal(value, x.tile([a // max(b, 1) for a, b in zip(value.shape, x.shape, strict=True)]))


def _indexing(name: str, args: Any, kwargs: Any) -> tuple[Any, dict[int, Any]]:
    """The tensor that a call indexes, and by dimension the indices. Masks and slices that it reads are none."""

    def argument(place: int, *keywords: str) -> Any:
        return args[place] if place < len(args) else next((kwargs[k] for k in keywords if k in kwargs), None)

    source = argument(0, "input")
    if name in ("embedding", "embedding_bag"):
        return argument(1, "weight"), {0: source}
    if name in (*_GATHERS, *_SCATTERS) and source.ndim:
        return source, {argument(1, "dim") % source.ndim: argument(2, "index")}
    if name in ("take", "put", "take_along_dim"):
        dim = argument(2, "dim") if name == "take_along_dim" else None
        dims = range(source.ndim) if dim is None else [dim % source.ndim]
        return source, dict.fromkeys(dims, argument(1, "index", "indices"))
    if name not in ("getitem", "setitem", "index_put"):
        return None, {}
    key = argument(1, "indices")
    items = [x for x in (key if type(key) is tuple or name == "index_put" else [key]) if x is not None]
    is_mask = [getattr(x, "dtype", type(x)) in (torch.bool, bool) for x in items]
    widths = [
        getattr(x, "ndim", 0) if mask else int(x is not ...) for x, mask in zip(items, is_mask, strict=True)
    ]
    dim, found = 0, dict[int, Any]()
    for x, mask, width in zip(items, is_mask, widths, strict=True):
        is_whole = type(x) is slice and (name == "getitem" or (not x.start and x.stop is x.step is None))
        found |= {} if mask or x is ... or is_whole else {dim: x}
        dim += source.ndim - sum(widths) if x is ... else width
    return source, found


def extents(jaxpr: Any) -> frozenset[Any]:
    """The lengths along which JAX code combines values. Unless it mixes rows, a part's are the whole batch's."""
    return frozenset(collections.Counter(_extents(jaxpr)).items())


def _extents(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        frames = getattr(equation.source_info.traceback, "frames", ())
        if any(x.function_name in _PER_PART for x in frames):
            continue
        name, params = equation.primitive.name, equation.params
        shapes = [getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)]
        if (length := params.get("length", math.prod(_combined(name, params, shapes)))) != 1:
            yield name, length
        for x in equation.invars:  # Such as a divisor that is the batch's size.
            if isinstance(x, Literal) and not np.ndim(x.val) and name in ("mul", "div"):
                yield repr(np.asarray(x.val).item())
        for inner in jax.tree.leaves(params):
            yield from _extents(inner) if hasattr(inner, "eqns") else ()


def _combined(name: str, params: dict[str, Any], shapes: list[Any]) -> list[int]:
    """The sizes of the dimensions that a primitive acts along. `shapes` are its operands' and then its results'."""
    dims: Any = []
    numbers: Any = params.get("dimension_numbers")
    if name in ("slice", "dynamic_slice", "pad", "split"):
        return [a for a, b in zip(shapes[0], shapes[-1], strict=True) if a != b]
    if name == "dynamic_update_slice":
        return [a for a, b in zip(shapes[0], shapes[1], strict=True) if a != b]
    if name == "dot_general":
        dims = numbers[0][0]
    elif name == "conv_general_dilated":
        dims = numbers.lhs_spec[1:]
    elif name == "gather":
        dims = numbers.start_index_map
    elif name.startswith("scatter"):
        dims = numbers.scatter_dims_to_operand_dims
    elif "window_dimensions" in params:
        dims = [i for i, size in enumerate(params["window_dimensions"]) if size > 1]
    elif name == "fft":
        return list(params["fft_lengths"])
    elif name in ("qr", "geqrf", "svd"):
        dims = [-2]
    elif name in ("rev", "reduce"):
        dims = params["dimensions"]
    elif name in ("sort", "iota", "top_k") or name.startswith(("reduce_", "arg", "cum")):
        dims = jax.tree.leaves([params.get(key) for key in ("axes", "axis", "dimension")])
    return [shapes[0][i] for i in dims]


def holds_tracer(x: Any) -> bool:
    return isinstance(x, Selection) or (isinstance(x, Tensor) and isinstance(value_of(x), values.Tracer))


def mixing(cause: str) -> ValueError:
    return ValueError(
        f"With `accumulate`, the loss or a metric can't be put together from the parts, because of {cause}\n"
        "The first dimension must hold separate examples, as with batch_first=True. They "
        "may meet only in sum(), mean(), products and the reductions of torch's losses, outside "
        "scanned layers, custom functions and JAX code. Write it with those, keep what belongs together along a "
        "dimension other than the first, or use optax.MultiSteps, which averages the gradients of separate batches."
    )
