"""What a tensor holds: an array, a tracer, or a lazy constant, which no traced input touches.

Inside a trace, `torch.arange(n)` must stay readable by Python (models branch on their masks), yet must not
be baked into the program as a constant. So it is kept as the steps that make it, evaluated when Python reads it and
staged when a traced operator consumes it.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxbridge.base import errors, unrecorded, wide
from flaxbridge.base.compat import jax_core
from flaxbridge.ops.pointwise.elementwise import with_tangent_of
from flaxbridge.tensor import meshes, pending
from flaxbridge.tensor.context import context

Value = Any
Tracer = jax.core.Tracer


class LazyConstant:
    __slots__ = ("evaluated", "fn", "inputs", "staged", "staged_in")

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Value]) -> None:
        self.fn = fn
        self.inputs = inputs
        self.evaluated: Any = None
        self.staged: Any = None
        self.staged_in: Callable[[], Any] | None = None

    def _known(self, trace: Any) -> Any:
        if trace is None:
            return self.evaluated
        return self.staged if self.staged_in is not None and self.staged_in() is trace else None

    def run(self, trace: Any) -> Any:
        """The value in `trace`, or concretely for None. A loop, as chains outgrow Python's stack."""
        pending = [self]
        while pending:
            constant = pending[-1]
            missing = [x for x in constant.inputs if type(x) is LazyConstant and x._known(trace) is None]
            if constant._known(trace) is not None:
                pending.pop()
            elif missing:
                pending.extend(missing)
            else:
                result = constant.fn(
                    *(x._known(trace) if type(x) is LazyConstant else x for x in constant.inputs)
                )
                if trace is None:
                    constant.evaluated = result
                else:
                    constant.staged, constant.staged_in = result, weakref.ref(trace)
        return self._known(trace)


def stage(value: Value) -> jax.Array:
    """The value as an array of the running trace, or a concrete one outside traces."""
    return value.run(jax_core.current_trace()) if type(value) is LazyConstant else value


def evaluate(value: Value) -> jax.Array:
    """The value, with a lazy constant computed now. A tracer stays one."""
    if type(value) is not LazyConstant:
        return value
    with jax_core.eagerly():
        return value.run(None)


def concrete(value: Value) -> jax.Array:
    """The value for Python to read. Under `jax.grad` alone even a tracer has one."""
    pending.settle(wait=True)
    if not is_unknown(value):
        return evaluate(value.to_concrete_value() if isinstance(value, Tracer) else value)
    if context.reader is None:
        raise errors.traced_value()
    return context.reader(value)


def is_unknown(value: Value) -> bool:
    return isinstance(value, Tracer) and value.to_concrete_value() is None


def _can_wait(inputs: Sequence[Value]) -> bool:
    return jax_core.current_trace() is not None and not any(isinstance(x, Tracer) for x in inputs)


def compute(fn: Callable[..., jax.Array], *inputs: Value) -> Value:
    """`fn(*inputs)`, or a lazy constant for it inside a trace that none of the inputs belongs to."""
    fn = functools.partial(wide.keeping, fn)
    return LazyConstant(fn, inputs) if _can_wait(inputs) else fn(*map(stage, inputs))


def compute_many(
    fn: Callable[..., Sequence[jax.Array]], inputs: Sequence[Value], count: int
) -> Sequence[Value]:
    """Like `compute`, for a function with `count` results that sees to 64-bit types itself."""
    if not _can_wait(inputs):
        return fn(*map(stage, inputs))
    whole = LazyConstant(fn, inputs)
    return [LazyConstant(operator.itemgetter(i), (whole,)) for i in range(count)]


def carries_gradient(value: Value) -> bool:
    return isinstance(value, Tracer) and jnp.issubdtype(value.dtype, jnp.inexact)


def stop_gradient(value: Value) -> Value:
    return jax.lax.stop_gradient(value) if carries_gradient(value) else value


def with_gradient_of(carrier: Value, value: Value) -> Value:
    """`value`, differentiated as if it were `carrier`: what a write that autograd doesn't see leaves."""
    if not carries_gradient(carrier):
        return stop_gradient(value)
    return with_tangent_of(carrier, meshes.split_like(carrier, stage(stop_gradient(value))))


def under_no_grad(value: Value, carrier: Value = None) -> Value:
    """`with_gradient_of`, in reverse mode alone. Torch's forward mode takes no notice of grad mode."""
    if carries_gradient(carrier):
        return unrecorded.primitive.bind(meshes.split_like(carrier, stage(value)), carrier)
    return unrecorded.primitive.bind(value) if carries_gradient(value) else value
