"""What every compiled call shares: tracing a function once, and choosing its device and its key."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from flaxbridge.base.compat import jax_core, torch_autograd, torch_modes
from flaxbridge.base.failures import Cause
from flaxbridge.dispatch import autocast, randomness
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.program.rewrite import rewrite
from flaxbridge.tensor import checks, subclasses
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, abstract, array_of, on_jax_device

# The attribute that marks what `explain` need not compile.
COMPILED = "_flaxbridge_compiled"


@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced function of arrays. It takes a key or its seed after them only if it draws random numbers."""

    fn: Callable[..., list[Any]]
    draws: bool
    jaxpr: Any
    causes: tuple[Cause, ...]
    """Of its checks. If it has any, their code is its last result."""


def stage(
    fn: Callable[..., list[Any]], leaves: Sequence[Any], name: str, device: torch.device | None
) -> Staged:
    """Traces `fn(key, *arrays)` on arrays like `leaves`."""
    refuse_capture(device)
    with autograd.placing(device), jax_core.eagerly():
        impl = None if context.keys is None else jax.random.key_impl(context.keys.key)
        unused_key = (
            randomness.key_from_seed(np.zeros(2, np.uint32)) if impl is None else jax.random.key(0, impl=impl)
        )
    examples = [
        array_of(x) if isinstance(x, Tensor) else abstract(x) if isinstance(x, torch.Tensor) else x
        for x in leaves
    ]
    causes: list[Cause] = []

    @functools.wraps(fn)
    def checked(*arrays: Any) -> list[Any]:
        with checks.collecting() as ledger:
            results, outcome = fn(*arrays), ledger.take()
        causes.extend(outcome.causes if outcome else ())
        return [*results, outcome.code] if outcome else results

    # The code runs only now, which a checkpoint or a vmap around the call must not count.
    with torch_autograd.outside_callers_autograd(), autocast.as_on(device), autograd.placing(device):
        closed = jax.make_jaxpr(checked)(unused_key, *examples)
    closed = rewrite(closed)
    draws = jax_core.used_inputs(closed.jaxpr)[0]

    def run(*operands: Any) -> list[Any]:
        key, arrays = (
            (randomness.key_from_seed(operands[-1]), operands[:-1]) if draws else (unused_key, operands)
        )
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, key, *arrays)

    run.__name__ = run.__qualname__ = name
    return Staged(run, draws, closed, tuple(causes))


def refuse_capture(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A CUDA graph can't capture this call, which XLA runs on a stream of its own. Make the call outside "
            "the capture: XLA already launches its kernels as CUDA graphs. Around a Flax module, torch.compile "
            'with mode="reduce-overhead" captures the rest.'
        )


def foreign_kind(x: Any) -> str | None:
    """What a tensor is, if no array can stand for it."""
    if not isinstance(x, torch.Tensor) or isinstance(x, Tensor):
        return None
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        return "a sparse, nested or quantized tensor"
    return f"a {type(x).__name__}" if torch_modes.has_own_dispatch(type(x)) else None


def needs_operators(inputs: Sequence[Any]) -> str | None:
    """Why torch must run each operator of a call itself, if it must."""
    for mode in torch_modes.other_modes():
        return f"a {type(mode).__name__} is on"
    subclassed = (type(x) for x in inputs if isinstance(x, torch.Tensor) and subclasses.is_foreign(type(x)))
    kinds = *map(foreign_kind, inputs), *(f"a {cls.__name__}" for cls in subclassed)
    return next((f"it is given {kind}" for kind in kinds if kind), None)


class SeveralDevices(RuntimeError):
    """One program can't take these tensors, though Python code might move them first."""


def device_for(leaves: Sequence[Any], names: Callable[[], Mapping[int, str]] = dict) -> torch.device | None:
    """Where the results of a call on these leaves belong: a torch device, or None for the "jax" device."""
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if not tensors or context.tracing() or any(map(on_jax_device, tensors)):
        return None
    # As in torch, a 0-d CPU tensor goes with any device.
    found = {x.device: x for x in tensors if x.dim() or not x.is_cpu}
    if len(found) > 1:
        known = names()
        places = [
            f"{known.get(id(x), f'one of shape {tuple(x.shape)}')} is on {device}"
            for device, x in found.items()
        ]
        raise SeveralDevices(
            f"Expected all tensors to be on the same device, but {' and '.join(places)}. "
            "Move the module and its inputs to one device with .to()."
        )
    return next(iter(found), torch.device("cpu"))
