"""Running the user's envs on the thread that started the compiled program.

XLA makes its callbacks from any thread of a pool, but an env that holds an OpenGL context, a
database connection or a signal handler works on only one. So the program runs on another thread,
and the caller, which would only wait, steps the envs.
"""

import concurrent.futures
import queue
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax

from jaxrl_e2e.system.signals import Watchdog

_Result = TypeVar("_Result")


class _Request(NamedTuple):
    """The arguments of `Watchdog.call`, and a queue for its result and its exception."""

    function: Callable[[], object]
    seconds: float
    timed_out: str
    reply: queue.SimpleQueue


class Caller:
    """The thread that waits for a program, as that program's callbacks see it."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[_Request | None] | None = None

    @property
    def is_waiting(self) -> bool:
        return self._requests is not None

    def call(self, function: Callable[[], _Result], seconds: float, timed_out: str) -> _Result:
        """From a callback: the result of `Watchdog.call` on the waiting thread.

        Inside the user's own `jit` no thread is waiting, so it runs here, with no timeout.
        """
        if (requests := self._requests) is None:
            return function()
        reply: queue.SimpleQueue[tuple[_Result, BaseException | None]] = queue.SimpleQueue()
        requests.put(_Request(function, seconds, timed_out, reply))
        result, error = reply.get()
        if error is not None:
            raise error
        return result

    def wait_for(
        self, program: Callable[[], _Result], watchdog: Watchdog, halt: Callable[[], None]
    ) -> _Result:
        """Run a program to its end, and meanwhile make the calls that its callbacks ask for.

        Args:
            program: Calls a compiled function.
            watchdog: Interrupts a call that takes too long.
            halt: Makes the program end soon. It is called on a `KeyboardInterrupt`.
        """
        requests = self._requests = queue.SimpleQueue()
        interrupt = None
        # An env that uses `jnp` must keep off the accelerator, which is waiting for that env.
        on_cpu = jax.default_device(jax.local_devices(backend="cpu")[0])
        with concurrent.futures.ThreadPoolExecutor(1) as thread, watchdog, on_cpu:
            job = thread.submit(lambda: jax.block_until_ready(program()))
            job.add_done_callback(lambda _: requests.put(None))
            while not job.done():
                try:
                    _serve(requests, watchdog)
                except KeyboardInterrupt as error:
                    interrupt = error
                    halt()
        self._requests = None
        if interrupt is not None:
            raise interrupt
        return job.result()


def _serve(requests: queue.SimpleQueue[_Request | None], watchdog: Watchdog) -> None:
    while (request := requests.get()) is not None:
        function, seconds, timed_out, reply = request
        try:
            reply.put((watchdog.call(function, seconds, timed_out), None))
        except BaseException as error:
            reply.put((None, error))
            if isinstance(error, KeyboardInterrupt):
                raise
