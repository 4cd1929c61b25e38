"""Worker processes, each with one `Channel` for its requests and one for its replies.

A worker is a fresh interpreter that calls a function of this package, so the user's script is never
imported again and needs no `__main__` guard. This module imports no JAX.
"""

import contextlib
import functools
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import cloudpickle
import psutil

from jaxrl_e2e.system import channel, redaction, signals, streams
from jaxrl_e2e.system.errors import UsageError

_MATH_LIBRARIES = "OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM", "NUMEXPR_NUM", "NUMBA_NUM"
CLOSING_SECONDS = 2  # For a worker to close its envs.
GC_THRESHOLD = 50_000  # At Python's default, collecting is a tenth of the time to trace a program.
_given_cores: list[int] = []  # If this process is a worker that trains.


class Share(NamedTuple):
    """What one training process gets: its cores, its environment variables and its flags."""

    cores: list[int]
    environment: dict[str, str]
    flags: dict[str, Any]


class _Start(NamedTuple):
    """A worker's first request. It hides the `secrets` in what it prints."""

    parent_id: int
    path: list[str]
    secrets: list[str]
    cores: Sequence[int]
    call: bytes  # Unpickling it imports the function's module.


class Exited(Exception):
    """A worker has ended. As text, this is the end of a sentence about it."""

    def __init__(self, status: int):
        names = {-known: known.name for known in signal.Signals}  # Real-time ones have none.
        killed = f"was killed by {names.get(status, f'signal {-status}')}"
        super().__init__(killed if status < 0 else f"exited with status {status}")
        self.status = status


class Worker:
    """A process as its parent sees it. Its stdin is `requests`, and its stdout is `replies`.

    Args:
        command: The program and its arguments.
        environment: All of its variables.
        files: Descriptors that it inherits.
    """

    def __init__(self, command: list[str], environment: dict[str, str], files: Sequence[int] = ()):
        stdin, self.requests = channel.pipe()
        self.replies, stdout = channel.pipe()
        with stdin.file, stdout.file:
            self.process = subprocess.Popen(
                command,
                stdin=stdin.file,
                stdout=stdout.file,
                env=environment,
                pass_fds=files,
                # Ctrl-C is for the parent, which then stops its workers.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self._root = psutil.Process(self.process.pid)
        self._descendants: set[psutil.Process] = set()
        self._expected: futures.Future[Any] | None = None

    def send(self, message: object) -> None:
        """If the worker has ended, this does nothing, and the next `receive` says so."""
        with contextlib.suppress(OSError):
            self.requests.send(message)

    def receive(self) -> Any:
        """Wait for its next message. If it ends instead, close it and raise `Exited`."""
        expected, self._expected = self._expected, None
        try:
            return expected.result() if expected else self.replies.recv()
        except (EOFError, OSError):
            raise Exited(self.close(patience=CLOSING_SECONDS)) from None

    def expect(self) -> futures.Future[Any]:
        """What `receive` will give next. A thread waits for it, as Windows cannot poll a pipe."""

        def wait(future: futures.Future[Any]) -> None:
            try:
                future.set_result(self.replies.recv())
            except Exception as error:
                future.set_exception(error)

        if self._expected is None:
            self._expected = futures.Future()
            threading.Thread(target=wait, args=(self._expected,), daemon=True).start()
        return self._expected

    def remember_descendants(self) -> None:
        """So that `kill` finds those in other sessions even after the worker has crashed."""
        self._descendants = self._descendants.union(_descendants_of(self._root))

    def kill(self) -> None:
        """End it, with any simulators that it has started. Any thread may call this."""
        _kill_worker(self._root)
        for process in self._descendants:
            _kill([*_descendants_of(process), process])

    def close(self, patience: float = 0) -> int:
        """End its requests, give it some seconds to exit, and kill it. Returns its exit status."""
        self.requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(patience, 0))
        self.kill()
        self.replies.close()
        return self.process.wait()


class Parent(NamedTuple):
    """The parent, as its worker sees it."""

    requests: channel.Channel
    replies: channel.Channel

    def listen(self) -> queue.SimpleQueue[Any]:
        """A queue of the requests from now on. A signal among them is raised in this process.

        When they end, this process is killed at once.
        """
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def forward() -> None:
            try:
                while True:
                    if not isinstance(request := self.requests.recv(), signal.Signals):
                        inbox.put(request)
                    elif not signals.received():  # A scheduler may have signalled every process.
                        signals.send_to_main_thread(request)
            finally:
                _kill_worker(psutil.Process())

        threading.Thread(target=forward, daemon=True).start()
        return inbox


def start(
    main: Callable[..., None],
    *,
    environment: Mapping[str, str],
    cores: Sequence[int] = (),
    files: Sequence[int] = (),
    **arguments: object,
) -> Worker:
    """Call `main(parent, **arguments)` in a worker, which has one math thread and prints to stderr.

    Args:
        main: A function of a module that is quick to import.
        environment: Variables to set, beside this process's.
        cores: For a worker that trains, those that it may use.
        files: Descriptors that it inherits.
        arguments: Values that `pickle` can send. Pass the user's objects through `serialize`.
    """
    variables = {f"{library}_THREADS": "1" for library in _MATH_LIBRARIES}
    variables |= {"NPROC": str(len(cores))} if cores else {}  # The number of XLA's threads.
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-P", "-c", f"import {__name__} as x; x._serve()", main.__module__]
    worker = Worker(command, os.environ | variables | dict(environment), files)
    call = pickle.dumps(functools.partial(main, **arguments))
    worker.send(_Start(os.getpid(), sys.path, redaction.known(), cores, call))
    return worker


def first_to_reply(workers: Mapping[int, Worker], seconds: float) -> int | None:
    """The key of a worker that has a message or has ended, or None after these seconds."""
    if not workers:
        time.sleep(seconds)
    futures.wait([worker.expect() for worker in workers.values()], seconds, futures.FIRST_COMPLETED)
    return next((key for key, worker in workers.items() if worker.expect().done()), None)


def allowed_cores() -> list[int]:
    """The numbers of the cores in this process's affinity mask, or without one, in its share."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(_given_cores or range(os.cpu_count() or 1))


def serialize(objects: object, what: str, alternative: str = "") -> bytes:
    """The user's objects for `pickle.loads` in a worker. The other arguments are for the error."""
    try:
        return cloudpickle.dumps(objects)
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to worker processes ({error}). Open files, locks and "
            f"connections inside the env's factory{alternative and f', or {alternative}'}."
        ) from error


def _serve() -> None:
    parent = Parent(*channel.to_parent())
    streams.make_safe()
    request: _Start = parent.requests.recv()
    sys.path[:] = request.path
    redaction.remember(request.secrets)
    threading.Thread(target=_exit_with, args=(request.parent_id,), daemon=True).start()
    if request.cores:  # Before JAX is imported, which sizes its threads by the cores it may use.
        gc.set_threshold(GC_THRESHOLD)
        _given_cores.extend(request.cores)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, request.cores)
    pickle.loads(request.call)(parent)


def _exit_with(parent_id: int) -> None:
    """Exit once the parent has been killed, even from the middle of a step."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(CLOSING_SECONDS)
    _kill_worker(psutil.Process())


def _descendants_of(process: psutil.Process) -> list[psutil.Process]:
    try:  # `is_running` is false for a process whose id has gone to another.
        return process.children(recursive=True) if process.is_running() else []
    except psutil.Error:
        return []


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _kill_worker(worker: psutil.Process) -> None:
    """Kill its tree, and its process group, which also has the orphans that have left the tree."""
    _kill(_descendants_of(worker))
    if hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)
    _kill([worker])
