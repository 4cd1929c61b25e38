"""The types that envs, agents and the program share.

Shapes use T for time, M for members and N for slots. There is one slot per agent of each env.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.padding import Padding
from jaxrl_e2e.core.spaces import ActionSpace, Space
from jaxrl_e2e.system import signals

Array: TypeAlias = jax.Array
Tree: TypeAlias = Any  # A pytree of arrays.
PerSlot: TypeAlias = Any  # [N]. An env may give one scalar for all slots.
Psum: TypeAlias = Callable[[Tree], Tree]  # Sums over the devices that share a member.
ENV_PREFIX = "env."  # Of an env parameter among a member's floats.
_Result = TypeVar("_Result")


class TimeStep(NamedTuple):
    """What an env shows after a step.

    The step that ends an episode shows its true final observation. The next step ignores its
    action, resets, and has `first` set. An agent that has left stays terminated or truncated until
    then, or until it respawns.

    Attributes:
        observation: [N, ...] In the structure of the observation space.
        reward: [N] For the action that led here.
        terminated: [N] Nothing follows, so the value from here on is zero.
        truncated: [N] The episode was cut short, so it bootstraps from `observation`.
        first: [N] An episode starts here.
        action_mask: [N, action_space.size] True where an action is legal.
        score: [N] The reward to report, where it differs from the one to learn from.
        game_over: [N] The end of the reported episode, where that outlasts a life or an agent.
        info: Arrays [N] by name, for `--log_info`. NaN where a step has no value.
        player: [N] In a zero-sum game of turns, who moves next: 0 for the one who moved first, or
            1. The observation is that player's, and the reward that of the one who has just moved.
        waiting: [N] Where agents decide at different steps: the result of this slot's last action
            has yet to come. Its observation stays as it was, and its next action is ignored.
    """

    observation: Tree
    reward: PerSlot = 0.0
    terminated: PerSlot = False
    truncated: PerSlot = False
    first: PerSlot = False
    action_mask: Tree = None
    score: PerSlot = None
    game_over: PerSlot = None
    info: Tree = None
    player: PerSlot = None
    waiting: PerSlot = None

    @property
    def done(self) -> Array:
        """[N] Terminated or truncated."""
        return self.terminated | self.truncated


class Env(abc.ABC):
    """A batch of envs as pure functions, with its own resets. See `DeviceEnv` for an easier way.

    Every array of a state has a leading axis with one row per env or per slot. The slots of one
    env are adjacent.

    Attributes:
        observation_space: Of one slot: a `Box` or `Discrete`, or dicts and tuples of them.
        action_space: Of one slot, in the same forms.
        num_agents: Slots per env.
        agent_names: For `--teams`. By default agent_0, agent_1 and so on.
        has_turns: Whether its timesteps have a `player`. This is set for you.
        has_hidden_information: Whether a player of such a game knows what the other does not.
        padding: If agents differ in their spaces, how each one's are padded to the two above.
        frames_per_step: Simulator frames in one step, for the speed that is shown.
        time_limit: The most steps of an episode. A `DeviceEnv` is truncated there.
        frame_rate: Steps per second in a video.
        stack_depth: How many frames an observation holds, if a step replaces only the oldest.
        info_keys: Set by `--log_info`: the keys that `TimeStep.info` must hold.
    """

    observation_space: Space
    action_space: ActionSpace
    num_agents: int = 1
    agent_names: tuple[str, ...] = ()
    has_turns: bool = False
    has_hidden_information: bool = False
    padding: Padding | None = None
    frames_per_step: int = 1
    time_limit: int | None = None
    frame_rate: float | None = None
    stack_depth: int = 1
    info_keys: tuple[str, ...] = ()

    @abc.abstractmethod
    def reset(self, keys: Array) -> tuple[Tree, TimeStep]:
        """Start the first episodes.

        Args:
            keys: [envs] Random keys.

        Returns:
            The state, and a timestep with `first` set.
        """

    @abc.abstractmethod
    def send(self, state: Tree, action: Array, keys: Array) -> Tree:
        """Start a step. An env whose episode has ended resets instead.

        Args:
            state: From `reset` or `recv`.
            action: [N, ...] In the action space.
            keys: [envs] Random keys.

        Returns:
            The state for `recv`.
        """

    @abc.abstractmethod
    def recv(self, state: Tree) -> tuple[Tree, TimeStep]:
        """Finish the step.

        Args:
            state: From `send`.

        Returns:
            The next state and its timestep.
        """

    def frames(self, states: list[Tree]) -> list[np.ndarray] | None:
        """Optional: draw an episode for a video.

        Args:
            states: One env's state at each step, as NumPy arrays.

        Returns:
            An RGB picture of each state, or None to show the observations instead.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the envs hold outside the program."""


class Host:
    """The part of an env that runs outside the program. For an on-device env it does nothing.

    Attributes:
        fault: Why the simulators cannot go on, if so.
        can_save: Whether its simulators have `get_state` and `set_state`.
        halted: Whether a step of the latest program was cut short, so its results are not real.
    """

    fault: str | None = None
    can_save: bool = False
    halted: bool = False

    def run(
        self,
        program: Callable[[], _Result],
        stop_reason: Callable[[], str | None] = signals.received,
    ) -> _Result:
        """Call a compiled program that steps the envs. A fault or a stop soon halts it."""
        return program()

    def run_checked(self, program: Callable[..., _Result], *arguments: Tree) -> _Result:
        """As `run`, but raise `RunError` or `Stopped` if it was halted."""
        return program(*arguments)

    def take_seconds(self) -> dict[str, float]:
        """Wall time in `env`, `act` and `learn` since the last call."""
        return {}

    def num_workers(self, num_pools: int) -> int | None:
        """The threads or processes that step the envs, with one pool on each local device."""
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


class ProgramEnv(Env):
    """An env as the program runs it. The defaults are those of one on the device.

    Attributes:
        is_hosted: Whether it simulates on the host between `send` and `recv`. Then its state
            is not part of the program's.
        host: The handle to that part.
        has_costly_reset: Whether a rollout must run `with_stock`. Otherwise that changes no result.
        member_params: The values of each parameter that is swept or has a schedule.
        staggers_starts: Whether training spreads the envs over their time limit.
        has_waits: Whether its timesteps have `waiting`.
        envs_per_simulator: How many envs can only be stepped together.
        teams: If there are several, each as an env with only its agents.
        scored_team: The one whose returns are the run's.
    """

    is_hosted: bool = False
    host: Host = Host()
    has_costly_reset: bool = False
    member_params: Mapping[str, tuple[schedules.Float, ...]] = {}
    staggers_starts: bool = False
    has_waits: bool = False
    envs_per_simulator: int = 1
    teams: Mapping[str, "ProgramEnv"] = {}
    scored_team: str | None = None

    @abc.abstractmethod
    def reset(
        self, keys: Array, index: Array | None = None, num_pools: int = 1, params: Tree = None
    ) -> tuple[Tree, TimeStep]:
        """As `Env.reset`.

        Args:
            keys: [envs] Random keys.
            index: [envs] Their numbers in the run.
            num_pools: The local devices.
            params: [envs] For each of `member_params`. By default, its first value.
        """

    def take(self, timestep: TimeStep) -> TimeStep:
        """Of a team: its part of the whole env's timestep."""
        return timestep

    def place(self, action: Array) -> Array:
        """Of a team: its actions among those of the whole env, with zeros for the others."""
        return action

    def join(self, actions: Mapping[str, Array]) -> Array:
        """The actions of all slots, from each team's."""
        return jnp.asarray(sum(self.teams[name].place(x) for name, x in actions.items()))

    def first_timestep(self, timestep: TimeStep) -> Tree:
        """That of `reset` as the program holds it: with its frames stacked, and by team if any."""
        if not self.teams:
            return self.stack_frames(timestep)
        return {name: team.stack_frames(team.take(timestep)) for name, team in self.teams.items()}

    def with_params(self, state: Tree, params: dict[str, Array]) -> Tree:
        """The state with other values [envs] of `member_params`."""
        return state

    def stack_frames(self, timestep: TimeStep, previous: Tree = None) -> TimeStep:
        """With `--frame_stack`, a timestep's observation joined to the previous stack.

        The program holds that stack anyway, so `reset` and `step` give single frames.
        """
        return timestep

    def step(self, state: Tree, action: Array, keys: Array) -> tuple[Tree, TimeStep]:
        """`send` and `recv`, with nothing between them."""
        return self.recv(self.send(state, action, keys))

    def step_some(
        self, state: Tree, action: Array, keys: Array, is_active: Array
    ) -> tuple[Tree, TimeStep]:
        """`step`, where the caller drops the results of the envs that are not active."""
        return self.step(state, action, keys)

    def exchange(
        self, state: Tree, action: Array, keys: Array, other: Tree
    ) -> tuple[Tree, Tree, TimeStep]:
        """The results of `send` for one group of envs, and then of `recv` for the `other`."""
        return self.send(state, action, keys), *self.recv(other)

    def with_stock(self, state: Tree, keys: Array) -> Tree:
        """The state with a stock of start states, for the steps with these keys: [steps, envs]."""
        return state

    def without_stock(self, state: Tree) -> Tree:
        return state

    def order_after(self, state: Tree, dependency: Array) -> Tree:
        """The same state, but not ready for `recv` until the float `dependency` is computed."""
        return state

    def zero_after(self, state: Tree) -> Array:
        """An integer zero that is not ready until the `send` that gave this state is done."""
        return jnp.int32(0)

    def is_halted(self, state: Tree) -> Array:
        """Whether the host has failed or is stopping, so that the timesteps are not real."""
        return jnp.bool_(False)


class Inputs(NamedTuple):
    """What a network sees.

    Attributes:
        observation: [T, N, ...] Raw. The model normalises it.
        action_mask: [T, N, action_space.size], or None if the env has no mask.
        first: [T, N] Where an episode starts. None without memory.
        memory: [1, N, ...] A pytree, from before the first of the T steps. None without memory.
    """

    observation: Tree
    action_mask: Array | None
    first: Array | None
    memory: Tree


class Prediction(NamedTuple):
    """What a network returns.

    Attributes:
        logits: [T, N, ...] The parameters of the action distribution, or action values.
        value: [T, N] The state value.
        memory: [1, N, ...] After the last step. None without memory.
    """

    logits: Array
    value: Array
    memory: Tree = None


class Trajectory(NamedTuple):
    """One member's rollout. Row t is a decision and what came of it.

    Attributes:
        inputs: [T, N, ...] What the policy saw.
        action: [T, N, ...] As the head sampled it, before it was scaled for the env.
        record: [T, N, ...] Whatever `Agent.act` kept for learning.
        reward: [T, N] For the action, not scaled. 0 in rows that are not valid. In `prepare` and
            `update_state`, rewards far from zero are less the normaliser's offset.
        terminated: [T, N] The step ended its episode, with no bootstrap.
        valid: [T, N] False where `inputs` is a final observation, so that the action was ignored.
        final: [1, N, ...] The inputs that follow the last row.
        sign: [T, N] In a game of turns, -1 where the move passed to the opponent, and else 1.
    """

    inputs: Inputs
    action: Array
    record: Tree
    reward: Array
    terminated: Array
    valid: Array
    final: Inputs
    sign: Array | None = None

    @property
    def inputs_and_final(self) -> Inputs:
        """[T + 1, N, ...], with the memory from before the first row."""
        joined = jax.tree.map(lambda *x: jnp.concatenate(x), self.inputs, self.final)
        return joined._replace(memory=self.inputs.memory)


class Minibatches(NamedTuple):
    """The data of an update, and which of it each gradient step takes.

    Attributes:
        data: [L, columns, ...] A named tuple with a field `valid`. L is 1 unless the loss needs
            sequences.
        indices: [gradient steps, width] Columns of `data`, each a step or one slot's whole
            rollout. Negative for padding.
    """

    data: Tree
    indices: Array


class Clock(NamedTuple):
    """How far training has come, as scalars.

    Attributes:
        update: Updates done.
        steps: Env steps done, as a float.
        progress: From 0 to 1 over the schedule.
        decay: The same for learning rates. It differs only once a run has been extended.
    """

    update: Array
    steps: Array
    progress: Array
    decay: Array

    @classmethod
    def finished(cls, update: Array | int = 0) -> "Clock":
        """Past every warm-up and schedule, for a trained policy."""
        return cls(jnp.int32(update), jnp.float32(jnp.inf), jnp.float32(1), jnp.float32(1))


class Shard(NamedTuple):
    """The part of a member's slots that one device holds, in one update.

    Attributes:
        keys: [N] A random key per slot. It depends on the slot's number, never on the mesh.
        member_key: A random key that is the same on all of the member's devices.
        first_slot: The number of the first of these slots within the member.
        total_slots: Those of the whole member.
        psum: Sums over the member's devices.
        clock: How far training has come.
        replay: [rows, N, ...] From `Agent.update_replay`.
    """

    keys: Array
    member_key: Array
    first_slot: Array
    total_slots: int
    psum: Psum
    clock: Clock
    replay: Tree

    def mean(self, x: Array, valid: Array) -> Array:
        """The mean over the valid samples of the whole member, on all of its devices.

        Args:
            x: [T, N, ...] This device's samples.
            valid: [T, N] Which of them count.

        Returns:
            The mean over the first two axes, or 0 if no sample is valid.
        """
        kept = jnp.where(valid.reshape(*valid.shape, *[1] * (x.ndim - 2)), x, 0.0)
        total, count = self.psum((kept.sum((0, 1)), valid.sum(dtype=jnp.float32)))
        return total / jnp.maximum(count, 1.0)
