"""Where one device's Python envs run: in worker processes, or in this one."""

import contextlib
import mmap
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import cloudpickle
import numpy as np

from jaxrl_e2e.envs.host import worker
from jaxrl_e2e.envs.host.buffers import Buffers, Layout
from jaxrl_e2e.envs.host.handle import PoolRequest
from jaxrl_e2e.envs.host.simulators import Factory, Limit
from jaxrl_e2e.system import redaction, subprocesses
from jaxrl_e2e.system.errors import RunError

_STARTING = {byte: what for what, byte in worker.STARTING.items()}
_IMPORT_SECONDS = 60.0  # Beyond the timeout, for a worker's imports.
_Result = TypeVar("_Result")


class LocalPool:
    """Envs in this process. They run on the thread that waits for the program, if there is one."""

    def __init__(self, factory: Factory, layout: Layout, request: PoolRequest):
        self.buffers, self._caller = Buffers(layout, len(request.seeds)), request.caller
        self._envs = worker.batch_of(factory, layout, self.buffers)
        self._limits = {
            what: Limit.of(what, request.timeout) for what in ("constructor", "reset", "step")
        }
        rows = list(range(len(request.seeds)))
        try:
            self._envs.start(worker.Assignment(rows, request.numbers, request.seeds), self._call)
        except BaseException:
            self._call("step", self.close)
            raise

    def _call(self, what: str, function: Callable[[], _Result]) -> _Result:
        return self._caller.call(function, *self._limits[what])

    def reset(self, seeds: list[int]) -> None:
        self._call("reset", lambda: self._envs.reset(seeds))

    def send(self) -> None:
        self._call("step", self._envs.step)

    def recv(self) -> None:
        """Nothing is left to wait for, since `send` runs the whole step."""

    def call(self, method: str, *arguments: object) -> list[object]:
        return [getattr(self._envs, method)(*arguments)]

    def render(self) -> np.ndarray:
        return self._call("step", self._envs.render)

    def kill(self) -> None:
        """The caller's watchdog interrupts these envs."""

    def close(self) -> None:
        self._envs.close()


class ProcessPool:
    """Envs in worker processes. Actions and results lie in shared memory."""

    def __init__(self, factory: Factory, layout: Layout, request: PoolRequest):
        numbers, seeds, workers, self._timeout, _ = request
        size = Buffers(layout, len(seeds)).nbytes
        handle, path = tempfile.mkstemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        with open(handle, "r+b") as file:
            file.write(bytes(size))
            file.flush()
            self.buffers = Buffers(layout, len(seeds), mmap.mmap(handle, size))
        self._path: str | None = path  # Until every worker has mapped it.
        self._step_limit = Limit.of("step", self._timeout)
        self._limit = Limit(self._timeout + _IMPORT_SECONDS, "A worker did not start in time.")
        self._deadline: float | None = None
        self._is_late, self._closed = False, threading.Event()
        starts = np.arange(0, len(seeds), layout.vector_size or 1)  # Of each simulator.
        shares = np.array_split(starts, min(workers, len(starts)))
        self._rows = np.split(np.arange(len(seeds)), [share[0] for share in shares[1:]])
        self._workers: list[subprocesses.Worker] = []
        for rows in self._rows:
            assignment = worker.Assignment(
                rows.tolist(), [numbers[i] for i in rows], [seeds[i] for i in rows]
            )
            task = cloudpickle.dumps(
                (factory, layout, path, len(seeds), assignment, redaction.known())
            )
            self._workers.append(
                subprocesses.Worker(worker.__name__, environment={"JAX_PLATFORMS": "cpu"})
            )
            self._workers[-1].send(pickle.dumps(sys.path) + task)
        threading.Thread(target=self._watch, daemon=True).start()

    def reset(self, seeds: list[int]) -> None:
        for process, rows in zip(self._workers, self._rows, strict=True):
            process.send(worker.RESET + pickle.dumps([seeds[row] for row in rows]))

    def send(self) -> None:
        for process in self._workers:
            process.send(worker.STEP)

    def recv(self) -> None:
        for process in self._workers:
            limit = self._limit
            self._deadline = time.monotonic() + limit.seconds
            while (reply := os.read(process.replies.fileno(), 1)) in _STARTING:
                limit = Limit.of(_STARTING[reply], self._timeout)
                self._deadline = time.monotonic() + limit.seconds
            if reply != worker.DONE:
                raise RunError(limit.message if self._is_late else self._cause(process, reply))
        self._deadline, self._limit = None, self._step_limit
        self._unlink()

    def call(self, method: str, *arguments: object) -> list[object]:
        results, self._deadline = [], time.monotonic() + self._timeout
        for process in self._workers:
            process.send(worker.CALL + pickle.dumps((method, arguments)))
            if (reply := os.read(process.replies.fileno(), 1)) != worker.DONE:
                raise RunError(self._cause(process, reply))
            results.append(pickle.load(process.replies))
        self._deadline = None
        if failures := [failure for failure, _ in results if failure]:
            raise RunError(failures[0])
        return [result for _, result in results]

    def render(self) -> np.ndarray:
        """Nothing, since a video's env runs in the main process."""
        return np.array(())

    def kill(self) -> None:
        for process in self._workers:
            process.kill()

    def close(self) -> None:
        self._closed.set()
        for process in self._workers:
            process.end_requests()
        deadline = time.monotonic() + subprocesses.CLOSING_SECONDS
        for process in self._workers:
            process.close(patience=deadline - time.monotonic())
            process.replies.close()
        self._unlink()

    def _unlink(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            self._path = None

    def _watch(self) -> None:
        """Killing the workers ends the read in `recv`, on any operating system."""
        while not self._closed.wait(0.2):
            deadline = self._deadline
            self._is_late = deadline is not None and time.monotonic() > deadline
            # A dead worker's pipe stays open while a process that it forked lives on.
            if self._is_late or any(w.process.poll() not in (None, 0) for w in self._workers):
                return self.kill()

    def _cause(self, failed: subprocesses.Worker, reply: bytes) -> str:
        if reply == worker.FAILED:
            cause = b""
            while not cause.endswith(b"\0"):
                cause += os.read(failed.replies.fileno(), 2**16) or b"\0"
            return cause[:-1].decode()
        codes = [failed.process.wait(), *(other.process.poll() for other in self._workers)]
        code = next((c for c in codes if c and c != -9), codes[0]) or 0  # We killed the others.
        how = subprocesses.describe_exit(code)
        return f"A worker process died: it {how}. To debug the env, use --env_workers=0."
