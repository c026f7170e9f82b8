"""Gives a kernel its own backward pass without losing forward mode.

`jax.custom_vjp` makes `jax.jvp` an error, and inside a trace nobody knows yet which of the two will be
asked for. So the kernel's tangent is a linear primitive: evaluated, it is the forward-mode derivative;
transposed, as reverse mode does, it is the backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flaxbridge.kernels.attention.call import Call
from flaxbridge.kernels.primitives import varying_like, widen

# forward(call) gives the output and the softmax's statistics.
Forward = Callable[[Call], tuple[Array, Any]]
# backward(call, out, statistics, d_out, with_bias=...) gives the gradients of q, k, v and, if asked, bias.
Backward = Callable[..., tuple[Array, ...]]

_INPUTS = ("q", "k", "v", "bias")


def attend_with(forward: Forward, backward: Backward, call: Call) -> Array:
    """Run `forward`, with `backward` as its gradient. JAX must be able to differentiate both in turn."""
    # Loop carries and branches then have one type, and JAX sums the gradient of a replicated operand.
    call = varying_like(call, call)

    @jax.custom_jvp
    def attend(call: Call) -> Array:
        return forward(call)[0]

    def attend_jvp(primals: tuple[Call], tangents: tuple[Any]) -> tuple[Array, Array]:
        (call,), (moved,) = primals, tangents
        # An additive mask is a bias too, and its gradient would be as large as the scores.
        with_bias = call.bias is not None and not isinstance(moved.bias, SymbolicZero)
        names = _INPUTS if with_bias else _INPUTS[:3]
        out, statistics = forward(call)
        saved, tree = jax.tree.flatten((out, statistics, call))

        def push(saved: Sequence[Array], directions: Sequence[Array]) -> Array:
            call = jax.tree.unflatten(tree, saved)[2]
            return jax.jvp(
                lambda *inputs: forward(call.replace(**dict(zip(names, inputs, strict=True))))[0],
                [getattr(call, name) for name in names],
                list(directions),
            )[1]

        def pull(saved: Sequence[Array], d_out: Array) -> tuple[Array, ...]:
            out, statistics, call = jax.tree.unflatten(tree, saved)
            return backward(call, out, statistics, d_out, with_bias=with_bias)

        directions = [
            jnp.zeros_like(getattr(call, name))
            if isinstance(step := getattr(moved, name), SymbolicZero)
            else step
            for name in names
        ]
        return out, _tangent.bind(*saved, *directions, push=push, pull=pull, count=len(saved))

    attend.defjvp(attend_jvp, symbolic_zeros=True)
    return attend(call)


def derived_like(kernel: Callable[..., Any], equivalent: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, with the derivatives of a plain function equal to it.

    They are taken in float32 at least: their terms cancel, and rounded to half precision they would not.
    """

    @jax.custom_jvp
    def wrapped(*args: Any) -> Any:
        return kernel(*args)

    @wrapped.defjvp
    def wrapped_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        results = wrapped(*primals)
        moved = jax.jvp(lambda *args: equivalent(*jax.tree.map(widen, args)), primals, tangents)[1]
        return results, jax.tree.map(lambda tangent, result: tangent.astype(result.dtype), moved, results)

    return wrapped


# Its operands are `count` saved arrays, the output first, and then the directions in which it is linear.
_tangent = Primitive("attention_tangent")


def _evaluate(*operands: Array, push: Callable[..., Array], pull: Any, count: int) -> Array:
    return push(operands[:count], operands[count:])


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def evaluate(moved: dict[int, Array]) -> Array:
        return _evaluate(*(moved.get(index, primal) for index, primal in enumerate(primals)), **params)

    return jax.jvp(evaluate, [{i: primals[i] for i in moving}], [{i: tangents[i] for i in moving}])


def _transpose(d_out: Any, *operands: Any, push: Any, pull: Callable[..., Any], count: int) -> list[Any]:
    if isinstance(d_out, ad.Zero):
        return [None] * len(operands)
    gradients = zip(operands[count:], pull(operands[:count], d_out), strict=True)
    return [None] * count + [gradient if ad.is_undefined_primal(x) else None for x, gradient in gradients]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, push: Any, pull: Any, count: int
) -> tuple[Array, int]:
    # The output gives the result its type and each direction gets its own gradient, so these are mapped.
    saved_axes = (0, *(None if axis is None else 0 for axis in axes[1:count]))
    leading = saved_axes + (0,) * (len(operands) - count)
    operands = jax.vmap(lambda *arrays: arrays, tuple(axes), leading)(*operands)
    mapped = functools.partial(jax.vmap, in_axes=(saved_axes, 0))
    return _tangent.bind(*operands, push=mapped(push), pull=mapped(pull), count=count), 0


_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda out, *operands, **params: out)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_tangent] = _differentiate
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_tangent] = _batch
