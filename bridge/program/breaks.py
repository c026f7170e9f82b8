"""Where Python needs the value of a traced tensor, as in `if x.any()`: a break.

The trace computes that value from the call's real inputs and goes on with it. The program checks that it gets the
same one, before the call has written anything. If it does not, the call is made again with another program. Where
the value keeps changing, the code runs as Python.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import torch

from flaxbridge.base import errors, failures, wide
from flaxbridge.base.compat import jax_core, torch_autograd, torch_modes
from flaxbridge.base.errors import Break
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.dispatch.state import lines
from flaxbridge.dispatch.state.reads import NeedsPython
from flaxbridge.tensor import checks, meshes, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of

NEEDS_VALUE = "Python needs the value of a tensor"
_MAX_READS, _MAX_ELEMENTS = 64, 1024
# A number that takes more steps than this is a loss, a count of boxes or the like, and won't come up again.
_MAX_STEPS_TO_A_NUMBER = 64
# The programs of one kind of call may cost this much, by what they assume: four paths, two counts, or one float.
BUDGET, _COSTS = 4, {"b": 1, "i": 2, "u": 2}


class Miss(Exception):
    """The program assumed a value that this call does not have. The call has had no effect."""

    def __init__(self, *args: Any, program: Any = None) -> None:
        super().__init__(*args)
        self.program = program


class Assumption(NamedTuple):
    place: Break
    cost: int


def may_assume() -> bool:
    """Not under `vmap`, where a value has rows, nor in a checkpoint, which would count what a miss has saved."""
    return not (torch_autograd.needs_transformable_function() or torch_autograd.may_run_again())


class Reader:
    """Gives one trace the values that Python asks for."""

    def __init__(
        self, operands: Sequence[Any], device: torch.device | None, varying: Collection[Break] | None
    ) -> None:
        """No value is assumed at the places that are `varying`, and with None at no place."""
        self.assumptions: list[Assumption] = []
        self.stopped_at: Break | None = None
        self._trace: Any = None
        self._device, self._varying = device, varying
        self._known: dict[int, tuple[Any, jax.Array]] = {}
        with torch_modes.no_torch_functions():
            given = () if varying is None else (randomness.upcoming_seed(device), *operands)
            self._operands = [array_of(x) if isinstance(x, Tensor) else x for x in given]

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """To be entered in the trace."""
        outer, context.reader, self._trace = context.reader, self._read, context.owning_trace()
        try:
            yield
        finally:
            context.reader, self._operands, self._known = outer, [], {}

    def _read(self, tracer: Any) -> jax.Array:
        if id(tracer) not in self._known:
            place = errors.break_at(NEEDS_VALUE)
            self._known[id(tracer)] = tracer, lines.unwatched(self._assume)(tracer, place)
        return self._known[id(tracer)][1]

    def _stop(self, place: Break) -> NoReturn:
        self.stopped_at = place
        raise NeedsPython

    def _assume(self, tracer: Any, place: Break) -> jax.Array:
        kind = tracer.dtype.kind
        if (
            self._varying is None
            or place in self._varying
            or context.owning_trace() is not self._trace  # A loop's body has a value for each turn.
            or len(self.assumptions) >= _MAX_READS
            or tracer.size > _MAX_ELEMENTS
            or kind == "c"
        ):
            self._stop(place)
        with torch_modes.plain_torch(), jax_core.eagerly(), autograd.placing(self._device):
            value = self._compute(tracer, place, None if kind == "b" else _MAX_STEPS_TO_A_NUMBER)
            check = functools.partial(_check, np.asarray(value))
        checks.report(wide.keeping(functools.partial(meshes.call, check), values.stop_gradient(tracer)))
        self.assumptions.append(Assumption(place, _COSTS.get(kind, BUDGET)))
        return value

    def _compute(self, x: Any, place: Break, max_steps: int | None = None) -> Any:
        """Step by step, since a program for each value would compile the model's start again and again."""
        if not isinstance(x, values.Tracer):
            return x
        if id(x) in self._known:
            return self._known[id(x)][1]
        jaxpr, constants, inputs = jax_core.recorded_for(x)
        if (inputs and not jax_core.is_tracer_of(self._trace, x)) or len(jaxpr.eqns) > (max_steps or np.inf):
            self._stop(place)
        given = [self._compute(constant, place, max_steps) for constant in constants]
        for i in inputs:
            self._operands[i] = autograd.to_array(self._operands[i], self._device)
            given.append(self._operands[i] if i else randomness.key_from_seed(self._operands[i]))
        return jax.core.eval_jaxpr(jaxpr, (), *given)[0]


def _check(assumed: np.ndarray, x: jax.Array) -> failures.Outcome | None:
    if assumed.dtype.kind not in "biu":  # As bits, so that NaN equals itself and the zeros differ.
        bits = np.dtype(f"uint{8 * assumed.itemsize}")
        assumed, x = assumed.view(bits), jax.lax.bitcast_convert_type(x, bits)
    return failures.outcome_of([failures.Check(x != assumed, "", error=Miss)], "")
