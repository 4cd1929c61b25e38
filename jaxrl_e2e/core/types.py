"""The types that envs, agents and the program share.

Shapes use T for time, M for members and N for slots. There is one slot per agent of each env.
"""

import abc
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core.padding import Padding
from jaxrl_e2e.core.spaces import ActionSpace, Space

Array: TypeAlias = jax.Array
PerSlot: TypeAlias = Any  # [N]. An env may give one scalar for all slots.
Floats: TypeAlias = dict[str, Array]  # A member's float settings, by name.
_Tree = TypeVar("_Tree")

Params: TypeAlias = dict[str, Any]  # A network's weights, by the name of their top-level group.

# Pytrees whose structure the env, the agent or the optimiser chooses. An alias can only name them.
Observation: TypeAlias = Any  # An array, or dicts and tuples of them, as the space has it.
EnvAction: TypeAlias = Any  # An action as the env takes it: an array, or a dict or tuple of them.
ActionMask: TypeAlias = Any  # Booleans for all choices, or a dict or tuple of those for each.
EnvState: TypeAlias = Any  # From `Env.reset`.
Memory: TypeAlias = Any  # What a recurrent network carries from step to step, or None.
Noise: TypeAlias = Any  # The random numbers from `Agent.noise`.
Record: TypeAlias = Any  # What `Agent.act` keeps of a step, for `prepare`.
Samples: TypeAlias = Any  # An agent's named tuple of arrays [T, N, ...], with a field `valid`.
AgentState: TypeAlias = Any  # From `Agent.init_state`. It changes once per rollout.
Target: TypeAlias = Any  # From `Agent.init_target`. It changes with each gradient step.
ReplayBuffer: TypeAlias = Any  # From `Agent.init_replay`: arrays [rows, N, ...], or None.
OptimizerState: TypeAlias = Any  # An optax transformation's, or one for each group of weights.

SOLE_TEAM = ""  # The name of a run's team if it has no other.
ENV_PREFIX = "env."  # Of an env parameter among a member's floats.


class Psum(Protocol):
    def __call__(self, tree: _Tree, /) -> _Tree:
        """Sum each array over the devices that share a member."""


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
        info: Arrays [N] by name, for `Env.info_keys`. NaN where a step has no value.
        player: [N] In a zero-sum game of turns, who moves next: 0 for the one who moved first, or
            1. The observation is that player's, and the reward that of the one who has just moved.
        waiting: [N] Where agents decide at different steps: the result of this slot's last action
            has yet to come. Its observation stays as it was, and its next action is ignored.
    """

    observation: Observation
    reward: PerSlot = 0.0
    terminated: PerSlot = False
    truncated: PerSlot = False
    first: PerSlot = False
    action_mask: ActionMask = None
    score: PerSlot = None
    game_over: PerSlot = None
    info: Any = None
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
        info_keys: What `TimeStep.info` must hold, for `--log_info` and the agent. Set for you.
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
    def reset(self, keys: Array) -> tuple[EnvState, TimeStep]:
        """Start the first episodes.

        Args:
            keys: [envs] Random keys.

        Returns:
            The state, and a timestep with `first` set.
        """

    @abc.abstractmethod
    def send(self, state: EnvState, action: Array, keys: Array) -> EnvState:
        """Start a step. An env whose episode has ended resets instead.

        Args:
            state: From `reset` or `recv`.
            action: [N, ...] In the action space.
            keys: [envs] Random keys.

        Returns:
            The state for `recv`.
        """

    @abc.abstractmethod
    def recv(self, state: EnvState) -> tuple[EnvState, TimeStep]:
        """Finish the step.

        Args:
            state: From `send`.

        Returns:
            The next state and its timestep.
        """

    def frames(self, states: list[EnvState]) -> list[np.ndarray] | None:
        """Optional: draw an episode for a video.

        Args:
            states: One env's state at each step, as NumPy arrays.

        Returns:
            An RGB picture of each state, or None to show the observations instead.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the envs hold outside the program."""


class Inputs(NamedTuple):
    """What a network sees.

    Attributes:
        observation: [T, N, ...] Raw. The model normalises it.
        action_mask: [T, N, action_space.size], or None if the env has no mask.
        first: [T, N] Where an episode starts. None without memory.
        memory: [1, N, ...] A pytree, from before the first of the T steps. None without memory.
        seat: [T, N] If two players share a slot, each has a memory: [1, N, 2, ...]. This says whose
            a row reads and writes. The model resolves it, so a network always sees None.
    """

    observation: Observation
    action_mask: Array | None
    first: Array | None
    memory: Memory
    seat: Array | None = None


class Prediction(NamedTuple):
    """What a network returns.

    Attributes:
        logits: [T, N, ...] The parameters of the action distribution, or action values.
        value: [T, N] The state value.
        memory: [1, N, ...] After the last step. None without memory.
    """

    logits: Array
    value: Array
    memory: Memory = None


class Plan(NamedTuple):
    """What a tree search has found.

    Attributes:
        policy: [T, N, ...] Its improved probabilities of the actions, shaped as the logits.
        value: [T, N] The value of that policy, in the network's units.
    """

    policy: Array
    value: Array


class Trajectory(NamedTuple):
    """One member's rollout. Row t is a decision and what came of it.

    Attributes:
        inputs: [T, N, ...] What the policy saw.
        action: [T, N, ...] As the head sampled it, before it was scaled for the env.
        record: [T, N, ...] Whatever `Agent.act` kept for learning, or after a search, its `Plan`.
        reward: [T, N] For the action, not scaled. 0 in rows that are not valid. In `prepare` and
            `update_state`, rewards far from zero are less the normaliser's offset.
        terminated: [T, N] The step ended its episode, with no bootstrap.
        valid: [T, N] False where `inputs` is a final observation, so that the action was ignored,
            and in the first rows of a slot that spent some steps waiting.
        final: [1, N, ...] The inputs that follow the last row.
        sign: [T, N] In a game of turns, -1 where the move passed to the opponent, and else 1.
        truncated: [T, N] The step cut its episode short. The next row has the final observation.
        info: [T, N] By name, the entries of the step's info that `Agent.info_keys` asks for. 0 in
            rows that are not valid, and NaN where a host env left one out.
    """

    inputs: Inputs
    action: Array
    record: Record
    reward: Array
    terminated: Array
    valid: Array
    final: Inputs
    sign: Array | None = None
    truncated: PerSlot = None
    info: Any = None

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

    data: Samples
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
        logs: A `ReplayReader` of the `--demonstrations`, or None. All devices have all of them.
    """

    keys: Array
    member_key: Array
    first_slot: Array
    total_slots: int
    psum: Psum
    clock: Clock
    replay: ReplayBuffer
    logs: Any = None

    def split(self, purpose: int) -> "Shard":
        """The same shard with other random keys.

        Args:
            purpose: Any number that tells this use of the keys from others.
        """
        return self._replace(keys=jax.vmap(jax.random.fold_in, (0, None))(self.keys, purpose))

    def uniform(self, *shape: int) -> Array:
        """[shape[0], N, *shape[1:]] Random numbers from 0 to 1, from each slot's key.

        Args:
            *shape: Of one slot's numbers.
        """
        return jax.vmap(lambda key: jax.random.uniform(key, shape), out_axes=1)(self.keys)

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
