"""DQN (Mnih et al. 2015) with the parts of Rainbow (Hessel et al. 2018) but noisy layers."""

import dataclasses
from typing import Self, cast

import flax.linen as nn
import jax
import optax

from jaxrl_e2e.agents.base import Diagnostics
from jaxrl_e2e.agents.epsilon_greedy import EpsilonGreedy
from jaxrl_e2e.agents.off_policy import OffPolicyAgent
from jaxrl_e2e.agents.parts.categorical import Atoms, atoms_for, cross_entropy
from jaxrl_e2e.agents.parts.transitions import Transitions, at_bootstrap
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import (
    Array,
    Env,
    Inputs,
    Memory,
    Minibatches,
    Params,
    Prediction,
    Shard,
    Trajectory,
)
from jaxrl_e2e.networks.heads import DiscreteHead, Head, linear
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import Architecture, Torso
from jaxrl_e2e.system.errors import UsageError


class DuelingNetwork(nn.Module):
    """Its logits are action values, and its value is that of the best legal action."""

    architecture: Architecture
    head: DiscreteHead
    dueling: bool
    atoms: Atoms

    def __call__(self, inputs: Inputs) -> Prediction:
        outputs, memory = self.outputs(inputs)
        q = self.atoms.mean(outputs) if self.atoms.count > 1 else outputs[..., 0]
        q = self.head.arrange(q, inputs.action_mask)
        return Prediction(q, self.head.best_value(q), memory)

    @nn.compact
    def outputs(self, inputs: Inputs) -> tuple[Array, Memory]:
        """[T, N, actions, atoms] The logits of each action's value; with one atom, that value."""
        features, memory = Torso(self.architecture, name="torso")(inputs)
        actions, count = self.head.size, self.atoms.count
        x = linear(self.head.platform, features, (actions + self.dueling) * count, 0.1, "q")
        x = x.reshape(*x.shape[:2], -1, count)
        if self.dueling:
            advantage, value = x[:, :, :actions], x[:, :, actions:]
            x = value + advantage - advantage.mean(2, keepdims=True)
        return self.head.as_terms(x.swapaxes(2, 3)).swapaxes(2, 3), memory


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(EpsilonGreedy, OffPolicyAgent):
    """DQN for discrete actions: double, duelling and n-step, and optionally distributional.

    Args:
        **settings: Any flag of `jaxrl-e2e train --agent=dqn --help` that is the agent's, such as
            `learning_rate`, `n_step`, `num_atoms` or `target_period`. A list for a float is a
            sweep. Those that are left out come from the preset.
    """

    name = "dqn"

    minibatch_size: int | None = 64
    activation: str | None = "relu"
    max_grad_norm: float = 10.0
    gradient_steps: float = 0.25
    n_step: int = 3
    double_q: bool = setting(True, "The online network picks the action that the target values.")
    dueling: bool = setting(
        True, "An action's value is a state value plus an advantage.", group="Network"
    )
    target_period: int = setting(250, "Gradient steps between copies to the target.", low=1)
    huber_delta: float | None = setting(
        None,
        "The error above which the loss is linear, which undervalues rare large rewards. If unset, "
        "the loss is quadratic throughout.",
        above=0,
    )
    num_atoms: int = setting(
        1,
        "Above 1, a value is a distribution on this many atoms, as in C51.",
        low=1,
        high=4096,
        group="Network",
    )
    value_min: float | None = setting(
        None,
        "The lowest atom. If unset: -10. Without a range, rewards are scaled to fit.",
        static=True,
        group="Network",
    )
    value_max: float | None = setting(
        None, "The highest atom. If unset: 10.", static=True, group="Network"
    )
    conservatism: float | None = setting(
        None,
        "In pretraining: how hard the values of actions that the logs lack are pushed down. If "
        "unset: 0.1.",
        low=0,
    )

    def resolve(self, env: Env) -> Self:
        if self._atoms.low >= self._atoms.high:
            raise UsageError("--value_min must be below --value_max.")
        has_range = self.value_min is not None or self.value_max is not None
        has_unknown_range = bool(self.hindsight) and not has_range
        atoms = atoms_for(self.num_atoms, "num_atoms" in self.given, env, has_unknown_range)
        agent = super().resolve(env).replace(num_atoms=atoms)
        if atoms == 1 or has_range:
            return agent
        if not self.normalize_reward and "normalize_reward" in self.given:
            raise UsageError(
                "Values outside the atoms would be cut off. Use --normalize_reward, or give the "
                "range of your discounted returns as --value_min and --value_max."
            )
        return agent.replace(normalize_reward=True)

    @property
    def _atoms(self) -> Atoms:
        low = -10.0 if self.value_min is None else self.value_min
        return Atoms(low, 10.0 if self.value_max is None else self.value_max, self.num_atoms)

    @property
    def value_range(self) -> tuple[float, float] | None:
        return (self._atoms.low, self._atoms.high) if self.num_atoms > 1 else None

    def build_network(self, architecture: Architecture, head: Head) -> DuelingNetwork:
        assert isinstance(head, DiscreteHead)
        return DuelingNetwork(architecture, head, self.dueling, self._atoms)

    def init_target(self, params: Params) -> Params:
        return params

    def update_target(self, params: Params, target: Params, step: Array) -> Params:
        # `optax.periodic_update` branches, which makes an accelerator wait for its host.
        return optax.tree.where((step + 1) % self.target_period == 0, params, target)

    def prepare(
        self, model: Model, params: Params, trajectory: Trajectory, shard: Shard
    ) -> tuple[Minibatches, Diagnostics]:
        minibatches, _ = super().prepare(model, params, trajectory, shard)
        return minibatches, {"epsilon": self.epsilon(shard.clock)}

    def loss(self, model: Model, params: Params, batch: Transitions) -> tuple[Array, Diagnostics]:
        head = cast(DiscreteHead, model.head)

        def of_action(weights: Params, inputs: Inputs, action: Array) -> Array:
            per_action, _ = model.apply(weights, inputs, method="outputs")
            return (per_action * head.one_hot(action)[..., None]).sum(2)

        chooser = jax.lax.stop_gradient(params) if self.double_q else model.target
        best = model(chooser, batch.next_inputs).logits.argmax(-1)
        next_q = at_bootstrap(batch, of_action(model.target, batch.next_inputs, best))
        q = of_action(params, batch.inputs, batch.action)
        if self.num_atoms == 1:
            error = q[..., 0] - (batch.reward + batch.discount * next_q[..., 0])
            if self.huber_delta is None:
                loss = optax.l2_loss(error)
            else:
                loss = optax.huber_loss(error, delta=self.huber_delta)
            return loss, {"q_value": q[..., 0]} | self._errors(error)
        shifted = batch.reward[..., None] + batch.discount[..., None] * self._atoms.values
        target, value = self._atoms.project(shifted, jax.nn.softmax(next_q)), self._atoms.mean(q)
        error = value - (target * self._atoms.values).sum(-1)
        return cross_entropy(q, target), {"q_value": value} | self._errors(error)

    def pretraining_loss(
        self, model: Model, params: Params, batch: Transitions
    ) -> tuple[Array, Diagnostics]:
        """Conservative Q-learning (Kumar et al. 2020): the usual loss, and that of cloning."""
        loss, diagnostics = self.loss(model, params, batch)
        cloning_loss, _ = super().pretraining_loss(model, params, batch)
        weight = 0.1 if self.conservatism is None else self.conservatism
        return loss + weight * cloning_loss, diagnostics | {"cloning_loss": cloning_loss}
