"""The checks of programs that an accelerator is still running. Like CUDA's own errors, they are the process's."""

from __future__ import annotations

import atexit
import collections
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from flaxbridge.base.compat import torch_modes
from flaxbridge.base.failures import Outcome

_queue: collections.deque[tuple[Callable[[], bool], Callable[[], Any], Outcome]] = collections.deque()
_lock = threading.Lock()


def watch(outcome: Outcome, *, wait: bool = False) -> None:
    """Raises now if the code is on the host. If it is on a device, starts to fetch it."""
    code = outcome.code
    if isinstance(code, torch.Tensor) and code.is_cuda:
        with torch_modes.plain_torch():
            host = code.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(code.device).record_event()
        entry = event.query, event.synchronize, Outcome(host.numpy(), outcome.causes)
    elif isinstance(code, torch.Tensor) or next(iter(code.sharding.device_set)).platform == "cpu":
        return outcome.raise_if_failed()
    else:
        code.copy_to_host_async()
        entry = code.is_ready, code.block_until_ready, outcome
    _settle_at_exit()
    _queue.append(entry)
    return settle(wait=True) if wait else None


def settle(*, wait: bool = False) -> None:
    """Raises the failure of a program that has ended. With `wait`, all have."""
    while _queue:
        with _lock:
            if not _queue or not (wait or _queue[0][0]()):
                return
            _, block, outcome = _queue.popleft()
        block()
        outcome.raise_if_failed()


@functools.cache
def _settle_at_exit() -> None:
    atexit.register(settle, wait=True)
