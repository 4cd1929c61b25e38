"""What the program needs of an env beyond `Env`. Users never write these."""

import abc
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.goals import Goals
from jaxrl_e2e.core.info import COST
from jaxrl_e2e.core.types import SOLE_TEAM, Array, Env, EnvState, Observation, TimeStep
from jaxrl_e2e.system import signals

_Result = TypeVar("_Result")


class Host:
    """The part of an env that runs outside the program. For an on-device env it does nothing.

    Attributes:
        fault: Why the simulators cannot go on, if so.
        can_save: Whether its simulators have `get_state` and `set_state`.
        halted: Whether a step of the latest program was cut short, so its results are not real.
        has_workers: Whether they step elsewhere than on the thread that waits for the program.
    """

    fault: str | None = None
    can_save: bool = False
    halted: bool = False
    has_workers: bool = False

    def run(
        self,
        program: Callable[[], _Result],
        stop_reason: Callable[[], str | None] = signals.received,
    ) -> _Result:
        """Call a compiled program that steps the envs. A fault or a stop soon halts it."""
        return program()

    def run_checked(self, program: Callable[..., _Result], *arguments: object) -> _Result:
        """As `run`, but raise `RunError` or `Stopped` if it was halted."""
        return program(*arguments)

    def take_seconds(self) -> dict[str, float]:
        """Wall time in `env`, `act` and `learn` since the last call."""
        return {}

    def num_workers(self, num_pools: int, num_envs: int) -> int | None:
        """The threads or processes that step the envs, with a pool of so many on each device."""
        return None

    def bytes_per_step(self, num_envs: int) -> tuple[int, int]:
        """What one step of this many envs sends to the device, and back."""
        return 0, 0

    def get_states(self) -> dict[int, str]:
        """Those of this process's simulators as JSON, by the env's number. Not during a `run`."""
        return {}

    def set_states(self, states: Mapping[int, str]) -> None:
        """Put back the results of `get_states`, which may include other processes' envs."""

    def start_recording(self) -> None:
        """Keep a picture of the first env at every step, for `Env.frames`."""

    @property
    def is_stalled(self) -> bool:
        """Whether a step has long run past its timeout, and could not be interrupted."""
        return False


class EnvModel(NamedTuple):
    """An env as a tree search steps it.

    Attributes:
        step: As `ProgramEnv.step`, with all its randomness from the keys. What follows the end of
            an episode is undefined.
        is_random: Whether it reads those keys.
    """

    step: Callable[[EnvState, Array, Array], tuple[EnvState, TimeStep]]
    is_random: bool


class ProgramEnv(Env):
    """An env as the program runs it. The defaults are those of one with one team, on the device.

    Attributes:
        is_hosted: Whether it is a `HostedEnv`, or a team of one.
        host: The handle to its simulators.
        has_costly_reset: Whether a rollout must run `with_starts`. Otherwise that is optional.
        member_params: The values of each parameter that is swept or has a schedule.
        staggers_starts: Whether training spreads the envs over their time limit.
        has_waits: Whether its timesteps have `waiting`.
        envs_per_simulator: How many envs can only be stepped together.
        agent_info: Those of the `info_keys` that the agent asks for.
        frame_stack: How many frames `stack_frames` keeps.
        scored_team: The team whose returns are the run's.
    """

    is_hosted: bool = False
    host: Host = Host()
    has_costly_reset: bool = False
    member_params: Mapping[str, tuple[schedules.Float, ...]] = {}
    staggers_starts: bool = False
    has_waits: bool = False
    envs_per_simulator: int = 1
    agent_info: tuple[str, ...] = ()
    frame_stack: int = 1
    scored_team: str = SOLE_TEAM

    @property
    def counts_cost(self) -> bool:
        return COST in self.agent_info

    @abc.abstractmethod
    def reset(
        self,
        keys: Array,
        index: Array | None = None,
        num_pools: int = 1,
        params: Mapping[str, Array] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        """Start the first episodes.

        Args:
            keys: [envs] Random keys.
            index: [envs] Their numbers in the run.
            num_pools: The local devices.
            params: [envs] For each of `member_params`. By default, its first value.
        """

    def step(self, state: EnvState, action: Array, keys: Array) -> tuple[EnvState, TimeStep]:
        """`send` and `recv`, with nothing between them."""
        return self.recv(self.send(state, action, keys))

    def step_some(
        self, state: EnvState, action: Array, keys: Array, is_active: Array
    ) -> tuple[EnvState, TimeStep]:
        """`step`, where the caller drops the results of the envs that are not active."""
        return self.step(state, action, keys)

    def goals(self) -> Goals:
        """For hindsight replay. It raises `UsageError` if the env cannot serve that."""
        raise NotImplementedError

    def as_model(self) -> EnvModel:
        """For a tree search. It raises `UsageError` if the env cannot serve that."""
        raise NotImplementedError

    # ---- Teams

    @property
    def teams(self) -> Mapping[str, "ProgramEnv"]:
        """Each team as an env with only its agents. A sole team is the whole env."""
        return {SOLE_TEAM: self}

    def take(self, timestep: TimeStep) -> TimeStep:
        """This team's part of the whole env's timestep."""
        return timestep

    def place(self, action: Array) -> Array:
        """This team's actions among those of the whole env, with zeros for the others."""
        return action

    def stack_frames(self, timestep: TimeStep, previous: Observation = None) -> TimeStep:
        """This team's timestep, with its observation joined to the previous stack of frames.

        The program holds that stack anyway, so `reset` and `step` give single frames.
        """
        return timestep

    # ---- On the device

    def with_params(self, state: EnvState, params: dict[str, Array]) -> EnvState:
        """The state with other values [envs] of `member_params`."""
        return state

    def with_starts(self, state: EnvState, keys: Array) -> EnvState:
        """The state with start states drawn ahead, for the steps with these keys [steps, envs]."""
        return state

    def without_starts(self, state: EnvState) -> EnvState:
        """The inverse of `with_starts`. Any other state stays as it is."""
        return state


class HostedEnv(ProgramEnv):
    """An env that simulates on the host between `send` and `recv`, outside the program's state."""

    is_hosted = True

    @abc.abstractmethod
    def exchange(
        self, state: EnvState, action: Array, keys: Array, other: EnvState
    ) -> tuple[EnvState, EnvState, TimeStep]:
        """The results of `send` for one group of envs, and then of `recv` for the `other`."""

    @abc.abstractmethod
    def order_after(self, state: EnvState, dependency: Array) -> EnvState:
        """The same state, but not ready for `recv` until the float `dependency` is computed."""

    @abc.abstractmethod
    def zero_after(self, state: EnvState) -> Array:
        """An integer zero that is not ready until the `send` that gave this state is done."""

    @abc.abstractmethod
    def is_halted(self, state: EnvState) -> Array:
        """Whether the host has failed or is stopping, so that the timesteps are not real."""
