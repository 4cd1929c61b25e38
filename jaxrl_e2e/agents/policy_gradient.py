"""What PPO and IMPALA share: an actor-critic network, and acting by sampling from it."""

import dataclasses
from typing import Self

import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents.on_policy import OnPolicyAgent
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Env, Inputs, Memory, Noise, Params, Record, Trajectory
from jaxrl_e2e.networks.actor_critic import ActorCritic
from jaxrl_e2e.networks.heads import Head
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import SMALLEST_IMAGE, Architecture
from jaxrl_e2e.system.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradient(OnPolicyAgent):
    """An actor-critic. Its record of a step is the logits and the value."""

    entropy_coef: float = setting(0.01, "Weight of the entropy bonus.", low=0)
    value_coef: float = setting(0.5, "Weight of half the squared value error.", low=0)
    gae_lambda: float = setting(
        0.95, "Lambda of the returns: 0 for one step, 1 for all.", low=0, high=1
    )
    initial_std: float | None = setting(
        None,
        "Continuous actions: their first spread, where 1 is half the range. If unset: 1.",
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
            return agent.replace(shared_torso=False)
        if self.shared_torso is not None:
            return agent
        return agent.replace(shared_torso=agent.network in tuple(SMALLEST_IMAGE))

    def build_network(self, architecture: Architecture, head: Head) -> ActorCritic:
        return ActorCritic(architecture, head, bool(self.shared_torso))

    def init_params(self, model: Model, inputs: Inputs) -> Params:
        params = super().init_params(model, inputs)
        if self.initial_std is None or "log_std" not in params:
            return params
        return params | {"log_std": params["log_std"] + jnp.log(self.initial_std)}

    def act(
        self, model: Model, params: Params, inputs: Inputs, noise: Noise
    ) -> tuple[Array, Record, Memory]:
        skips_value = self._defers_values(model)
        out = model.apply(params, inputs, False) if skips_value else model(params, inputs)
        record = out.logits, None if skips_value else out.value
        return model.head.sample(out.logits, noise), record, out.memory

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
        return model.head.distribution(logits).log_prob(trajectory.action), values

    def _defers_values(self, model: Model) -> bool:
        """Whether the critic runs after the rollout, which is faster and gives the same values.

        At lag 1 the weights have changed by then, so the values would differ.
        """
        is_dense = isinstance(model.network, ActorCritic) and self.network == "mlp"
        if not is_dense or self.memory != "none" or self.shared_torso or self.policy_lag:
            return False
        return backend.tuning_for(model.architecture.platform).defers_values(self.num_envs)
