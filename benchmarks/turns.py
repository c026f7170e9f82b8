"""Lets benchmark processes prepare side by side on one card, and times each while the others are stopped."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_WAITING = "waiting for my turn"


def wait_for_turn() -> list[tuple[float, float]]:
    """Called by a process before it first fills the card, and before it is timed.

    Gives the spans, by `time.monotonic`, for which all but one process were stopped so far.
    """
    print(_WAITING, flush=True)
    return json.loads(sys.stdin.readline())


class Card:
    def __init__(self, gib: float) -> None:
        self._free, self._room = gib, threading.Condition()
        self._queue, self._timing = threading.Lock(), threading.Lock()
        self._processes: list[subprocess.Popen[str]] = []
        self._pauses: list[tuple[float, float]] = []

    def run(self, command: list[str], env: dict[str, str], gib: float) -> Any:
        """The JSON on the last line that `command` prints. It calls `wait_for_turn` twice."""
        with self._timing:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            process = subprocess.Popen(command, env=env, process_group=0, **pipes)
            self._processes.append(process)
        _read_until_waiting(process)
        with self._reserved(gib):
            print(json.dumps(self._pauses), file=process.stdin)
            _read_until_waiting(process)
            with self._alone(process):
                printed, _ = process.communicate(f"{json.dumps(self._pauses)}\n")
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return json.loads(printed.splitlines()[-1])

    @contextlib.contextmanager
    def _reserved(self, gib: float) -> Iterator[None]:
        with self._queue, self._room:
            self._room.wait_for(lambda: self._free >= gib)
            self._free -= gib
        try:
            yield
        finally:
            with self._room:
                self._free += gib
                self._room.notify_all()

    @contextlib.contextmanager
    def _alone(self, process: subprocess.Popen[str]) -> Iterator[None]:
        with self._timing:
            others, start = [other for other in self._processes if other is not process], time.monotonic()
            _signal(others, signal.SIGSTOP)
            try:
                yield
            finally:
                _signal(others, signal.SIGCONT)
                self._pauses.append((start, time.monotonic()))


def _signal(processes: list[subprocess.Popen[str]], number: int) -> None:
    for process in processes:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # It has only just ended.
                os.killpg(process.pid, number)


def _read_until_waiting(process: subprocess.Popen[str]) -> None:
    if not any(line.strip() == _WAITING for line in process.stdout):
        raise subprocess.CalledProcessError(process.wait(), process.args)
