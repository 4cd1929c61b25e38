"""What PPO and IMPALA share: an actor-critic network, and acting by sampling from it."""

import dataclasses
from typing import Self

import jax.numpy as jnp

from jaxrl_e2e.agents.epochs import EpochAgent
from jaxrl_e2e.networks.actor_critic import ActorCritic
from jaxrl_e2e.networks.heads import Head
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import Architecture
from jaxrl_e2e.settings import setting
from jaxrl_e2e.types import Array, Env, Inputs, Prediction, Trajectory, Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradient(EpochAgent):
    entropy_coef: float = setting(0.01, "Weight of the entropy bonus.", low=0)
    value_coef: float = setting(0.5, "Weight of half the squared value error.", low=0)
    gae_lambda: float = setting(0.95, "How far the return looks ahead.", low=0, high=1)
    shared_torso: bool | None = setting(
        None, "One torso for actor and critic. Default: for convolutions.", group="Network"
    )

    def resolve(self, env: Env) -> Self:
        agent = super().resolve(env)
        if self.shared_torso is not None:
            return agent
        return agent.replace(shared_torso=agent.network in ("cnn", "nature", "resnet"))

    def build_network(self, architecture: Architecture, head: Head) -> ActorCritic:
        return ActorCritic(architecture, head, bool(self.shared_torso))

    def act(
        self, model: Model, params: Tree, inputs: Inputs, noise: Tree
    ) -> tuple[Array, Prediction, Array | None]:
        prediction = model(params, inputs)
        action = model.head.sample(prediction.logits, noise)
        return action, prediction._replace(memory=None), prediction.memory

    def behaviour(self, model: Model, params: Tree, trajectory: Trajectory) -> tuple[Array, Array]:
        """The log-probabilities [T, N] and the values [T + 1, N] with which a rollout was made."""
        log_prob = model.head.distribution(trajectory.record.logits).log_prob(trajectory.action)
        values = jnp.concatenate([trajectory.record.value, model(params, trajectory.final).value])
        return log_prob, values
