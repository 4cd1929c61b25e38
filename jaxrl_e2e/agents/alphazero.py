"""AlphaZero, with Gumbel search: the network learns what its own tree search has found."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.base import MOST_SIMULATIONS, Diagnostics
from jaxrl_e2e.agents.on_policy import OnPolicyAgent
from jaxrl_e2e.agents.parts import returns
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Inputs, Minibatches, Params, Shard, Trajectory
from jaxrl_e2e.networks.actor_critic import ActorCritic
from jaxrl_e2e.networks.heads import Head
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import Architecture


class Batch(NamedTuple):
    """A slice of a minibatch. L is 1 without memory, else the rollout's length.

    Attributes:
        inputs: [L, B, ...] What the policy saw.
        policy: [L, B, ...] The search's probabilities, shaped as the logits.
        target: [L, B] For the value.
        valid: [L, B] False for resets and padding.
    """

    inputs: Inputs
    policy: Array
    target: Array
    valid: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlphaZero(OnPolicyAgent):
    """AlphaZero, for an on-device env with discrete actions: alone, or by self-play.

    Args:
        **settings: Any flag of `jaxrl-e2e train --agent=alphazero --help` that is the agent's, such
            as `simulations`, `learning_rate` or `hidden_sizes`. A list for a float is a sweep.
            Those that are left out come from the preset.
    """

    name = "alphazero"

    simulations: int = setting(
        16, "Of the tree search, for each move in training.", low=2, high=MOST_SIMULATIONS
    )
    prior_temperature: float = setting(
        2.0, "Divides the logits that guide the search, so that it keeps exploring.", above=0
    )
    value_coef: float = setting(1.0, "Weight of half the squared value error.", low=0)
    gae_lambda: float = setting(
        0.8, "Lambda of the returns: 0 for the search's next value, 1 for all.", low=0, high=1
    )

    @property
    def search_simulations(self) -> int:
        return self.simulations

    def prior_logits(self, logits: Array) -> Array:
        return logits / self.prior_temperature

    def build_network(self, architecture: Architecture, head: Head) -> ActorCritic:
        return ActorCritic(architecture, head, shared=not architecture.critic_obs)

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        plan, valid = trajectory.record, trajectory.valid
        values = jnp.concatenate([plan.value, model(params, trajectory.final).value])
        reward = model.scale_reward(trajectory.reward)
        error = returns.gae(values, reward, self.discount(trajectory), valid, self.gae_lambda)
        batch = Batch(trajectory.inputs, plan.policy, plan.value + error, valid)
        return self.make_minibatches(batch, shard), {}

    def loss(self, model: Model, params: Params, batch: Batch) -> tuple[Array, Diagnostics]:
        logits, value = model(params, batch.inputs)[:2]
        terms = -batch.policy * jax.nn.log_softmax(logits)
        policy_loss = terms.reshape(*value.shape, -1).sum(-1)
        value_loss = 0.5 * (value - batch.target) ** 2
        return policy_loss + self.value_coef * value_loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": model.head.entropy(logits),
        }
