"""A JAX function of flat arrays, with the derived functions that torch's autograd asks for."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from flaxbridge.dispatch.determinism import jit

Mask = tuple[bool, ...]


@dataclasses.dataclass(eq=False)
class JaxFunction:
    """A function from arrays to a list of arrays, with what autograd needs to know about it."""

    fn: Callable[..., Sequence[Any]]
    jit_options: dict[str, Any] | None = None
    """Options for `jax.jit`; None runs the function as it is."""
    result_dtypes: Sequence[torch.dtype | None] | None = None
    """The dtype that each result reports; None leaves it an array. By default they follow the arrays."""
    dependencies: Sequence[frozenset[int]] | None = None
    """For each result, the inputs that its gradient reaches. By default, all."""
    untracked: frozenset[int] = frozenset()
    """The inputs of which `dependencies` knows nothing. Under `torch.func` they may get a gradient all the same."""
    twice_differentiable: bool = True
    """False saves keeping the inputs alive for as long as the results."""
    shortcut: Callable[..., Sequence[Any]] | None = None
    """Runs in place of `fn` in a trace, where the inputs' origin makes the two equal. Torch's own graph keeps `fn`."""
    _derived: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def _cached(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def _jitted(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn if self.jit_options is None else jit(fn, **self.jit_options)

    def forward(self, *inputs: Any) -> Sequence[Any]:
        return self._cached("forward", lambda: self._jitted(self.shortcut or self.fn))(*inputs)

    def wanted(self, inputs: Sequence[Any]) -> Mask:
        """Which inputs torch wants a gradient for, and some result's gradient reaches."""
        if not torch.is_grad_enabled():
            return (False,) * len(inputs)
        used = None if self.dependencies is None else frozenset().union(*self.dependencies)
        return tuple(
            getattr(x, "requires_grad", False) and (used is None or i in used) for i, x in enumerate(inputs)
        )

    def reached(self, wanted: Mask, results: tuple[int, ...]) -> Mask:
        """For each wanted input, whether the gradient of these results reaches it."""
        if (dependencies := self.dependencies) is None:
            return (True,) * sum(wanted)

        def find() -> Mask:
            used = frozenset().union(*(dependencies[i] for i in results))
            return tuple(i in used for i, here in enumerate(wanted) if here)

        return self._cached(("reached", wanted, results), find)

    def is_differentiable(self, index: int, result: Any, wanted: Mask) -> bool:
        if not jnp.issubdtype(result.dtype, jnp.inexact):
            return False
        return self.dependencies is None or any(wanted[i] for i in self.dependencies[index])

    def _with(self, inputs: Sequence[Any], wanted: Mask, *moving: Any) -> list[Any]:
        rest = iter(moving)
        return list(self.fn(*(next(rest) if w else x for x, w in zip(inputs, wanted, strict=True))))

    def vjp(self, wanted: Mask, *inputs: Any) -> tuple[Sequence[Any], Any]:
        def partial(*moving: Any) -> tuple[list[Any], Sequence[Any]]:
            results = self._with(inputs, wanted, *moving)
            return [r for i, r in enumerate(results) if self.is_differentiable(i, r, wanted)], results

        _, pullback, results = jax.vjp(partial, *select(inputs, wanted), has_aux=True)
        return results, pullback

    def forward_with_pullback(self, wanted: Mask, *inputs: Any) -> tuple[Sequence[Any], Any]:
        return self._cached(wanted, lambda: self._jitted(functools.partial(self.vjp, wanted)))(*inputs)

    def pull_back(self, pullback: Any, cotangents: Sequence[Any]) -> list[Any]:
        # A function of its own, so that JAX's cache of it goes when this object does.
        return self._cached("backward", lambda: self._jitted(functools.partial(pull_back)))(
            pullback, cotangents
        )

    def gradient(self, wanted: Mask, used: Sequence[int]) -> JaxFunction:
        """The function from inputs and the cotangents of the `used` results to gradients. It runs `fn` again."""

        def fn(*operands: Any) -> list[Any]:
            def partial(*moving: Any) -> list[Any]:
                results = self._with(operands[: len(wanted)], wanted, *moving)
                return [results[i] for i in used]

            return pull_back(jax.vjp(partial, *select(operands, wanted))[1], operands[len(wanted) :])

        return self.derive(("gradient", wanted, *used), fn)

    def tangent(self, wanted: Mask) -> JaxFunction:
        """The function from inputs and the tangents of the wanted ones to the tangents of the inexact results."""

        def fn(*operands: Any) -> list[Any]:
            inputs, tangents = operands[: len(wanted)], operands[len(wanted) :]
            partial = functools.partial(self._with, inputs, wanted)
            return [
                t
                for t in jax.jvp(partial, select(inputs, wanted), list(tangents))[1]
                if t.dtype != jax.dtypes.float0
            ]

        return self.derive(("tangent", wanted), fn)

    def batched(self, axes: tuple[int | None, ...]) -> JaxFunction:
        return self.derive(
            ("batched", axes), lambda *operands: jax.vmap(self.fn, axes)(*operands), same_flow=True
        )

    def derive(self, key: Any, fn: Callable[..., Any], *, same_flow: bool = False) -> JaxFunction:
        """With `same_flow`, each of `fn`'s results depends on the inputs that this function's does."""

        def make() -> JaxFunction:
            flow = (
                [x | self.untracked for x in self.dependencies] if same_flow and self.dependencies else None
            )
            return JaxFunction(fn, None if self.jit_options is None else {}, dependencies=flow)

        return self._cached(key, make)


def select(items: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(items, mask))


def pull_back(pullback: Any, cotangents: Sequence[Any]) -> list[Any]:
    return _conjugated(pullback(_conjugated(cotangents)))


def _conjugated(gradients: Sequence[Any]) -> list[Any]:
    # Torch's gradient of a complex value is the conjugate of JAX's.
    return [g.conj() if jnp.iscomplexobj(g) else g for g in gradients]
