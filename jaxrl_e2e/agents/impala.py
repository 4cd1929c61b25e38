"""IMPALA: an actor-critic that corrects for stale data with V-trace (Espeholt et al. 2018)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.base import Diagnostics
from jaxrl_e2e.agents.parts import returns
from jaxrl_e2e.agents.policy_gradient import PolicyGradient
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Inputs, Minibatches, Params, Shard, Trajectory
from jaxrl_e2e.networks.model import Model


class Batch(NamedTuple):
    """[T, B, ...]. The inputs have one more row, so that all T steps are learned from."""

    inputs: Inputs
    action: Array
    log_prob: Array  # Under the policy that acted.
    reward: Array
    discount: Array
    valid: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class IMPALA(PolicyGradient):
    """IMPALA. By default it acts with weights that are one update old.

    Args:
        **settings: Any flag of `jaxrl-e2e train --agent=impala --help` that is the agent's, such as
            `learning_rate`, `num_envs`, `rho_clip` or `policy_lag`. A list for a float is a sweep.
            Those that are left out come from the preset.
    """

    name = "impala"

    policy_lag: int = 1
    num_epochs: int = 1
    gae_lambda: float = 1.0
    rho_clip: float = setting(1.0, "V-trace's largest importance weight on a TD error.", above=0)
    c_clip: float = setting(1.0, "V-trace's largest importance weight in a trace.", above=0)

    @property
    def needs_sequences(self) -> bool:
        return True

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        log_prob, values = self.behaviour_policy(model, params, trajectory)
        reward, discount = model.scale_reward(trajectory.reward), self.discount(trajectory)
        inputs, valid = trajectory.inputs_and_final, trajectory.valid
        batch = Batch(inputs, trajectory.action, log_prob, reward, discount, valid)
        error = returns.gae(values, reward, discount, valid, self.gae_lambda)  # For the logs.
        pair = jnp.stack([error, values[:-1] + error])
        _, variance = returns.mean_and_variance(pair, valid, shard.psum)
        return self.make_minibatches(batch, shard), returns.explained_variance(variance)

    def loss(self, model: Model, params: Params, batch: Batch) -> tuple[Array, Diagnostics]:
        logits, values = model(params, batch.inputs)[:2]
        log_prob = model.head.log_prob(logits[:-1], batch.action)
        log_ratio = jnp.where(batch.valid, log_prob - batch.log_prob, 0.0)
        ratio = jnp.exp(jax.lax.stop_gradient(log_ratio))
        target, advantage = returns.vtrace(
            jax.lax.stop_gradient(values),
            batch.reward,
            batch.discount,
            batch.valid,
            ratio,
            self.gae_lambda,
            self.rho_clip,
            self.c_clip,
        )
        policy_loss = -log_prob * advantage
        value_loss = 0.5 * (values[:-1] - target) ** 2
        entropy = model.head.entropy(logits[:-1])
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return loss + self.bounds_penalty(model, logits[:-1]), {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": ratio > self.rho_clip,
        }
