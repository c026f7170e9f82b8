"""The tensors that a compiled call on a GPU makes on the CPU, as a factory does by default.

The program computes them with the rest. They only report the CPU, and are there if they are results.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import Any

import torch

from flaxbridge.base import trees
from flaxbridge.tensor.context import context
from flaxbridge.tensor.layout import MARKER
from flaxbridge.tensor.tensor import Tensor

_BETWEEN = "torch.", "flaxbridge.dispatch.", "flaxbridge.tensor.", "flaxbridge.base."


def _storages() -> set[Any] | None:
    return next(
        (x.on_host for x in context.scopes() if x.device is not None and x.device.type != "cpu"), None
    )


def holds(tensor: Any) -> bool:
    if (storages := _storages()) is None or not isinstance(tensor, torch.Tensor):
        return False
    return tensor._view.storage in storages if isinstance(tensor, Tensor) else tensor.is_cpu


def _names_the_cpu(device: Any) -> bool:
    """This package's own torch code, such as an exported graph, means the call's device by it."""
    homes = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return device.type == "cpu" and not next(x for x in homes if not x.startswith(_BETWEEN)).startswith(
        "flaxbridge."
    )


def note(results: Any, device: torch.device | None, operands: Iterable[torch.Tensor] = ()) -> None:
    """Results are on the `device` that was named, and otherwise on the CPU if all the operands are."""
    if (storages := _storages()) is None:
        return
    operands = list(operands)
    is_named = device is not None and device != MARKER
    if _names_the_cpu(device) if is_named else operands and all(map(holds, operands)):
        older = {x._view.storage for x in operands if isinstance(x, Tensor)}
        storages |= {x._view.storage for x in trees.flatten(results)[0] if isinstance(x, Tensor)} - older


def left(tensor: Any) -> Any:
    """A new tensor, which is a copy of one on the CPU to the call's device."""
    (_storages() or set()).discard(tensor._view.storage)
    return tensor
