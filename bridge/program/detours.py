"""When a call runs as plain Python, since a program for it would serve no other call.

Torch's own operators take less time than a new trace would, and they are right whatever the code does.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

from flaxbridge.base.compat import torch_autograd
from flaxbridge.base.errors import Break
from flaxbridge.dispatch.state.places import same
from flaxbridge.program import breaks
from flaxbridge.program.guards import Guard
from flaxbridge.program.program import Program

_MAX_STRIKES, _MAX_PATIENCE = 4, 1024
_FREE_MISSES, _HITS_PER_MISS, _HITS_PER_PATH = 16, 4, 256
_FREE_FORMS, _SIGHTINGS, _FORMS_PER_DOUBLING = 3, 3, 8
_WINDOW, _RAREST, _MAX_VARIETY = 256, 20, 8


class History:
    """Of the traces for one key."""

    def __init__(self) -> None:
        self.guard: Guard | None = None
        """The latest trace's."""
        self.reason: str | None = None
        """Why calls run as Python, while they do."""
        self.cause: str | None = None
        """What keeps being changed between the calls, if that is the reason."""
        self.breaks: list[Break] = []
        """Those that the latest trace met."""
        self._latest: str | None = None
        self._strikes = collections.Counter[str]()
        self._outline: list[Any] = []
        self.traces, self._steady, self._patience = 0, 0, 2

    def recurring(self, guard: Guard) -> str | None:
        """What a trace does that the one before it did too, so that it is no one-time set-up."""
        if self.guard is not None and (cause := self.guard.change()) in guard.moving & self.guard.moving:
            return f"it reads and changes {cause}"
        return guard.side_effect if self.guard and guard.side_effect == self.guard.side_effect else None

    def note(self, guard: Guard, reason: str | None, met: list[Break], *, lasting: bool = False) -> None:
        """`reason` says why the trace gave no program. The next call tries again, unless it had come up before."""
        self.reason = reason if lasting or reason in (self._latest, self.recurring(guard)) else None
        self.guard, self._latest, self.cause, self.breaks = guard, reason, None, met
        self.traces += 1

    def detour(self) -> str | None:
        """Why a call for which no program holds is not traced, if it is not."""
        if (guard := self.guard) is None or (cause := guard.change()) is None:
            return self.reason
        if self.reason is None:
            # What the code changes itself, the next trace will show.
            self._strikes[cause] += 0 if cause in guard.moving else 1 if guard.served else 2
            if self._strikes[cause] < _MAX_STRIKES:
                return None
            self.reason, self.cause = f"{cause} keeps changing", cause
        before, self._outline = self._outline, guard.outline()
        is_steady = len(before) == len(self._outline) and all(map(same, before, self._outline))
        self._steady = self._steady + 1 if is_steady else 0
        if self._steady >= self._patience:
            self.guard, self.reason, self._outline = None, None, []
            self._patience = min(2 * self._patience, _MAX_PATIENCE)
        return self.reason


def keeps_missing(programs: list[Program], *, needs_another: bool) -> bool:
    """Whether to stop assuming values for a kind of call, one of whose `programs` has just missed."""
    hits, misses = sum(x.hits for x in programs), sum(x.misses for x in programs)
    if misses > _FREE_MISSES + hits // _HITS_PER_MISS:
        return True
    costs = [max(assumption.cost for assumption in x.assumptions) for x in programs]
    # One that missed its own call reads a value that depends on rounding.
    return needs_another and (
        sum(costs) >= breaks.BUDGET + hits // _HITS_PER_PATH or not all(x.hits for x in programs)
    )


class Forms:
    """Chooses which forms of call get a program. A form is the tensors' shapes and all the other arguments.

    The first few get one at once. A later one runs as Python until it has shown that it is common, and each program
    raises the bar, so their number grows with the logarithm of the number of calls. Only calls are counted, never
    seconds, so that a run repeats.
    """

    def __init__(self, share: int | None = None) -> None:
        """A child of code that runs as Python has `share` eighths of the model's weights.

        It may be one of many experts, whose shapes follow values. So the less it is, the more it must show.
        """
        self._free = _FREE_FORMS if share is None else min(_FREE_FORMS, share)
        self._max_variety = _WINDOW if self._free == _FREE_FORMS else _MAX_VARIETY
        self._compiled: dict[int, int] = {}
        """The hash of each form's shapes, by its own."""
        self._recent = collections.deque[int](maxlen=_WINDOW)
        self._awaited = collections.Counter[int]()
        """The calls that ran as Python in a checkpoint. Their second run must save the same tensors."""

    def has_shapes(self, shapes: Hashable) -> bool:
        return hash(shapes) in self._compiled.values()

    def admits(self, shapes: Hashable, rest: Hashable, *, anyway: bool) -> bool:
        """For a call that no program serves."""
        if (form := hash((shapes, rest))) in self._compiled:
            return True
        if torch_autograd.in_backward() and form in self._recent:
            self._awaited -= collections.Counter([form])
            return False
        self._recent.append(form)
        is_common = self._recent.count(form) >= self._bar() and len(set(self._recent)) <= self._max_variety
        # A third value of an argument is more likely a counter's than a flag's.
        is_free = len(self._compiled) < self._free and list(self._compiled.values()).count(hash(shapes)) < 2
        if not self._awaited[form] and (anyway or is_common or is_free):
            self._compiled[form] = hash(shapes)
            return True
        self._awaited.update([form] * torch_autograd.may_run_again())
        return False

    def _bar(self) -> int:
        return max(_SIGHTINGS << len(self._compiled) // _FORMS_PER_DOUBLING, len(self._recent) // _RAREST)

    def __str__(self) -> str:
        return (
            f"{len(self._compiled)} compiled; after the first {self._free}, other shapes and numbers run as "
            f"Python until {self._bar()} of the last {_WINDOW} such calls have had them"
        )
