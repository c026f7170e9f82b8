"""The one table of operators. Eager calls, jit and export all read it.

An operator gets a JAX `lowering`, a `view`, or a `decomposition` into other torch operators. In-place
and `out=` forms are derived from the functional form, and whatever is not here goes to torch's own
decompositions. Another library's operator is registered by its name, such as `"torchvision::nms"`.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import torch

from flaxbridge.base.compat import torch_ops
from flaxbridge.base.failures import Checks


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for an operator that this release of torch lacks, and for each of its overloads."""

    packet: str

    def __getattr__(self, overload: str) -> Absent:
        if overload.startswith("__"):
            raise AttributeError(overload)
        return self


class _Aten:
    """`torch.ops.aten`. Releases add and remove operators, and one that is gone must not break the others."""

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = getattr(torch.ops.aten, name, Absent(name))
        return vars(self)[name]


aten: Any = _Aten()

Function = TypeVar("Function", bound=Callable[..., Any])
Precision = Literal["matmul", "convolution"]


@dataclasses.dataclass(frozen=True, eq=False)
class Lowering:
    fn: Callable[..., Any]
    keywords: frozenset[str]
    check: Callable[..., Checks] | None = None
    meta: Callable[..., Any] | None = None
    precision: Precision | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ViewLowering:
    get: Callable[..., Any]
    put: Callable[..., Any] | None = None


@dataclasses.dataclass
class Rule:
    lowering: Lowering | None = None
    view: ViewLowering | None = None
    decomposition: Callable[..., Any] | None = None


TABLE: dict[Any, Rule] = {}
COMPOSITES: set[Any] = set()
"""The operators that are caught where Python calls them."""
SKIPPED: set[str] = set()
"""The operators that have a rule, and that this release of torch lacks."""


def rule_for(op: Any) -> Rule:
    """An empty one if the table has none."""
    return TABLE.get(op) or TABLE.get(op.name(), Rule())


def lowering(
    *ops: Any,
    check: Callable[..., Checks] | None = None,
    meta: Callable[..., Any] | None = None,
    precision: Precision | None = None,
) -> Callable[[Function], Function]:
    """Registers a pure JAX function for ATen overloads, or for all functional overloads of a packet.

    The function runs under `jax.jit`, and JAX differentiates it. It is called with every positional
    argument of the schema (defaults filled in; `int[2]` given one value is repeated), tensors as arrays
    and all else static. A `Tensor` argument of a binary operator may be a Python number. Keyword-only
    arguments come by name, except that `dtype`, `layout`, `device`, `pin_memory`, `memory_format` and
    `non_blocking` come only if the function names them, and `generator` never does. Three more keywords
    are passed to a function that names them:

    - `out`: the result's `jax.ShapeDtypeStruct` (a tuple of them for several), from torch's meta kernel;
    - `strides`: those of each tensor argument, which hint at how its array is stored;
    - `key`: a fresh random key.

    Results are cast to the meta kernel's dtypes and must have its shapes; where it gives None, the
    result is dropped. Registered for an in-place operator with no functional form, the function returns
    the new value of the first argument.

    Args:
        check: takes the same arguments (without `out` and `key`), and yields a `Check` for each of
            torch's errors about values, such as an index out of range.
        meta: replaces torch's meta kernel, where that is missing, accepts what the CPU kernel refuses or
            gives other shapes. It takes the schema's arguments, defaults filled in, with meta tensors.
        precision: which of torch's float32 precision settings the function's products follow. All other
            lowerings multiply at full precision.
    """

    def register(fn: Function) -> Function:
        parameters = inspect.signature(fn).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        _set(ops, "lowering", Lowering(fn, keywords, check, meta, precision))
        return fn

    return register


def composite(*ops: Any, precision: Precision | None = None) -> Callable[[Function], Function]:
    """Registers a JAX function for an operator that torch would take apart before dispatching it.

    It is caught where Python calls it, and `backward()` differentiates it with `jax.vjp`. The function is
    called like a `lowering`, but no meta kernel runs: there is no `out`, and it checks its own arguments.
    It may name the keyword `settings` to get the environment's `AttentionSettings`. Its `key` is a
    function that gives the key, so that a call without dropout draws nothing.
    """

    def register(fn: Function) -> Function:
        COMPOSITES.update(op.overloadpacket for op in _overloads(ops))
        return lowering(*ops, precision=precision)(fn)

    return register


def above_autograd(*packets: Any) -> None:
    """Runs these operators' `decomposition` where Python calls them, so that autograd records its parts."""
    COMPOSITES.update(op.overloadpacket for op in _overloads(packets))


def view(*ops: Any, put: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Registers `get(base, *args, out=...)`, which reads a view of the first argument.

    `put(base, new, *args)` gives the base after the view was overwritten with `new`. Without it, the
    write is scattered to the positions that `get` reads.
    """

    def register(fn: Function) -> Function:
        _set(ops, "view", ViewLowering(fn, put))
        return fn

    return register


def decomposition(*ops: Any) -> Callable[[Function], Function]:
    """Registers a function written in torch, called with the schema's arguments, defaults filled in.

    It serves operators that write to several arguments, and those whose shapes depend on values: it may
    read a value with `.item()`, which raises a clear error under jit. New tensors need `device=x.device`.
    If it returns `NotImplemented`, the operator's lowering (or else torch's decomposition) runs.
    """

    def register(fn: Function) -> Function:
        _set(ops, "decomposition", fn)
        return fn

    return register


def use_torch_composition(*ops: Any) -> None:
    """Runs torch's C++ `CompositeExplicitAutograd` kernel, which calls other operators, for each of `ops`.

    Only for kernels that never touch a tensor's memory themselves.
    """
    for op in _overloads(ops):
        _set((op,), "decomposition", torch_ops.explicit_composition(op))


def _set(ops: tuple[Any, ...], field: str, value: Any) -> None:
    for op in _overloads(ops):
        rule = TABLE.setdefault(op, Rule())
        if getattr(rule, field) is not None:
            raise ValueError(f"{op} already has a {field}.")
        setattr(rule, field, value)


def _overloads(ops: tuple[Any, ...]) -> Iterator[Any]:
    for op in ops:
        if isinstance(op, Absent):
            SKIPPED.add(op.packet)
        elif torch_ops.is_packet(op):
            yield from (o for o in torch_ops.overloads(op) if not torch_ops.schema(o).outs)
        else:
            yield op
