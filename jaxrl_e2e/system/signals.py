"""Requests to stop, and interrupting an env that hangs on the main thread."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, Self, TypeVar

from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import RunError, Stopped

# Schedulers warn of a time limit with SIGUSR1, and a lost terminal sends SIGHUP.
_UNLESS_IGNORED = [getattr(signal, n) for n in ("SIGHUP", "SIGUSR1") if hasattr(signal, n)]
STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, *_UNLESS_IGNORED]
GRACE_SECONDS = 1.5  # How long a stop waits for an env.
_TICK_SECONDS = 0.1
_WAKE = getattr(signal, "SIGURG", None)  # Ignored by default, so one that comes late is harmless.
_Result = TypeVar("_Result")
_Handlers = dict[int, Callable[[int, FrameType | None], object] | int | None]
_received: str | None = None


def received() -> str | None:
    """The name of the signal that has asked the current run to stop, if any."""
    return _received


def send_to_main_thread(number: int) -> None:
    """Only there does it break a wait, as of an env that hangs. Windows cannot choose a thread."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore(handlers: _Handlers) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Stopper:
    """While it is entered, a signal only leaves a request. A second Ctrl-C interrupts at once."""

    def __init__(self, max_minutes: float | None = None):
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else None
        self.signal: str | None = None
        self._previous: _Handlers = {}

    @property
    def reason(self) -> str | None:
        """Why the run should stop: a signal's name, or `--max_minutes`."""
        late = self._deadline is not None and time.monotonic() > self._deadline
        return self.signal or ("--max_minutes" if late else None)

    def __enter__(self) -> Self:
        if _on_main_thread():
            ignored = [s for s in _UNLESS_IGNORED if signal.getsignal(s) == signal.SIG_IGN]
            wanted = [s for s in STOP_SIGNALS if s not in ignored]
            self._previous = {s: signal.signal(s, self._handle) for s in wanted}
            self.signal = _received  # An outer one may have a request already.
        return self

    def __exit__(self, *_: object) -> None:
        global _received
        if self._previous:
            _received = None
            _restore(self._previous)

    def _handle(self, number: int, frame: object) -> None:
        global _received
        if number == signal.SIGINT and self.signal == "SIGINT":
            raise KeyboardInterrupt
        self.signal = _received = signal.Signals(number).name


class Limit(NamedTuple):
    """How long a call of the user's code may take, and the message for when it has not returned."""

    seconds: float
    message: str


class _Interrupt(BaseException):
    """Not an `Exception`, so that an env's retry loop lets it through."""


class Watchdog:
    """Ends a call of the user's code that outlasts its timeout or a request to stop.

    It signals the main thread, which breaks any wait, but not a loop inside compiled code. Time is
    counted in ticks, so a suspended process does not time out, and nor does one in a debugger.

    Args:
        should_stop: Gives the reason to stop, if there is one.
        on_stop: Called from another thread once a stop has waited `GRACE_SECONDS`.
    """

    def __init__(
        self,
        should_stop: Callable[[], str | None] = received,
        on_stop: Callable[[], None] = lambda: None,
    ):
        self._should_stop, self._on_stop = should_stop, on_stop
        self._calling, self._seconds_left = False, 0.0
        self._stopped_by: str | None = None
        self._done = threading.Event()
        self._previous: _Handlers = {}

    def __enter__(self) -> Self:
        if _WAKE is not None and _on_main_thread():
            self._previous = {_WAKE: signal.signal(_WAKE, self._interrupt)}
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        _restore(self._previous)

    def call(self, function: Callable[[], _Result], limit: Limit) -> _Result:
        """The function's result.

        Raises:
            RunError: If it outlasts the limit.
            Stopped: If a stop could wait no longer.
        """
        try:
            try:
                self._seconds_left, self._calling = limit.seconds, True
                return function()
            finally:
                self._calling = False
        except _Interrupt as interrupt:
            self._calling = False
            if self._stopped_by:
                raise Stopped(self._stopped_by) from None
            raise RunError(f"{limit.message}{usercode.place_of(interrupt)}") from None

    def _is_overdue(self) -> bool:
        return self._calling and (self._stopped_by is not None or self._seconds_left < 0)

    def _watch(self) -> None:
        waited = 0.0
        while not self._done.wait(_TICK_SECONDS):
            self._seconds_left -= _TICK_SECONDS
            if reason := self._should_stop():
                waited += _TICK_SECONDS
                if waited > GRACE_SECONDS:
                    self._stopped_by = reason
                    self._on_stop()
            if self._previous and self._is_overdue():
                send_to_main_thread(*self._previous)

    def _interrupt(self, number: int, frame: object) -> None:
        if self._is_overdue() and (self._stopped_by or sys.gettrace() is None):
            raise _Interrupt
