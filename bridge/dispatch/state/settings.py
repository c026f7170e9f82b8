"""The libraries' settings that traced code may read or change, and how to ask for them and set them."""

from __future__ import annotations

import contextlib
import dataclasses
import decimal
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_backends, _distributed = torch.backends, torch.distributed


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    ask: Callable[[], dict[str, Any]]
    tell: Callable[..., Any] = dict
    """Takes the answer as keywords. By default the setting stays as it is."""


def _of_pair(get: Callable[[], Any], put: Callable[[Any], Any] = id) -> Setting:
    def ask() -> dict[str, Any]:
        # Torch has no answer about TF32 in its older terms, once its newer ones have been used.
        with contextlib.suppress(RuntimeError):
            return {"value": get()}
        return {}

    return Setting(ask, lambda **answer: [put(x) for x in answer.values()])


def _of_flag(owner: Any, name: str) -> Setting:
    return _of_pair(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _process_group() -> str:
    has_one = _distributed.is_available() and _distributed.is_initialized()
    return f"{_distributed.get_rank()} of {_distributed.get_world_size()}" if has_one else ""


def _decimal_context() -> str:
    return f"{decimal.getcontext().prec} {decimal.getcontext().rounding}"


def _by_id() -> dict[int, list[Setting]]:
    cuda, cudnn, mha = _backends.cuda, _backends.cudnn, _backends.mha
    pairs: list[Any] = [
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    ]
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        pairs.append((getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")))
    found = {id(x): [setting] for pair in pairs for setting in [_of_pair(*pair)] for x in pair}
    for get, put in ((np.geterr, np.seterr), (np.get_printoptions, np.set_printoptions)):
        found[id(get)] = found[id(put)] = [Setting(get, put)]  # type: ignore[arg-type]
    found[id(torch.autograd.set_detect_anomaly)] = found[id(torch.is_anomaly_enabled)]
    # Every cache key has the default dtype, so only a change to it needs watching.
    found[id(torch.set_default_dtype)] = [_of_pair(torch.get_default_dtype, torch.set_default_dtype)]
    found[id(cudnn)] = [_of_flag(cudnn, x) for x in ("enabled", "benchmark", "deterministic", "allow_tf32")]
    found[id(_backends.mkldnn)] = [_of_flag(_backends.mkldnn, "enabled")]
    found[id(cuda.matmul)] = found[id(torch.set_float32_matmul_precision)] + [
        _of_flag(cuda.matmul, f"allow_{x}_reduced_precision_reduction") for x in ("fp16", "bf16")
    ]
    found[id(decimal.Decimal)], group = [_of_pair(_decimal_context)], _of_pair(_process_group)
    for name in ("is_initialized", "get_rank", "get_world_size"):
        found[id(getattr(_distributed, name, _distributed))] = [group]
    return found


_BY_ID = _by_id()
_VALIDATION = [_of_flag(torch.distributions.Distribution, "_validate_args")]


def behind(x: Any) -> list[Setting]:
    """Those that code which uses `x` depends on, or changes."""
    if issubclass(type(x), type) and issubclass(x, torch.distributions.Distribution):
        return _VALIDATION
    return _BY_ID.get(id(x), [])
