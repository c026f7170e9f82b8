"""Gradient accumulation: a step's batch is taken in parts, and gives the loss and gradients of the whole.

The parts' losses are averaged. For that to be the whole batch's mean, a loss that divides by a count of labels must
divide by the parts' average count instead of its own. So a first pass finds the counts. They depend on the labels
alone, and the model is dropped from that pass as dead code.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh

from flaxbridge.base import dtypes, trees, wide
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch import calls, randomness
from flaxbridge.program.compiled import Input
from flaxbridge.program.graph import Graph
from flaxbridge.tensor import checks, meshes
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of
from flaxbridge.train import placement

# The averages are an input of the trace, so there must be room for them before it is known how many it has.
_MAX_COUNTS = 1024
_SUMS = {"sum", "count_nonzero"}
_DIVISIONS = {"div", "divide", "true_divide", "__truediv__"}
_CASTS = {"to", "float", "double", "long", "int", "type", "type_as", "detach"}
_ADDITIONS, _EPSILON = {"add", "__add__", "__radd__"}, 1e-4
_FLOORS = {"clamp", "clamp_min", "clip"}


class Counts(torch.overrides.TorchFunctionMode):
    """Notes each count that the code divides by, and divides by the given average of it instead."""

    def __init__(self, averages: torch.Tensor, weight_count: int) -> None:
        """The weights are the inputs of the running trace that follow its key."""
        super().__init__()
        self._weights = range(1, 1 + weight_count)
        self.averages, self.found, self._trace = averages, list[torch.Tensor](), context.owning_trace()
        self._sums: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By id, each sum over the batch or number made from it, with the sum."""

    def _average(self, count: torch.Tensor) -> torch.Tensor:
        if len(self.found) == _MAX_COUNTS:
            raise ValueError(f"With `accumulate`, the loss may take at most {_MAX_COUNTS} means over labels.")
        self.found.append(count.detach().float())
        return self.averages[len(self.found) - 1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if context.owning_trace() is not self._trace:
            return func(*args, **kwargs)
        if func in (F.cross_entropy, F.nll_loss) and kwargs.get("reduction") != "sum":
            return self._mean_loss(func, args, kwargs)
        if name in _DIVISIONS and len(args) == 2 and id(args[1]) in self._sums and _is_number(args[0]):
            count, total = self._sums[id(args[1])]
            if self._has_gradient(total):
                return func(*args, **kwargs)
            average = self._average(total)
            # The floor or epsilon that keeps a count from being 0 matters only if all the parts are empty.
            divisor = torch.where(average != 0, average, count.float())
            return func(args[0], divisor, **kwargs).to(func(*args, **kwargs).dtype)
        result = func(*args, **kwargs)
        if (name in _SUMS or kwargs.get("reduction") == "sum") and _is_number(result):
            self._sums[id(result)] = result, result
        elif args and id(args[0]) in self._sums and _only_guards(name, [*args[1:], *kwargs.values()]):
            self._sums[id(result)] = result, self._sums[id(args[0])][1]
        return result

    def _has_gradient(self, x: torch.Tensor) -> bool:
        if not (x.is_floating_point() and jax_core.is_tracer_of(self._trace, array := array_of(x))):
            return False
        jaxpr, constants, positions = jax_core.recorded_for(array)
        (reached,) = Graph(ClosedJaxpr(jaxpr, ()), keeps_derivatives=True).dependencies()
        return any(positions[i - len(constants)] in self._weights for i in reached if i >= len(constants))

    def check_is_mean(self, loss: torch.Tensor) -> None:
        if id(loss) in self._sums:
            raise ValueError(
                "With `accumulate`, the parts' losses are averaged, so the loss must be a mean and not a sum. "
                "For a sum, multiply the mean by the size of the whole batch."
            )

    def _mean_loss(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        bound = inspect.signature(func).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        logits, target, weight = given["input"], given["target"], given["weight"]
        is_mean = given["reduction"] == "mean" and {given["size_average"], given["reduce"]} <= {None, True}
        if not is_mean or target.is_floating_point():
            return func(*args, **kwargs)
        counted = target != given["ignore_index"]
        count = (counted if weight is None else weight[target * counted].float() * counted).sum()
        if logits.dtype == torch.float16:  # The sum would overflow.
            given |= {"input": logits.float(), "weight": None if weight is None else weight.float()}
        total = func(**given | {"reduction": "sum", "size_average": None, "reduce": None})
        mean = total / self._average(count)
        is_widened = logits.dtype == torch.float16 and not torch.is_autocast_enabled("cpu")
        return mean.to(logits.dtype if is_widened else total.dtype)


def _only_guards(name: str, operands: list[Any]) -> bool:
    """Whether the method leaves a count as it is, except that it may keep it from being 0."""
    if name in _CASTS:
        return True
    numbers = [x for x in operands if x is not None]
    limit = 1 if name in _FLOORS else _EPSILON if name in _ADDITIONS else -1
    return len(numbers) == 1 and isinstance(numbers[0], int | float) and 0 <= numbers[0] <= limit


def _is_number(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 0


def _batch_size(tensors: list[Any], parts: int) -> int:
    sizes = {x.shape[0] for x in tensors if x.ndim} - {1}
    if len(sizes) != 1 or (size := sizes.pop()) % parts:
        raise ValueError(
            f"accumulate={parts} splits the first dimension of `args` and `label`, so that must have one size, "
            f"which {parts} divides. The shapes are {[tuple(x.shape) for x in tensors]}."
        )
    return size


def accumulated(value_and_grad: Callable[..., Any], parts: int, mesh: Mesh | None) -> Callable[..., Any]:
    """Takes `value_and_grad(weights, buffers, args, label, averages) -> (loss, (metrics, counts)), gradients`."""

    def whole(weights: Any, buffers: Any, args: Any, label: Any) -> Any:
        state, state_spec = trees.flatten((weights, buffers), trees.is_tensor)
        batch, batch_spec = trees.flatten((args, label), trees.is_tensor)
        size, found = _batch_size(batch, parts), list[Any]()
        stacks = {
            i: _stacked(array_of(x), parts, mesh) for i, x in enumerate(batch) if x.shape[:1] == (size,)
        }
        start = list(map(array_of, state))
        keys = jax.random.split(randomness.next_key(), parts) if randomness.can_draw() else None

        def one_part(arrays: list[jax.Array], inputs: Any, averages: jax.Array) -> Any:
            with checks.collecting() as ledger, calls.torch_scope(key=inputs[1]):
                held = [Input(Tensor.wrap(x)) for x in arrays]
                own = trees.unflatten(state_spec, [x.tensor for x in held])
                part = [
                    Tensor.wrap(inputs[0][i] if i in stacks else array_of(x)) for i, x in enumerate(batch)
                ]
                (loss, (metrics, counts)), gradients = value_and_grad(
                    *own, *trees.unflatten(batch_spec, part), Tensor.wrap(averages)
                )
                if any(x.ndim for x in trees.flatten(metrics)[0]):
                    raise ValueError("With `accumulate`, each metric must be one number, such as a mean().")
                results, spec = trees.flatten(((loss, metrics), gradients), trees.is_tensor)
                found.append((spec, [x.dtype for x in results]))
                written = {i: array_of(x.tensor) for i, x in enumerate(held) if x.was_written()}
                return list(map(array_of, results)), written, list(map(array_of, counts)), ledger.take()

        first = jax.tree.map(
            lambda x: wide.keeping(functools.partial(meshes.call, _first), x), (stacks, keys)
        )
        ones = jnp.ones(_MAX_COUNTS, jnp.float32)
        with meshes.batch_of(size // parts, mesh and placement.batch_sharding(mesh, [size // parts])):
            closed, shapes = jax.make_jaxpr(one_part, return_shape=True)(start, first, ones)

        def run(written: dict[int, jax.Array], inputs: Any, averages: jax.Array) -> Any:
            operands = [written.get(i, x) for i, x in enumerate(start)], inputs, averages
            results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(operands))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        counts = jax.lax.map(lambda inputs: run({}, inputs, ones)[2], (stacks, keys))
        averages = ones.at[: len(counts)].set(jnp.array([x.mean() for x in counts], jnp.float32))

        def add(carry: Any, inputs: Any) -> Any:
            results, written, _, outcome = run(carry[1], inputs, averages)
            totals = [wide.keeping(_plus, *pair) for pair in zip(carry[0], results, strict=True)]
            return (totals, {i: meshes.split_like(start[i], x) for i, x in written.items()}), outcome

        zeros = [
            wide.making(x.dtype, functools.partial(_zeros, x)) for x in closed.out_avals[: len(shapes[0])]
        ]
        (totals, written), outcome = jax.lax.scan(
            add, (zeros, {i: start[i] for i in shapes[1]}), (stacks, keys)
        )
        checks.report(outcome and outcome.of_rows())
        with torch.no_grad():
            for i, array in written.items():
                state[i].copy_(Tensor.wrap(array))
        spec, kinds = found[0]
        pairs = zip(map(Tensor.wrap, totals), kinds, strict=True)
        return trees.unflatten(
            spec, [(x / parts).to(kind) if dtypes.is_inexact(kind) else x for x, kind in pairs]
        )

    return whole


def _first(stack: jax.Array) -> jax.Array:
    return stack[0]


def _stacked(array: jax.Array, parts: int, mesh: Mesh | None) -> jax.Array:
    """Each part is split over the devices as a batch of its size is."""
    shape = array.shape[0] // parts, *array.shape[1:]

    def stack(array: jax.Array) -> jax.Array:
        stacked = meshes.call(lambda x: x.reshape(parts, *shape), array)
        if mesh is None:
            return stacked
        sharding = placement.batch_sharding(mesh, shape)
        return meshes.constrain(stacked, sharding.update(spec=jax.P(None, *sharding.spec)))

    return wide.keeping(stack, array)


def _zeros(aval: Any) -> jax.Array:
    """Half types are summed in float32, and truth values are counted."""
    least = jnp.float32 if jnp.issubdtype(aval.dtype, jnp.inexact) else jnp.int32
    split = {"out_sharding": aval.sharding} if aval.sharding.mesh.explicit_axes else {}
    return jnp.zeros(aval.shape, jnp.promote_types(aval.dtype, least), **split)


def _plus(total: jax.Array, x: jax.Array) -> jax.Array:
    return total + x.astype(total.dtype)
