"""What PQN and DQN share: acting on action values, with a falling chance of a random action."""

import dataclasses
from typing import Self, cast

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.core import schedules, settings, spaces
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Clock, Env, Inputs, Memory, Noise, Params
from jaxrl_e2e.networks.heads import ILLEGAL, DiscreteHead, Head
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.system.errors import UsageError

_PRIOR_SPREAD = 1.0  # In a tree search, between the logits of the best action and the worst.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(Agent):
    """Its network's logits are action values. Its record of a step is the largest legal one.

    An action of several choices has the sum of a term for each as its value (Seyde et al. 2023).
    """

    has_critic = False

    epsilon_start: float = setting(
        1.0, "The probability of a random action at the start.", low=0, high=1
    )
    epsilon_end: float = setting(
        0.05, "The probability of a random action at the end.", low=0, high=1
    )
    epsilon_fraction: float = setting(
        0.1, "The fraction of the schedule over which it falls.", above=0, high=1
    )

    def resolve(self, env: Env) -> Self:
        if not isinstance(env.action_space, spaces.Discrete):
            fitting = "sac or ppo" if isinstance(env.action_space, spaces.Box) else "ppo or impala"
            raise UsageError(
                f"{self.name.upper()} needs a Discrete or MultiDiscrete action, but the env takes "
                f"{env.action_space}. Use --agent={fitting}."
            )
        agent = super().resolve(env)
        if not self.starts_trained or self.is_resumed or "epsilon_start" in self.given:
            return agent
        # Trained weights need no exploration from scratch.
        ends = schedules.to_arrays({"end": settings.swept(self.epsilon_end)})["end"]
        return agent.replace(epsilon_start=float(str(ends.min())))

    def epsilon(self, clock: Clock) -> Array:
        """The probability of a random action, falling from `epsilon_start` to `epsilon_end`.

        Args:
            clock: How far training has come.
        """
        done = jnp.minimum(clock.progress / self.epsilon_fraction, 1.0)
        return self.epsilon_start + done * (self.epsilon_end - self.epsilon_start)

    def prior_logits(self, logits: Array) -> Array:
        """Action values have any units, so they are scaled to a fixed spread."""
        loss = jnp.where(logits > ILLEGAL, logits.max(-1, keepdims=True) - logits, 0.0)
        return -_PRIOR_SPREAD * loss / jnp.maximum(loss.max(-1, keepdims=True), 1e-30)

    def noise(self, head: Head, key: Array, length: int, clock: Clock) -> Noise:
        action_key, explore_key = jax.random.split(key)
        choices = head.example_action((length,)).shape  # Each explores by itself.
        explores = jax.random.bernoulli(explore_key, self.epsilon(clock), choices)
        return head.noise(action_key, length), explores

    def act(
        self, model: Model, params: Params, inputs: Inputs, noise: Noise
    ) -> tuple[Array, Array, Memory]:
        (q, value, memory), (noise, explores) = model(params, inputs)[:3], noise
        greedy = q.argmax(-1).astype(jnp.int32)
        return (
            jnp.where(explores, cast(DiscreteHead, model.head).uniform(q, noise), greedy),
            value,
            memory,
        )
