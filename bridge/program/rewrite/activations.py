"""Finds the activation between two matmuls, and has the backward pass compute it again from its inputs.

Of one that a model writes out, as GPT-2 does, XLA would save a float32 intermediate. Of a gated one, the product is
not saved either: that costs one more write, and frees a third of the largest activations.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal

from flaxbridge.dispatch.names import operator_of
from flaxbridge.program.graph import Step, bind

MATMULS = "mm", "addmm", "_grouped_mm"
_WRITTEN_OUT = {"tanh", "erf", "sigmoid"}
_CURVES = _WRITTEN_OUT | {"silu", "gelu"}
_CHEAP = _CURVES | {"mul", "div", "add", "pow", "clamp", "fence", "_to_copy", "clone", "reshape", "slice"}
_MOST_STEPS = 24
# A smaller activation is not worth the time that tracing a checkpoint takes.
_LEAST_ELEMENTS = 2**20


def match(matmul: Any, maker: Callable[..., Any]) -> Any:
    rows = matmul.invars[operator_of(matmul)[0] == "addmm"]
    if jax.export.is_symbolic_dim(size := rows.aval.size) or size < _LEAST_ELEMENTS or maker(rows) is None:
        return None
    steps: list[Any] = []
    if not _collect(rows, maker, steps, 0):
        return None
    names, sources = {operator_of(step)[0] for step in steps}, _inputs(steps)
    # The experts' code masks the rows that no expert took.
    if not all(operator_of(maker(x, shared=True))[0] in (*MATMULS, "masked_fill") for x in sources):
        return None
    is_gated = sum(x.aval.size for x in sources) == 2 * size
    if not names & (_CURVES if is_gated else _WRITTEN_OUT):
        return None
    operands = _inputs([*steps, matmul])

    def activated_matmul(*arrays: Any) -> list[Any]:
        values = dict(zip(operands, arrays, strict=True))
        if is_gated:
            return jax.checkpoint(lambda: _run([*steps, matmul], values))()
        return _run([matmul], values | {rows: jax.checkpoint(lambda: _run(steps, values))()[0]})

    return activated_matmul, operands


def _collect(value: Any, maker: Callable[..., Any], steps: list[Any], depth: int) -> bool:
    """Adds the cheap steps behind a value in the order that they run, unless they are too many."""
    step = maker(value, shared=True)
    if operator_of(step)[0] not in _CHEAP or any(step is known for known in steps):
        return True
    if depth + len(steps) > _MOST_STEPS or not all(_collect(x, maker, steps, depth + 1) for x in step.invars):
        return False
    steps.append(step)
    return True


def _inputs(steps: list[Any]) -> list[Any]:
    made = {x for step in steps for x in step.outvars}
    return list(
        {x: None for step in steps for x in step.invars if not isinstance(x, Literal) and x not in made}
    )


def _run(steps: list[Any], given: dict[Any, Any]) -> list[Any]:
    """The results of the last step."""
    values = dict(given)
    for step in steps:
        results = bind(
            Step("", step, [], []), [x.val if isinstance(x, Literal) else values[x] for x in step.invars]
        )
        values.update(zip(step.outvars, results, strict=True))
    return results
