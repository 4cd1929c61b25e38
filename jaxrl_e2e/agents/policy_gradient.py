"""What PPO and IMPALA share: an actor-critic network, and acting by sampling from it."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents.on_policy import OnPolicyAgent
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import (
    Array,
    Env,
    Inputs,
    Memory,
    Noise,
    Params,
    Record,
    Shard,
    Trajectory,
)
from jaxrl_e2e.networks.actor_critic import ActorCritic
from jaxrl_e2e.networks.heads import Head, head_for
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import SMALLEST_IMAGE, Architecture
from jaxrl_e2e.system.errors import UsageError

_LAST_TARGET = 1 / 7  # Of the entropy target at the end, as a share of the first.
_STIFFNESS, _LARGEST_WEIGHT = 4, 0.5  # Of the entropy bonus, as it follows its target.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradient(OnPolicyAgent):
    """An actor-critic. Its record of a step is the logits and the value."""

    actor_groups: ClassVar[tuple[str, ...]] = ()  # Of the weights. Set by `resolve`.

    entropy_coef: float = setting(0.01, "Weight of the entropy bonus.", low=0)
    entropy_target: float | None = setting(
        None,
        "How random the policy should be at the start, where 1 is random play. It falls to a "
        "seventh of that. The bonus has its weight at the target, more below it, and less above.",
        above=0,
    )
    bounds_coef: float | None = setting(
        None,
        "Continuous actions: weight of a penalty on means beyond the bounds, where all samples are "
        "clipped to the same action and so explore nothing.",
        low=0,
    )
    critic_warmup: int = setting(0, "Gradient steps in which only the critic learns.", low=0)
    value_coef: float = setting(0.5, "Weight of half the squared value error.", low=0)
    gae_lambda: float = setting(
        0.95, "Lambda of the returns: 0 for one step, 1 for all.", low=0, high=1
    )
    initial_std: float | None = setting(
        None,
        "Continuous actions: their first spread, where 1 is half the range. If unset: 1. It also "
        "applies to weights from --init_from that have not learned a spread.",
        above=0,
    )
    shared_torso: bool | None = setting(
        None,
        "One torso for actor and critic. Default: on with a built-in convolutional network.",
        group="Network",
    )

    def resolve(self, env: Env) -> Self:
        agent = super().resolve(env)
        if agent.critic_obs:
            if self.shared_torso and "shared_torso" in self.given:
                raise UsageError(
                    f"Only the critic sees {', '.join(agent.critic_obs)}, so it cannot share the "
                    "actor's torso. Leave out --shared_torso, or show both all with --critic_obs=."
                )
            agent = agent.replace(shared_torso=False)
        elif self.shared_torso is None:
            agent = agent.replace(shared_torso=agent.network in tuple(SMALLEST_IMAGE))
        torso = "torso" if agent.shared_torso else "actor"
        return agent.replace(actor_groups=(torso, *head_for(env.action_space).groups))

    def build_network(self, architecture: Architecture, head: Head) -> ActorCritic:
        return ActorCritic(architecture, head, bool(self.shared_torso))

    def init_params(self, model: Model, inputs: Inputs) -> Params:
        params = super().init_params(model, inputs)
        if self.initial_std is None or "log_std" not in params:
            return params
        return params | {"log_std": params["log_std"] + jnp.log(self.initial_std)}

    def adopt(self, params: Params) -> Params:
        if self.initial_std is None or "log_std" not in params:
            return params
        log_std = params["log_std"]  # Cloning by the squared error leaves it at exactly 0.
        return params | {"log_std": jnp.where(log_std == 0, jnp.log(self.initial_std), log_std)}

    def trainable(self, step: Array) -> Mapping[str, Array | bool]:
        groups = self.actor_groups if self.critic_warmup else ()
        return dict.fromkeys(groups, step >= self.critic_warmup)

    def adapt(self, model: Model, trajectory: Trajectory, shard: Shard) -> dict[str, Array]:
        """The entropy bonus gets a weight that holds the policy near `entropy_target`.

        The weight is a function of the last rollout alone, so it has no state that could wind up.
        """
        if self.entropy_target is None:
            return {}
        both = jnp.stack(model.head.randomness(trajectory.record[0]))
        policy, uniform = shard.psum(jnp.where(trajectory.valid, both, 0.0).sum((1, 2)))
        target = self.entropy_target * (1 - (1 - _LAST_TARGET) * shard.clock.progress)
        shortfall = jnp.minimum(target * uniform / jnp.maximum(policy, 1e-30), 100.0)
        largest = jnp.maximum(_LARGEST_WEIGHT, self.entropy_coef)
        return {"entropy_coef": jnp.minimum(self.entropy_coef * shortfall**_STIFFNESS, largest)}

    def act(
        self, model: Model, params: Params, inputs: Inputs, noise: Noise
    ) -> tuple[Array, Record, Memory]:
        skips_value = self._defers_values(model)
        out = model.apply(params, inputs, False) if skips_value else model(params, inputs)
        record = out.logits, None if skips_value else out.value
        return model.head.sample(out.logits, noise), record, out.memory

    def bounds_penalty(self, model: Model, logits: Array) -> Array | float:
        """The term of the loss that `bounds_coef` weights.

        Args:
            model: The member's network.
            logits: [L, B, ...] The policy's.
        """
        return 0.0 if self.bounds_coef is None else self.bounds_coef * model.head.overshoot(logits)

    def behaviour_policy(
        self, model: Model, params: Params, trajectory: Trajectory
    ) -> tuple[Array, Array]:
        """What the policy that collected a rollout predicted.

        Args:
            model: The member's network.
            params: Its weights, before this update's gradient steps.
            trajectory: The rollout.

        Returns:
            The log-probabilities of its actions [T, N], and the state values [T + 1, N].
        """
        logits, values = trajectory.record
        if self._defers_values(model):
            values = model(params, trajectory.inputs).value
        values = jnp.concatenate([values, model(params, trajectory.final).value])
        return model.head.log_prob(logits, trajectory.action), values

    def _defers_values(self, model: Model) -> bool:
        """Whether the critic runs after the rollout, which is faster and gives the same values.

        At lag 1 the weights have changed by then, so the values would differ.
        """
        is_dense = isinstance(model.network, ActorCritic) and self.network == "mlp"
        if not is_dense or self.memory != "none" or self.shared_torso or self.policy_lag:
            return False
        return backend.tuning_for(model.architecture.platform).defers_values(self.num_envs)
