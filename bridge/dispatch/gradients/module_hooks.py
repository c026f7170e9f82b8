"""A module's backward hooks in a program that JAX differentiates.

Torch hangs them on two nodes of its own graph, one before the module and one after. JAX gets the same two,
and the later one hands the outputs' gradients to the earlier one, which runs the hooks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxbridge.base import eager, errors
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch.gradients import custom_gradients
from flaxbridge.dispatch.state import late_reads
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of


class _Node:
    """The inputs or the outputs of one call, of which JAX may differentiate the `tensors`."""

    def __init__(self, items: tuple[Any, ...]) -> None:
        self.places = [i for i, x in enumerate(items) if custom_gradients.may_get_gradient(x)]
        # Views, since other users of these tensors must not get the hooks.
        self.tensors = [items[i].view_as(items[i]) for i in self.places]
        self.count = len(items)
        self.items = self.spread(self.tensors, items)

    def spread(self, tensors: Sequence[Any], others: tuple[Any, ...] | None = None) -> tuple[Any, ...]:
        """`tensors` in their places, with None or `others` between them."""
        others, given = others or (None,) * self.count, dict(zip(self.places, tensors, strict=True))
        items = [given.get(i, x) for i, x in enumerate(others)]
        kind: Any = type(others)
        return tuple(items) if kind is tuple else kind(*items)

    def run(self, hooks: Any, module: Any, gradients: list[Tensor], *more: Any) -> list[Any]:
        current = self.spread(gradients)
        for hook in hooks:
            if (changed := hook(module, current, *more)) is not None:
                if len(changed) != len(current):
                    raise RuntimeError(
                        f"Backward hook returned {len(changed)} gradients, but expected {len(current)}"
                    )
                current = changed
        return [current[i] for i in self.places]

    def on_backward(self, pull_back: Callable[[Any, Any], Any], saved: Any = None) -> None:
        identity = jax.custom_vjp(lambda arrays, saved: arrays)
        identity.defvjp(
            lambda arrays, saved: (identity(arrays, saved), saved),
            lambda saved, cotangents: (pull_back(saved, cotangents), None),
        )
        for tensor, array in zip(
            self.tensors, identity(list(map(array_of, self.tensors)), saved), strict=True
        ):
            tensor._view.take_gradient_from(array)


def on_inputs(original: Any, call: Any, args: tuple[Any, ...]) -> Any:
    args = original(call, args)
    if not context.is_differentiated():
        return args
    call.inputs, call.pending = _Node(args), None

    def run_hooks(_: Any, cotangents: list[jax.Array]) -> Any:
        pending, call.pending = call.pending, None
        if pending is None:  # As in torch, for a gradient that did not come through the outputs.
            return cotangents
        trace, hooks, saved, of_outputs = pending
        if trace is not jax_core.current_trace():
            raise NotImplementedError(
                "A module's backward hook can't run in the gradient of a vmap. Put vmap around grad, or use "
                "Tensor.register_hook."
            )
        changed = hooks(saved, [*cotangents, *of_outputs])
        return [jnp.zeros_like(c) if new is None else new for c, new in zip(cotangents, changed, strict=True)]

    if call.user_hooks:
        call.inputs.on_backward(run_hooks)
    return call.inputs.items


def on_outputs(original: Any, call: Any, result: Any) -> Any:
    result = original(call, result)
    if not (context.is_differentiated() and hasattr(call, "inputs")):
        return result
    with late_reads.watching(call.module, *call.user_hooks, *call.user_pre_hooks):
        return _with_hooks(call, result)


def _with_hooks(call: Any, result: Any) -> Any:
    inputs, outputs = call.inputs, _Node(result if isinstance(result, tuple) else (result,))
    count = len(inputs.tensors)
    if call.user_hooks and outputs.tensors:
        hooks = custom_gradients.Backward(
            list(map(array_of, inputs.tensors)),
            inputs.tensors + outputs.tensors,
            lambda g: inputs.run(call.user_hooks, call.module, g[:count], outputs.spread(g[count:])),
        )

        def hand_over(saved: Any, cotangents: list[jax.Array]) -> Any:
            call.pending = jax_core.current_trace(), hooks, saved, cotangents
            return cotangents

        outputs.on_backward(hand_over, hooks.saved)
    if call.user_pre_hooks and outputs.tensors:
        custom_gradients.attach(
            list(map(array_of, outputs.tensors)),
            outputs.tensors,
            lambda gradients: outputs.run(call.user_pre_hooks, call.module, gradients),
        )
    return outputs.items if isinstance(result, tuple) else outputs.items[0]


def refuse_legacy(original: Any, module: Any) -> Any:
    full, legacy = original(module)
    if legacy and context.is_differentiated():
        error = NotImplementedError(
            f"A hook from register_backward_hook can't run in a program that JAX differentiates"
            f"{errors.users_line()}\nUse register_full_backward_hook."
        )
        raise eager.would_run(error, "has a hook from register_backward_hook")
    return full, legacy
