"""Agents that learn from a replay buffer."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents.base import Agent, Diagnostics
from jaxrl_e2e.agents.parts import minibatches
from jaxrl_e2e.agents.parts.replay import Replay, Ring
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Clock, Env, Inputs, Minibatches, Shard, Trajectory
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.system.errors import UsageError

Params: TypeAlias = dict[str, Any]  # A network's weights, by the name of their group.


class Transitions(NamedTuple):
    """Samples from the replay: [samples, N, ...].

    Attributes:
        inputs: What the policy saw.
        action: What the policy did.
        reward: The discounted sum of up to `n_step` rewards, scaled if rewards are normalised. In a
            game of turns, the opponent's rewards count as negative.
        discount: `gamma` to the power of the steps taken, or 0 where the episode terminated. In a
            game of turns, it is negative where `next_inputs` are the opponent's.
        next_inputs: What followed the steps taken. At a time limit, the final observation.
        valid: False for resets, and during the warm-up.
    """

    inputs: Inputs
    action: Array
    reward: Array
    discount: Array
    next_inputs: Inputs
    valid: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyAgent(Agent):
    """An agent that adds each rollout to a replay, and learns from samples of that.

    A subclass defines `build_network` and `loss`, whose batch is `Transitions` of shape [1, B].
    """

    stack_depth: ClassVar[int] = 1  # Set by `resolve`.
    takes_turns = True

    gradient_steps: float = setting(1.0, "Gradient steps per env step.", above=0, static=True)
    warmup_steps: int = setting(1000, "Env steps of random actions before learning.", low=0)
    replay_size: int = setting(1_000_000, "Env steps that each member's replay holds.", low=1)
    n_step: int = setting(1, "Steps of reward before a target bootstraps.", low=1, high=1024)

    def resolve(self, env: Env) -> Self:
        sized = self if self.rollout_length or self.batch_size else self.replace(rollout_length=8)
        size = self.minibatch_size or 256
        agent = Agent.resolve(sized, env).replace(minibatch_size=size, stack_depth=env.stack_depth)
        if agent.model(env.observation_space, env.action_space, backend.PORTABLE).memory_width:
            raise UsageError(
                f"{type(self).__name__} replays single steps, so it has no --memory. "
                "Use --frame_stack, or ppo, impala or pqn."
            )
        sees_both_hands = agent.has_critic and agent.critic_obs
        if env.has_turns and env.has_hidden_information and not sees_both_hands:
            raise UsageError(
                "This game has hidden information, so the opponent's value is no estimate of the "
                f"mover's, and {type(self).__name__} bootstraps from it. Use --agent=ppo, or sac "
                f"with a critic that sees both hands as the observation's {spaces.WORLD_KEY}."
            )
        batch_size = agent.batch_size
        assert batch_size is not None
        steps = self.gradient_steps * batch_size
        is_whole = abs(steps - round(steps)) <= 1e-6 and round(steps) >= 1
        if not is_whole and "gradient_steps" not in self.given:  # A default yields to the batch.
            agent = agent.replace(gradient_steps=math.ceil(steps) / batch_size)
        elif not is_whole:
            raise UsageError(
                f"--gradient_steps={self.gradient_steps} makes {steps:g} gradient steps in an "
                f"update of {batch_size} env steps. Choose it or --rollout_length so that "
                "this is a whole number."
            )
        if steps * max(size, self.num_envs * env.num_agents) >= 2**30:
            raise UsageError(
                f"--gradient_steps={self.gradient_steps:g} and --minibatch_size={size} make an "
                "update draw over 2**30 samples. Lower them."
            )
        if self.replay_size < batch_size:
            raise UsageError(f"--replay_size must hold an update's {batch_size} env steps.")
        return agent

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
        )

    def init_replay(self, example: Trajectory) -> Replay:
        return self._ring.empty(example)

    def update_replay(self, replay: Replay, trajectory: Trajectory, clock: Clock) -> Replay:
        return self._ring.add(replay, trajectory, clock.update)

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        return self.make_minibatches(self.sample_transitions(model, shard), shard), {}

    def sample_transitions(self, model: Model, shard: Shard) -> Transitions:
        """Draw uniform samples from the replay, enough for all of an update's gradient steps.

        Args:
            model: The model that `prepare` was given, for its reward normaliser.
            shard: The shard that `prepare` was given, for its `replay`, `keys` and `clock`.

        Returns:
            Arrays [samples, N, ...], for `make_minibatches`.
        """
        assert self.batch_size
        assert self.minibatch_size
        samples = round(self.gradient_steps * self.batch_size)
        samples *= minibatches.samples_per_slot(shard, self.minibatch_size)
        age = self._ring.draw(shard.keys, samples, shard.clock.update)
        steps = self._ring.read(shard.replay, age, self.n_step, shard.clock.update)

        reward = steps.reward  # Stored raw, since the normaliser moves.
        if model.reward_scaler is not None:
            reward = model.reward_scaler.center(reward, steps.terminated, self.gamma)
        discount = jnp.where(steps.terminated, 0.0, self.gamma)
        if steps.sign is not None:
            discount *= steps.sign
        after_step = jnp.cumprod(jnp.where(steps.is_taken, discount, 1.0), -1)
        before_step = jnp.concatenate([jnp.ones_like(discount[..., :1]), after_step[..., :-1]], -1)
        return Transitions(
            inputs=steps.inputs,
            action=steps.action,
            reward=jnp.where(steps.is_taken, before_step * model.scale_reward(reward), 0.0).sum(-1),
            discount=after_step[..., -1],
            next_inputs=steps.next_inputs,
            valid=steps.is_taken[..., 0] & ~self.is_warming_up(shard.clock),
        )

    def make_minibatches(self, data: NamedTuple, shard: Shard) -> Minibatches:
        assert self.minibatch_size is not None
        return minibatches.equal_shares(minibatches.checked(self, data), shard, self.minibatch_size)
