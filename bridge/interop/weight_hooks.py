"""Has JAX run the gradient hooks of a torch weight for the array that stands for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import torch

from flaxbridge.base.compat import jax_core, torch_tensor
from flaxbridge.dispatch import calls


def run_hooks(hooks: Sequence[Any], gradient: torch.Tensor) -> torch.Tensor:
    for hook in hooks:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient


def with_hooks_of(weight: torch.Tensor, array: jax.Array) -> jax.Array:
    """`array`, whose gradient goes through the hooks from `weight.register_hook`. Only a backward pass runs them."""
    if not (hooks := torch_tensor.gradient_hooks(weight)) or jax_core.current_trace() is None:
        return array
    # Torch runs them once, on the sum over all the calls that use the weight.
    key, known = (id(weight), id(array)), jax_core.notes_of_traced_function()
    if key not in known:
        known[key] = _hooked(array, hooks), array
    return known[key][0]


def _hooked(array: jax.Array, hooks: Sequence[Any]) -> jax.Array:
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(
        lambda x: (identity(x), None), lambda _, g: (calls.call_torch(run_hooks, hooks, g.conj()).conj(),)
    )
    return identity(array)
