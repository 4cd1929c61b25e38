"""PQN: Q(lambda) on parallel envs, with no replay or target network (Gallici et al. 2025)."""

import dataclasses
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax.numpy as jnp

from jaxrl_e2e.agents.base import Diagnostics
from jaxrl_e2e.agents.epsilon_greedy import EpsilonGreedy
from jaxrl_e2e.agents.on_policy import OnPolicyAgent
from jaxrl_e2e.agents.parts import returns
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Inputs, Minibatches, Params, Prediction, Shard, Trajectory
from jaxrl_e2e.networks.heads import DiscreteHead, Head, linear
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import Architecture, Torso


class QNetwork(nn.Module):
    """Its logits are action values, and its value is that of the best legal action."""

    architecture: Architecture
    head: DiscreteHead

    @nn.compact
    def __call__(self, inputs: Inputs) -> Prediction:
        features, memory = Torso(self.architecture, name="torso")(inputs)
        terms = self.head.as_terms(linear(self.head.platform, features, self.head.size, 0.1, "q"))
        q = self.head.arrange(terms, inputs.action_mask)
        return Prediction(q, self.head.best_value(q), memory)


class Batch(NamedTuple):
    """[L, B, ...]. L is 1 without memory, else the rollout's length."""

    inputs: Inputs
    action: Array
    target: Array
    valid: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQN(EpsilonGreedy, OnPolicyAgent):
    """PQN, for discrete actions. Layer normalisation is what keeps it stable.

    Args:
        **settings: Any flag of `jaxrl-e2e train --agent=pqn --help` that is the agent's, such as
            `learning_rate`, `num_envs`, `q_lambda` or `epsilon_end`. A list for a float is a sweep.
            Those that are left out come from the preset.
    """

    name = "pqn"
    lambda_setting = "q_lambda"

    layer_norm: bool = True
    activation: str | None = "relu"
    optimizer: Any = "radam"
    optimizer_epsilon: float = 1e-8
    max_grad_norm: float = 10.0
    q_lambda: float = setting(
        0.65, "Lambda of the returns: 0 for one step, 1 for all.", low=0, high=1
    )

    def build_network(self, architecture: Architecture, head: Head) -> QNetwork:
        assert isinstance(head, DiscreteHead)
        return QNetwork(architecture, head)

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        values = jnp.concatenate([trajectory.record, model(params, trajectory.final).value])
        reward, valid = model.scale_reward(trajectory.reward), trajectory.valid
        error = returns.gae(values, reward, self.discount(trajectory), valid, self.q_lambda)
        batch = Batch(trajectory.inputs, trajectory.action, values[:-1] + error, valid)
        return self.make_minibatches(batch, shard), {"epsilon": self.epsilon(shard.clock)}

    def loss(self, model: Model, params: Params, batch: Batch) -> tuple[Array, Diagnostics]:
        head = cast(DiscreteHead, model.head)
        q = head.flatten(model(params, batch.inputs).logits)
        q_action = (q * head.one_hot(batch.action)).sum(-1)
        return 0.5 * (q_action - batch.target) ** 2, {"q_value": q_action}
