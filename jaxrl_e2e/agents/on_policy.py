"""Agents that learn from the latest rollout, in epochs of minibatches."""

import dataclasses
import math
from typing import ClassVar, Self

import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.agents.parts import minibatches
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Env, Minibatches, Samples, Shard, Trajectory
from jaxrl_e2e.system.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyAgent(Agent):
    """An agent that learns from each rollout for some epochs, and then drops it.

    A subclass defines `build_network`, `prepare` and `loss`.
    """

    has_memory: ClassVar[bool] = False  # Set by `resolve`.
    takes_turns = True
    lambda_setting: ClassVar[str] = "gae_lambda"  # The field that has the lambda of its returns.

    num_epochs: int = setting(4, "Passes over each rollout.", low=1, high=10_000, group="Update")
    num_minibatches: int | None = setting(
        None,
        "Gradient steps per epoch, in place of --minibatch_size. If unset: 4.",
        low=1,
        group="Update",
    )

    @property
    def needs_sequences(self) -> bool:
        """Whether a minibatch holds whole rollouts of some slots, rather than single steps."""
        return self.has_memory

    def resolve(self, env: Env) -> Self:
        agent = super().resolve(env)
        model = agent.model(env.observation_space, env.action_space, backend.PORTABLE)
        agent = agent.replace(has_memory=model.memory_width > 0)
        if env.has_turns or (env.has_hidden_information and env.num_agents == 1):
            agent._check_turns(env)
        assert agent.batch_size is not None
        samples, size = agent.batch_size * env.num_agents, self.minibatch_size
        most = self.num_envs * env.num_agents if agent.needs_sequences else samples
        count = self.num_minibatches or (math.ceil(samples / size) if size else 4)
        if not size and "num_minibatches" not in self.given:  # Lower a default that is too high.
            count = min(count, most)
        if size and size > samples:
            raise UsageError(
                f"--minibatch_size={size} exceeds the {samples} samples of an update. "
                "Lower it, or raise --num_envs or --rollout_length."
            )
        if size and size != math.ceil(samples / count) and count != math.ceil(samples / size):
            raise UsageError(
                f"--num_minibatches={count} and --minibatch_size={size} do not make the "
                f"{samples} samples of an update. Give only one of them."
            )
        if count > most:
            unit = "whole rollouts of one env" if agent.needs_sequences else "samples"
            raise UsageError(
                f"An update has {most} {unit}, too few for {count} minibatches. "
                f"Use --num_minibatches={most} or fewer, or raise --num_envs."
            )
        return agent.replace(
            num_minibatches=count, minibatch_size=size or math.ceil(samples / count)
        )

    def _check_turns(self, env: Env) -> None:
        if self.has_memory and not env.has_turns:
            raise UsageError(
                "In this cooperative game one slot plays both sides, so a memory would pass what "
                "one player has seen to its partner. Leave out --memory."
            )
        name = self.lambda_setting
        sees_both = self.has_critic and self.critic_obs
        if env.has_hidden_information and not sees_both and getattr(self, name, 1) != 1:
            raise UsageError(
                "This game has hidden information, so the opponent's value is no estimate of the "
                f"mover's. Use full returns, with --{name}=1, or a critic that sees both hands as "
                f"the observation's {spaces.WORLD_KEY}."
            )

    def discount(self, trajectory: Trajectory) -> Array:
        """[T, N] `gamma`; 0 where the episode terminated, and negative where the turn passed.

        Args:
            trajectory: A rollout.
        """
        discount = jnp.where(trajectory.terminated, 0.0, self.gamma)
        return discount if trajectory.sign is None else discount * trajectory.sign

    def make_minibatches(self, data: Samples, shard: Shard) -> Minibatches:
        assert self.num_minibatches is not None
        return minibatches.epochs(
            minibatches.checked(self, data),
            shard,
            num_epochs=self.num_epochs,
            num_minibatches=self.num_minibatches,
            keep_sequences=self.needs_sequences,
        )
