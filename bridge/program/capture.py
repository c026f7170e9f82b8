"""Runs a call's Python code on traced tensors, and finds all that goes in and comes out."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import jax
import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_autograd
from flaxbridge.base.errors import Break
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.gradients import grad_attribute
from flaxbridge.dispatch.state import late_reads, namespaces, places, refusal, warned
from flaxbridge.dispatch.state.effects import Effects
from flaxbridge.dispatch.state.reads import NeedsPython, Reads
from flaxbridge.dispatch.state.snapshots import identical
from flaxbridge.program import aliases, leftovers, trace
from flaxbridge.program.breaks import NEEDS_VALUE, Assumption, Reader
from flaxbridge.program.guards import Guard
from flaxbridge.tensor import subclasses
from flaxbridge.tensor.context import Scope, context
from flaxbridge.tensor.layout import MARKER
from flaxbridge.tensor.tensor import (
    Tensor,
    array_of,
    copy_kind,
    from_value,
    layout_of,
    rebind,
    user_attributes,
    value_of,
)


@dataclasses.dataclass
class Input:
    """A traced tensor that stands for an argument, and how it started out."""

    tensor: Tensor

    def __post_init__(self) -> None:
        self.view, self.layout, self.grad_fn = self.tensor._view, self.tensor._layout, self.tensor.grad_fn
        self.version = self.view.storage.version

    def was_written(self) -> bool:
        if self.tensor._layout[::3] != self.layout[::3]:
            error = errors.StateError(
                f"Traced code changed an argument of shape {self.layout.shape} and {self.layout.dtype} in "
                "place to another shape or dtype. Use the operator's out-of-place form."
            )
            raise eager.would_run(error, "changes an argument's shape or dtype")
        view = self.tensor._view
        return view.storage is not self.view.storage or view.storage.version != self.version


class Traced:
    """One run of the code."""

    staged: trace.Staged
    outputs: _Outputs
    reads: Reads
    effects: Effects

    def __init__(self, guard: Guard, lifted: list[Any]) -> None:
        self.guard, self.lifted = guard, lifted
        self.captured: list[torch.Tensor] = []
        """The older tensors that it read, besides `lifted`."""
        self.arguments_after: trees.Spec = None
        """If it changed containers among the arguments."""
        self.reason: str | None = None
        """Why it was given up for plain Python."""
        self.assumptions: list[Assumption] = []
        self.stopped_at: Break | None = None
        self.error: Exception | None = None
        """What the code raised, if that is the reason. It may well run on plain tensors."""

    def switched_on(self) -> list[int]:
        """The inputs on which the code calls `requires_grad_()` before it uses them."""
        found = self.outputs.scope.tracked_from_start if self.outputs.scope.device else ()
        return [i for i, x in enumerate(self.outputs.traced) if id(x) in found and x.requires_grad]

    def breaks(self) -> list[Break]:
        return [x.place for x in self.assumptions] + ([self.stopped_at] if self.stopped_at else [])

    def fail(self, error: Exception) -> None:
        if reason := eager.reason_in(error):
            self.reason = f"it {reason}{errors.users_line(error)}"
        elif isinstance(error, errors.MissingOperatorError):
            self.stop_at(errors.break_at(f"Only torch has {error.op}", error))
        elif isinstance(error, errors.AddressError) or "data pointer" in str(error):  # Torch's words, in C++.
            self.stop_at(errors.break_at("A kernel needs a tensor's memory", error))
        elif isinstance(error, errors.TracedValueError):
            self.stop_at(errors.break_at(NEEDS_VALUE, error))
        else:
            self.error = error
            self.stop_at(errors.break_at(f"Tracing raises {type(error).__name__}", error))

    def stop_at(self, place: Break) -> None:
        self.stopped_at, self.reason = place, f"of its break at {place.file}:{place.line}"

    def give_up(self, reason: str) -> NoReturn:
        self.reason = f"it {reason}"
        raise NeedsPython


@dataclasses.dataclass
class Request:
    """A call to trace. Tracing leaves Python's state as it was, and each run of the program changes it."""

    fn: Callable[..., Any]
    spec: trees.Spec
    pattern: Sequence[int]
    inputs: list[Any]
    device: torch.device | None
    guard: Callable[[], Guard]
    keeps_arrays: bool
    stops: bool
    """The call could run as plain Python."""
    varying: Collection[Break] | None = None
    """For `Reader`."""
    fullgraph: bool = False

    def trace(self) -> Traced:
        trace.refuse_capture(self.device)
        traced = self._once([])
        # Only a second run can make inputs of the older tensors that the first has met.
        weights = [t for t in traced.captured if t.requires_grad or isinstance(t, torch.nn.Parameter)]
        if not (context.tracing() or traced.guard.side_effect):
            others = [t for t in traced.captured if id(t) in traced.reads.seen and self._can_take(t)]
            with contextlib.suppress(errors.TracedValueError):  # If Python reads one, they stay constants.
                if others and (second := self._once(weights + others)).breaks() == traced.breaks():
                    traced, weights = second, []
        traced = self._once(weights) if weights else traced
        if any(t.requires_grad for t in traced.captured):
            raise errors.StateError(
                "The function reads other weights each time that it is traced. Pass them as arguments."
            )
        traced.guard.close(traced.reads, traced.effects, traced.captured, traced.lifted)
        return traced

    def _can_take(self, tensor: torch.Tensor) -> bool:
        """Whether it is no weight, and lies where the call can read it."""
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            return False
        if isinstance(tensor, Tensor):
            return self.device is None
        return type(tensor) is torch.Tensor and (tensor.is_cpu or self.device in (None, tensor.device))

    def _once(self, lifted: list[Any]) -> Traced:
        grad, operands, found = torch.is_grad_enabled(), [*self.inputs, *lifted], Traced(self.guard(), lifted)

        reader = Reader(operands, self.device, self.varying)
        is_transformed = context.tracing() or torch_autograd.needs_transformable_function()
        reading = reader.serving() if self.stops else contextlib.nullcontext()

        def flat(key: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            with calls.torch_scope(key=key, grad=grad) as scope:
                scope.device = (self.device or MARKER) if self.stops or self.fullgraph else None
                scope.knows_gradients = scope.device is not None and not is_transformed
                traced = [_stand_in(array, like) for array, like in zip(arrays, operands, strict=True)]
                scope.tracked_from_start.clear()  # So far, only `_stand_in` has.
                scope.substitutes.update(zip(map(id, lifted), traced[len(self.inputs) :], strict=True))
                seen = (x for x in traced if scope.device is not None or getattr(x, "requires_grad", False))
                scope.arguments.update(map(id, seen))
                found.outputs = _Outputs(traced, lifted, scope, self.keeps_arrays)
                with _statics_restored(self.spec) as unreturned, reading:
                    self._collect(found, [traced[i] for i in self.pattern])
                    if self.stops and (label := unreturned()):
                        found.give_up(f"writes to {label} among its arguments")
                results = [array_of(x) if isinstance(x, torch.Tensor) else x for x in found.outputs.values]
                found.captured = list(scope.captured.values())
                found.reads.search_for(set(scope.captured))
                return results

        name = getattr(self.fn, "__name__", "compiled").strip("<>")
        try:
            found.staged = trace.stage(flat, operands, name, self.device)
            for move in leftovers.moves(found.outputs.scope, found.staged.jaxpr, len(found.outputs.values)):
                leftovers.refuse(move)
        except NeedsPython:
            if reader.stopped_at is not None:
                found.stop_at(reader.stopped_at)
            if found.reason is None:
                raise  # It ends a trace around this one.
        except Exception as error:
            if self.fullgraph and isinstance(error, errors.MissingOperatorError | errors.AddressError):
                message = f"With fullgraph=True there can be no break{errors.users_line(error)}\n{error}"
                raise errors.TracedValueError(message).with_traceback(error.__traceback__) from None
            if not (self.stops and hasattr(found, "effects")):
                raise
            found.fail(error)
        found.assumptions = reader.assumptions
        if found.assumptions and not found.reason and found.staged.jaxpr.effects:
            found.stop_at(found.assumptions[0].place)  # A miss would have them twice.
        return found

    def _collect(self, found: Traced, leaves: list[Any]) -> None:
        (args, kwargs), outputs = trees.unflatten(self.spec, leaves), found.outputs
        try:
            result = self._call(found, args, kwargs)
            after, spec = trees.flatten((args, kwargs))
            found.arguments_after = None if spec == self.spec and identical(after, leaves) else spec
            kept = found.effects.tensors() if found.effects.changes else None
            self._check_leftovers(found, trees.flatten((result, after, kept))[0])
            outputs.collect((result, found.arguments_after and (args, kwargs), kept))
        finally:
            if hasattr(found, "effects"):  # Ctrl-C may have come before they were found.
                found.effects.undo()
        parts: Any = outputs.spec
        returned, changed, *rest = parts.children
        if found.arguments_after is not None:
            changed = trees.thawed(spec, self.spec)
        if outputs.scope.device is not None:
            older = found.reads.seen.keys() | {id(x.value) for x in trees.statics(self.spec)}
            returned = leftovers.made_anew(returned, older)
        outputs.spec = dataclasses.replace(parts, children=(returned, changed, *rest))
        for part in trees.statics(returned):  # An older object that it returns is that very one.
            found.reads.visit(part.value if id(part.value) in found.reads.seen else None)
        if (self.stops or self.fullgraph) and outputs.shares_by_strides:
            reason = "returns a view from as_strided, whose memory a program can't share"
            if self.stops:
                found.give_up(reason)
            raise errors.StateError(f"The compiled code {reason}. Return a clone() of it.")
        if self.stops and any(
            outputs.inputs[i].view.storage in found.reads.recomputed for i, _ in outputs.writes
        ):
            found.give_up("writes to a buffer in a checkpoint, which torch does again in the backward pass")

    def _check_leftovers(self, found: Traced, results: list[Any]) -> None:
        scope, traced = found.outputs.scope, found.outputs.traced[: len(self.inputs)]
        grad_attribute.check_saved(results)
        left = list(leftovers.of_arguments(self.inputs, found.reads.names))
        if scope.device is not None:
            left += leftovers.of_identities(self.inputs, found.reads)
            left += leftovers.of_tensors(scope, self.inputs, traced, results)
            left += ["leaves grad mode changed"] * (torch.is_grad_enabled() != scope.differentiable)
        if left:
            leftovers.refuse(left[0])

    def _call(self, found: Traced, args: Any, kwargs: Any) -> Any:
        guard, result, scope, late = found.guard, None, found.outputs.scope, []
        found.reads = reads = guard.reads(self.spec, stops=self.stops)
        try:
            with (
                warned.noted_in(guard.warnings),
                reads.watching(self.fn, *(x for x in self.inputs if _has_attributes(x))),
                namespaces.noting(reads.note, assignments=True),
            ):
                result = self.fn(*args, **kwargs)
            late, scope.late_reads = scope.late_reads, []
            late_reads.check(late)
        except NeedsPython:
            if not (self.stops and reads.reason):
                raise
        finally:
            found.effects = effects = Effects(reads)
        if self.stops and (reason := reads.reason or effects.blocked):
            found.stopped_at = reads.act and reads.act.place
            found.give_up(reason)
        if scope.device is not None:  # Otherwise the caller is a trace, and nothing comes between the passes.
            guard.late_reads = late_reads.of_the_caller(late, reads, found.outputs.traced)
            if self.stops and (reason := late_reads.likely_to_change(guard.late_reads)):
                found.give_up(reason)
        if reason := effects.blocked or (reads.reason if reads.seeds else None):
            raise refusal.frozen(reason, "In a training step, in generate and under gradient_checkpoint")
        if reason := reads.reason or effects.unrepeatable:
            guard.side_effect = f"it {reason}"
        guard.moving = effects.moving()
        return result


@contextlib.contextmanager
def _statics_restored(spec: trees.Spec) -> Iterator[Callable[[], str | None]]:
    """The code gets the caller's own objects where they hold no tensors. Their new contents are among its results.

    Those of an array or a set are not, and the function names one that has changed.
    """
    reads = Reads()
    for part in trees.statics(spec):
        reads.visit(None if callable(part.value) else part.value)
    reads.search_for({id(reads)})
    try:
        yield lambda: next((x.label for x in Effects(reads).changes if x.place.kind in places.OPAQUE), None)
    except (NeedsPython, Exception):
        Effects(reads).undo()
        raise
    finally:
        for change in Effects(reads).changes:
            change.undo() if change.place.kind not in places.OPAQUE else None


def _has_attributes(x: Any) -> bool:
    return isinstance(x, torch.nn.Parameter) and bool(user_attributes(x))


def as_tensor(leaf: Any) -> Any:
    return Tensor.wrap(leaf) if trees.is_torch_compatible_array(leaf) else leaf


def _stand_in(array: jax.Array, like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        return array
    subclasses.refuse_foreign(type(like))
    # With a slice's own strides, `contiguous()` and `reshape` copy it as in torch.
    layout = layout_of(like)._replace(offset=0)
    tensor = from_value(array, layout).requires_grad_(like.requires_grad)
    if isinstance(like, torch.nn.Parameter):
        copy_kind(like, tensor)
    if like.is_leaf:
        return tensor
    with torch.enable_grad():
        result: Any = tensor.clone()
    if result._layout != layout:
        rebind(result, from_value(value_of(result), layout)._view, layout)
    return result


class _Outputs:
    """Everything that leaves a trace: results, written arguments, and what their gradients depend on."""

    def __init__(
        self, traced: list[Any], lifted: list[torch.Tensor], scope: Scope, keeps_arrays: bool
    ) -> None:
        self.traced, self.scope, self.keeps_arrays = traced, scope, keeps_arrays
        self.inputs = {i: Input(x) for i, x in enumerate(traced) if isinstance(x, Tensor)}
        # Autograd sits above the dispatcher, so it records a lifted weight itself, not its stand-in.
        roots = [*traced[: len(traced) - len(lifted)], *lifted]
        self.reached: dict[Any, frozenset[int]] = {}
        for i, x in enumerate(roots):
            if isinstance(x, torch.Tensor) and x.requires_grad:
                node = torch.autograd.graph.get_gradient_edge(x).node  # Results of one call share theirs.
                self.reached[node] = self.reached.get(node, frozenset()) | {i}
        self.roots = set(self.reached)
        self.position = {id(x): i for i, x in (*enumerate(traced), *enumerate(roots))}
        self.values: list[Any] = []
        self.dependencies: list[frozenset[int]] = []

    def collect(self, results: Any) -> None:
        outputs = trees.flatten(results)[0]
        self.writes = [
            (i, self._add(x.tensor, x.tensor.grad_fn is not x.grad_fn))
            for i, x in self.inputs.items()
            if x.was_written()
        ]
        needed = outputs if self.keeps_arrays else outputs + aliases.hidden_bases(outputs, self.traced)
        views = {} if self.keeps_arrays else aliases.among(needed, self.traced)
        self.shares_by_strides = not self.keeps_arrays and aliases.has_unrepeatable(outputs, self.traced)
        for leaf in needed:
            if id(leaf) not in self.position and id(leaf) not in views:
                is_plain = self.scope.device not in (None, MARKER)
                if is_plain and (found := aliases.on_the_host(leaf) or aliases.as_laid_out(leaf)):
                    views, leaf = aliases.rebased(views, leaf, found[1]), found[0]
                self.position[id(leaf)] = len(self.traced) + self._add(leaf, True)
        made = (x for x in outputs if id(x) in views or self.position[id(x)] >= len(self.traced))
        tracked = [x for x in {id(x): x for x in made}.values() if getattr(x, "grad_fn", None) is not None]
        behind = [grad_attribute.upstream([x.grad_fn], self.roots) - {x.grad_fn} for x in tracked]
        feeds = [[j for j, nodes in enumerate(behind) if x.grad_fn in nodes] for x in tracked]
        self.feeds = [(i, fed) for i, fed in enumerate(feeds) if fed]
        outputs, self.spec = trees.flatten((*results, tracked if self.feeds else None))
        self.aliases = {i: views[id(x)] for i, x in enumerate(outputs) if id(x) in views}
        self.sources = [self.position[views[id(x)].base if id(x) in views else id(x)] for x in outputs]

    def _add(self, leaf: Any, follows_graph: bool) -> int:
        leaf = leaf if self.keeps_arrays else as_tensor(leaf)
        node = leaf.grad_fn if follows_graph and isinstance(leaf, torch.Tensor) else None
        self.values.append(leaf)
        self.dependencies.append(frozenset() if node is None else self._reach(node))
        return len(self.values) - 1

    def _reach(self, start: Any) -> frozenset[int]:
        nodes = grad_attribute.upstream([start], self.reached)
        if name := next(filter(None, map(torch_autograd.cpp_function_of, nodes - self.reached.keys())), None):
            error = NotImplementedError(
                f"JAX can't follow {name}, an autograd function that is written in C++."
            )
            raise eager.would_run(error, f"calls {name}, whose gradient is written in C++,")
        if dead := nodes & self.scope.dead_ends:  # The result requires grad even if no gradient gets through.
            living = grad_attribute.upstream([start], dead | self.reached.keys())
            nodes = nodes if living.isdisjoint(self.reached) else living
        ends = nodes & self.reached.keys()
        self.reached[start] = frozenset().union(*(self.reached[node] for node in ends))
        return self.reached[start]
