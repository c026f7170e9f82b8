"""Validation of traced values, by an `assert`, by an `if` that only raises, or inside a few of torch's functions.

Python goes on as if the condition held, and the compiled program raises if it does not.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from flaxbridge.base.compat import jax_core, torch_modes, torch_ops
from flaxbridge.base.failures import Check, Outcome
from flaxbridge.dispatch import signatures
from flaxbridge.dispatch.devices import call_natively, involves_jax
from flaxbridge.dispatch.signatures import Args, Kwargs, tensors_in
from flaxbridge.dispatch.special import assertions
from flaxbridge.tensor import checks, values
from flaxbridge.tensor.layout import MARKER
from flaxbridge.tensor.tensor import Tensor, on_jax_device, value_of


def _is_unknown(x: Any) -> bool:
    return isinstance(x, Tensor) and values.is_unknown(value_of(x))


def require(
    condition: torch.Tensor,
    failure: str,
    error: type[Exception] = RuntimeError,
    shown: tuple[torch.Tensor, ...] = (),
) -> None:
    """Has the program raise unless `condition` holds. The integers `shown` fill the message's `{}`."""
    operands = map(value_of, (condition, *shown))
    found = checks.run(lambda holds, *rest: iter([Check(~holds, failure, rest, error)]), *operands)
    checks.report(found and Outcome(found.code, tuple(x._replace(at_once=True) for x in found.causes)))


def _truth(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The functions that give Python a bool. If one answer would only raise, Python gets the other."""
    name, tensors = func.__name__, list(tensors_in(args, kwargs))
    if jax_core.current_trace() is None or not any(map(_is_unknown, tensors)):
        return call_natively(func, args, kwargs)
    if name == "equal":
        is_bool = len(tensors) == 2 and tensors[0].shape == tensors[1].shape
    else:
        is_bool = name == "allclose" or (
            args[0].numel() == 1 and (name != "item" or args[0].dtype == torch.bool)
        )
    caller: Any = sys._getframe(1)
    while (caller.f_globals.get("__name__"), caller.f_code.co_name) in _ON_THE_WAY:
        caller = caller.f_back
    if not is_bool or (found := assertions.find(caller, name)) is None:
        if is_bool and name == "__bool__":  # A program need only assume that it is not zero.
            args = (args[0].bool(),)
        return call_natively(func, args, kwargs)
    compare: Any = {"equal": torch.eq, "allclose": torch.isclose}.get(name, torch.Tensor.bool)
    require(compare(*args, **kwargs).all() != found.raises_if, found.message, found.error)
    return not found.raises_if


# The frames between a call of a torch function and its handler.
_ON_THE_WAY = {
    ("flaxbridge.dispatch.functions", "run_function"),
    ("flaxbridge.dispatch.functions", "__torch_function__"),
    ("flaxbridge.tensor.tensor", "__torch_function__"),
    ("flaxbridge.base.compat.torch_compiler", "call"),
    ("torch.utils._device", "__torch_function__"),
    torch_ops.TRUTH_OF_VALIDATION,
}


def _assert(func: Any, args: Args, kwargs: Kwargs) -> Any:
    condition, message = args
    if (
        _is_unknown(condition)
        and condition.numel() == 1
        and assertions.can_defer(AssertionError, sys._getframe())
    ):
        return require(condition.bool(), str(message), AssertionError)
    return call_natively(func, args, kwargs)


class _NoNegativeVariance(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.any:
            return result
        require(~result, "var has negative entry/entries", ValueError)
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
        require((w >= 0).all(), f"cov(): {name} cannot be negative")
    x, correction = torch.atleast_2d(args[0] if args else kwargs["input"]), kwargs.get("correction", 1)
    weights = given.get("fweights", 1) * given.get("aweights", 1)
    total = weights.sum()
    require(total != 0, "cov(): weights sum to zero, can't be normalized")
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
        require((args[0] == args[1]) == self.answer, self.failure)
        return self.answer


_SHORT_TIME_FOURIER: tuple[Any, ...] = (
    torch.stft,
    torch.Tensor.stft,
    torch.ops.aten.stft.default,
    torch.ops.aten.stft.center,
)
_SHORT_TIME_FOURIER += torch.istft, torch.Tensor.istft, torch.ops.aten.istft.default


def _stft(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Torch compares the devices itself, so a plain window must be copied in first."""
    if involves_jax(args, kwargs):
        args, kwargs = signatures.substitute(
            args, kwargs, torch.Tensor, lambda x: x if on_jax_device(x) else x.to(MARKER)
        )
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
        require(in_range, failure)
    elif not in_range:
        raise RuntimeError(failure)
    with torch_modes.dispatch_mode_on(_Answering(True, failure)):
        return call_natively(func, args, kwargs)


HANDLERS: dict[Any, Any] = {
    **dict.fromkeys((torch.quantile, torch.Tensor.quantile), _quantile),
    **dict.fromkeys((torch.nanquantile, torch.Tensor.nanquantile), _quantile),
    **dict.fromkeys(_SHORT_TIME_FOURIER, _stft),
    **dict.fromkeys((torch.Tensor.__bool__, torch.Tensor.item), _truth),
    **dict.fromkeys((torch.equal, torch.Tensor.equal, torch.allclose, torch.Tensor.allclose), _truth),
    torch_ops.ASSERT: _assert,
    F.gaussian_nll_loss: _gaussian_nll_loss,
    **dict.fromkeys((torch.cov, torch.Tensor.cov), _cov),
}
