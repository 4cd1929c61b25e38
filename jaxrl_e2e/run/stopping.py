"""Requests to stop: SIGTERM, Ctrl-C and the time limit."""

import signal
import threading
import time
from typing import Any, Self


class Stopper:
    """While it is entered, a signal only leaves a request. A second Ctrl-C interrupts at once."""

    def __init__(self, max_minutes: float | None):
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else None
        self.signal: str | None = None
        self._previous: dict[int, Any] = {}

    @property
    def reason(self) -> str | None:
        late = self._deadline is not None and time.monotonic() > self._deadline
        return self.signal or ("--max_minutes" if late else None)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                s: signal.signal(s, self._note) for s in (signal.SIGTERM, signal.SIGINT)
            }
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.signal == "SIGINT":
            raise KeyboardInterrupt
        self.signal = signal.Signals(number).name
