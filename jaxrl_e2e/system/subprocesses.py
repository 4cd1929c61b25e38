"""Worker processes, for envs, trials and `--local_processes`: starting, asking and ending them.

A worker is a module of this package, so the user's script is never imported again and needs no
`__main__` guard. Its stdin and stdout are pipes to its parent. This module imports no JAX.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

from jaxrl_e2e.system import streams

_MATH_LIBRARIES = [
    "OMP_NUM",
    "OPENBLAS_NUM",
    "MKL_NUM",
    "VECLIB_MAXIMUM",
    "NUMEXPR_NUM",
    "NUMBA_NUM",
]
CLOSING_SECONDS = 2  # For a worker to close its envs.
GC_THRESHOLD = 50_000  # With Python's own, collecting takes a tenth of the time to trace a program.


class Share(NamedTuple):
    """What one training process gets: its cores, its environment variables and its flags."""

    cores: list[int]
    environment: dict[str, str]
    flags: dict[str, Any]


class Worker:
    """A worker process, as its parent sees it. It has one math thread.

    Args:
        module: The module to run.
        arguments: Its command line.
        environment: Variables to set, beside the parent's.
        files: Descriptors that it inherits.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        environment: Mapping[str, str],
        files: Sequence[int] = (),
    ):
        variables = {f"{library}_THREADS": "1" for library in _MATH_LIBRARIES}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables | dict(environment),
            pass_fds=files,
            start_new_session=True,  # Ctrl-C is for the parent, which then stops its workers.
        )
        self._requests = cast(BinaryIO, self.process.stdin)
        self.replies = cast(BinaryIO, self.process.stdout)

    def send(self, request: bytes) -> None:
        """If the worker has died, this does nothing, and the next read of `replies` ends."""
        with contextlib.suppress(OSError):
            self._requests.write(request)
            self._requests.flush()

    def end_requests(self) -> None:
        """The worker then exits by itself."""
        with contextlib.suppress(OSError):
            self._requests.close()

    def kill(self) -> None:
        """End it, with any simulators that it has started."""
        with contextlib.suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()

    def close(self, patience: float = 0) -> None:
        """Give it some seconds to exit, then kill it."""
        self.end_requests()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(patience, 0))
        self.kill()
        self.process.wait()


def describe_exit(code: int) -> str:
    """The end of a sentence about a process with this return code."""
    if code < 0:
        names = {int(known): known.name for known in signal.Signals}  # Real-time ones have none.
        return f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"exited with status {code}"


def prepare_to_train(cores: Sequence[int]) -> None:
    """In a worker, before it imports JAX, which sizes its threads by the cores that it may use."""
    gc.set_threshold(GC_THRESHOLD)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)


def connect_to_parent() -> tuple[BinaryIO, BinaryIO]:
    """In a worker: the pipes of its requests and its replies. What it prints goes to stderr."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    streams.make_safe()
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    return requests, replies


def _exit_with_parent(parent: int) -> None:
    """Exit once the parent has been killed, even from the middle of a step."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(CLOSING_SECONDS)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)  # Our own group, with any simulators that the envs started.
    os._exit(1)
