"""Finds a projection whose logits serve only a cross-entropy, and hands both to one kernel that never holds them all.

Between the two, the logits may be reshaped, sliced by rows, converted, scaled and softcapped.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxbridge.base import failures
from flaxbridge.dispatch.names import TENSOR, operator_of
from flaxbridge.kernels.cross_entropy import Options
from flaxbridge.ops.nn import losses
from flaxbridge.program.graph import equations

Maker = Callable[[Any], Any]


@dataclasses.dataclass
class _Projection:
    operands: list[Any]
    """The hidden states, the transposed weight, and any bias."""
    precision: Any
    views: list[Any] = dataclasses.field(default_factory=list)
    """The reshapes and slices of the logits' rows."""
    inner: float = 1.0
    outer: float | None = None
    """The factors before and after a `tanh`."""


def match(loss: Any, maker: Maker) -> Any:
    arguments = operator_of(loss)[1]
    if len(loss.invars) != arguments.count(TENSOR):
        return None
    *_, reduction, ignore_index = arguments
    softmax = maker(loss.invars[0])
    if operator_of(softmax)[0] == "_to_copy":  # Autocast's.
        softmax = maker(softmax.invars[0])
    if reduction == losses.NONE or operator_of(softmax) not in [
        ("_log_softmax", [TENSOR, d, False]) for d in (1, -1)
    ]:
        return None
    if (found := _projection(softmax.invars[0], maker)) is None or not _gains(found, softmax.invars[0].aval):
        return None
    count, dtype = len(found.operands), loss.outvars[0].aval.dtype

    def linear_cross_entropy(*arrays: Any) -> list[Any]:
        (hidden, matrix, *bias), (labels, *class_weights) = arrays[:count], arrays[count:]
        results = losses.projected_nll(
            functools.reduce(_viewed, found.views, hidden),
            matrix.T,
            bias[0].ravel() if bias else None,
            failures.clipped(labels),
            class_weights[0] if class_weights else None,
            reduction,
            ignore_index,
            Options(found.precision, found.inner, found.outer),
        )
        return [x.astype(dtype) for x in results[: len(loss.outvars)]]

    return linear_cross_entropy, [*found.operands, *loss.invars[1:]]


def _gains(found: _Projection, logits: Any) -> bool:
    """Logits that are smaller than the weight's gradient save no memory. Explicit axes are left to XLA."""
    (rows, vocabulary), size = logits.shape if logits.ndim == 2 else (0, 0), found.operands[0].aval.shape[1]
    if any(map(jax.export.is_symbolic_dim, (rows, vocabulary, size))) or logits.sharding.mesh.explicit_axes:
        return False
    return vocabulary > size and 2 * rows > size


def _projection(logits: Any, maker: Maker) -> _Projection | None:
    """How the logits were made, if by steps that the kernel can take and that nothing else reads."""
    if (step := maker(logits)) is None or not jnp.issubdtype(logits.aval.dtype, jnp.floating):
        return None
    name, arguments = operator_of(step)
    if name == "mm" or (name, arguments) == ("addmm", [TENSOR] * 3 + [1, 1]):
        *bias, hidden, matrix = step.invars
        dots = [x for x in equations(step.params["jaxpr"]) if x.primitive is lax.dot_general_p]
        fits = len(dots) == 1 and all(_is_one_row(x, logits) for x in bias)
        return _Projection([hidden, matrix, *bias], dots[0].params["precision"]) if fits else None
    source = step.invars[0] if step.invars else None
    if source is None or source.aval.shape[-1:] != logits.aval.shape[-1:]:
        return None
    if (found := _projection(source, maker)) is None:
        return None
    is_plain = found.inner == 1 and found.outer is None
    if name in ("reshape", "slice") and step.params.get("dimensions") is None:
        found.views.append(step)
    elif (
        name in ("mul", "div")
        and len(arguments) == 2
        and isinstance(arguments[1], int | float)
        and arguments[1]
    ):
        factor = arguments[1] if name == "mul" else 1 / arguments[1]
        if found.outer is None:
            found.inner *= factor
        else:
            found.outer *= factor
    elif name == "tanh" and found.outer is None:
        found.outer = 1.0
    elif (name, arguments) == ("add", [TENSOR, TENSOR, 1]) and is_plain and len(found.operands) == 2:
        found.operands.append(step.invars[1])
        return (
            found if _is_one_row(step.invars[1], logits) and source.aval.shape == logits.aval.shape else None
        )
    elif name not in ("_to_copy", "clone"):
        return None
    return found


def _is_one_row(bias: Any, logits: Any) -> bool:
    return bias.aval.shape[-1:] == logits.aval.shape[-1:] == (bias.aval.size,)


def _viewed(hidden: jax.Array, view: Any) -> jax.Array:
    """The same rows of the hidden states as `view` takes of the logits."""
    if view.primitive is lax.reshape_p:
        return hidden.reshape(*view.outvars[0].aval.shape[:-1], hidden.shape[-1])
    starts, limits, strides = (view.params[name] for name in ("start_indices", "limit_indices", "strides"))
    return hidden[tuple(map(slice, starts, limits, strides or [1] * hidden.ndim))[:-1]]
