"""Proximal policy optimisation (Schulman et al. 2017)."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp

from jaxrl_e2e.agents.base import Diagnostics
from jaxrl_e2e.agents.parts import returns
from jaxrl_e2e.agents.policy_gradient import PolicyGradient
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Env, Inputs, Minibatches, Params, Shard, Trajectory
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.system.errors import UsageError


class Batch(NamedTuple):
    """A slice of a minibatch. L is 1 without memory, else the rollout's length.

    Attributes:
        inputs: [L, B, ...] What the policy saw.
        action: [L, B, ...] What it did.
        log_prob: [L, B] Of the action, under the policy that acted.
        advantage: [L, B]
        target: [L, B] For the value.
        valid: [L, B] False for resets and padding.
        value: [L, B] The critic's value before the update. None without `value_clip`.
    """

    inputs: Inputs
    action: Array
    log_prob: Array
    advantage: Array
    target: Array
    valid: Array
    value: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(PolicyGradient):
    """PPO with the clipped objective and generalised advantage estimation.

    Args:
        **settings: Any flag of `jaxrl-e2e train --agent=ppo --help` that is the agent's, such as
            `learning_rate`, `num_envs`, `num_epochs`, `clip_epsilon` or `hidden_sizes`. A list for
            a float is a sweep. Those that are left out come from the preset.
    """

    name = "ppo"

    clip_epsilon: float = setting(0.2, "How far the probability ratio may move from 1.", above=0)
    normalize_advantage: bool = setting(True, "Standardise advantages over each rollout.")
    value_clip: float | None = setting(
        None, "How far a value may move in one update. If unset, or 0: any distance.", low=0
    )
    target_kl: float | None = setting(
        None,
        "An update ends at the first minibatch whose KL divergence exceeds this. With "
        "--lr_schedule=adaptive, the learning rate is steered toward it instead.",
        above=0,
    )

    @property
    def kl_target(self) -> float | None:
        return self.target_kl

    def resolve(self, env: Env) -> Self:
        agent = super().resolve(env)
        is_one_step = agent.num_epochs == agent.num_minibatches == 1 and not self.policy_lag
        if self.kl_target is not None and is_one_step:
            raise UsageError(
                "--target_kl has no effect on an update of one gradient step, whose KL divergence "
                "is 0. Raise --num_epochs or --num_minibatches."
            )
        return agent

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        log_prob, values = self.behaviour_policy(model, params, trajectory)
        reward, valid = model.scale_reward(trajectory.reward), trajectory.valid
        advantage = returns.gae(values, reward, self.discount(trajectory), valid, self.gae_lambda)
        target = values[:-1] + advantage
        mean, variance = returns.mean_and_variance(
            jnp.stack([advantage, target]), valid, shard.psum
        )
        if self.normalize_advantage:
            advantage = (advantage - mean[0]) / (jnp.sqrt(variance[0]) + 1e-8)
        batch = Batch(
            inputs=trajectory.inputs,
            action=trajectory.action,
            log_prob=log_prob,
            advantage=advantage,
            target=target,
            valid=valid,
            value=None if self.value_clip is None else values[:-1],
        )
        return self.make_minibatches(batch, shard), returns.explained_variance(variance)

    def loss(self, model: Model, params: Params, batch: Batch) -> tuple[Array, Diagnostics]:
        logits, value = model(params, batch.inputs)[:2]
        log_ratio = model.head.log_prob(logits, batch.action) - batch.log_prob
        ratio = jnp.exp(jnp.where(batch.valid, log_ratio, 0.0))
        clipped = jnp.clip(ratio, 1 - self.clip_epsilon, 1 + self.clip_epsilon)
        policy_loss = -jnp.minimum(ratio * batch.advantage, clipped * batch.advantage)  # Eq. 7.
        value_loss = 0.5 * (value - batch.target) ** 2
        if (limit := self.value_clip) is not None:
            assert batch.value is not None
            near = jnp.clip(value, batch.value - limit, batch.value + limit)
            near = jnp.where(limit > 0, near, value)
            value_loss = jnp.maximum(value_loss, 0.5 * (near - batch.target) ** 2)
        entropy = model.head.entropy(logits)
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy  # Eq. 9.
        return loss + self.bounds_penalty(model, logits), {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": ratio != clipped,
        }
