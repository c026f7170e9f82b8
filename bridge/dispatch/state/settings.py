"""The libraries' settings that traced code may depend on, and how to ask for them."""

from __future__ import annotations

import decimal
from collections.abc import Callable
from typing import Any

import torch

Question = Callable[[], Any]
_cudnn, _distributed = torch.backends.cudnn, torch.distributed


def _cudnn_flags() -> str:
    return f"{_cudnn.enabled} {_cudnn.benchmark} {_cudnn.deterministic}"


def _process_group() -> str:
    has_one = _distributed.is_available() and _distributed.is_initialized()
    return f"{_distributed.get_rank()} of {_distributed.get_world_size()}" if has_one else ""


def _validation() -> bool:
    return bool(vars(torch.distributions.Distribution)["_validate_args"])


def _decimal_context() -> str:
    return f"{decimal.getcontext().prec} {decimal.getcontext().rounding}"


_PLAIN = torch.get_num_threads, torch.is_anomaly_enabled, torch.are_deterministic_algorithms_enabled
_ON_GROUPS = [
    getattr(_distributed, x, _distributed) for x in ("is_initialized", "get_rank", "get_world_size")
]
_BY_ID: dict[int, Question] = {
    **{id(x): x for x in _PLAIN},
    **dict.fromkeys(map(id, _ON_GROUPS), _process_group),
    id(_cudnn): _cudnn_flags,
    id(decimal.Decimal): _decimal_context,
}


def question_for(x: Any) -> Question | None:
    """If code that uses `x` depends on one."""
    if issubclass(type(x), type) and issubclass(x, torch.distributions.Distribution):
        return _validation
    return _BY_ID.get(id(x))
