"""Shows that a call really ran compiled."""

import contextlib
from unittest import mock

from flaxbridge.program.program import Program


@contextlib.contextmanager
def programs_run():
    """A list that gets each program when it has served a call."""
    found, run = [], Program.run

    def noted(self, *args):
        result = run(self, *args)
        found.append(self)
        return result

    with mock.patch.object(Program, "run", noted):
        yield found
