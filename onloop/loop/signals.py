"""Holding back the signals that stop a program until a step has ended."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NoReturn

STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
PASSED_ON = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2", "SIGQUIT") if hasattr(signal, name)]


def install(numbers: Iterable[int], handler: Any) -> dict[int, Any]:
    """Handles the signals that are not ignored, and returns their previous handlers.

    Only the main thread can have handlers, so on any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        return {}
    heard = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    return {number: signal.signal(number, handler) for number in heard}


def restore(previous: dict[int, Any]) -> None:
    """Undoes `install`."""
    # A generator may be finalized on any thread.
    if threading.current_thread() is threading.main_thread():
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop_program(number: int) -> NoReturn:
    """Ends the program as the signal would have, but through `finally` blocks and `atexit`."""
    handler = signal.getsignal(number)
    if callable(handler):
        handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _send_after(thread: int, generator: CodeType, number: int) -> None:
    """Waits for the generator to close, since Python discards whatever is raised until then."""
    while (top := sys._current_frames().get(thread)) and any(
        frame.f_code is generator for frame, _ in traceback.walk_stack(top)
    ):
        time.sleep(0.002)
    os.kill(os.getpid(), number)


class HeldSignals:
    """Between `hold` and `release`, notes a stopping signal instead of acting on it."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._on_signal: Callable[[], None] | None = None
        self._previous: dict[int, Any] = {}

    def hold(self, on_signal: Callable[[], None]) -> None:
        self.pending, self._on_signal = None, on_signal
        self._previous = install(STOPPING, self._handle)

    def release(self) -> None:
        # A later loop may have taken over before an abandoned one is finalized.
        restore({n: old for n, old in self._previous.items() if signal.getsignal(n) == self._handle})
        # Without the callback, nothing here keeps a finished loop and its locked directory alive.
        self._previous, self._on_signal = {}, None

    def resend(self, loop: CodeType) -> None:
        """Delivers a held signal to a program that has left the generator `loop` by `break` or an error."""
        number, self.pending = self.pending, None
        if number is not None:
            threading.Thread(target=_send_after, args=(threading.get_ident(), loop, number)).start()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C insists by repeating: schedulers send SIGTERM to a worker and to its supervisor.
        if number == signal.SIGINT and self.pending is not None:
            self.pending = None
            raise KeyboardInterrupt
        self.pending = number
        if self._on_signal:
            self._on_signal()
