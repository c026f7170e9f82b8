"""Traces one kind of call of a Flax model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch

from flaxbridge.base import errors, trees, wide
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.gradients import closed_over
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.state.jax_code import Outside
from flaxbridge.dispatch.state.snapshots import Snapshot, identical
from flaxbridge.nn import flax_arguments, flax_original, pauses
from flaxbridge.nn.flax_models import FlaxModel, Settings
from flaxbridge.nn.flax_modes import MODE_FLAGS
from flaxbridge.program.graph import Graph, Step, equations
from flaxbridge.program.guards import Guard
from flaxbridge.program.program import Program
from flaxbridge.program.trace import Staged, stage
from flaxbridge.tensor.context import context


@dataclasses.dataclass(eq=False)
class Traced(Program):
    """It gives the result, the arguments if the call changes them, and the variables that it adds, by path."""

    model: Any = None
    """As it is after the call."""
    pauses: Sequence[pauses.Pause] = ()
    missed: Sequence[str] = ()
    axes: tuple[str, ...] = ()
    """The named axis that stands for the processes, if there are several."""
    is_wide: bool = False
    """It was traced with x64 on."""
    error: Exception | None = None
    """What ended the trace after a pause. It counts only if torch's answers are those that were guessed."""
    course: Any = None
    closed_over: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The weights of the torch code that it calls, which are constants of the program."""
    carried: Sequence[int] = ()
    """The buffers whose new values may have gradients."""


@dataclasses.dataclass(frozen=True)
class Request:
    model: FlaxModel
    spec: trees.Spec
    """Of `((args, kwargs), objects)`."""
    settings: Settings
    device: torch.device | None
    processes: int
    explained: Callable[[], contextlib.AbstractContextManager[None]]
    outside: Outside
    axes: tuple[str, ...] = ()


def function_of(staged: Staged) -> JaxFunction:
    reach = Graph(staged.jaxpr, keeps_derivatives=True).dependencies()
    # The jaxpr's first input is the key.
    return JaxFunction(staged.fn, {}, dependencies=[frozenset(i - 1 for i in found) for found in reach])


def trace(request: Request, inputs: list[Any], answers: Mapping[int, pauses.Answer]) -> Traced:
    """`inputs` are the model's variables, and then the leaves of the request's `spec`."""
    try:
        traced = _trace(request, inputs, answers)
    except (TypeError, NameError) as error:
        if (amended := _amended(request, error)) is None:
            raise
    else:
        if (amended := _amended(request, traced.error)) is None:
            return traced
        if isinstance(traced.error, TypeError):  # It may come of a wrong guess, and not of autocast.
            other = trace(amended, inputs, answers)
            return traced if other.error else other
    return trace(amended, inputs, answers)


def _amended(request: Request, error: Exception | None) -> Request | None:
    """The request to try next, if the error may be ours to fix."""
    settings, policy = request.settings, request.settings.autocast
    if isinstance(error, TypeError) and policy is not None and not policy.restores:
        # JAX has no rule for mixed dtypes in a loop's carry, in the branches of a `cond` or in `lax`'s operators.
        return dataclasses.replace(
            request, settings=settings._replace(autocast=policy._replace(restores=True))
        )
    unbound = re.search(r"unbound axis name: ([^\s.]+)", str(error)) if isinstance(error, NameError) else None
    if unbound is None or unbound[1] in request.axes:
        return None
    if request.axes and request.processes > 1:
        raise NotImplementedError(
            f"{request.model.name} names the axes {request.axes[0]!r} and {unbound[1]!r}, and only one can stand "
            "for the processes."
        ) from error
    return dataclasses.replace(request, axes=(*request.axes, unbound[1]))


def _trace(request: Request, inputs: list[Any], answers: Mapping[int, pauses.Answer]) -> Traced:
    model, spec, settings = request.model, request.spec, request.settings
    count, found = len(model.slots), dict[str, Any](spec=None, sources=[], writes=[], in_place="none")
    is_inner, layers = context.tracing(), {place: path for place, path, _ in model.layers}
    replaced = [path for path, _, reason in settings.paused if reason == "replaced"]

    def is_replaced(path: tuple[str, ...]) -> bool:
        return any((layers.get(path[:-1]) or ())[: len(top)] == top for top in replaced)

    def whole(key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        marked, parts = trees.unflatten(spec, operands[count:])
        objects = flax_arguments.merge(parts)
        arguments = flax_arguments.with_objects(objects, marked)
        result, after, grown = model.call(operands[:count], key, settings, *arguments)
        now = flax_arguments.without(objects, arguments), flax_arguments.split(objects)
        leaves, now_spec = trees.flatten(now, trees.is_array)
        same = now_spec == spec and identical(leaves, operands[count:])
        places, written, added = {slot.path: i for i, slot in enumerate(model.slots)}, {}, {}
        for slot, x in zip(grown.slots, after, strict=True):
            old = operands[places[slot.path]] if slot.path in places else None
            if jax_core.passed_through(x) is old or (is_replaced(slot.path) and old is not None):
                continue
            if old is not None and settings.method in (None, "__call__") and x.shape != old.shape:
                raise errors.StateError(
                    f"The call changes {'.'.join(slot.path)} from shape {old.shape} to {x.shape}. "
                    "Initialise the module with a sample of this call's shape."
                )
            x = jax.lax.stop_gradient(x) if slot.trainable or slot.is_statistic else jax.numpy.copy(x)
            if old is not None and x.shape == old.shape and (x.dtype == old.dtype or not settings.method):
                written[places[slot.path]] = x
            else:
                added[slot.path] = x
        if is_inner and (added or grown is not model):
            raise errors.StateError(
                f"A method of {model.name} creates variables, which a traced call can't do. Call it outside the "
                "traced code, before you take the model's buffers."
            )
        leaves, result_spec = trees.flatten(flax_arguments.without(objects, result), trees.is_array)
        changed, changed_spec = trees.flatten((None if same else now, added), trees.is_array)
        place = {id(x): i for i, x in enumerate(operands) if i >= count}
        results = leaves + [x for x in changed if id(x) not in place]
        numbers = itertools.count(len(inputs))
        found["sources"] = [next(numbers) for _ in leaves]
        found["sources"] += [place[id(x)] if id(x) in place else next(numbers) for x in changed]
        found["writes"] = [(i, len(results) + n) for n, i in enumerate(written)]
        found["spec"], found["model"] = trees.Node(tuple, None, (result_spec, changed_spec)), grown
        found["in_place"] = "none" if same else "saved"
        return [*results, *written.values()]

    def flat(key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        recorder = pauses.Recorder(answers, frozenset({*MODE_FLAGS, "inference", "rngs", "rng", "key"}))
        found["pauses"], found["missed"] = recorder.pauses, recorder.missed
        try:
            with pauses.recording(recorder), request.explained():
                return whole(key, *operands)
        except Exception as error:
            if not recorder.pauses:
                raise
            found["error"] = error
            return []

    axes = request.axes if request.processes > 1 else ()
    fn = flat if axes else functools.reduce(_alone_on, request.axes, flat)
    # Stops must not lie inside the primitive that turns x64 on.
    is_wide = bool(axes or settings.paused) and any(x.dtype is torch.float64 for x in inputs[:count])
    with (
        jax_core.with_axes(dict.fromkeys(axes, request.processes)),
        jax.enable_x64(True) if is_wide else contextlib.nullcontext(),
        closed_over.collecting() as weights,
    ):
        fn = functools.partial(_in_flax_widths, fn, count)
        staged = flax_original.traced(
            request.outside, model, spec, lambda: stage(fn, inputs, model.name, request.device)
        )
    found["closed_over"] = weights
    _refuse_other_collectives(model.name, staged, axes)
    guard = Guard()
    guard.objects = Snapshot((), model.attributes())
    function, buffers = function_of(staged), {i for i, slot in enumerate(model.slots) if not slot.trainable}
    reach: Any = function.dependencies
    carried = [i for i, j in found["writes"] if torch.is_grad_enabled() and reach[j] - buffers - {-1}]
    # Each call in a chain would keep its own copy of the weights.
    found["in_place"] = "saved" if carried else found["in_place"]
    return Traced(staged, function, guard=guard, axes=axes, is_wide=is_wide, carried=carried, **found)


def _alone_on(fn: Callable[..., list[jax.Array]], axis: str) -> Callable[..., list[jax.Array]]:
    return lambda *operands: [x[0] for x in jax.vmap(lambda: fn(*operands), axis_name=axis, axis_size=1)()]


def _names_any(equation: Any, axes: tuple[str, ...]) -> bool:
    named = jax.tree.leaves([equation.params.get("axes"), equation.params.get("axis_name")])
    return any(name in axes for name in named if isinstance(name, str))


def sums_over(step: Step, axes: tuple[str, ...]) -> bool:
    params = step.equation.params
    return step.name == "psum" and params["axes"] == axes and params.get("axis_index_groups") is None


def _refuse_other_collectives(name: str, staged: Staged, axes: tuple[str, ...]) -> None:
    for step in Graph(staged.jaxpr, keeps_derivatives=True).steps if axes else ():
        inner = [
            x
            for part in jax.tree.leaves(step.equation.params)
            if hasattr(part, "eqns")
            for x in equations(part)
        ]
        if not sums_over(step, axes) and any(_names_any(x, axes) for x in (step.equation, *inner)):
            raise NotImplementedError(
                f"{name} uses the axis {axes[0]!r} in a {step.name}. Across torch's processes, only psum and pmean "
                "over the whole axis work, and not under scan, remat or cond."
            )


def _in_flax_widths(fn: Any, count: int, key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """A model whose `count` variables include float64 runs with x64 on. Any other sees what plain Flax would."""
    call = wide.call if any(map(wide.is_double, operands[:count])) else calls.call_narrowed
    return call(functools.partial(fn, key), *operands)
