"""A JAX function on tensors as one node of torch's autograd graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jax.interpreters import ad

from flaxbridge.base import arrays, dtypes
from flaxbridge.base.compat import jax_core, torch_autograd, torch_compiler, torch_modes, torch_tensor
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.gradients.jax_function import JaxFunction, Mask, select
from flaxbridge.tensor import meshes, pending, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of


def to_array(x: Any, device: torch.device | None, *, stays_on_cpu: bool = True) -> Any:
    """A bridge tensor's own array, or a copy of a plain tensor. Anything else stays as it is."""
    if not isinstance(x, torch.Tensor):
        return x
    if device is None or isinstance(x, Tensor):
        return array_of(x)
    return arrays.tensor_to_array(x if x.device == device else x.to(device), stays_on_cpu=stays_on_cpu)


def to_tensor(array: Any, dtype: torch.dtype | None, device: torch.device | None) -> Any:
    if dtype is None:
        return array
    return Tensor.wrap(array, dtype) if device is None else arrays.array_to_tensor(array).to(device, dtype)


def place_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.device | None]:
    """The last two arguments of `to_tensor`, for this tensor's gradient."""
    return tensor.dtype, None if isinstance(tensor, Tensor) else tensor.device


def result_dtypes(function: JaxFunction, results: Sequence[Any]) -> Sequence[torch.dtype | None]:
    return function.result_dtypes or [
        dtypes.torch_dtype(x.dtype) if dtypes.has_torch_dtype(x) else None for x in results
    ]


def _wrap_results(function: JaxFunction, results: Sequence[Any], device: Any) -> list[Any]:
    kinds = result_dtypes(function, results)
    return [to_tensor(array, dtype, device) for array, dtype in zip(results, kinds, strict=True)]


def placing(device: torch.device | None) -> Any:
    return (
        context.environment.placing() if device is None else jax.default_device(arrays.jax_device_of(device))
    )


def apply(function: JaxFunction, inputs: Sequence[Any], device: torch.device | None = None) -> list[Any]:
    """Calls `function` on tensors and arrays. Results are plain tensors on `device`, or else bridge tensors."""
    if context.around_jax is not None and function.result_dtypes is None:
        return context.around_jax(function, inputs, functools.partial(_apply, function, inputs, device))
    return _apply(function, inputs, device)


def _apply(function: JaxFunction, inputs: Sequence[Any], device: torch.device | None) -> list[Any]:
    if torch_autograd.needs_transformable_function():
        return list(Transformable.apply(function, device, *inputs))
    with torch_modes.no_torch_functions():
        operands, wanted = [to_array(x, device) for x in inputs], function.wanted(inputs)
        if context.blocks_gradient():
            operands = list(map(values.under_no_grad, operands))
        # JAX differentiates a trace by itself. Torch's backward is rare there, and starts over.
        traced, pullback = jax_core.current_trace() is not None, None
        state = torch.get_rng_state() if traced and any(wanted) else None
        with placing(device):
            # A program's backward pass starts over too, so that it can leave out the results that are not used.
            if traced or not any(wanted) or function.dependencies is not None:
                found = function.forward(*operands)
            else:
                with meshes.entered(operands if function.jit_options is None else ()):
                    found, pullback = function.forward_with_pullback(wanted, *operands)
        results = _wrap_results(function, found, device)
        if not any(wanted):
            return results
        backward = Backward(function, wanted, device, [jax.typeof(x) for x in found])
        if pullback is not None:
            places = [place_of(x) for x in select(inputs, wanted)]
            backward.pull_back = functools.partial(_pull_back, function, backward.types, places, device)
        kept = None
        if traced or function.twice_differentiable:
            # A bridge tensor of its own is safe from later writes.
            kept = [
                x if w or x is a else Tensor.wrap(a, x.dtype)
                for x, a, w in zip(inputs, operands, wanted, strict=True)
            ]
        return backward.record(select(inputs, wanted), results, [pullback], kept, state)


def _pull_back(function: JaxFunction, types: Any, places: Any, device: Any, saved: Any, given: Any) -> Any:
    with placing(device):
        found = function.pull_back(saved[0], _filled([to_array(g, device) for g in given], types))
    return [to_tensor(gradient, *place) for gradient, place in zip(found, places, strict=True)]


def _filled(cotangents: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    return [ad.zeros_like_aval(t) if c is None else c for c, t in zip(cotangents, types, strict=True)]


class Backward:
    """How one kind of call is differentiated: with respect to the `wanted` inputs, of its `outputs`."""

    pull_back: Callable[[list[Any], Sequence[Any]], list[Any]] | None = None
    """From what a call saved and the cotangents, of which some may be None, to the wanted gradients."""

    def __init__(
        self, function: JaxFunction, wanted: Mask, device: torch.device | None, results: Sequence[Any]
    ) -> None:
        self.function, self.wanted, self.device, self.x64 = function, wanted, device, dtypes.x64_enabled()
        self.outputs = [i for i, x in enumerate(results) if function.is_differentiable(i, x, wanted)]
        self.types = [results[i].to_tangent_aval() for i in self.outputs]

    def record(
        self,
        moving: list[Any],
        results: list[Any],
        saved: list[Any],
        inputs: Any,
        generator_state: Any = None,
    ) -> list[Any]:
        """Ties `results` into torch's graph. With the `inputs`, the forward pass can be run again."""
        call = _Call(self, saved, inputs, generator_state)
        tied = torch_autograd.native_function_apply(
            _Node, (call, [results[i] for i in self.outputs]), *moving
        )
        for i, tensor in zip(self.outputs, tied, strict=True):
            results[i] = tensor
        return results

    def reached(self, cotangents: Sequence[Any]) -> Mask:
        """Which of the wanted inputs get a gradient. As in torch the others get None, not zeros."""
        used = tuple(i for i, c in zip(self.outputs, cotangents, strict=True) if c is not None)
        return self.function.reached(self.wanted, used)


@dataclasses.dataclass
class _Call:
    backward: Backward
    saved: list[Any]
    inputs: list[Any] | None
    generator_state: torch.Tensor | None

    def gradients(self, cotangents: Sequence[Any], saved_hold: bool, inputs_hold: Callable[[], bool]) -> Any:
        backward = self.backward
        first_order = not (torch.is_grad_enabled() or torch_autograd.needs_transformable_function())
        if backward.pull_back is not None and saved_hold and first_order:
            return backward.pull_back(self.saved, cotangents)
        if self.inputs is None:
            raise RuntimeError(
                "create_graph=True can't go through call_jax, which doesn't keep its inputs. Wrap the JAX "
                "function with flaxbridge.interop.j2t_autograd."
            )
        if not inputs_hold():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                "operation: an input or a weight of a compiled call. Write to it after backward()."
            )
        with randomness.rewound(self.generator_state):
            used = [i for i, c in zip(backward.outputs, cotangents, strict=True) if c is not None]
            operands = [*self.inputs, *(c for c in cotangents if c is not None)]
            return apply(backward.function.gradient(backward.wanted, used), operands, backward.device)


class _Node(torch.autograd.Function):
    """It counts writes itself, since `save_for_backward` would also refuse those that do no harm."""

    @staticmethod
    def forward(ctx: Any, record: Any, *moving: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call, outputs = record
        ctx.call, ctx.places = call, []
        ctx.set_materialize_grads(False)
        if torch_autograd.has_saved_tensor_hooks() and any(isinstance(x, torch.Tensor) for x in call.saved):
            # Handed to torch, they can be dropped by `checkpoint` or moved by `save_on_cpu`.
            lists = call.saved, call.inputs
            ctx.places = [(xs, i) for xs in lists for i, x in enumerate(xs) if isinstance(x, torch.Tensor)]
            ctx.save_for_backward(*(xs[i].clone() if xs[i].is_inference() else xs[i] for xs, i in ctx.places))
            for xs, i in ctx.places:
                xs[i] = None
        ctx.versions = torch_tensor.versions(call.saved), torch_tensor.versions(call.inputs or ())
        return tuple(outputs)

    @staticmethod
    @torch_compiler.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        pending.settle()
        if all(c is None for c in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        if (call := ctx.call) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True in the first call."
            )
        # A `with jax.enable_x64()` around the backward pass doesn't reach torch's CUDA thread.
        if dtypes.x64_enabled() != call.backward.x64:
            with jax.enable_x64(call.backward.x64):
                return _Node.backward(ctx, *cotangents)
        with torch_modes.no_torch_functions():
            saved_hold = torch_tensor.versions(call.saved) == ctx.versions[0]
            for (xs, i), tensor in zip(ctx.places, ctx.places and ctx.saved_tensors, strict=True):
                xs[i] = tensor
            try:
                found = call.gradients(
                    cotangents,
                    saved_hold,
                    lambda: bool(ctx.places) or torch_tensor.versions(call.inputs) == ctx.versions[1],
                )
            finally:
                for xs, i in ctx.places:
                    xs[i] = None
        if not torch_autograd.backward_keeps_graph():
            ctx.call, ctx.places = None, []
        return None, *(
            g if here else None for g, here in zip(found, call.backward.reached(cotangents), strict=True)
        )


def is_result(tensor: torch.Tensor) -> bool:
    """Whether the tensor came straight from a call that this node recorded."""
    return isinstance(tensor.grad_fn, getattr(_Node, torch_autograd.NODE_CLASS))


class Transformable(torch.autograd.Function):
    """The node for `torch.func` and forward-mode AD. Each rule is JAX's own transformation of the function."""

    @staticmethod
    def forward(function: JaxFunction, device: torch.device | None, *inputs: Any) -> tuple[Any, ...]:
        # Grad mode is off here for torch's sake. JAX, if it is tracing, must still see the gradient.
        with torch_modes.no_torch_functions(), placing(device):
            return tuple(
                _wrap_results(function, function.forward(*(to_array(x, device) for x in inputs)), device)
            )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.function, ctx.device, *operands = inputs
        ctx.arrays = [None if isinstance(x, torch.Tensor) else x for x in operands]
        tensors = [x if isinstance(x, torch.Tensor) else None for x in operands]
        ctx.wanted, ctx.inexact = tuple(map(_is_inexact, operands)), tuple(map(_is_inexact, output))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if not (used := tuple(i for i, g in enumerate(gradients) if g is not None and ctx.inexact[i])):
            return (None,) * len(ctx.needs_input_grad)
        function = ctx.function.derive("whole", ctx.function.fn, same_flow=True)
        reached = iter(function.reached(ctx.wanted, used))
        wanted = tuple(here and next(reached) for here in ctx.wanted)
        return (
            None,
            None,
            *_derivative(ctx, function.gradient(wanted, used), [gradients[i] for i in used], wanted),
        )

    @staticmethod
    def jvp(ctx: Any, function: None, device: None, *tangents: Any) -> tuple[Any, ...]:
        moving = tuple(here and t is not None for here, t in zip(ctx.wanted, tangents, strict=True))
        return _derivative(ctx, ctx.function.tangent(moving), select(tangents, moving), ctx.inexact)

    @staticmethod
    def vmap(info: Any, dims: Any, function: JaxFunction, device: Any, *inputs: Any) -> tuple[Any, Any]:
        if info.randomness != "same" and any(
            isinstance(x, jax.Array) and not dtypes.has_torch_dtype(x) for x in inputs
        ):
            raise RuntimeError(
                'Under torch.func.vmap, a JAX function that draws random numbers needs randomness="same". '
                "For a different draw in each example, use jax.vmap over keys."
            )
        results = apply(function.batched(tuple(dims[2:])), inputs, device)
        return tuple(results), (0,) * len(results)


def _is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and dtypes.is_inexact(x.dtype)


def _derivative(ctx: Any, function: JaxFunction, directions: list[Any], present: Mask) -> tuple[Any, ...]:
    inputs = [
        array if tensor is None else tensor
        for tensor, array in zip(ctx.saved_tensors, ctx.arrays, strict=True)
    ]
    results = iter(apply(function, [*inputs, *directions], ctx.device))
    return tuple(next(results) if here else None for here in present)


def link(results: list[Any], sources: Sequence[torch.Tensor], error: str | None = None) -> list[Tensor]:
    """Records in torch's graph that results depend on `sources`, where only JAX has the derivative."""
    if not (torch.is_grad_enabled() and any(source.requires_grad for source in sources)):
        return results
    return list(torch_autograd.native_function_apply(_Link, results, error, *sources))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, results: list[Tensor], error: str | None, *sources: torch.Tensor
    ) -> tuple[Tensor, ...]:
        ctx.error = error
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise NotImplementedError(
            ctx.error
            or "torch.autograd.grad can't go through traced control flow from inside a trace. Differentiate "
            "the whole compiled call instead."
        )


# JAX knows the derivatives of these by itself.
NODES: list[type] = [_Node, Transformable, _Link]
