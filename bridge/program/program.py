"""`Program`: what every front end makes of one kind of call, and how it is run."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import torch

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_autograd, torch_modes
from flaxbridge.base.failures import Outcome
from flaxbridge.dispatch import randomness, writes
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.program import trace
from flaxbridge.program.aliases import Alias, taken
from flaxbridge.program.breaks import Assumption, Miss, may_assume
from flaxbridge.program.guards import Guard
from flaxbridge.program.launch import InPlace, Launch
from flaxbridge.tensor import checks, pending
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of, layout_of


@dataclasses.dataclass(eq=False)
class Program:
    staged: trace.Staged
    function: JaxFunction
    spec: trees.Spec
    """Of the result."""
    sources: list[int]
    """For each leaf of `spec`, its position among the inputs followed by the outputs."""
    writes: list[tuple[int, int]]
    """Each written input, and the output with its new value."""
    guard: Guard | None = None
    changes_arguments: bool = False
    """The code changed containers among its arguments."""
    in_place: InPlace = "saved"
    aliases: dict[int, Alias] = dataclasses.field(default_factory=dict)
    """The leaves of `spec` that are views of their sources."""
    reason: str | None = None
    """Why it was traced, if the function had been before."""
    assumptions: Sequence[Assumption] = ()
    """The values that Python read. If a call has others, `run` raises `Miss`."""
    may_abort: bool = False
    """A call must wait for it, since its results would replace the caller's state before they are known to be good."""
    switches_on: Sequence[int] = ()
    """The inputs that the code makes require grad. The program for inputs that already do serves the call."""
    hits: int = 0
    misses: int = 0
    _launch: Launch | None = None

    def __post_init__(self) -> None:
        function, count = self.function, len(self.staged.jaxpr.out_avals)
        if function.result_dtypes is not None:  # The code of the checks is a result too.
            function.result_dtypes = [*function.result_dtypes, torch.int32][:count]
        if function.dependencies is not None:
            function.dependencies = [*function.dependencies, frozenset()][:count]

    @functools.cached_property
    def _waits(self) -> bool:
        return bool(self.assumptions) or any(cause.at_once for cause in self.staged.causes)

    def launch(self, inputs: list[Any], device: torch.device | None) -> Launch:
        if self._launch is None:
            operands = inputs + [randomness.seed_like(device)] * self.staged.draws
            with torch_modes.no_torch_functions(), autograd.placing(device):
                written = [i for i, _ in self.writes]
                self._launch = Launch(self.function, operands, device, written, self.in_place)
        return self._launch

    def run(self, inputs: list[Any], device: torch.device | None, known: Sequence[Any] = ()) -> Any:
        """The result, with the inputs written. `known` has the arrays of the first inputs, if they are at hand."""
        trace.refuse_capture(device)
        pending.settle()
        if self.assumptions:
            outputs = self._try(inputs, device, known)
        if context.observer is not None and not context.tracing():
            context.observer(self, inputs, device)
        if not self.assumptions:
            outputs = self._outputs(inputs, device, known)
        if self.writes:
            writes.copy_results([(inputs[i], outputs[j]) for i, j in self.writes])
        leaves = list(map((inputs + outputs).__getitem__, self.sources))
        return trees.unflatten(self.spec, taken(leaves, self.aliases) if self.aliases else leaves)

    def _outputs(self, inputs: list[Any], device: torch.device | None, known: Sequence[Any]) -> list[Any]:
        transformed = context.tracing() or torch_autograd.needs_transformable_function()
        with torch_modes.no_torch_functions():
            operands = inputs + ([randomness.next_seed(device)] if self.staged.draws else [])
            if self.writes and not torch_autograd.in_func_transform():
                check_unshared({i for i, _ in self.writes}, inputs)
            if not transformed:
                outputs = self.launch(inputs, device)(operands, known)
        if transformed:
            for i, _ in self.writes if not context.tracing() else ():
                operands[i] = operands[i].clone()  # The node saves it.
            outputs = autograd.apply(self.function, operands, device)
        if self.may_abort:
            jax.block_until_ready([array_of(x) if isinstance(x, Tensor) else x for x in outputs])
        if self.staged.causes:
            self._check(outputs, wait=transformed or not self.hits or self._waits)
        self.hits += 1
        return outputs

    def _try(self, inputs: list[Any], device: torch.device | None, known: Sequence[Any]) -> list[Any]:
        if not may_assume():
            raise Miss(program=self)
        # With other random numbers for the next attempt, the likely path would become more likely still.
        generator = randomness.generator_for(device)
        state = generator.get_state() if self.staged.draws else None
        try:
            return self._outputs(inputs, device, known)
        except Miss as miss:
            miss.program, self.misses = self, self.misses + 1
            if state is not None:
                generator.set_state(state)
            raise

    def _check(self, outputs: list[Any], *, wait: bool) -> None:
        """Has the failure of a check raised: now if the program has ended, and otherwise when that is noticed."""
        with torch_modes.no_torch_functions():
            code = torch_autograd.func_unwrapped(outputs[-1])
            outcome = Outcome(array_of(code) if isinstance(code, Tensor) else code, self.staged.causes)
            if not context.tracing():
                # Nothing sees a plain tensor being read. Only a training step is sure to come back to us.
                unseen = not isinstance(code, Tensor) and not any(
                    getattr(x, "requires_grad", 0) for x in outputs
                )
                pending.watch(outcome, wait=wait or unseen)
            elif checks.current() is not None:
                checks.report(outcome)
            else:
                results = [x for x in outputs[:-1] if isinstance(x, Tensor)]
                for x, array in zip(
                    results, checks.report(outcome, list(map(array_of, results))), strict=True
                ):
                    x._view.storage.value = array


def check_unshared(written: set[int], inputs: list[Any]) -> None:
    groups: dict[Any, list[int]] = {}
    for i, x in enumerate(inputs):
        if isinstance(x, torch.Tensor):
            memory = x._view.storage if isinstance(x, Tensor) else x.untyped_storage().data_ptr()
            groups.setdefault(memory, []).append(i)
    for group in (group for group in groups.values() if len(group) > 1):
        for i, j in itertools.product(written.intersection(group), group):
            a, b = layout_of(inputs[i]), layout_of(inputs[j])
            if i != j and a.shares_elements(b):
                raise errors.StateError(
                    f"A compiled call writes to a tensor of shape {a.shape} that shares memory with another "
                    f"of its inputs, of shape {b.shape}, which would not see the write. Pass a clone(), or "
                    "pass the base and take the view inside."
                )
