"""The host's side of a host env: what the program's callbacks do, and how they are halted."""

import concurrent.futures
import dataclasses
import functools
import queue
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.program_env import Host
from jaxrl_e2e.envs.host.buffers import Buffers, Column, Layout, Pool
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system import redaction, signals
from jaxrl_e2e.system.errors import RunError, Stopped, UsageError

DEPENDENCY_BIT = 1 << 30  # Of a pool's number. It orders the program's work, and is ignored here.
_STALL_SECONDS = 5.0  # For the watchdog to interrupt a step that has timed out.
_Result = TypeVar("_Result")


class Caller:
    """Runs the user's envs on the thread that started the compiled program.

    XLA makes its callbacks from any thread of a pool, but an env that holds an OpenGL context, a
    database connection or a signal handler works on only one. So the program runs on another
    thread, and the caller, which would only wait, steps the envs.
    """

    def __init__(self) -> None:
        # Each call comes with a queue for its result and its exception.
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], queue.SimpleQueue] | None]
        self.watchdog: signals.Watchdog | None = None  # While a thread is waiting.

    def call(self, function: Callable[[], _Result], limit: signals.Limit) -> _Result:
        """From a callback: the result of `Watchdog.call` on the waiting thread.

        Inside the user's `jit` no thread is waiting, so it runs here, with no timeout.
        """
        if self.watchdog is None:
            return function()
        reply: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._calls.put((functools.partial(self.watchdog.call, function, limit), reply))
        result, error = reply.get()
        if error is not None:
            raise error
        return result

    def wait_for(
        self, program: Callable[[], _Result], watchdog: signals.Watchdog, halt: Callable[[], None]
    ) -> _Result:
        """Run a program to its end, and meanwhile make the calls that its callbacks ask for.

        Args:
            program: Calls a compiled function.
            watchdog: Interrupts a call that takes too long.
            halt: Makes the program end soon. It is called on a `KeyboardInterrupt`.
        """
        self._calls, self.watchdog, interrupt = queue.SimpleQueue(), watchdog, None
        # An env that uses `jnp` must keep off the accelerator, which is waiting for that env.
        on_cpu = jax.default_device(jax.local_devices(backend="cpu")[0])
        with concurrent.futures.ThreadPoolExecutor(1) as thread, watchdog, on_cpu:
            job = thread.submit(lambda: jax.block_until_ready(program()))
            job.add_done_callback(lambda _: self._calls.put(None))
            while not job.done():
                try:
                    self._serve()
                except KeyboardInterrupt as error:
                    interrupt = error
                    halt()
        self.watchdog = None
        if interrupt is not None:
            raise interrupt
        return job.result()

    def _serve(self) -> None:
        for call, reply in iter(self._calls.get, None):
            try:
                reply.put((call(), None))
            except BaseException as error:
                reply.put((None, error))
                if isinstance(error, KeyboardInterrupt):
                    raise


class PoolRequest(NamedTuple):
    """The simulators that one device needs, or one of its two groups.

    Attributes:
        numbers: The number of each of its envs within the run.
        seeds: For their first resets.
        workers: Threads or processes. With 0, Python envs run in this process.
        timeout: Seconds that a step or a reset may take.
        caller: The thread that waits for the program.
    """

    numbers: list[int]
    seeds: list[int]
    workers: int
    timeout: float
    caller: Caller


OpenPool = Callable[[PoolRequest], Pool]


@dataclasses.dataclass(eq=False)
class _Timer:
    """Where one device's wall time goes."""

    since: float = dataclasses.field(default_factory=time.perf_counter)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    is_stepping: bool = False  # A callback is waiting for the simulators.
    is_in_rollout: bool = False  # So the time until the next step goes to acting, not to learning.

    def record_time(self, part: str, is_stepping: bool = False) -> None:
        """Count the time since the last call as `part`."""
        now, self.is_stepping = time.perf_counter(), is_stepping
        self.seconds[part] = self.seconds.get(part, 0.0) + now - self.since
        self.since = now


@dataclasses.dataclass
class _TimedPool:
    pool: Pool
    timer: _Timer = dataclasses.field(default_factory=_Timer)

    @functools.cached_property
    def results(self) -> list[np.ndarray]:
        return jax.tree.leaves(self.pool.buffers.results)


class SimulatorHost(Host):
    """The pools of this process's devices, each known by the number of its first env.

    A callback does not raise, since other devices would wait for ever in their next collective. It
    sets `fault`, and from then on all steps return at once, marked as halted.
    """

    def __init__(self, layout: Layout, open_pool: OpenPool, options: EnvOptions):
        self._layout = layout
        self.can_save, self.has_workers = layout.can_save, options.workers > 0
        self._open_pool = open_pool
        self._options = options
        self._pools: dict[int, _TimedPool] = {}
        self._opening, self._caller, self._is_halting = threading.Lock(), Caller(), False
        self.recorded: list[np.ndarray] | None = None

    # ---- For the thread that runs the program

    def run(
        self,
        program: Callable[[], _Result],
        stop_reason: Callable[[], str | None] = signals.received,
    ) -> _Result:
        for timed in self._pools.values():
            timed.timer.is_in_rollout = False

        def should_stop() -> str | None:
            """Envs that can be saved get to end their update, unless a step hangs."""
            is_patient = self.can_save and self._pools and not self._is_slow(signals.GRACE_SECONDS)
            return self.fault or (None if is_patient else stop_reason())

        watchdog = signals.Watchdog(should_stop, self._halt)
        return self._caller.wait_for(program, watchdog, self._halt)

    def run_checked(self, program: Callable[..., _Result], *arguments: object) -> _Result:
        result = self.run(lambda: program(*arguments))
        if self.fault:
            raise RunError(self.fault)
        if self.halted:
            raise Stopped(signals.received() or "a request")
        return result

    def take_seconds(self) -> dict[str, float]:
        """Wall time by part since the last call, as a mean over this process's devices."""
        timers = {timed.timer for timed in list(self._pools.values())}
        seconds = dict.fromkeys(("env", "act", "learn"), 0.0)
        for timer in timers:
            timer.record_time("learn")
            for part in seconds:
                seconds[part] += timer.seconds.pop(part, 0.0) / len(timers)
        return seconds

    def num_workers(self, num_pools: int, num_envs: int) -> int:
        return num_pools * self._options.workers_per_pool(num_pools, num_envs)

    def bytes_per_step(self, num_envs: int) -> tuple[int, int]:
        buffers = Buffers(self._layout, num_envs)
        return sum(x.nbytes for x in jax.tree.leaves(buffers.results)), 4 * buffers.action.size

    def get_states(self) -> dict[int, str]:
        batches = (x for timed in self._pools.values() for x in timed.pool.call("get_states"))
        return {number: state for batch in batches for number, state in batch.items()}

    def set_states(self, states: Mapping[int, str]) -> None:
        for timed in self._pools.values():
            timed.pool.call("set_states", states)

    def start_recording(self) -> None:
        self.recorded = []

    @property
    def is_stalled(self) -> bool:
        return self._is_slow(self._options.timeout + _STALL_SECONDS)

    def _is_slow(self, seconds: float) -> bool:
        """Whether a step has been running for this long."""
        since = time.perf_counter() - seconds
        return any(
            timed.timer.is_stepping and timed.timer.since < since
            for timed in list(self._pools.values())
        )

    def close(self) -> None:
        """End the simulators. The env may then be reset and run again."""
        while self._pools:
            self._pools.popitem()[1].pool.close()
        self._is_halting, self.halted, self.fault = False, False, None

    def _halt(self) -> None:
        """Cut the rollout short, even in the middle of a step. Any thread may call it."""
        self._is_halting = True
        for timed in list(self._pools.values()):
            timed.pool.kill()

    # ---- The callbacks. A step's are kept short.

    def reset(self, num_pools: int, index: ArrayLike, seeds: ArrayLike) -> list[np.ndarray]:
        """Start these envs. Returns their pool's number, for each of them."""
        numbers = np.asarray(index).tolist()
        workers = self._options.workers_per_pool(num_pools, len(numbers))
        request = PoolRequest(
            numbers, np.asarray(seeds).tolist(), workers, self._options.timeout, self._caller
        )
        try:
            with self._opening:
                if timed := self._pools.get(numbers[0]):
                    timed.pool.reset(request.seeds)
                self._pools[numbers[0]] = _TimedPool(
                    timed.pool if timed else self._open_pool(request)
                )
        except BaseException as error:
            self._fail(error)
        return [np.full(len(numbers), numbers[0], np.int32)]

    def send(self, *pieces: ArrayLike) -> list[np.ndarray]:
        """Start a step from a pool's number and its actions, as int32. Returns that number."""
        words = np.concatenate([np.asarray(piece) for piece in pieces])
        if not self._is_halting:
            try:
                timed, layout = self._pools[int(words[0]) & ~DEPENDENCY_BIT], self._layout
                timed.timer.record_time(
                    "act" if timed.timer.is_in_rollout else "learn", is_stepping=True
                )
                action = timed.pool.buffers.action
                values = words[1:].view(layout.sent_dtype).reshape(action.shape)
                action[...] = spaces.cast_action(layout.action_space, values)
                timed.pool.send()
                timed.timer.is_in_rollout = True
                timed.timer.record_time("env")
            except BaseException as error:
                self._fail(error)
        return [words[:1]]

    def recv(self, num_envs: int, pool: ArrayLike) -> list[np.ndarray]:
        """Wait for a step. Returns the pool's number and whether it halted, then the results."""
        number = int(np.asarray(pool)[0]) & ~DEPENDENCY_BIT
        if not self._is_halting:
            try:
                timed = self._pools[number]
                timed.timer.record_time("learn", is_stepping=True)
                timed.pool.recv()
                if self.recorded is not None:
                    self.recorded.append(timed.pool.render())
                results = [x.flatten() for x in timed.results]
                timed.timer.record_time("env")
                return [np.array((number, False), np.int32), *results]
            except BaseException as error:
                self._fail(error)
        self.halted, empty = True, Buffers(self._layout, num_envs)
        empty.scalars[:, [Column.TRUNCATED, Column.GAME_OVER]] = 1
        return [np.array((number, True), np.int32), *map(np.ravel, jax.tree.leaves(empty.results))]

    def step(self, num_envs: int, *pieces: ArrayLike) -> list[np.ndarray]:
        return self.recv(num_envs, *self.send(*pieces))

    def step_some(
        self, num_envs: int, is_active: ArrayLike, *pieces: ArrayLike
    ) -> list[np.ndarray]:
        timed = self._pools.get(int(np.asarray(pieces[0])[0]))  # None if it failed to start.
        is_idle = timed.pool.buffers.is_idle if timed else np.zeros(num_envs, bool)
        is_idle[:] = ~np.asarray(is_active)
        results = self.step(num_envs, *pieces)
        is_idle[:] = False
        return results

    def exchange(self, num_envs: int, first: ArrayLike, *pieces: ArrayLike) -> list[np.ndarray]:
        """`send` to one pool, and `recv` from another, whose number is the first word."""
        words = np.asarray(first)
        if not self._is_halting:  # The two groups of a device share the timer of the first.
            one, other = sorted(int(number) & ~DEPENDENCY_BIT for number in words[:2])
            self._pools[other].timer = self._pools[one].timer
        self.send(words[1:], *pieces)
        return self.recv(num_envs, words)

    def _fail(self, error: BaseException) -> None:
        if not self._is_halting:
            is_ours = isinstance(error, RunError | UsageError)
            detail = str(error) if is_ours else "".join(traceback.format_exception(error))
            self.fault = redaction.redact(f"The env {self._layout.name} failed. {detail.rstrip()}")
        self._is_halting = True
        if self._caller.watchdog is None:  # The user's `jit` has no mesh, and reads no `fault`.
            raise RunError(self.fault) from error
