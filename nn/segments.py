"""Cuts a traced call into the programs that run between its pauses and its sums across processes.

A value is known by its number: the seed is 0, the inputs follow, and then each step's results. Two traces of one
call give the same numbers up to the pause at which their answers differ, so a call can change from one to the other.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flaxbridge.base import dtypes, errors, trees, wide
from flaxbridge.base.compat import torch_modes
from flaxbridge.base.failures import Outcome
from flaxbridge.dispatch import randomness
from flaxbridge.nn import pauses, programs
from flaxbridge.nn.pauses import Answer, Path, Type
from flaxbridge.nn.programs import Traced
from flaxbridge.program import cache, trace
from flaxbridge.program.graph import Graph, Step
from flaxbridge.program.launch import InPlace
from flaxbridge.program.program import Program
from flaxbridge.tensor import checks

SEED = 0


@dataclasses.dataclass(eq=False)
class Segment:
    """Some steps of a graph, from the values that they read to those that they make."""

    traced: Traced
    graph: Graph
    steps: list[Step]
    reads: list[int]
    makes: list[int]
    reports: bool
    """The last value that it makes is the code of the call's checks."""
    _programs: dict[Hashable, Program] = dataclasses.field(default_factory=dict)

    def _evaluate(self, *operands: jax.Array) -> list[jax.Array]:
        given, key = dict(zip(self.reads, operands, strict=True)), self.graph.inputs[SEED]
        if key in given and not dtypes.is_key(given[key]):
            given[key] = randomness.key_from_seed(given[key].astype(jnp.uint32))
        found = self.graph.run(given, self.makes, self.steps)
        return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in found]

    def _flat(self, _: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        found = list(
            wide.call(self._evaluate, *operands) if self.traced.is_wide else self._evaluate(*operands)
        )
        if self.reports:
            checks.report(Outcome(found.pop(), self.traced.staged.causes))
        return found

    def program(self, inputs: list[Any], device: Any, in_place: InPlace) -> tuple[Program, Any]:
        """Also gives the device of the inputs, which is `device` if there are none."""
        with torch_modes.no_torch_functions():
            device = trace.device_for(inputs) if any(map(trees.is_tensor, inputs)) else device
            key = cache.key_for(in_place, inputs, device)
        if key not in self._programs:
            for index, x in zip(self.reads, inputs, strict=True):
                self._check(index, x)
            staged = trace.stage(self._flat, inputs, self.traced.staged.fn.__name__, device)
            count = len(self.makes) - self.reports
            spec, sources = (
                trees.Node(list, None, (trees.LEAF,) * count),
                range(len(inputs), len(inputs) + count),
            )
            function = programs.function_of(staged)
            self._programs[key] = Program(staged, function, spec, list(sources), [], in_place=in_place)
        return self._programs[key], device

    def _check(self, index: int, x: Any) -> None:
        due = self.graph.types[index]
        if index == self.graph.inputs[SEED] or not trees.is_tensor(x):
            return
        if (kind := trace.foreign_kind(x)) is not None:
            raise TypeError(
                f"The Flax code reads {kind} of shape {tuple(x.shape)}. Under FSDP, a child's parameters are whole "
                "only while that child is called. Apply fully_shard to a module that holds all who read them."
            )
        if (x.shape, dtypes.jax_dtype(x.dtype)) != (due.shape, due.dtype):
            raise errors.StateError(
                f"A tensor changed during the call, from {due} to {x.dtype}{list(x.shape)}."
            )

    def run(self, inputs: list[Any], device: Any, in_place: InPlace) -> list[Any]:
        program, device = self.program(inputs, device, in_place)
        return program.run(inputs, device)


class Leg(NamedTuple):
    """The way to the next stop, in numbers of values."""

    segment: Segment | None
    reads: tuple[int, ...]
    written: tuple[int, ...]
    """Those among `reads` that get new values when the call ends."""
    makes: tuple[int, ...]
    kind: str
    """That of a pause, or "sum", or "end"."""
    place: Path
    spec: trees.Spec
    given: tuple[int, ...]
    """The leaves of `spec`."""


class _Plan:
    def __init__(self, traced: Traced) -> None:
        self.traced, self.graph = traced, Graph(traced.staged.jaxpr, keeps_derivatives=True)
        graph, steps = self.graph, self.graph.steps
        ordered = [*graph.inputs, *(i for step in steps for i in step.outputs)]
        self.numbers = {i: -1 - i for i in graph.constants} | {i: n for n, i in enumerate(ordered)}
        self.makers = {i: position for position, step in enumerate(steps) for i in step.outputs}
        ends = graph.inputs[1:] + graph.outputs
        self.results = [ends[i] for i in traced.sources] + [graph.outputs[j] for _, j in traced.writes]
        self.code = graph.outputs[-1:] if traced.staged.causes else []
        read, self.live = {*self.results, *self.code}, list[int]()
        for position in reversed(range(len(steps))):
            step = steps[position]
            is_due = step.equation.primitive is pauses.primitive or self._has_effect(position)
            if is_due or not read.isdisjoint(step.outputs):
                read.update(step.inputs)
                self.live.insert(0, position)
        self.stops = [
            p
            for p in self.live
            if steps[p].equation.primitive is pauses.primitive or programs.sums_over(steps[p], traced.axes)
        ]
        self.legs: dict[Hashable, Leg] = {}
        self._segments: dict[Hashable, Segment] = {}

    def _has_effect(self, position: int) -> bool:
        step = self.graph.steps[position]
        return bool(step.equation.effects) and not programs.sums_over(step, self.traced.axes)

    def pause_at(self, position: int) -> pauses.Pause | None:
        number = self.graph.steps[position].equation.params.get("number")
        return None if number is None else self.traced.pauses[number]

    def leg(self, position: int | None, known: set[int]) -> Leg:
        """To the stop at `position`, or to the end, if the values with the numbers `known` are at hand."""
        graph, traced, numbers = self.graph, self.traced, self.numbers
        end = len(graph.steps) if position is None else position
        given = self.results if position is None else graph.steps[position].inputs
        later = [
            *self.results,
            *self.code,
            *(i for p in self.live if p >= end for i in graph.steps[p].inputs),
        ]
        # Keys have no tensor, and are derived from the seed again.
        kept = [i for i in later if self.makers.get(i, end) < end and dtypes.has_torch_dtype(graph.types[i])]

        def is_known(index: int) -> bool:
            return numbers[index] in known or 0 <= numbers[index] < len(graph.inputs)

        makes = [i for i in dict.fromkeys([*given, *kept]) if not is_known(i)]
        reports = self.code if position is None else []
        start = max((p for p in self.stops if p < end), default=0)
        positions = set(filter(self._has_effect, range(start, end)))
        reads, pending = set(), [*makes, *reports, *(i for p in positions for i in graph.steps[p].inputs)]
        while pending:
            if is_known(index := pending.pop()):
                reads.add(index)
            elif index in self.makers and self.makers[index] not in positions:
                positions.add(self.makers[index])
                pending += graph.steps[self.makers[index]].inputs
        segment, order = None, sorted(reads)
        if makes or reports or positions:
            steps = [graph.steps[p] for p in sorted(positions)]
            segment = Segment(traced, graph, steps, order, makes + reports, bool(reports))
            segment = self._segments.setdefault((position, tuple(order), tuple(segment.makes)), segment)
        targets = [graph.inputs[1 + i] for i, _ in traced.writes]
        spec: trees.Spec = trees.Node(list, None, (trees.LEAF,) * len(given))
        if position is None:
            given = [*given[: len(traced.sources)], *targets, *given[len(traced.sources) :]]
            pairs = trees.Node(list, None, (trees.LEAF,) * len(targets))
            kind, place, spec = "end", Path(), trees.Node(tuple, None, (traced.spec, pairs, pairs))
        elif (pause := self.pause_at(position)) is not None:
            kind, place, spec = pause[:3]
        else:
            kind, place = "sum", ()

        def named(indices: Sequence[int]) -> tuple[int, ...]:
            return tuple(numbers[i] for i in indices)

        written = [i for i in order if i in targets]
        return Leg(segment, named(order), named(written), named(makes), kind, place, spec, named(given))


class Course:
    """The traces of one kind of call, by the answers that they assume."""

    def __init__(
        self, first: Traced, types: list[Type], retrace: Callable[[dict[int, Answer]], Traced]
    ) -> None:
        """`types` are those of the variables."""
        self.types, self._retrace = types, retrace
        self.answers: dict[int, Answer] = {}
        """Those of the last call that ran through, which are the best guess for the next."""
        self._first, self._plans = first, dict[Hashable, _Plan]()

    def plan(self, answers: dict[int, Answer]) -> _Plan:
        if (key := tuple(answers.items())) not in self._plans:
            self._plans[key] = _Plan(self._retrace(answers) if answers else self._first)
        return self._plans[key]


class Walk:
    """Where one call has got to. It sees no tensors, so Dynamo can consult it while it compiles."""

    def __init__(self, course: Course) -> None:
        self.course, self._answers = course, course.answers
        self._plan, self._position = course.plan(course.answers), -1
        self._known, self._done = set[int](), set[int]()
        self._route: tuple[Any, ...] = ()

    @property
    def traced(self) -> Traced:
        return self._plan.traced

    def next(self) -> Leg:
        plan = self._plan
        position = next((p for p in plan.stops if p not in self._done), None)
        if position is None and plan.traced.error is not None:
            raise plan.traced.error
        if (leg := plan.legs.get((position, self._route))) is None:
            leg = plan.legs[position, self._route] = plan.leg(position, self._known)
        if position is None:
            self.course.answers = self._answers
        else:
            self._position = position
            self._done.add(position)
        self._known.update(n for n in leg.makes if n > 0)
        return leg

    def resume(self, answer: Answer) -> tuple[int, ...]:
        """Takes what torch gave at the last stop, and gives the numbers of its leaves."""
        old, position = self._plan, self._position
        if (pause := old.pause_at(position)) is not None and pause.answer != answer:
            number = old.graph.steps[position].equation.params["number"]
            self._answers = {n: x for n, x in self._answers.items() if n < number} | {number: answer}
            self._plan, self._route = self.course.plan(self._answers), (*self._route, old, position)
            before, now = ([step.name for step in x.graph.steps[: position + 1]] for x in (old, self._plan))
            if before != now:
                raise errors.StateError(
                    f"The Flax code took another way to {'.'.join(pause.place)} when it was traced again."
                ) from self._plan.traced.error
        numbers = tuple(map(self._plan.numbers.__getitem__, self._plan.graph.steps[position].outputs))
        self._known.update(numbers)
        return numbers
