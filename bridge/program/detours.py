"""When a call runs as plain Python, since a program for it would serve no other call.

Torch's own operators take less time than a new trace would, and they are right whatever the code does.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

from flaxbridge.dispatch.state.places import same
from flaxbridge.program.guards import Guard

_MAX_STRIKES, _MAX_PATIENCE = 4, 1024


class History:
    """Of the traces for one key."""

    def __init__(self) -> None:
        self.guard: Guard | None = None
        """The latest trace's."""
        self.reason: str | None = None
        """Why calls run as Python, while they do."""
        self.cause: str | None = None
        """What keeps being changed between the calls, if that is the reason."""
        self._latest: str | None = None
        self._strikes = collections.Counter[str]()
        self._outline: list[Any] = []
        self.traces, self._steady, self._patience = 0, 0, 2

    def recurring(self, guard: Guard) -> str | None:
        """What a trace does that the one before it did too, so that it is no one-time set-up."""
        if self.guard is not None and (cause := self.guard.change()) in guard.moving & self.guard.moving:
            return f"it reads and changes {cause}"
        return guard.side_effect if self.guard and guard.side_effect == self.guard.side_effect else None

    def note(self, guard: Guard, reason: str | None) -> None:
        """`reason` says why the trace gave no program. The next call tries again, unless it had come up before."""
        self.reason = reason if reason in (self._latest, self.recurring(guard)) else None
        self.guard, self._latest, self.cause = guard, reason, None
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


class Arguments:
    """Tells a run of calls that each have a new key, as those that grow an argument or count in it do."""

    def __init__(self) -> None:
        self.expected: Hashable = None
        """What the next call of the run will have in common with the last."""
        self._misses, self._recent = 0, collections.deque[int](maxlen=256)

    def keep_changing(self, key: Hashable, common: Hashable) -> bool:
        """For a call that no program serves. One that has come before is worth a trace."""
        self._misses, is_new = (
            self._misses + 1 if common == self.expected else 0,
            hash(key) not in self._recent,
        )
        self._recent.append(hash(key))
        return self._misses >= 2 and is_new
