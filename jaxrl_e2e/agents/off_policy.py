"""Agents that learn from a replay buffer."""

import dataclasses
import math
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents.base import Agent, Diagnostics
from jaxrl_e2e.agents.parts import cloning, hindsight, minibatches, priorities, transitions
from jaxrl_e2e.agents.parts.replay import Replay, ReplayReader, Ring
from jaxrl_e2e.agents.parts.transitions import Origin, Transitions, Window
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.goals import ACHIEVED, DESIRED, Goals
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import (
    Array,
    Clock,
    Env,
    Minibatches,
    Observation,
    Params,
    Samples,
    Shard,
    Trajectory,
)
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.system.errors import UsageError

TD_ERROR = "td_error"  # The diagnostic from which priorities come.
_LOGS, _MIXING, _HINDSIGHT = range(2**30, 2**30 + 3)  # For `Shard.split`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyAgent(Agent):
    """An agent that adds each rollout to a replay, and learns from samples of that.

    A subclass defines `build_network` and `loss`, whose batch is `Transitions` of shape [L, B]. L
    is 1 without memory.

    Attributes:
        tracks_episodes: Set it for a replay that knows each step's position in its episode.
    """

    tracks_episodes: ClassVar[bool] = False
    takes_turns = True
    usual_memory_length = 16  # Every sample has a burn-in of that length.
    # Set by `resolve`.
    stack_depth: ClassVar[int] = 1
    has_memory: ClassVar[bool] = False
    goals: ClassVar[Goals | None] = None

    gradient_steps: float = setting(1.0, "Gradient steps per env step.", above=0, static=True)
    warmup_steps: int = setting(1000, "Env steps of random actions before learning.", low=0)
    replay_size: int = setting(1_000_000, "Env steps that each member's replay holds.", low=1)
    n_step: int = setting(1, "Steps of reward before a target bootstraps.", low=1, high=1024)
    sequence_length: int | None = setting(
        None, "With memory: the steps of a sequence that have a loss. If unset: 16.", low=2
    )
    burn_in: int | None = setting(
        None,
        "With memory: the steps before those, which fill it. If unset: 8, or --memory_length.",
        low=0,
    )
    priority_exponent: float = setting(
        0.0,
        "A step is replayed in proportion to its last error to this power. 0 is uniform.",
        low=0,
        high=1,
        static=True,
    )
    importance_exponent: float | None = setting(
        None,
        "How much of the bias from priorities the loss undoes. If unset, it rises from 0.4 to 1.",
        low=0,
        high=1,
    )
    hindsight: str | None = setting(
        None,
        "Replay steps with a goal that their episode achieved: at any later step, or at its end.",
        choices=("future", "final"),
    )
    hindsight_share: float | None = setting(
        None, "The share of samples that get such a goal. If unset: 0.8.", low=0, high=1
    )
    demonstration_share: float | None = setting(
        None, "The share of samples from the --demonstrations. If unset: 0.5.", low=0, high=1
    )

    # ---- Before the program is built

    def resolve(self, env: Env) -> Self:
        sized = self if self.rollout_length or self.batch_size else self.replace(rollout_length=8)
        size = self.minibatch_size or 256
        agent = Agent.resolve(sized, env).replace(minibatch_size=size, stack_depth=env.stack_depth)
        sees_both_hands = agent.has_critic and agent.critic_obs
        if env.has_turns and env.has_hidden_information and not sees_both_hands:
            raise UsageError(
                "This game has hidden information, so the opponent's value is no estimate of the "
                f"mover's, and {type(self).__name__} bootstraps from it. Use --agent=ppo, or sac "
                f"with a critic that sees both hands as the observation's {spaces.WORLD_KEY}."
            )
        if not self.priority_exponent:
            self._refuse_given("--priority_exponent", "importance_exponent")
        program_env = cast(ProgramEnv, env)
        return agent._with_sequences(program_env)._with_goals(program_env)._with_whole_steps(env)

    def _refuse_given(self, needed: str, *names: str) -> None:
        for name in names:
            if name in self.given and getattr(self, name) is not None:
                raise UsageError(f"--{name} needs {needed}. Add that, or leave it out.")

    def _with_sequences(self, env: ProgramEnv) -> Self:
        if not self.model(env.observation_space, env.action_space, backend.PORTABLE).memory_width:
            self._refuse_given("--memory", "sequence_length", "burn_in")
            return self
        if env.has_turns or env.has_hidden_information or env.has_waits:
            raise UsageError(
                f"{type(self).__name__} replays one memory for each slot, so it has no --memory in "
                "a game of turns, or where agents wait. Use --frame_stack, or ppo, impala or pqn."
            )
        has_own_loss = not type(self).loss.__module__.startswith("jaxrl_e2e.")
        if has_own_loss and self.n_step > 1 and "n_step" in self.given:
            raise UsageError(
                f"With --memory, the next_inputs that {type(self).__name__}.loss gets are one step "
                "ahead. Use --n_step=1."
            )
        agent = self.replace(
            has_memory=True,
            sequence_length=self.sequence_length or 16,
            burn_in=(self.memory_length or 8) if self.burn_in is None else self.burn_in,
            n_step=1 if has_own_loss else self.n_step,
        )
        if agent._window.length * self.num_envs > self.replay_size:
            raise UsageError(
                f"--replay_size must hold a sequence of {agent._window.length} steps for each of "
                f"{self.num_envs} envs. Raise it, or lower --sequence_length or --burn_in."
            )
        return agent

    def _with_goals(self, env: ProgramEnv) -> Self:
        if self.hindsight is None:
            self._refuse_given("--hindsight", "hindsight_share")
            return self
        if self.normalize_reward and "normalize_reward" in self.given:
            raise UsageError(
                "The reward normaliser would not see the rewards of --hindsight. Leave out "
                "--normalize_reward, and scale them in the env."
            )
        return self.replace(goals=env.goals(), tracks_episodes=True, normalize_reward=False)

    def _with_whole_steps(self, env: Env) -> Self:
        """With a whole number of gradient steps in an update, and no more samples than fit."""
        batch_size, size = self.batch_size or 0, self.minibatch_size or 0
        steps = self.gradient_steps * batch_size
        is_whole = abs(steps - round(steps)) <= 1e-6 and round(steps) >= 1
        if not is_whole and "gradient_steps" in self.given:  # A default yields to the batch.
            raise UsageError(
                f"--gradient_steps={self.gradient_steps} makes {steps:g} gradient steps in an "
                f"update of {batch_size} env steps. Choose it or --rollout_length so that "
                "this is a whole number."
            )
        columns = max(self._samples_per_minibatch, self.num_envs * env.num_agents)
        if steps * columns * self._window.length >= 2**30:
            raise UsageError(
                f"--gradient_steps={self.gradient_steps:g} and --minibatch_size={size} make an "
                "update draw over 2**30 samples. Lower them."
            )
        if self.replay_size < batch_size:
            raise UsageError(f"--replay_size must hold an update's {batch_size} env steps.")
        return self if is_whole else self.replace(gradient_steps=math.ceil(steps) / batch_size)

    @property
    def _window(self) -> Window:
        if not self.has_memory:
            return Window()
        return Window(self.burn_in or 0, self.sequence_length or 0, self.n_step - 1)

    @property
    def _samples_per_minibatch(self) -> int:
        return math.ceil((self.minibatch_size or 0) / self._window.learned)

    # ---- Writing the replay

    def is_warming_up(self, clock: Clock) -> Array:
        return clock.steps < self.warmup_steps

    @property
    def _ring(self) -> Ring:
        assert self.batch_size
        assert self.rollout_length
        return Ring(
            rollouts=math.ceil(self.replay_size / self.batch_size),
            rollout_length=self.rollout_length,
            stack_depth=self.stack_depth,
            has_positions=self.tracks_episodes,
            has_priorities=self.priority_exponent > 0,
        )

    def init_replay(self, example: Trajectory) -> Replay:
        return self._ring.empty(example)

    def update_replay(self, replay: Replay, trajectory: Trajectory, clock: Clock) -> Replay:
        return self._ring.add(replay, trajectory, clock.update)

    @property
    def replay_feedback(self) -> str | None:
        return TD_ERROR if self.priority_exponent else None

    def revise_replay(self, replay: Replay, data: Samples, feedback: Array, clock: Clock) -> Replay:
        if replay.priority is None:
            return replay
        (length, _), slots = feedback.shape, replay.valid.shape[1]
        error = jnp.where(data.origin.is_logged, jnp.nan, feedback).reshape(length, -1, slots)
        age = data.origin.age[self._window.burn_in].reshape(-1, slots)
        rows = self._ring.reader(replay, clock.update).row(age)
        priority = priorities.revised(replay.priority, rows, error, self.priority_exponent)
        return replay._replace(priority=priority)

    # ---- Reading it

    def reader(self, shard: Shard) -> ReplayReader:
        """What reads this update's replay.

        Args:
            shard: The shard that `prepare` was given.
        """
        return self._ring.reader(shard.replay, shard.clock.update)

    def draw_ages(self, shard: Shard, samples: int) -> tuple[Array, Array | None]:
        """Choose what to replay: by default uniformly, or by priority.

        Args:
            shard: For its `keys`, and for `reader`.
            samples: How many steps each slot must give.

        Returns:
            Their ages [samples, N], and the weights of their losses or None.
        """
        if shard.replay.priority is None:
            return self._ring.draw(shard.keys, samples, shard.clock.update), None
        row, chance = priorities.draw(shard.replay.priority, shard, samples)
        rising = 0.4 + 0.6 * shard.clock.progress
        exponent = rising if self.importance_exponent is None else self.importance_exponent
        age = (self.reader(shard).newest_row - row) % self._ring.rows
        return age, priorities.importance(chance, exponent, shard)

    def read_transitions(
        self, model: Model, shard: Shard, reader: ReplayReader, age: Array
    ) -> Transitions:
        """The transitions that start at these ages, with any goals from hindsight.

        Args:
            model: The model that `prepare` was given, for its reward normaliser.
            shard: For its `keys`.
            reader: `self.reader(shard)`, or `shard.logs`.
            age: [samples, N] With memory, each stands for a sequence.
        """
        window, ages = self._window, self._window.ages(age)
        steps = reader.steps(ages, self.n_step, self.has_memory)
        if self.goals is not None:
            distance, lot = jnp.moveaxis(shard.split(_HINDSIGHT).uniform(len(age), 2), 2, 0)
            steps = hindsight.relabelled(
                steps,
                reader=reader,
                age=age,
                window=window,
                goals=self.goals,
                distance=distance * (self.hindsight == "future"),
                is_chosen=lot < (0.8 if self.hindsight_share is None else self.hindsight_share),
            )
        steps = transitions.with_empty_memory(model, steps)
        reward, discount = transitions.discounted(model, steps, self.gamma)
        return Transitions(
            inputs=steps.inputs,
            action=steps.action,
            reward=reward,
            discount=discount,
            next_inputs=steps.next_inputs,
            valid=steps.is_taken[..., 0] & window.is_learned(len(age)),
            origin=Origin(
                age=ages,
                is_logged=jnp.full(ages.shape, reader is shard.logs),
                steps=steps.is_taken.sum(-1),
                importance=None,
                position=reader.position(ages) if self.tracks_episodes else None,
                steps_left=reader.steps_left(ages) if self.tracks_episodes else None,
            ),
        )

    def sample_transitions(self, model: Model, shard: Shard) -> Transitions:
        """Draw from the replay and any demonstrations, enough for all of an update's steps.

        Args:
            model: The model that `prepare` was given, for its reward normaliser.
            shard: The shard that `prepare` was given, for its `replay`, `keys` and `clock`.

        Returns:
            Arrays [samples, N, ...], for `make_minibatches`.
        """
        assert self.batch_size
        samples = round(self.gradient_steps * self.batch_size)
        samples *= minibatches.samples_per_slot(shard, self._samples_per_minibatch)
        age, importance = self.draw_ages(shard, samples)
        drawn = self.read_transitions(model, shard, self.reader(shard), age)
        if shard.logs is not None:
            share = 0.5 if self.demonstration_share is None else self.demonstration_share
            is_logged = shard.split(_MIXING).uniform(samples).repeat(self._window.length, 0) < share
            drawn = _mixed(is_logged, self._sample_logs(model, shard, samples), drawn)
        if importance is not None:
            origin = cast(Origin, drawn.origin)
            importance = jnp.where(origin.is_logged, 1.0, importance.repeat(self._window.length, 0))
            drawn = drawn._replace(origin=origin._replace(importance=importance))
        return drawn._replace(valid=drawn.valid & ~self.is_warming_up(shard.clock))

    def _sample_logs(self, model: Model, shard: Shard, samples: int) -> Transitions:
        shard = shard.split(_LOGS)
        return self.read_transitions(model, shard, shard.logs, cloning.logged_ages(shard, samples))

    # ---- Learning

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        return self.make_minibatches(self.sample_transitions(model, shard), shard), {}

    def pretraining_minibatches(self, model: Model, shard: Shard, steps: int) -> Minibatches:
        samples = steps * minibatches.samples_per_slot(shard, self._samples_per_minibatch)
        return self.make_minibatches(self._sample_logs(model, shard, samples), shard)

    def make_minibatches(self, data: Samples, shard: Shard) -> Minibatches:
        data = minibatches.checked(self, data)
        if self.priority_exponent and getattr(data, "origin", None) is None:
            raise UsageError(
                f"For --priority_exponent, the data from {type(self).__name__}.prepare must keep "
                "the field `origin` of its transitions."
            )
        size, length = self._samples_per_minibatch, self._window.length
        return minibatches.equal_shares(data, shard, size, length)

    def loss_weight(self, batch: Samples) -> Array | float:
        origin = getattr(batch, "origin", None)
        importance = origin.importance if isinstance(origin, Origin) else None
        return 1.0 if importance is None else importance

    def observations_to_normalize(self, observation: Observation) -> list[Observation]:
        if self.goals is None:
            return [observation]
        return [observation, observation | {DESIRED: observation[ACHIEVED]}]

    def _errors(self, td_error: Array) -> Diagnostics:
        """The diagnostic that priorities need, if the run has them."""
        return {TD_ERROR: abs(td_error)} if self.priority_exponent else {}


def _mixed(is_logged: Array, logged: Transitions, replayed: Transitions) -> Transitions:
    def pick(x: Array, y: Array) -> Any:
        is_memory = len(x) != len(is_logged)
        return (
            y
            if is_memory
            else jnp.where(is_logged.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, y)
        )

    return jax.tree.map(pick, logged, replayed)
