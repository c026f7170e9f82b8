"""Holds Ctrl-C back while weights change hands, so that it never finds a step half applied."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

# A job that is preempted gets SIGTERM, whose handler usually saves the model.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# An exception would leave a context manager's work undone, such as giving a traced module its parameters back,
# or a library half imported. In a finalizer it would be lost, and in a comparison for one of JAX's caches it would
# come out as another error. A cached property would keep its lock, for which XLA's threads then wait.
_FRAGILE = ("__enter__", "__exit__", "__del__", "<module>", "__eq__", "__hash__", "__get__")
# JAX's caches call back into Python with an entry reserved. An exception there would leave it reserved for good.
_CACHE_CALLBACK = "_weakref_lru_cache.<locals>."


class Hold:
    """A block at whose end the Python handlers of the signals run. They run at once while `harmless()` is true."""

    def __init__(self) -> None:
        self.harmless: Callable[[], bool] = bool
        self.pending: dict[int, Any] = {}
        self._handlers: dict[int, Any] = {}
        self._frame: Any = None
        self._raised: BaseException | None = None
        self._retry: threading.Timer | None = None

    def __enter__(self) -> Hold:
        self._frame, self._over = sys._getframe(1), False
        if threading.current_thread() is threading.main_thread():  # No other thread runs handlers.
            try:
                for number in _SIGNALS:
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        signal.signal(number, self._receive)
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, kind: Any = None, *error: Any) -> None:
        self.harmless = bool
        try:
            if self._retry is not None:
                self._retry.cancel()
                self._retry.join()
            for number, handler in reversed(self._handlers.items()):
                signal.signal(number, handler)
        finally:
            self._frame, self._over = None, True
        self.deliver()
        # Python discards an exception from a callback of the garbage collector, of which JAX has one.
        if kind is None and self._raised is not None:
            raise self._raised

    def deliver(self) -> None:
        while self.pending:
            number, frame = self.pending.popitem()
            try:
                self._handlers[number](number, frame)
            except BaseException as error:
                self._raised = error
                raise

    def _receive(self, number: int, frame: Any) -> None:
        self.pending[number] = frame
        if not (self._over or self.harmless()):
            return
        while frame not in (None, self._frame) and not self._over:
            if frame.f_code.co_name in _FRAGILE or frame.f_code.co_qualname.startswith(_CACHE_CALLBACK):
                self._retry = threading.Timer(0.01, self._send_again, [number])
                self._retry.start()
                return
            frame = frame.f_back
        self.deliver()

    def _send_again(self, number: int) -> None:
        if number in self.pending:
            _thread.interrupt_main(signal.Signals(number))
