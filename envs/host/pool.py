"""Where one device's Python envs run: in worker processes, or in this one."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import TypeVar

import numpy as np

from jaxrl_e2e.envs.host import worker
from jaxrl_e2e.envs.host.buffers import Buffers, Layout
from jaxrl_e2e.envs.host.handle import PoolRequest
from jaxrl_e2e.envs.host.simulators import Factory, limit_of
from jaxrl_e2e.system import formatting, subprocesses
from jaxrl_e2e.system.errors import RunError
from jaxrl_e2e.system.signals import Limit

_IMPORT_SECONDS = 60.0  # Beyond the timeout, for a worker's imports.
_Result = TypeVar("_Result")


class LocalPool:
    """Envs in this process. They run on the thread that waits for the program, if there is one."""

    def __init__(self, factory: Factory, layout: Layout, request: PoolRequest):
        self.buffers, self._caller = Buffers(layout, len(request.seeds)), request.caller
        self._limits = {
            what: limit_of(what, request.timeout) for what in ("constructor", "reset", "step")
        }
        assignment = worker.Assignment(range(len(request.seeds)), request.numbers, request.seeds)
        self._envs = worker.EnvBatch(layout, self.buffers, assignment)
        try:
            self._envs.start(factory, self._call)
        except BaseException:
            self._call("step", self.close)
            raise

    def _call(self, what: str, function: Callable[[], _Result]) -> _Result:
        return self._caller.call(function, self._limits[what])

    def reset(self, seeds: list[int]) -> None:
        self._envs.reset(seeds, self._call)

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
        num_envs = len(request.seeds)
        pickled = subprocesses.serialize((factory, layout), "The env's factory")
        memory = _allocate(Buffers(layout, num_envs).nbytes)
        self.buffers = Buffers(layout, num_envs, memory)
        self._named_memory: SharedMemory | None = memory  # Until every worker has mapped it.
        self._step_limit = limit_of("step", request.timeout)
        self._deadline: float | None = None
        self._is_late, self._closed = False, threading.Event()
        self._first_failure: int | None = None  # The exit status of a worker that we did not kill.
        starts = np.arange(0, num_envs, layout.vector_size or 1)  # Of each simulator.
        shares = np.array_split(starts, min(request.workers, len(starts)))
        self._rows = [slice(*x) for x in itertools.pairwise([*(x[0] for x in shares), num_envs])]
        self._workers = [
            subprocesses.start(
                worker.main,
                environment={"JAX_PLATFORMS": "cpu"},
                pickled=pickled,
                memory_name=memory.name,
                num_envs=num_envs,
                assignment=worker.Assignment(
                    range(num_envs)[rows], request.numbers[rows], request.seeds[rows]
                ),
                timeout=request.timeout,
            )
            for rows in self._rows
        ]
        self._replies = {x: worker.ByteReader(x.replies) for x in self._workers}
        threading.Thread(target=self._watch, daemon=True).start()

    def reset(self, seeds: list[int]) -> None:
        for process, rows in zip(self._workers, self._rows, strict=True):
            _request(process, worker.RESET)
            process.send(seeds[rows])

    def send(self) -> None:
        for process in self._workers:
            _request(process, worker.STEP)

    def recv(self) -> None:
        limit = self._step_limit
        if self._named_memory:
            limit = Limit(limit.seconds + _IMPORT_SECONDS, "A worker did not start in time.")
            for process in self._workers:
                self._await_reply(process, limit)
            self._unlink()
        for process in self._workers:
            self._await_reply(process, limit)

    def call(self, method: str, *arguments: object) -> list[object]:
        results = []
        for process in self._workers:
            _request(process, worker.CALL)
            process.send((method, arguments))
            results.append(self._await_reply(process, self._step_limit))
        return results

    def render(self) -> np.ndarray:
        """Nothing, since a video's env runs in the main process."""
        return np.array(())

    def kill(self) -> None:
        for process in self._workers:
            process.kill()

    def close(self) -> None:
        self._closed.set()
        for process in self._workers:
            process.requests.close()
        deadline = time.monotonic() + subprocesses.CLOSING_SECONDS
        for process in self._workers:
            process.close(patience=deadline - time.monotonic())
        self._unlink()

    def _await_reply(self, process: subprocesses.Worker, limit: Limit) -> object:
        self._deadline = time.monotonic() + limit.seconds
        try:
            while (reply := self._replies[process].read()) == worker.MESSAGE:
                if isinstance(message := process.replies.recv(), RunError):
                    raise message
                if not isinstance(message, Limit):
                    return message
                limit, self._deadline = message, time.monotonic() + message.seconds
            if reply != worker.DONE:
                raise RunError(limit.message if self._is_late else self._cause_of_death(process))
            return None
        finally:
            self._deadline = None

    def _unlink(self) -> None:
        """Without a name, the memory goes with its last process, however that ends."""
        if self._named_memory:
            self._named_memory.unlink()
            self._named_memory = None

    def _watch(self) -> None:
        """Kill the workers if one is late or dead, which ends the wait for a reply."""
        while not self._closed.wait(0.2):
            deadline = self._deadline
            self._is_late = deadline is not None and time.monotonic() > deadline
            # A dead worker's pipe stays open while a process that it forked lives on.
            self._first_failure = next(
                filter(None, (w.process.poll() for w in self._workers)), None
            )
            if self._is_late or self._first_failure:
                return self.kill()

    def _cause_of_death(self, failed: subprocesses.Worker) -> str:
        how = subprocesses.Exited(self._first_failure or failed.process.wait())
        return f"A worker process died: it {how}. To debug the env, use --env_workers=0."


def _request(process: subprocesses.Worker, byte: bytes) -> None:
    try:  # noqa: SIM105 (`suppress` would add a microsecond to every step.)
        process.requests.file.write(byte)
    except (OSError, ValueError):  # It has died, which the wait for its reply reports.
        pass


def _allocate(size: int) -> SharedMemory:
    memory = None
    try:
        memory = SharedMemory(create=True, size=size)
        if sys.platform == "linux":  # Else a write to a full /dev/shm would kill with SIGBUS.
            with open(f"/dev/shm/{memory.name}", "r+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)
        return memory
    except OSError as error:
        if memory:
            memory.unlink()
        raise RunError(
            f"Its workers need {formatting.readable_bytes(size)} of shared memory in /dev/shm: "
            f"{error.strerror}. Give a container more, as with `docker run --shm-size=1g`, or use "
            "--env_workers=0."
        ) from error
