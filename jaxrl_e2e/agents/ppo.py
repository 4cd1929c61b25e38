"""Proximal policy optimisation (Schulman et al. 2017)."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp

from jaxrl_e2e.agents.base import PER_SLOT, Diagnostics
from jaxrl_e2e.agents.parts import cost_limit, returns
from jaxrl_e2e.agents.parts.cost_limit import CONTROLLER, Controller, Lengths
from jaxrl_e2e.agents.policy_gradient import PolicyGradient
from jaxrl_e2e.core.info import COST
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import (
    AgentState,
    Array,
    Env,
    Inputs,
    Minibatches,
    Params,
    Shard,
    Trajectory,
)
from jaxrl_e2e.networks.actor_critic import ActorCritic
from jaxrl_e2e.networks.heads import Head
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import Architecture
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
        cost_target: [L, B] For the value of costs. None without `cost_limit`.
    """

    inputs: Inputs
    action: Array
    log_prob: Array
    advantage: Array
    target: Array
    valid: Array
    value: Array | None = None
    cost_target: Array | None = None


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
    cost_limit: float | None = setting(
        None, 'Keep the mean sum of info["cost"] per episode under this.', low=0
    )

    @property
    def info_keys(self) -> tuple[str, ...]:
        return () if self.cost_limit is None else (COST,)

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
        if self.cost_limit is not None and env.has_turns:
            raise UsageError(
                "In a game of turns one slot plays both sides, so --cost_limit would add up both "
                "players' costs. Leave it out, and take the cost from the reward."
            )
        return agent

    def build_network(self, architecture: Architecture, head: Head) -> ActorCritic:
        return ActorCritic(architecture, head, bool(self.shared_torso), self.cost_limit is not None)

    def init_state(self, model: Model, params: Params, inputs: Inputs) -> dict[str, AgentState]:
        if self.cost_limit is None:
            return {}
        return {CONTROLLER: Controller.zeros(), PER_SLOT: Lengths.zeros()}

    def update_state(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> dict[str, AgentState]:
        if self.cost_limit is None:
            return model.state
        controller, lengths = self._controller(model), model.state[PER_SLOT].after(trajectory)
        controller = controller.after(trajectory, lengths, self.cost_limit, shard)
        return model.state | {CONTROLLER: controller, PER_SLOT: lengths}

    def _controller(self, model: Model) -> Controller:
        has_state = CONTROLLER in model.state and isinstance(model.state.get(PER_SLOT), Lengths)
        if not has_state or not getattr(model.network, "has_cost_value", False):
            raise cost_limit.not_kept_by(self)
        return model.state[CONTROLLER]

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
        diagnostics = returns.explained_variance(variance)
        if self.cost_limit is not None:
            controller = self._controller(model)
            batch = self._with_costs(batch, model, params, trajectory, shard)
            diagnostics[cost_limit.MULTIPLIER] = controller.multiplier
            diagnostics[cost_limit.EXCESS] = controller.excess(self.cost_limit)
        return self.make_minibatches(batch, shard), diagnostics

    def _with_costs(
        self, batch: Batch, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> Batch:
        controller, valid = self._controller(model), trajectory.valid
        values = model.apply(params, trajectory.inputs_and_final).cost_value
        cost = controller.scale(cost_limit.cost_of(trajectory), self.gamma)
        of_cost = returns.gae(values, cost, self.discount(trajectory), valid, self.gae_lambda)
        advantage = controller.mix(batch.advantage, of_cost, valid, shard.psum)
        return batch._replace(advantage=advantage, cost_target=values[:-1] + of_cost)

    def loss(self, model: Model, params: Params, batch: Batch) -> tuple[Array, Diagnostics]:
        prediction = model.apply(params, batch.inputs)
        logits, value = prediction[:2]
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
        diagnostics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": ratio != clipped,
        }
        if batch.cost_target is not None:
            cost_loss = 0.5 * (prediction.cost_value - batch.cost_target) ** 2
            loss, diagnostics[cost_limit.VALUE_LOSS] = loss + self.value_coef * cost_loss, cost_loss
        return loss + self.bounds_penalty(model, logits), diagnostics
