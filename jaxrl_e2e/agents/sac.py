"""Soft actor-critic (Haarnoja et al. 2018), also for discrete actions (Christodoulou 2019)."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxrl_e2e.agents.base import Diagnostics
from jaxrl_e2e.agents.off_policy import OffPolicyAgent
from jaxrl_e2e.agents.parts.categorical import Atoms, atoms_for, cross_entropy
from jaxrl_e2e.agents.parts.soft_network import SoftNetwork, cloning_loss, expectation_terms
from jaxrl_e2e.agents.parts.transitions import Origin, Transitions, at_bootstrap
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import Array, Env, Inputs, Memory, Minibatches, Params, Shard, Trajectory
from jaxrl_e2e.networks.heads import BoxHead, DiscreteHead, Head
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import Architecture
from jaxrl_e2e.system.errors import UsageError


class Batch(NamedTuple):
    """[L, B, ...] The fields of `Transitions`, and noise for the actions that the loss samples."""

    inputs: Inputs
    action: Array
    reward: Array
    discount: Array
    next_inputs: Inputs
    noise: Array  # [L, B, 2, ...] For an action at `inputs`, and one at `next_inputs`.
    valid: Array
    origin: Origin | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(OffPolicyAgent):
    """SAC with twin critics and a learned temperature, for a bounded box or discrete actions.

    Args:
        **settings: Any flag of `jaxrl-e2e train --agent=sac --help` that is the agent's, such as
            `learning_rate`, `gradient_steps`, `replay_size` or `tau`. A list for a float is a
            sweep. Those that are left out come from the preset.
    """

    name = "sac"

    num_envs: int = 4
    minibatch_size: int | None = 256
    activation: str | None = "relu"
    lr_schedule: str = "constant"
    optimizer_epsilon: float = 1e-8
    max_grad_norm: float = 0.0
    critic_learning_rate: float = setting(1e-3, "The critics' learning rate.", low=0)
    temperature_learning_rate: float = setting(1e-3, "The temperature's learning rate.", low=0)
    initial_temperature: float = setting(1.0, "The entropy's weight at the start.", above=0)
    entropy_per_dim: float = setting(-1.0, "Continuous actions: the target entropy of each.")
    entropy_fraction: float = setting(
        0.5, "Discrete actions: the target entropy, as a fraction of the largest.", low=0, high=1
    )
    tau: float = setting(0.005, "The step of the target critics' Polyak average.", above=0, high=1)
    actor_period: int = setting(1, "Gradient steps per step of actor and temperature.", low=1)
    critic_warmup: int = setting(0, "Gradient steps in which only the critics learn.", low=0)
    project_weights: bool = setting(
        False, "After each step, rescale the weights of each hidden unit to length 1."
    )
    num_atoms: int = setting(
        1,
        "Above 1, a critic gives a distribution on this many atoms, and rewards are scaled to fit.",
        low=1,
        high=4096,
        group="Network",
    )
    critic_sizes: tuple[int, ...] | None = setting(
        None, "The critics' layers. Default: --hidden_sizes.", low=1, high=2**20, group="Network"
    )

    def resolve(self, env: Env) -> Self:
        space = env.action_space
        is_bounded_box = isinstance(space, spaces.Box) and space.bounded.all()
        if not (is_bounded_box or isinstance(space, spaces.Discrete)):
            raise UsageError(
                "SAC needs a bounded box, or a Discrete or MultiDiscrete action, but the env "
                f"takes {space}. Use --agent=ppo or impala."
            )
        if atoms_for(self.num_atoms, "num_atoms" in self.given, env, bool(self.hindsight)) == 1:
            return super().resolve(env).replace(num_atoms=1)
        if not self.normalize_reward and "normalize_reward" in self.given:
            raise UsageError("A categorical critic needs scaled rewards. Use --normalize_reward.")
        return super().resolve(env).replace(normalize_reward=True)

    def build_network(self, architecture: Architecture, head: Head) -> SoftNetwork:
        sizes = tuple(self.critic_sizes or architecture.hidden_sizes)
        of_critics = dataclasses.replace(architecture.for_critic(), hidden_sizes=sizes)
        return SoftNetwork(architecture, of_critics, head, self._atoms)

    @property
    def _atoms(self) -> Atoms:
        return Atoms(-5.0, 5.0, self.num_atoms)  # In normalised rewards.

    @property
    def value_range(self) -> tuple[float, float] | None:
        return (self._atoms.low, self._atoms.high) if self.num_atoms > 1 else None

    def learning_rates(self) -> Mapping[str, float]:
        return {
            "critics": self.critic_learning_rate,
            "log_temperature": self.temperature_learning_rate,
        }

    def trainable(self, step: Array) -> Mapping[str, Array | bool]:
        if self.actor_period == 1 and not self.critic_warmup:
            return {}
        # The steps of the replay's warm-up are numbered too, though none is taken.
        first = self.critic_warmup and self.critic_warmup + self._steps_before_learning
        moves = (step % self.actor_period == 0) & (step >= first)
        return dict.fromkeys(("actor", "log_temperature"), moves)

    @property
    def _steps_before_learning(self) -> int:
        assert self.batch_size
        updates = math.ceil(self.warmup_steps / self.batch_size)
        return updates * round(self.gradient_steps * self.batch_size)

    def constrain(self, params: Params) -> Params:
        def project(path: jax.tree_util.KeyPath, x: Array) -> Array:
            keys = jax.tree_util.keystr(path)
            is_recurrent = "['cell']" in keys or "['gates']" in keys
            if "torso" not in keys or is_recurrent or not keys.endswith("['kernel']"):
                return x
            return x * jax.lax.rsqrt((x * x).sum(range(x.ndim - 1), keepdims=True) + 1e-12)

        return jax.tree.map_with_path(project, params) if self.project_weights else params

    def act(
        self, model: Model, params: Params, inputs: Inputs, noise: Array
    ) -> tuple[Array, None, Memory]:
        action = model.head.sample(model.apply(params, inputs, method="logits"), noise)
        memory = None if inputs.memory is None else model(params, inputs).memory
        return jnp.tanh(action) if isinstance(model.head, BoxHead) else action, None, memory

    def init_target(self, params: Params) -> Params:
        return params["critics"]

    def update_target(self, params: Params, target: Params, step: Array) -> Params:
        return optax.incremental_update(params["critics"], target, self.tau)

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        replay_keys, noise_keys = jax.vmap(jax.random.split, out_axes=1)(shard.keys)
        transitions = self.sample_transitions(model, shard._replace(keys=replay_keys))
        draw = functools.partial(_noise_pairs, model.head, length=len(transitions.valid))
        noise = jax.vmap(draw, out_axes=1)(noise_keys)
        return self.make_minibatches(Batch(**transitions._asdict(), noise=noise), shard), {}

    def loss(self, model: Model, params: Params, batch: Batch) -> tuple[Array, Diagnostics]:
        log_temperature = params["log_temperature"] + jnp.log(self.initial_temperature)
        temperature = stop_gradient(jnp.exp(log_temperature))

        def actor_terms() -> tuple[Array, Array]:
            return _soft_value(model, params, batch.inputs, batch.noise[:, :, 0], temperature)

        critic_loss, diagnostics, next_terms = self._critic_loss(model, params, batch, temperature)
        if self.actor_period == 1:
            value, entropy = actor_terms()
        else:  # In the other steps these serve only the logs.
            value, entropy = jax.lax.cond(
                model.step % self.actor_period, lambda: next_terms, actor_terms
            )
        error = stop_gradient(entropy - self._target_entropy(model.head, batch.inputs.action_mask))
        diagnostics |= {"policy_loss": -value, "entropy": entropy, "temperature": temperature}
        return critic_loss - value + log_temperature * error, diagnostics  # Equation 18 is last.

    def pretraining_loss(
        self, model: Model, params: Params, batch: Transitions
    ) -> tuple[Array, Diagnostics]:
        """Critic-regularised regression (Wang et al. 2020), with no bonus for entropy.

        The actor clones the logged actions that the critics prefer to its own. So it improves on
        the logs, but never asks what an action far from them is worth.
        """
        noise = model.random(lambda key, shape: _noise_pairs(model.head, key, shape[0]))
        noisy = Batch(**batch._asdict(), noise=noise)
        critic_loss, diagnostics, _ = self._critic_loss(model, params, noisy, 0.0)
        value, _ = _soft_value(model, params, batch.inputs, noise[:, :, 0], 0.0)
        is_better = self._of_taken_action(model, params, noisy, "q").min(0) > value
        logits = model.apply(params, batch.inputs, method="logits")
        unlikeness = cloning_loss(model.head, logits, batch.action)
        diagnostics |= {"cloning_loss": unlikeness, "cloned_share": is_better}
        return critic_loss + is_better * unlikeness, diagnostics

    def _critic_loss(
        self, model: Model, params: Params, batch: Batch, temperature: Array | float
    ) -> tuple[Array, Diagnostics, tuple[Array, Array]]:
        """[L, B] The loss, its diagnostics, and the `_soft_value` of the next inputs."""
        targets = {**stop_gradient(params), "critics": model.target}
        next_terms = _soft_value(
            model, targets, batch.next_inputs, batch.noise[:, :, 1], temperature
        )
        if self.num_atoms == 1:
            target = batch.reward + batch.discount * at_bootstrap(batch, next_terms[0])
            q = self._of_taken_action(model, params, batch, "q")
            loss = 0.5 * ((q - target) ** 2).sum(0)  # Equation 5.
        else:
            logits = self._of_taken_action(model, params, batch, "q_logits")
            distribution = self._target_distribution(model, targets, batch, temperature)
            loss = cross_entropy(logits, distribution).sum(0)
            q, target = self._atoms.mean(logits), (distribution * self._atoms.values).sum(-1)
        diagnostics = {"critic_loss": loss, "q_value": q.mean(0)}
        return loss, diagnostics | self._errors(abs(q - target).mean(0)), next_terms

    def _of_taken_action(self, model: Model, params: Params, batch: Batch, method: str) -> Array:
        """[2, L, B, ...] What both critics say of the batch's actions."""
        if isinstance(model.head, BoxHead):
            return model.apply(params, batch.inputs, batch.action, method=method)[:, :, :, 0]
        every = model.apply(params, batch.inputs, None, method=method)
        one_hot = cast(DiscreteHead, model.head).one_hot(batch.action)
        return (every * one_hot.reshape(*one_hot.shape, *[1] * (every.ndim - 4))).sum(3)

    def _target_distribution(
        self, model: Model, targets: Params, batch: Batch, temperature: Array | float
    ) -> Array:
        """[L, B, atoms] The soft target, by the target critic with the lower mean."""
        atoms = self._atoms.values
        logits = model.apply(targets, batch.next_inputs, method="logits")
        action, weight, log_prob = expectation_terms(model.head, logits, batch.noise[:, :, 1])
        twins = jax.nn.softmax(model.apply(targets, batch.next_inputs, action, method="q_logits"))
        first, second = (twins * atoms).sum(-1, keepdims=True)
        probabilities = jnp.where(first < second, twins[0], twins[1]) * weight[..., None]
        probabilities, log_prob = (at_bootstrap(batch, x) for x in (probabilities, log_prob))
        soft = (atoms - temperature * log_prob[..., None]).reshape(*batch.valid.shape, -1)
        shifted = batch.reward[..., None] + batch.discount[..., None] * soft
        return self._atoms.project(shifted, probabilities.reshape(soft.shape))

    def _target_entropy(self, head: Head, mask: Array | None) -> Array:
        if isinstance(head, BoxHead):
            return jnp.asarray(self.entropy_per_dim * head.size)
        uniform = cast(DiscreteHead, head).arrange(jnp.zeros(head.size, jnp.float32), mask)
        return self.entropy_fraction * head.entropy(uniform)


def _soft_value(
    model: Model, params: Params, inputs: Inputs, noise: Array, temperature: Array | float
) -> tuple[Array, Array]:
    """[L, B] The soft state value (equation 3) and the entropy. Only the actor gets a gradient."""
    logits = model.apply(params, inputs, method="logits")
    action, weight, log_prob = expectation_terms(model.head, logits, noise)
    frozen = {**params, "critics": stop_gradient(params["critics"])}
    q = model.apply(frozen, inputs, action, method="q").min(0)
    return (weight * (q - temperature * log_prob)).sum(-1), -(weight * log_prob).sum(-1)


def _noise_pairs(head: Head, key: Array, length: int) -> Array:
    """[length, 2, ...] For an action at a step's inputs, and one at its next inputs."""
    noise = head.noise(key, 2 * length)
    return noise.reshape(length, 2, *noise.shape[1:])
