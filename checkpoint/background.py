"""Saves that finish after `save_checkpoint` has returned."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

# These releases start no thread once the main one has ended, and a save needs several to finish.
CAN_OUTLIVE_MAIN = not (3, 12, 0) <= sys.version_info[:3] < (3, 12, 3)


class PendingSave:
    """What `save_checkpoint(..., wait=False)` returns."""

    def __init__(self, root: Path, step: int, write: Callable[[], None]) -> None:
        self._root, self._step = root, step
        self._write: Callable[[], None] | None = write
        self._error: BaseException | None = None
        self._finished = threading.Event()

    def _run(self) -> None:
        try:
            assert self._write is not None
            self._write()
        except BaseException as error:  # noqa: BLE001 - `wait` raises it
            error.add_note(f"Raised while saving step {self._step} to {self._root} in the background.")
            self._error = error
        finally:
            # The handle may be kept for long, and the function holds a copy of the whole state.
            self._write = None
            self._finished.set()

    def done(self) -> bool:
        """Whether the save has ended, well or badly."""
        return self._finished.is_set()

    def wait(self) -> None:
        """Returns once the step is on disk, or raises what stopped it."""
        self._finished.wait()
        if _pending.get(self._root) is self:
            _pending.pop(self._root, None)
        if self._error is not None:
            raise self._error


# For each folder, the save whose outcome nobody has seen yet.
_pending: dict[Path, PendingSave] = {}


def start(root: Path, step: int, write: Callable[[], None]) -> PendingSave:
    _install_hooks()
    save = PendingSave(root, step, write)
    threading.Thread(target=save._run, name="flaxbridge-checkpoint").start()
    _pending[root] = save
    if not CAN_OUTLIVE_MAIN:
        save._finished.wait()
    return save


def wait_for(path: Path) -> None:
    """Waits for the save to this folder, or to the one that it is a step of."""
    for root in (path, path.parent):
        if (save := _pending.get(root)) is not None:
            save.wait()


def _finish_at_exit() -> None:
    for save in list(_pending.values()):
        save._finished.wait()
        if save._error is not None:
            traceback.print_exception(save._error)


@functools.cache
def _install_hooks() -> None:
    # Thread pools, a save's among them, refuse work before `atexit` handlers run. This earlier hook is the
    # one that shuts them down, last registered first, so theirs has to be registered before ours.
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        # A forked child has none of the threads that it would be waiting for.
        os.register_at_fork(after_in_child=_pending.clear)
