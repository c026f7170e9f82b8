"""The steps of `torch.optim`'s optimizers with `fused=True`, each as one program over all parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, decomposition, lowering

# A rule takes one parameter, its gradient and its states (None for one that is not kept), and gives the new
# parameter and the states that it writes.
Rule = Callable[..., tuple[Any, ...]]


def _adam(
    parameter: Array, grad: Array, mean: Array, square: Array, peak: Any, step: Array, **options: Any
) -> tuple[Any, ...]:
    lr, beta1, beta2 = options["lr"], options["beta1"], options["beta2"]
    mean = mean + (1 - beta1) * (grad - mean)
    square = beta2 * square + (1 - beta2) * grad * grad
    peak = jnp.maximum(peak, square) if options["amsgrad"] else peak
    # 1 - beta**step, which would cancel in float32.
    first, second = (-jnp.expm1(step * jnp.log1p(jnp.asarray(b - 1, step.dtype))) for b in (beta1, beta2))
    spread = jnp.sqrt(peak if options["amsgrad"] else square) / jnp.sqrt(second) + options["eps"]
    return parameter - lr / first * mean / spread, mean, square, peak


def _sgd(parameter: Array, grad: Array, velocity: Any, **options: Any) -> tuple[Any, ...]:
    momentum = options["momentum"]
    if momentum != 0:
        velocity = (
            grad if options["is_first_step"] else momentum * velocity + (1 - options["dampening"]) * grad
        )
        grad = grad + momentum * velocity if options["nesterov"] else velocity
    return parameter - options["lr"] * grad, velocity


def _adagrad(parameter: Array, grad: Array, total: Array, step: Array, **options: Any) -> tuple[Any, ...]:
    total = total + grad * grad
    lr = options["lr"] / (1 + (step - 1) * options["lr_decay"])
    return parameter - lr * grad / (jnp.sqrt(total) + options["eps"]), total


def _step(rule: Rule, decoupled: bool, old: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    parameter, grad, *states = (
        None if x is None else widen(x) if i < 2 else x.astype(widen(old[0]).dtype) for i, x in enumerate(old)
    )
    lr, decay = options["lr"].reshape(()).astype(parameter.dtype), options["weight_decay"]
    if options["grad_scale"] is not None:
        grad = grad / options["grad_scale"].reshape(())
    descent = -grad if options["maximize"] else grad
    if decay != 0 and decoupled:
        parameter = parameter * (1 - lr * decay)
    elif decay != 0:
        descent = descent + decay * parameter
    parameter, *states = rule(parameter, descent, *states, **{**options, "lr": lr})
    new = [parameter, grad, *states]
    if options["found_inf"] is None:
        return new
    skipped = options["found_inf"].reshape(()) == 1
    return [None if b is None else jnp.where(skipped, a, b) for a, b in zip(old, new, strict=False)]


def _register(name: str, rule: Rule, written: int, decoupled: bool = False) -> None:
    functional = getattr(aten, name).tensor_lr

    def meta(*lists: Sequence[torch.Tensor], **_: Any) -> tuple[list[torch.Tensor], ...]:
        return tuple([torch.empty_like(x) for x in tensors] for tensors in lists[:written])

    @lowering(functional, meta=meta)
    def step(*lists: Sequence[Array], **options: Any) -> tuple[list[Array], ...]:
        rows = [
            _step(rule, decoupled, [arrays[i] if arrays else None for arrays in lists], options)
            for i in range(len(lists[0]))
        ]
        return tuple([row[i] for row in rows] if lists[i] else [] for i in range(written))

    @decomposition(getattr(aten, f"{name}_"))
    def step_in_place(*lists: Sequence[torch.Tensor], lr: Any, **options: Any) -> None:
        if not lists[0]:
            return
        # As a tensor, so that a schedule does not compile the step anew for every rate.
        if not isinstance(lr, torch.Tensor):
            lr = lists[0][0].new_full((), lr, dtype=torch.promote_types(lists[0][0].dtype, torch.float32))
        for i, results in enumerate(functional(*lists, lr=lr, **options)):
            if i != 1 or options["grad_scale"] is not None:
                for tensor, result in zip(lists[i], results, strict=True):
                    tensor.copy_(result)


_register("_fused_adam", _adam, 5)
_register("_fused_adamw", _adam, 5, decoupled=True)
_register("_fused_sgd", _sgd, 3)
_register("_fused_adagrad", _adagrad, 3)
