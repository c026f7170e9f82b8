"""Finds a matmul of `activation(gate) * up`, and has the backward pass compute that product again.

The pass reads the gate and `up` anyway, so one more write saves a third of the largest activations.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal

from flaxbridge.dispatch.names import TENSOR, operator_of
from flaxbridge.program.graph import Step, bind

_ACTIVATIONS = "silu", "gelu"
# A smaller product is not worth the time that tracing a checkpoint takes.
_LEAST_ELEMENTS = 2**20


def match(matmul: Any, maker: Callable[[Any], Any]) -> Any:
    rows = matmul.invars[operator_of(matmul)[0] == "addmm"]
    if jax.export.is_symbolic_dim(rows.aval.size) or rows.aval.size < _LEAST_ELEMENTS:
        return None
    steps = [maker(rows), matmul]
    while operator_of(steps[0])[0] in ("reshape", "_to_copy"):
        steps.insert(0, maker(steps[0].invars[0]))
    if operator_of(steps[0]) != ("mul", [TENSOR, TENSOR]):
        return None
    activations = [step for x in steps[0].invars if operator_of(step := maker(x))[0] in _ACTIVATIONS]
    if not activations:
        return None
    steps = activations + steps
    made = {x for step in steps for x in step.outvars}
    operands = list(
        {x: None for step in steps for x in step.invars if not isinstance(x, Literal) and x not in made}
    )

    def gated_matmul(*arrays: Any) -> list[Any]:
        values = dict(zip(operands, arrays, strict=True))
        for step in steps:
            given = [x.val if isinstance(x, Literal) else values[x] for x in step.invars]
            values.update(zip(step.outvars, bind(Step("", step, [], []), given), strict=True))
        return [values[x] for x in matmul.outvars]

    return jax.checkpoint(gated_matmul), operands
