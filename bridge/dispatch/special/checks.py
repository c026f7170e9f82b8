"""Validation of traced values, as `torch.distributions`, `torch._check_tensor_all` and a few functions do it.

Python goes on as if the condition held, and the compiled program raises if it does not.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from flaxbridge.base.compat import torch_modes, torch_ops
from flaxbridge.base.failures import Check
from flaxbridge.dispatch.devices import call_natively, involves_jax
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.tensor import checks, values
from flaxbridge.tensor.tensor import Tensor, value_of


def _is_unknown(x: Any) -> bool:
    return isinstance(x, Tensor) and values.is_unknown(value_of(x))


def _require(condition: torch.Tensor, failure: str, error: type[Exception] = RuntimeError) -> None:
    checks.report(checks.run(lambda holds: iter([Check(~holds, failure, error=error)]), value_of(condition)))


def _is_all_true(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = call_natively(func, args, kwargs)
    if not _is_unknown(result):
        return result
    _require(result, "A check of a tensor's values failed", ValueError)
    return torch.ones_like(result)


class _NoNegativeVariance(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.any:
            return result
        _require(~result, "var has negative entry/entries", ValueError)
        return False


def _gaussian_nll_loss(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not _is_unknown(args[2]):
        return call_natively(func, args, kwargs)
    with _NoNegativeVariance():
        return torch_ops.without_override_check(func)(*args, **kwargs)


def _cov(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Torch reads the weights all through its own formula."""
    given = {name: kwargs[name] for name in ("fweights", "aweights") if kwargs.get(name) is not None}
    if not any(map(_is_unknown, given.values())):
        return call_natively(func, args, kwargs)
    # With weights of one, torch checks shapes and dtypes.
    call_natively(func, args, kwargs | {name: torch.ones_like(w) for name, w in given.items()})
    for name, w in given.items():
        _require((w >= 0).all(), f"cov(): {name} cannot be negative")
    x, correction = torch.atleast_2d(args[0] if args else kwargs["input"]), kwargs.get("correction", 1)
    weights = given.get("fweights", 1) * given.get("aweights", 1)
    total = weights.sum()
    _require(total != 0, "cov(): weights sum to zero, can't be normalized")
    lost = correction * (weights * given["aweights"]).sum() / total if "aweights" in given else correction
    centred = x - (x * weights).sum(1, keepdim=True) / total
    if x.shape[1] == 1:
        # Rounding must not decide between 0 / 0 and infinity.
        centred, lost = centred * 0, correction * given.get("aweights", total.new_ones(())).sum()
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


class _Answering(torch_modes.DispatchMode):
    """Torch's C++ code reads a condition through `equal`. It gets `answer`, which the program then checks."""

    def __init__(self, answer: bool, failure: str) -> None:
        super().__init__()
        self.answer, self.failure = answer, failure

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func is not torch.ops.aten.equal.default or not any(map(_is_unknown, args)):
            return func(*args, **(kwargs or {}))
        _require((args[0] == args[1]) == self.answer, self.failure)
        return self.answer


def _istft(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not any(map(_is_unknown, (*args, *kwargs.values()))):
        return call_natively(func, args, kwargs)
    with torch_modes.dispatch_mode_on(_Answering(False, "istft(): the window overlap add is zero somewhere")):
        return call_natively(func, args, kwargs)


def _quantile(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Newer releases of torch check the range of `q` only on plain tensors."""
    q = args[1] if len(args) > 1 else kwargs.get("q")
    if not isinstance(q, torch.Tensor) or not involves_jax(args, kwargs):
        return call_natively(func, args, kwargs)
    in_range, failure = ((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]"
    if _is_unknown(in_range):
        _require(in_range, failure)
    elif not in_range:
        raise RuntimeError(failure)
    with torch_modes.dispatch_mode_on(_Answering(True, failure)):
        return call_natively(func, args, kwargs)


HANDLERS: dict[Any, Any] = {
    **dict.fromkeys((torch.quantile, torch.Tensor.quantile), _quantile),
    **dict.fromkeys((torch.nanquantile, torch.Tensor.nanquantile), _quantile),
    **dict.fromkeys((torch.istft, torch.Tensor.istft), _istft),
    **dict.fromkeys(torch_ops.IS_ALL_TRUE, _is_all_true),
    F.gaussian_nll_loss: _gaussian_nll_loss,
    **dict.fromkeys((torch.cov, torch.Tensor.cov), _cov),
}
