"""Makes JAX honour gradients that torch code defines itself: `autograd.Function` and tensor hooks.

A custom function's forward runs with grad mode off, so JAX alone would see a zero gradient. Its backward is
therefore traced right after its forward, and attached to the results with `jax.custom_vjp`.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import torch
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from flaxbridge.base import dtypes, eager, errors, trees
from flaxbridge.base.compat import jax_core, torch_autograd, torch_modes
from flaxbridge.base.failures import Outcome
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.gradients import autograd, checkpointing
from flaxbridge.dispatch.gradients.grad_attribute import for_python, is_older
from flaxbridge.dispatch.signatures import Args, Kwargs, tensors_in
from flaxbridge.dispatch.special import selection
from flaxbridge.dispatch.state import late_reads
from flaxbridge.kernels.attention.derivatives import varying_like
from flaxbridge.ops.promotion import widen
from flaxbridge.tensor import checks, meshes, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of, bridged, from_view, value_of

# A backward may apply a custom function, its own included, so tracing them all would never end.
_MAX_ORDER = 3
# Up to so many results, a backward that takes None is traced for each set of them.
_MAX_OPTIONAL = 4
_TAKES_NONE = "_flaxbridge_takes_none"
_originals = WeakIdKeyDictionary()
"""By the copies that custom functions were given in their places."""

Rule = Callable[[list[Any]], Sequence[Any]]
Case = tuple[int, ...]
"""The results that have a gradient."""


def may_get_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and dtypes.is_inexact(x.dtype) and values.carries_gradient(value_of(x))


def _needs_rule(cls: type) -> bool:
    # Under torch.func, torch calls the function once more on the unwrapped tensors.
    return checkpointing.applies() and cls not in autograd.NODES


def was_missed(cls: type) -> bool:
    """Asked as torch starts to apply a function: whether the call should have come through `apply`, and did not."""
    announced, context.applying = context.applying is cls, None
    return not announced and _needs_rule(cls)


def _apply_natively(cls: type, args: Sequence[Any], kwargs: Kwargs) -> Any:
    context.applying = cls
    try:
        return torch_autograd.native_function_apply(cls, *args, **kwargs)
    finally:
        context.applying = None


def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `autograd.Function.apply`, which no torch mode sees."""
    if context.tracing():
        selection.materialize(list(tensors_in(args, kwargs)))
    if not _needs_rule(cls):
        return torch_autograd.native_function_apply(cls, *args, **kwargs)
    if cls is CheckpointFunction:
        return checkpointing.recomputed(args[0], *args[2:])
    given = [*args, *kwargs.values()]
    is_known = context.scope is not None and context.scope.knows_gradients
    positions = [i for i, x in enumerate(given) if may_get_gradient(x) and (x.requires_grad or not is_known)]
    if not positions:
        return _apply_natively(cls, args, kwargs)
    # Copies that require grad, so that torch builds the node and its backward ends at them.
    proxies = list(given)
    for i in positions:
        source = bridged(given[i])
        proxies[i] = (
            given[i] if given[i].requires_grad else from_view(source._view, source._layout).requires_grad_()
        ).clone()
        if given[i].requires_grad:
            _originals[proxies[i]] = weakref.ref(given[i])
    inputs = [array_of(proxies[i]) for i in positions]
    edges = [torch.autograd.graph.get_gradient_edge(proxies[i]) for i in positions]
    result = _apply_natively(cls, proxies[: len(args)], dict(zip(kwargs, proxies[len(args) :], strict=True)))
    results = result if isinstance(result, tuple) else (result,)
    written = [i for i in positions if proxies[i]._view.storage.version]
    if outputs := list({id(x): x for x in results if isinstance(x, Tensor) and x.requires_grad}.values()):
        with late_reads.watching(cls, getattr(outputs[0].grad_fn, "__dict__", None)):
            attach(inputs, outputs, functools.partial(_by_torch, outputs, edges), _cases_for(outputs))
    for i in written:
        dirty = any(x is proxies[i] for x in results)
        with torch.set_grad_enabled(dirty):
            given[i].copy_(proxies[i])
        results = tuple(given[i] if x is proxies[i] else x for x in results)
    return results if isinstance(result, tuple) else results[0]


def with_originals(inputs: Any) -> Any:
    """For `torch.autograd.grad` in a `backward` that runs a module again, on the weights that the module holds."""

    def original(x: torch.Tensor) -> torch.Tensor:
        return x if (found := _originals.get(x, lambda: None)()) is None else found

    return trees.map_leaves(original, inputs, trees.is_tensor) if _originals else inputs


def set_materialize_grads(original: Any, ctx: Any, value: bool) -> None:
    """Torch does not tell this setting back."""
    original(ctx, value)
    setattr(ctx, _TAKES_NONE, not value)


def _cases_for(outputs: list[Tensor]) -> list[Case]:
    """Besides that of all, those for which a `backward` that takes None for a missing gradient is traced."""
    if len(outputs) == 1 or context.backward_depth or not getattr(outputs[0].grad_fn, _TAKES_NONE, False):
        return []
    if context.call_device() is not None:  # Only the caller knows which of the call's results it will use.
        raise for_python("applies a function with several results and set_materialize_grads(False)")
    sizes = range(1, len(outputs)) if len(outputs) <= _MAX_OPTIONAL else [1]
    return [case for size in sizes for case in itertools.combinations(range(len(outputs)), size)]


def _by_torch(outputs: list[Tensor], edges: list[Any], gradients: list[Tensor | None]) -> Sequence[Any]:
    used: Any = [
        (x, gradient) for x, gradient in zip(outputs, gradients, strict=True) if gradient is not None
    ]
    ends, given = zip(*used, strict=True)
    found = torch.autograd.grad(ends, edges, given, True, torch.is_grad_enabled(), allow_unused=True)
    for scope in context.scopes() if len(used) == len(outputs) else ():
        scope.dead_ends.update(edge.node for edge, x in zip(edges, found, strict=True) if x is None)
    return found


def register_hook(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = (*args, *kwargs.values())
    with torch_modes.no_subclass_functions():
        if is_older(tensor) or (isinstance(tensor, torch.nn.Parameter) and context.call_device()):
            raise for_python("registers a hook on a weight or an older tensor")  # It must outlast the call.
        if not (context.may_differentiate() and isinstance(tensor, Tensor)):
            return func(tensor, hook)
        if tensor._view.was_read:
            error = NotImplementedError(
                f"A hook is registered on a traced tensor that is already in use{errors.users_line()}\n"
                "It would miss the gradient of the earlier uses. Register it right after the tensor is made."
            )
            raise eager.would_run(error, "registers a hook on a tensor that is in use")
        handle = func(tensor, hook)

    def backward(gradients: list[Tensor]) -> list[torch.Tensor]:
        changed = hook(gradients[0])
        return [gradients[0] if changed is None else changed]

    if may_get_gradient(tensor):
        table = handle.hooks_dict_ref()
        with late_reads.watching(hook):
            attach([array_of(tensor)], [tensor], backward, was_removed=lambda: handle.id not in table)
    tensor._view.was_read = False
    return handle


def _fitted(gradient: jax.Array, x: jax.Array, cotangents: Sequence[jax.Array]) -> jax.Array:
    """Split as `x` is. In a `shard_map`, the gradient of a value that the shards share is the sum of theirs."""
    own, wanted, *given = (jax.typeof(y).manual_axis_type.varying for y in (gradient, x, *cotangents))
    if shared := own - wanted:
        if len({axes & shared for axes in given}) > 1:
            raise NotImplementedError(
                "Under shard_map, a custom autograd.Function takes a value that the shards share, and only some "
                "of its results differ between them. The others' gradients would count once for each shard. "
                "Compute those results outside the function."
            )
        gradient = jax.lax.psum(widen(gradient), tuple(sorted(shared))).astype(gradient.dtype)
    return meshes.split_like(x, varying_like(gradient, x))


class Backward:
    """`backward`, from the gradients of `outputs` to those of `inputs`, traced now to run later."""

    def __init__(
        self, inputs: list[jax.Array], outputs: list[Tensor], backward: Rule, case: Case | None = None
    ) -> None:
        """With a `case`, the other gradients are None. It may never run, so its checks stay in the backward pass."""
        kinds = [x.dtype if case is None or i in case else None for i, x in enumerate(outputs)]
        is_ours = case is None and getattr(checks.current(), "is_ours", False)

        def traced(*cotangents: jax.Array) -> tuple[list[jax.Array | None], Outcome | None]:
            with (
                checks.collecting(is_ours=is_ours) as ledger,
                randomness.continued(),
                torch.autocast("cpu", enabled=False),
            ):
                gradients = backward(
                    [
                        dtype and Tensor.wrap(c.conj(), dtype)
                        for c, dtype in zip(cotangents, kinds, strict=True)
                    ]
                )
                outcome = ledger.take()
            pairs = zip(inputs, gradients, strict=True)
            return [
                None if g is None else _fitted(array_of(g).conj(), x, cotangents) for x, g in pairs
            ], outcome

        self.failure: Exception | None = None
        self.saved: list[Any] = []
        """What the backward closes over, which must become an explicit residual."""
        self.jaxpr: Any = None
        context.backward_depth += 1
        try:
            # Some run only with grad mode off, as those that use `out=` do. They have no second derivative.
            for grad in (True, False):
                with torch.set_grad_enabled(grad):
                    if self._trace(traced, outputs):
                        self._is_checked = is_ours and self._check_now()
                        return
        finally:
            context.backward_depth -= 1
        is_meant = type(self.failure) is NotImplementedError
        if context.reader is not None and not (context.backward_depth or is_meant):
            raise self.failure  # type: ignore[misc]  # The call can still run as Python.

    def _trace(self, traced: Callable[..., Any], outputs: list[Tensor]) -> bool:
        try:
            if context.backward_depth > _MAX_ORDER:
                raise NotImplementedError(f"Custom backward methods are traced up to order {_MAX_ORDER}.")
            program, shapes = jax.make_jaxpr(lambda *x: traced(*x), return_shape=True)(
                *map(array_of, outputs)
            )
        except Exception as error:  # noqa: BLE001 - As in torch, it is raised if the gradient is asked for.
            self.failure = error
            return False
        self.jaxpr, self.saved, self.structure = (
            program.jaxpr,
            list(program.consts),
            jax.tree.structure(shapes),
        )
        return True

    def _check_now(self) -> bool:
        """Checks that read no gradient join the forward pass's. In the backward pass they would need a callback."""
        outcome = jax.tree.unflatten(self.structure, self.jaxpr.outvars)[1]
        if outcome is None:
            return True
        jaxpr, used = jax_core.without_unused_inputs(jax_core.with_results(self.jaxpr, [outcome.code]))
        if any(used[len(self.saved) :]):
            return False
        (code,) = jax.core.eval_jaxpr(
            jaxpr, (), *map(values.stop_gradient, itertools.compress(self.saved, used))
        )
        checks.report(Outcome(code, outcome.causes))
        return True

    def _run(self, saved: list[Any], cotangents: Sequence[jax.Array]) -> Any:
        return jax.core.eval_jaxpr(self.jaxpr, saved, *cotangents)

    def _refuse(self, *_: Any) -> NoReturn:
        raise self.failure  # type: ignore[misc]

    def __call__(self, saved: list[Any], cotangents: Sequence[jax.Array]) -> Any:
        if self.jaxpr is None:
            self._refuse()
        run: Any = self._run
        if self.failure is not None:
            (run := jax.custom_jvp(run)).defjvp(self._refuse)
        gradients, outcome = jax.tree.unflatten(self.structure, run(saved, cotangents))
        return gradients if self._is_checked else checks.report(outcome, gradients)


def attach(
    inputs: list[jax.Array],
    outputs: list[Tensor],
    backward: Rule,
    cases: Sequence[Case] = (),
    was_removed: Callable[[], bool] = bool,
) -> None:
    """Has JAX take the gradient of `outputs` with respect to `inputs` from `backward`, unless that is a hook that
    `was_removed` by then."""
    primals = [values.stop_gradient(array_of(output)) for output in outputs]
    for output, primal in zip(outputs, primals, strict=True):
        output._view.take_gradient_from(primal)
    whole = tuple(range(len(outputs)))
    programs = {case or whole: Backward(inputs, outputs, backward, case) for case in (None, *cases)}
    saved, structure = jax.tree.flatten({case: x.saved for case, x in programs.items()})
    # A saved result must be the differentiable one.
    links = [next((i for i, primal in enumerate(primals) if primal is x), None) for x in saved]

    @jax.custom_vjp
    def attached(inputs: Any, primals: Any, saved: Any) -> Any:
        return primals

    def forward(*operands: Any) -> Any:
        inputs, primals, saved = custom_vjp_primal_tree_values(operands) if cases else operands
        results = attached(inputs, primals, saved)
        return results, [x if link is None else results[link] for x, link in zip(saved, links, strict=True)]

    def pull_back(saved: Any, cotangents: Any) -> Any:
        if was_removed():
            return cotangents, None, None
        case = tuple(i for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero))
        if case and case not in programs:
            raise NotImplementedError(
                f"A custom autograd.Function with set_materialize_grads(False) has {len(whole)} results, of which "
                f"{len(case)} get a gradient. Mark the others with mark_non_differentiable, or let torch give zeros."
            )
        given = [x if i in case else ad.zeros_like_aval(x.aval) for i, x in enumerate(cotangents)]
        return programs[case](jax.tree.unflatten(structure, saved)[case], given) if case else None, None, None

    attached.defvjp(forward, pull_back, symbolic_zeros=bool(cases))
    for output, array in zip(outputs, attached(inputs, primals, saved), strict=True):
        output._view.take_gradient_from(jnp.asarray(array))
