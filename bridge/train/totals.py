"""Makes torch code that runs on one part of a batch compute what it would on the whole.

The code is traced twice: on the whole batch, which is never run, and on a part. A tensor whose shape differs between
the two has rows of the batch. A call that makes a tensor without rows from one with rows reduces the batch. In the
part's trace it gives the whole batch's total, which is an input, and passes its gradient on to the part's own share.
A Python number that differs, such as `len(labels)` as a divisor, is the whole batch's. Any other call that mixes rows
is marked, so that it can be refused if a result depends on it. `rows` finds those that index, and those in JAX code.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import torch
from jax.ad_checkpoint import checkpoint_name

from flaxbridge.base import dtypes, errors, trees, wide
from flaxbridge.base.compat import torch_modes
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.special.selection import Selection, among, part_of
from flaxbridge.program.compiled import Input
from flaxbridge.tensor import values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of, value_of
from flaxbridge.train import rows
from flaxbridge.train.rows import holds_tracer, mixing

Shape = tuple[int, ...]

# Starts the name of a value that mixes rows. The call and its line follow.
MARK = "mixes rows: "
# These add rows into their first operand, so they give a sum if that is zeros.
_ADDING = {"scatter_add", "index_add"}
# A router sorts the part's rows by these counts. In arithmetic they stand for those of the whole batch.
_COUNTING = {"bincount", "histc"}
# How the parts' results of each call combine.
_KINDS = {
    name: kind
    for kind, names in {
        "sum": "sum nansum count_nonzero dot vdot inner matmul rmatmul mm mv einsum tensordot",
        "mean": "mean",
        "max": "max amax any",
        "min": "min amin all",
    }.items()
    for name in names.split()
} | dict.fromkeys(_ADDING | _COUNTING, "sum")
_ARITHMETIC = {
    prefix + name
    for name in "add sub mul div truediv floordiv pow multiply divide subtract true_divide".split()  # noqa: SIM905
    for prefix in ("", "r", "i")
} | {"clamp", "clamp_min", "clamp_max", "clip", "where", "lt", "le", "gt", "ge", "eq", "ne"}
_FROM_NUMBERS = {
    "tensor",
    "as_tensor",
    "new_tensor",
    "scalar_tensor",
    "full",
    "new_full",
    "full_like",
    "fill",
}
_SLICING = {"getitem", "narrow", "chunk", "split", "split_with_sizes", "tensor_split"}
# Those that move values along a dimension, with the position of that argument and its default.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("flip", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), (1, None)),
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "sort", "argsort"), (1, -1)),
    **dict.fromkeys(("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft", "topk"), (2, -1)),
    **{"roll": (2, None), "normalize": (2, 1), "flipud": (1, 0), "fliplr": (1, 1), "msort": (1, 0)},
}
# Those that combine values along their last so many dimensions. Convolutions and pools have that in their names.
_LAST = {"tril": 2, "triu": 2, "layer_norm": 1, "rms_norm": 1, "searchsorted": 1}
_ATTENTION = {"scaled_dot_product_attention": -2, "multi_head_attention_forward": 0}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# These read only the type of the operand with rows.
_BY_TYPE = {"to", "type_as", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}


@dataclasses.dataclass
class _Call:
    """One call of a torch function in the whole batch's trace."""

    name: str
    numbers: dict[int | str, Any]
    operands: list[Shape]
    results: list[Shape]
    dtype: torch.dtype
    kind: str | None
    constants: list[Any]
    """For each result that no traced value touches, a function that gives it."""
    extents: Any
    """Of JAX code."""


class Totals:
    """What the two traces of one loss know."""

    def __init__(self, size: int, parts: int) -> None:
        self.size, self.parts = size, parts
        self.calls: list[_Call] = []
        self.lines: dict[int, str] = {}
        """By its position among the `calls`, where each that reduces the batch was made."""

    def on_whole(self, given: None) -> Mode:
        self.calls = []
        return _OnWhole(self)

    def blanks(self) -> dict[int, jax.Array]:
        """Zeros for each call that may turn out to reduce the batch."""
        return {i: self.blank(i) for i, call in enumerate(self.calls) if call.kind}

    def blank(self, position: int) -> jax.Array:
        return wide.full(self.calls[position].results[0], 0, dtypes.jax_dtype(self.calls[position].dtype))

    def on_part(self, given: dict[int, torch.Tensor]) -> Mode:
        return _OnPart(self, given)


class Mode(torch.overrides.TorchFunctionMode):
    """Takes apart the means whose divisor depends on values, so that both traces see only sums in their place."""

    def __init__(self, totals: Totals) -> None:
        super().__init__()
        self.totals, self._trace = totals, context.owning_trace()
        self._count = 0

    def __enter__(self) -> Mode:
        self._outer, context.around_jax = context.around_jax, self._around_jax
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        context.around_jax = self._outer
        super().__exit__(*exception)

    def _around_jax(self, function: JaxFunction, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        """JAX code counts as one call, unless it is part of a torch function or runs torch code."""
        count, results = self._count, run()
        if count != self._count or self not in torch_modes.function_modes():
            return results

        def jax_code(*args: Any, **kwargs: Any) -> Any:
            return results

        jax_code.__name__ = "JAX code"
        with torch_modes.modes_removed(self):
            closed = jax.make_jaxpr(function.forward)(*(autograd.to_array(x, None) for x in inputs))
            return self._call(jax_code, list(inputs), extents=rows.extents(closed))

    def shares(self) -> dict[int, torch.Tensor]:
        """After the block, the part's own result of each call that reduces the batch."""
        return {}

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if name == "set" or (name == "get" and _name_of(func.__self__) not in ("T", "mT")):  # An attribute.
            return func(*args, **kwargs)
        self._count += 1
        if _kind_of(name, args, kwargs) != "mean" or context.owning_trace() is not self._trace:
            return self._call(func, *args, **kwargs)
        if name in ("cross_entropy", "nll_loss", "linear_cross_entropy"):
            bound = inspect.signature(func).bind(*args, **kwargs)
            bound.apply_defaults()
            if not bound.arguments["target"].is_floating_point():
                return self._mean_over_labels(func, bound.arguments)
        if name == "ctc_loss" or not (selections := among((args, kwargs))):
            return self._call(func, *args, **kwargs)
        if isinstance(mean := func(*args, **kwargs), Selection):
            return mean
        # Each part counts by the rows that its mask selects.
        mask = part_of(selections[0]).rows.mask
        total = self._call(_weighted, mean, mask)
        return (total / self._call(torch.sum, mask)).to(mean.dtype)

    def _mean_over_labels(self, func: Any, given: dict[str, Any]) -> torch.Tensor:
        logits, target, weight = given["input"], given["target"], given["weight"]
        counted = target != (-100 if given["ignore_index"] is None else given["ignore_index"])
        count = self._call(
            torch.sum, counted if weight is None else weight[target * counted].float() * counted
        )
        is_half = logits.dtype == torch.float16 and "linear_weight" not in given
        if is_half:  # The sum would overflow.
            given = given | {"input": logits.float(), "weight": None if weight is None else weight.float()}
        names = list(itertools.takewhile(lambda name: name != "target", given))
        inputs = [given.pop(name) for name in (*names, "target")]
        total = self._call(func, *inputs, **given | {"reduction": "sum"})
        is_widened = is_half and not torch.is_autocast_enabled("cpu")
        return (total / count).to(logits.dtype if is_widened else total.dtype)


def _weighted(mean: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A mean over the selected rows, as their sum."""
    return torch.where(mask.any(), mean.to(torch.promote_types(mean.dtype, torch.float32)), 0) * mask.sum()


class _OnWhole(Mode):
    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        name, operands = _name_of(func), _shapes((args, kwargs))
        result = func(*args, **kwargs)
        if results := _results(name, args, result):
            is_one = trees.is_tensor(result) and not isinstance(result, Selection)
            is_outermost = context.owning_trace() is self._trace  # No share could leave an inner trace.
            kind = _kind_of(name, args, kwargs) if is_one and is_outermost and holds_tracer(result) else None
            numbers, constants = _numbers(name, args, kwargs), list(map(_constant, results))
            shapes = _shapes(results)
            self.totals.calls.append(
                _Call(
                    name, numbers, operands, shapes, results[0].dtype, kind, constants, kwargs.get("extents")
                )
            )
        return result


class _OnPart(Mode):
    def __init__(self, totals: Totals, given: dict[int, torch.Tensor]) -> None:
        super().__init__(totals)
        self._given, self._position, self._shares = given, 0, dict[int, torch.Tensor]()
        self._from_totals: dict[int, torch.Tensor] = {}
        """By id, the tensors without rows that were computed from a total."""
        self._counts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By id, each of the part's own counts, with its total."""
        self._orders = rows.Orders(totals.size, totals.parts)
        self._copied_views: list[tuple[Input, str]] = []

    def shares(self) -> dict[int, torch.Tensor]:
        if self._position != len(self.totals.calls):
            raise _other_way()
        for view, cause in self._copied_views:
            if view.was_written():
                raise mixing(cause)
        return self._shares

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        name, operands, position = _name_of(func), _shapes((args, kwargs)), self._position
        whole = self.totals.calls[position] if position < len(self.totals.calls) else None
        adds_up = name not in _ADDING
        if whole is not None and whole.name == name:
            given = trees.flatten((args, kwargs), trees.is_tensor)[0]
            lengths = {
                id(x): {i: b[i] for i in _differing(a, b)}
                for x, a, b in zip(given, whole.operands, operands, strict=False)
            }
            call = self._orders.before(
                name, args, kwargs, lengths, _numbers(name, args, kwargs) != whole.numbers
            )
            args, kwargs = _with_numbers_of(whole, operands != whole.operands, args, kwargs)
            adds_up = adds_up or (operands[:1] == whole.results and _is_zeros(args[0]))
            if name in (*_ARITHMETIC, "float") and dtypes.is_inexact(whole.dtype):
                args = tuple(self._counts[id(x)][1] if id(x) in self._counts else x for x in args)
        result = func(*args, **kwargs)
        if not (results := _results(name, args, result)):
            return result
        if whole is None or whole.name != name:
            raise _other_way()
        self._position += 1
        given, shapes = trees.flatten((args, kwargs), trees.is_tensor)[0], _shapes(results)
        from_totals = [x for x in given if id(x) in self._from_totals]
        if shapes == whole.results and (operands == whole.operands or name in _BY_TYPE):
            self._from_totals |= {id(x): x for x in results if from_totals}
            return result
        mixes = name == "randperm" or self._mixes(whole, args, kwargs, operands, shapes)
        mixes |= kwargs.get("extents") != whole.extents
        call = call._replace(mixes=call.mixes or mixes)
        if axes := _differing(whole.results[0], shapes[0]):
            call = call.laid_out(operands, lengths.get(id(given[0])) if given else None, shapes[0], axes[0])
        mixes |= self._orders.after(call, results, whole.constants)
        if shapes == whole.results and whole.kind and adds_up and "out" not in kwargs and not mixes:
            if result is given[0]:
                self._from_totals[id(result)] = result
                return result.copy_(self._total(position, whole, result.clone()))
            total = self._total(position, whole, result)
            self._counts |= {id(result): (result, total)} if name in _COUNTING else {}
            return result if name in _COUNTING else total
        # As positions or sizes, the whole batch's integers would not fit the part's rows.
        misfit = name not in _ARITHMETIC and any(not dtypes.is_inexact(x.dtype) for x in from_totals)
        if shapes == whole.results or misfit or mixes:
            constants = whole.constants if shapes == whole.results else [None] * len(results)
            new = {id(x): self._marked(name, x, c, given) for x, c in zip(results, constants, strict=True)}
            return trees.map_leaves(lambda x: new[id(x)], result, trees.is_tensor)
        return result

    def _total(self, position: int, whole: _Call, share: torch.Tensor) -> torch.Tensor:
        self._shares[position], self.totals.lines[position] = share, f"{whole.name}(){errors.users_line()}"
        total, parts = self._given[position], self.totals.parts
        result: Any = share / parts if whole.kind == "mean" else share.clone()  # For torch's own autograd.
        # The parts' gradients are averaged. The total is in the carrier so that its readers can be found.
        carrier = torch.add(total, result, alpha=parts) if dtypes.is_inexact(share.dtype) else None
        result._view.write(
            values.under_no_grad(array_of(total), None if carrier is None else array_of(carrier))
        )
        self._from_totals[id(result)] = result
        return result

    def _mixes(
        self, whole: _Call, args: Any, kwargs: Any, operands: list[Shape], shapes: list[Shape]
    ) -> bool:
        """Whether a result with rows is other than the part's piece of the whole batch's result."""
        name, pairs = whole.name, list(zip(whole.results, shapes, strict=False))
        if len(shapes) != len(whole.results) or any(
            a != b and math.prod(a) != self.totals.parts * math.prod(b) for a, b in pairs
        ):
            return True
        if name == "einsum" and isinstance(args[0], str):  # Rows under two letters meet one another.
            terms = zip(
                args[0].replace(" ", "").partition("->")[0].split(","), whole.operands, operands, strict=False
            )
            return len({term[i] for term, a, b in terms if "." not in term for i in _differing(a, b)}) > 1
        if whole.extents is not None:  # JAX code may have split the batch in halves, for instance.
            return any(a[i] % self.totals.size for a, b in pairs for i in _differing(a, b))
        i = int(name in (*_ATTENTION, "isin", "bucketize") and len(operands) > 1)  # What it searches.
        if not operands or not (axes := _differing(first := whole.operands[i], operands[i])):
            return False
        if name in _SLICING and len(operands) == 1:
            return any(
                [a[i] for i in _differing(a, b)] != [first[i] for i in axes] for a, b in pairs if a != b
            )
        if name in ("view", "reshape", "unflatten"):  # Such as the two halves of the batch.
            return any(
                a[i] % self.totals.size and math.prod(a[:i]) > 1 for a, b in pairs for i in _differing(a, b)
            )
        return any(dim is None or dim % len(first) in axes for dim in _combined_dims(name, args, kwargs))

    def _marked(self, name: str, x: Any, constant: Any, given: list[Any]) -> torch.Tensor:
        cause, is_in_place = f"{name}(){errors.users_line()}", any(x is operand for operand in given)
        if constant is not None:
            return x.copy_(constant()) if is_in_place else constant()
        if isinstance(x, Selection):
            raise mixing(cause)
        if not holds_tracer(x):
            return x
        bases = [y._view.storage for y in given if isinstance(y, Tensor) and not isinstance(y, Selection)]
        is_view = not is_in_place and any(x._view.storage is base for base in bases)
        x = x.clone() if is_view else x  # Its base must stay unmarked.
        x._view.write(wide.keeping(functools.partial(checkpoint_name, name=MARK + cause), array_of(x)))
        self._copied_views += [(Input(x), cause)] * is_view
        return x


def _combined_dims(name: str, args: Any, kwargs: Any) -> Iterable[int | None]:
    """Those along which a call combines or moves its operand's values. None stands for all."""
    if name in _ATTENTION:
        return [_ATTENTION[name]]
    if name in ("isin", "bucketize", "linalg_qr", "linalg_svd", "linalg_pinv", "svd", "qr", "pinverse"):
        return [None if name in ("isin", "bucketize") else -2]
    if name in _RECURRENT:
        return [int(args[0].ndim == 3 and args[-1])]  # That is `batch_first`.
    if window := re.fullmatch(r".*(?:conv|pool).*(\d)d\w*", name):
        return range(-int(window[1]), 0)
    first = trees.flatten((args, kwargs), trees.is_tensor)[0][0]
    if name in ("cross_entropy", "nll_loss"):
        return [min(1, first.ndim - 1)]
    # A router sorts by integers, and puts the rows back in their order.
    if name not in _ALONG or (name in ("sort", "argsort") and not first.is_floating_point()):
        return range(-_LAST.get(name, 0), 0)
    place, default = _ALONG[name]
    dims = args[place:] if name == "flip" else args[place : place + 1]
    return jax.tree.leaves(dims or kwargs.get("dim", kwargs.get("dims", kwargs.get("axis")))) or [default]


def _other_way() -> ValueError:
    return mixing(f"code that takes another way for a part than for the whole batch{errors.users_line()}")


def _name_of(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_")


def _kind_of(name: str, args: Any, kwargs: Any) -> str | None:
    reduction = kwargs.get("reduction")
    if reduction is None or kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        return "sum" if name == "weighted" else _KINDS.get(name)
    if reduction == "mean" and name in ("mse_loss", "l1_loss") and kwargs.get("weight") is not None:
        return None  # They divide by the sum of the weights.
    return {"sum": "sum", "mean": "mean", "batchmean": "mean"}.get(reduction)


def _shapes(tree: Any) -> list[Shape]:
    tensors = trees.flatten(tree, trees.is_tensor)[0]
    return [tuple((part_of(x).data if isinstance(x, Selection) else x).shape) for x in tensors]


def _results(name: str, args: Any, result: Any) -> list[Any]:
    return [args[0]] if name == "setitem" else trees.flatten(result, trees.is_tensor)[0]


def _differing(a: Shape, b: Shape) -> list[int]:
    return [i for i, (m, n) in enumerate(zip(a, b, strict=True)) if m != n] if len(a) == len(b) else []


def _is_zeros(x: torch.Tensor) -> bool:
    return not holds_tracer(x) and not x.any()


def _constant(x: Any) -> Any:
    if holds_tracer(x):
        return None
    if not isinstance(x, Tensor):
        return x.clone
    value = value_of(x)
    return lambda: Tensor.wrap(values.evaluate(value))


def _numbers(name: str, args: Any, kwargs: Any) -> dict[int | str, Any]:
    kinds = (int, float, list) if name in ("tensor", "as_tensor", "new_tensor") else (int, float)
    found = {key: x for key, x in (*enumerate(args), *kwargs.items()) if type(x) in kinds}
    return {key: x for key, x in found.items() if not trees.flatten(x)[0]}


def _with_numbers_of(whole: _Call, has_rows: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An integer that is a size, or that goes into the positions of rows, stays the part's."""
    takes_values = whole.name in _FROM_NUMBERS or (
        whole.name in _ARITHMETIC and (dtypes.is_inexact(whole.dtype) or not has_rows)
    )

    def chosen(key: int | str, own: Any) -> Any:
        number = whole.numbers.get(key, own)
        if type(own) is not type(number) or (type(own) is list and len(own) != len(number)):
            return own
        return number if takes_values or type(own) is float else own

    return tuple(itertools.starmap(chosen, enumerate(args))), {k: chosen(k, x) for k, x in kwargs.items()}
