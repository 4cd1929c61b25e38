"""An env worker: it steps a few Python envs into shared memory when told to. No JAX.

For speed, a request is one byte, and so is the reply DONE. The arguments of RESET and CALL follow
as a message. Any other reply is the byte MESSAGE and then one of these: a call's result, a
`RunError`, or the `Limit` of a constructor or reset that is about to start.
"""

import contextlib
import functools
import json
import os
import pickle
import select
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.envs.host import wire
from jaxrl_e2e.envs.host.buffers import Buffers, Layout
from jaxrl_e2e.envs.host.multiagent import MultiAgent
from jaxrl_e2e.envs.host.repeat import Repeat
from jaxrl_e2e.envs.host.simulators import Factory, PythonEnv, Simulator, limit_of
from jaxrl_e2e.envs.host.vector import VectorEnv
from jaxrl_e2e.system import signals, usercode
from jaxrl_e2e.system.channel import Channel
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.subprocesses import Parent

STEP, RESET, CALL, DONE, MESSAGE = b"s", b"r", b"c", b"d", b"m"
# Makes a call of the user's env under a timeout, given what it is: a "constructor" or a "reset".
TimedCall = Callable[[str, Callable[[], PythonEnv]], PythonEnv]
_SPIN_SECONDS = 300e-6


class ByteReader:
    """Waits for a request or a reply. It spins for a moment, and only then sleeps.

    Waking a process takes longer than a step of a cheap env, most of all in a virtual machine.
    """

    def __init__(self, channel: Channel):
        self._file, self._poll = channel.file, None
        if hasattr(select, "poll"):  # Windows cannot, so there it sleeps at once.
            self._poll = select.poll()
            self._poll.register(channel.file, select.POLLIN)

    def read(self) -> bytes:
        """The next byte, or none if the other side has closed."""
        until = time.perf_counter() + _SPIN_SECONDS
        while self._poll and not self._poll.poll(0) and time.perf_counter() < until:
            os.sched_yield()  # The other side may be waiting for this core.
        return self._file.read(1)


class Assignment(NamedTuple):
    """Some envs of a pool: their rows in its buffers, their numbers in the run, and their seeds."""

    rows: range
    numbers: list[int]
    seeds: list[int]


def simulator_of(env: PythonEnv, layout: Layout, buffers: Buffers, rows: range) -> Simulator:
    """The adapter for this kind of env. Only a vector env fills more than one row."""
    kind = MultiAgent if layout.agents else Simulator if layout.vector_size is None else VectorEnv
    slots = slice(rows.start * layout.num_agents, rows.stop * layout.num_agents)
    return kind(env, layout, buffers, slots)


class EnvBatch:
    """The envs of one process. One whose episode is over resets instead of stepping."""

    def __init__(self, layout: Layout, buffers: Buffers, assignment: Assignment):
        self._layout, self._buffers, self._assignment = layout, buffers, assignment
        self._is_vector = layout.vector_size is not None
        self._size = (layout.vector_size or len(assignment.rows)) if self._is_vector else 1
        self._numbers = dict(zip(assignment.rows, assignment.numbers, strict=True))
        self._simulators: dict[int, Simulator] = {}  # By their first rows.

    def start(self, factory: Factory, call: TimedCall) -> None:
        rows, size = self._assignment.rows, self._size
        sized = {"num_envs": size} if self._layout.vector_size == 0 else {}
        for row in rows[::size]:
            env = call("constructor", functools.partial(factory, self._numbers[row], **sized))
            filled = range(row, min(row + size, rows.stop))
            self._simulators[row] = simulator_of(env, self._layout, self._buffers, filled)
            if self._is_vector and env.num_envs != size:
                raise UsageError(f"It has {env.num_envs} envs, where {size} were expected.")
        self.reset(self._assignment.seeds, call)

    def reset(self, seeds: list[int], call: TimedCall) -> None:
        for simulator, seed in zip(self._simulators.values(), seeds[:: self._size], strict=True):
            call("reset", functools.partial(simulator.reset, seed))

    def step(self) -> None:
        is_idle = self._buffers.is_idle.tolist()
        rows = [row for row in self._simulators if not is_idle[row] or self._is_vector]
        if self._layout.action_repeat == 1:
            return self._step(rows)
        repeat = Repeat(self._layout, self._buffers, np.array(rows, int))
        self._step(rows)
        repeat.complete(self._step)

    def _step(self, rows: Iterable[int]) -> None:
        for simulator in map(self._simulators.__getitem__, rows):
            if simulator.is_over:
                simulator.reset(None)
            else:
                simulator.step()

    def _arrays_of(self, simulator: Simulator) -> list[np.ndarray]:
        """Views of all that an env has written to the buffers."""
        observation, scalars, mask = self._buffers.results
        parts = spaces.by_path(self._layout.observation_space, observation).values()
        return [x[simulator.slots] for x in (*parts, scalars, mask) if x is not None]

    def get_states(self) -> dict[int, str]:
        states = {}
        for row, simulator in self._simulators.items():
            state = [simulator.env.get_state(), simulator.progress, self._arrays_of(simulator)]
            states[self._numbers[row]] = json.dumps(wire.encode(state, strict=True))
        return states

    def set_states(self, states: Mapping[int, str]) -> None:
        for row, simulator in self._simulators.items():
            state, simulator.progress, arrays = wire.decode(json.loads(states[self._numbers[row]]))
            simulator.env.set_state(state)
            for into, saved in zip(self._arrays_of(simulator), arrays, strict=True):
                into[...] = saved

    def render(self) -> np.ndarray:
        env = self._simulators[0].env
        if getattr(env, "render_mode", None) != "rgb_array":
            return np.array(())
        return np.array(env.render()[0] if self._is_vector else env.render())  # It may be reused.

    def close(self) -> None:
        for simulator in self._simulators.values():
            with contextlib.suppress(Exception):
                simulator.env.close()


def _attach(name: str) -> SharedMemory:
    """Before Python 3.13, each worker would start a tracker that unlinks the memory and warns."""
    register, resource_tracker.register = resource_tracker.register, lambda name, rtype: None
    memory = SharedMemory(name)
    resource_tracker.register = register
    return memory


def main(
    parent: Parent,
    pickled: bytes,
    memory_name: str,
    num_envs: int,
    assignment: Assignment,
    timeout: float,
) -> None:
    """Reply DONE once the memory is mapped, again once the envs are reset, and then to requests.

    Args:
        parent: The process of the pool.
        pickled: The envs' factory and layout.
        memory_name: Of the pool's buffers.
        num_envs: Of the whole pool.
        assignment: This worker's envs.
        timeout: Seconds that a reset may take.
    """
    requests, replies = ByteReader(parent.requests), parent.replies.file
    for number in signals.STOP_SIGNALS:  # Schedulers signal every process of a job.
        signal.signal(number, lambda *_: None)

    def report(message: object) -> None:
        with contextlib.suppress(OSError):
            replies.write(MESSAGE)
            parent.replies.send(message)

    def announced(what: str, call: Callable[[], PythonEnv]) -> PythonEnv:
        report(limit_of(what, timeout))
        return call()

    with contextlib.ExitStack() as closing:
        try:
            memory = _attach(memory_name)
            replies.write(DONE)
            factory, layout = pickle.loads(pickled)
            if isinstance(factory.target, str):
                usercode.load(factory.target)
            envs = EnvBatch(layout, Buffers(layout, num_envs, memory), assignment)
            closing.callback(envs.close)
            envs.start(factory, announced)
            replies.write(DONE)
            while request := requests.read():
                if request == STEP:
                    envs.step()
                elif request == RESET:
                    envs.reset(parent.requests.recv(), announced)
                else:
                    report(_call(envs, *parent.requests.recv()))
                    continue
                replies.write(DONE)
        except BaseException as error:
            cause = str(error) if isinstance(error, UsageError) else "\n" + traceback.format_exc()
            report(RunError(cause))


def _call(envs: EnvBatch, method: str, arguments: tuple[object, ...]) -> object:
    """A method's result or its failure. The envs can go on after either."""
    try:
        return getattr(envs, method)(*arguments)
    except Exception as error:
        return RunError(usercode.summarize(error))
