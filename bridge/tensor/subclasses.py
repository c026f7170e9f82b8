"""The user's own subclasses of `torch.Tensor` and `nn.Parameter`, when their tensors come to JAX."""

from __future__ import annotations

import functools

import torch

from flaxbridge.base import eager
from flaxbridge.base.compat import torch_modes

_ORIGIN = "_flaxbridge_origin"


def is_foreign(cls: type) -> bool:
    """Whether torch's functions ask it, so that it may change their values, and gives them its class."""
    return not cls.__module__.startswith("flaxbridge.") and torch_modes.has_own_functions(cls)


def is_like_a_parameter(cls: type) -> bool:
    """Whether it is a subclass of `nn.Parameter` that leaves torch's functions and operators as they are."""
    has_own = torch_modes.has_own_functions, torch_modes.has_own_dispatch
    return bool(origin_of(cls)) or (issubclass(cls, torch.nn.Parameter) and not any(x(cls) for x in has_own))


def refuse_foreign(cls: type) -> None:
    if is_foreign(cls):
        error = TypeError(
            f"{cls.__name__} is a subclass of torch.Tensor, whose __torch_function__ JAX can't run. If only the "
            "values matter, use .as_subclass(torch.Tensor), or nn.Parameter(p.data) for a weight. Otherwise run "
            "the code in plain torch, or with flaxbridge.compile."
        )
        raise eager.would_run(error, f"uses a {cls.__name__}")


@functools.cache
def on_jax(base: type, cls: type) -> type:
    """The class for a parameter of class `cls` that is a `base` too, so that it keeps its methods."""
    refuse_foreign(cls)
    if issubclass(cls, base) or cls is torch.nn.Parameter or not is_like_a_parameter(cls):
        return cls if origin_of(cls) else base
    return type(cls.__name__, (base, cls), {"__module__": base.__module__, _ORIGIN: cls})


def off_jax(cls: type) -> type:
    """The class for a plain twin of a parameter of class `cls`."""
    return origin_of(cls) or (cls if issubclass(cls, torch.nn.Parameter) else torch.nn.Parameter)


def origin_of(cls: type) -> type | None:
    """The inverse of `on_jax`, for a class that it has made."""
    return vars(cls).get(_ORIGIN)
