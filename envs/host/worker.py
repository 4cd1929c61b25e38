"""An env worker: it steps a few Python envs into shared memory when told to. No JAX.

A request and a reply are each one byte. After FAILED comes the cause, then a zero. CALL and its
DONE are each followed by a pickle. While a worker starts, it announces each constructor and reset,
so that each gets a timeout of its own.
"""

import contextlib
import functools
import json
import mmap
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.envs.host import wire
from jaxrl_e2e.envs.host.buffers import Buffers, Layout
from jaxrl_e2e.envs.host.multiagent import MultiAgent
from jaxrl_e2e.envs.host.repeat import Repeat
from jaxrl_e2e.envs.host.simulators import Factory, PythonEnv, SingleAgent, Writer
from jaxrl_e2e.envs.host.vector import VectorBatch
from jaxrl_e2e.system import redaction, signals, subprocesses, usercode
from jaxrl_e2e.system.errors import UsageError

STEP, RESET, CALL, DONE, FAILED = b"s", b"r", b"c", b"d", b"f"
STARTING = {"constructor": b"1", "reset": b"2"}
# Makes a call of the user's env under a timeout, given what it is: a "constructor" or a "reset".
TimedCall = Callable[[str, Callable[[], PythonEnv]], PythonEnv]


class Assignment(NamedTuple):
    """Some envs of a pool: their rows in its buffers, their numbers in the run, and their seeds."""

    rows: list[int]
    numbers: list[int]
    seeds: list[int]


class EnvBatch:
    """The envs of one process. One whose episode is over resets instead of stepping."""

    def __init__(self, factory: Factory, layout: Layout, buffers: Buffers):
        self._factory, self._layout, self._writer = factory, layout, Writer(layout, buffers)
        self._simulators: dict[int, SingleAgent | MultiAgent] = {}  # By row.

    def start(self, assignment: Assignment, call: TimedCall) -> None:
        self._numbers = dict(zip(assignment.rows, assignment.numbers, strict=True))
        kind = SingleAgent if self._layout.agents is None else MultiAgent
        for row, number in zip(assignment.rows, assignment.numbers, strict=True):
            env = call("constructor", functools.partial(self._factory, number))
            self._simulators[row] = kind(env, self._writer, row * self._layout.num_agents)
        for simulator, seed in zip(self._simulators.values(), assignment.seeds, strict=True):
            call("reset", functools.partial(simulator.reset, seed))

    def reset(self, seeds: list[int]) -> None:
        for simulator, seed in zip(self._simulators.values(), seeds, strict=True):
            simulator.reset(seed)

    def step(self) -> None:
        buffers = self._writer.buffers
        is_idle = buffers.is_idle.tolist()
        rows = [row for row in self._simulators if not is_idle[row]]
        if self._layout.action_repeat == 1:
            return self._step(rows)
        repeat = Repeat(self._layout, buffers, np.array(rows, int))
        self._step(rows)
        repeat.complete(self._step)

    def _step(self, rows: Iterable[int]) -> None:
        for simulator in map(self._simulators.__getitem__, rows):
            if simulator.is_over:
                simulator.reset(None)
            else:
                simulator.step()

    def _arrays_of(self, row: int) -> list[np.ndarray]:
        """Views of all that an env has written to the buffers."""
        buffers, agents, found = self._writer.buffers, self._layout.num_agents, []
        spaces.map_leaves(
            lambda _, __, x: found.append(x), self._layout.observation_space, buffers.observation
        )
        found += [buffers.scalars] + ([] if buffers.mask is None else [buffers.mask])
        return [x[row * agents : (row + 1) * agents] for x in found]

    def get_states(self) -> dict[int, str]:
        return {
            self._numbers[row]: json.dumps(
                wire.encode(
                    [x.env.get_state(), x.get_progress(), self._arrays_of(row)], strict=True
                )
            )
            for row, x in self._simulators.items()
        }

    def set_states(self, states: Mapping[int, str]) -> None:
        for row, simulator in self._simulators.items():
            state, progress, arrays = wire.decode(json.loads(states[self._numbers[row]]))
            simulator.env.set_state(state)
            simulator.set_progress(progress)
            for into, saved in zip(self._arrays_of(row), arrays, strict=True):
                into[...] = saved

    def render(self) -> np.ndarray:
        env = self._simulators[0].env  # The picture is copied, since the env may reuse its array.
        return np.array(env.render() if getattr(env, "render_mode", None) == "rgb_array" else ())

    def close(self) -> None:
        for simulator in self._simulators.values():
            with contextlib.suppress(Exception):
                simulator.env.close()


def batch_of(factory: Factory, layout: Layout, buffers: Buffers) -> EnvBatch | VectorBatch:
    return (EnvBatch if layout.vector_size is None else VectorBatch)(factory, layout, buffers)


def _call(envs: object, method: str, arguments: tuple[object, ...]) -> tuple[str | None, object]:
    """Any failure, and the result. The envs can go on after either."""
    try:
        return None, getattr(envs, method)(*arguments)
    except Exception as error:
        return usercode.summarize(error), None


def main() -> None:
    requests, replies = subprocesses.connect_to_parent()
    for number in signals.STOP_SIGNALS:  # Schedulers signal every process of a job.
        signal.signal(number, lambda *_: None)

    def announced(what: str, call: Callable[[], PythonEnv]) -> PythonEnv:
        os.write(replies.fileno(), STARTING[what])
        return call()

    with contextlib.ExitStack() as closing:
        try:
            sys.path[:] = pickle.load(requests)
            factory, layout, path, num_envs, assignment, secrets = pickle.load(requests)
            redaction.remember(secrets)  # From here on, what the env prints lacks them.
            if isinstance(factory.target, str):
                usercode.load(factory.target)
            with open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
            envs = batch_of(factory, layout, Buffers(layout, num_envs, memory))
            closing.callback(envs.close)
            envs.start(assignment, announced)
            os.write(replies.fileno(), DONE)
            while request := requests.read(1):
                result = b""
                if request == STEP:
                    envs.step()
                elif request == RESET:
                    envs.reset(pickle.load(requests))
                else:
                    result = pickle.dumps(_call(envs, *pickle.load(requests)))
                replies.write(DONE + result)
                replies.flush()
        except BaseException as error:
            cause = str(error) if isinstance(error, UsageError) else "\n" + traceback.format_exc()
            with contextlib.suppress(OSError), replies:
                replies.write(FAILED + cause.encode(errors="replace") + b"\0")


if __name__ == "__main__":
    main()
