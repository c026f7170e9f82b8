"""The name of a lowering in a trace. For the operators that a rewrite looks at, it includes the static arguments."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from flaxbridge.base.compat import torch_ops
from flaxbridge.ops.table import aten

TENSOR = "tensor"
_WITH_ARGUMENTS = {aten.addmm, aten.add, aten.mul, aten.div, aten._log_softmax, aten.nll_loss_forward}


def name_for(op: Any, arguments: Sequence[Any]) -> str:
    """Such as `mul["tensor", 0.5]`. The arguments are all of the schema's."""
    name = torch_ops.schema(op).name
    if op.overloadpacket not in _WITH_ARGUMENTS:
        return name
    given = [TENSOR if isinstance(x, torch.Tensor) else x for x in arguments]
    return name + json.dumps(given, default=lambda x: type(x).__name__)


def operator_of(equation: Any) -> tuple[str, list[Any]]:
    """The name of its operator or primitive, and the arguments if they are known."""
    if equation is None:
        return "", []
    name, bracket, rest = str(equation.params.get("name") or equation.primitive.name).partition("[")
    return name, json.loads(bracket + rest) if rest.startswith(f'"{TENSOR}"') else []
