"""An agent's optimiser and learning rates."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.backend.analysis import dataflow
from jaxrl_e2e.core.types import Array, Clock, OptimizerState, Params
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

Packed: TypeAlias = Any  # Weights or their gradient: one vector, or for `TreeOptimizer` `Params`.
Trainable = Mapping[str, Array | bool]
_REST = ""  # The group of the weights that the agent does not name.
_ADAPTIVE_STEP, _ADAPTIVE_RATES = 1.5, (1e-5, 1e-2)  # As in rsl_rl.
ADAM_BESIDE_MUON = 0.1  # Adam's rate over Muon's, whose step moves each weight that much less.
_OUTPUT_LAYER = re.compile(r"\['(policy|mean|value|q|q_\d)'\]\['kernel'\]$")


@dataclasses.dataclass(frozen=True)
class VectorOptimizer:
    """An elementwise optimiser, on all weights as one vector: one kernel per step.

    Attributes:
        agent: With a member's floats.
        params: The weights, for their structure.
    """

    agent: Agent
    params: Params

    def pack(self, params: Params) -> Packed:
        """Weights or their gradient, in the form that `step` takes."""
        return ravel_pytree(params)[0]

    def unpack(self, weights: Packed) -> Params:
        return ravel_pytree(self.params)[1](weights)

    def init(self) -> OptimizerState:
        return _direction(self.agent).init(self.pack(self.params))

    def step(
        self,
        weights: Packed,
        gradient: Packed,
        state: OptimizerState,
        factor: Array | float,
        moves: Trainable,
    ) -> tuple[Packed, OptimizerState]:
        """The next weights and state. `factor` is on every learning rate."""
        direction, state = _direction(self.agent).update(gradient, state, weights)
        return weights - self._rates() * factor * direction, state

    def _rates(self) -> Array | float:
        rates, default = self.agent.learning_rates(), self.agent.learning_rate
        if not rates:
            return default
        sizes = {name: optax.tree.size(self.params[name]) for name in sorted(self.params)}
        return jnp.concatenate([jnp.full(n, rates.get(name, default)) for name, n in sizes.items()])


class TreeOptimizer(VectorOptimizer):
    """Any optax transformation, on the tree. A group that the agent names has its own state."""

    def pack(self, params: Params) -> Packed:
        return params

    def unpack(self, weights: Packed) -> Params:
        return weights

    def init(self) -> OptimizerState:
        groups = self._groups(self.params).items()
        return {name: self._transformation(name, 1.0).init(part) for name, part in groups}

    def step(
        self,
        weights: Packed,
        gradient: Packed,
        state: OptimizerState,
        factor: Array | float,
        moves: Trainable,
    ) -> tuple[Packed, OptimizerState]:
        gradients, state = self._groups(gradient), dict(state)
        for name, part in self._groups(weights).items():
            transformation = self._transformation(name, factor)
            current = _with_hyperparams(state[name], transformation.init(part))
            updates, next_state = transformation.update(gradients[name], current, part)
            stepped = optax.apply_updates(part, updates), next_state
            if name in moves:  # A zero gradient would not do: Adam has momentum.
                stepped = optax.tree.where(moves[name], stepped, (part, state[name]))
            weights, state[name] = weights | stepped[0], stepped[1]
        return weights, state

    def _groups(self, tree: Params) -> dict[str, Params]:
        named = {*self.agent.learning_rates(), *self.agent.trainable(jnp.int32(0))}
        groups: dict[str, Params] = {}
        for name in sorted(tree):
            groups.setdefault(name if name in named else _REST, {})[name] = tree[name]
        return groups

    def _transformation(self, group: str, factor: Array | float) -> optax.GradientTransformation:
        agent, make = self.agent, self.agent.optimizer
        rate = agent.learning_rates().get(group, agent.learning_rate) * factor
        if make == "muon":
            return optax.contrib.muon(
                rate,
                eps=agent.optimizer_epsilon,
                weight_decay=0.0 if agent.weight_decay is None else agent.weight_decay,
                adam_learning_rate=rate * ADAM_BESIDE_MUON,
                muon_weight_dimension_numbers=_hidden_matrices,
            )
        if _is_elementwise(agent):
            return optax.chain(_direction(agent), optax.scale(-rate))
        made = (usercode.load(make) if isinstance(make, str) else make)(rate)
        if not (hasattr(made, "init") and hasattr(made, "update")):
            raise UsageError(
                f"The optimizer returned {made!r:.60}. Given the learning rate, it must return an "
                "optax transformation, as optax.adam does."
            )
        return made


def _hidden_matrices(params: Params) -> Params:
    """Marks what Muon orthogonalises: the matrices within torsos. Adam takes the other weights."""

    def mark(path: jax.tree_util.KeyPath, x: Array) -> object:
        is_hidden = x.ndim == 2 and not _OUTPUT_LAYER.search(jax.tree_util.keystr(path))
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    return jax.tree.map_with_path(mark, params)


def _with_hyperparams(state: OptimizerState, fresh: OptimizerState) -> OptimizerState:
    """`optax.inject_hyperparams` reads the rate from its state, and not from its arguments."""

    def has_them(node: OptimizerState) -> bool:
        return "hyperparams" in getattr(node, "_fields", ())

    def refresh(old: OptimizerState, new: OptimizerState) -> OptimizerState:
        if not has_them(old):
            return old
        inner = _with_hyperparams(old.inner_state, new.inner_state)
        values = jax.tree.map(
            lambda x, like: x.astype(like.dtype), new.hyperparams, old.hyperparams
        )
        return old._replace(hyperparams=values, inner_state=inner)

    return jax.tree.map(refresh, state, fresh, is_leaf=has_them)


def check_follows_rate(agent: Agent, params: Params) -> None:
    """Refuse a user's optimiser whose steps do not depend on the rate that the logs show."""

    def step(rate: dict[str, Array], params: Params) -> Params:
        optimizer = TreeOptimizer(agent, params)
        return optimizer.step(params, params, optimizer.init(), rate["factor"], {})[0]

    if not is_built_in(agent) and dataflow.unread(step, {"factor": jnp.float32(1)}, params):
        raise UsageError(
            "The optimizer ignores the learning rate that it is given, so --learning_rate and "
            "--lr_schedule would have no effect. Pass it on, as in lambda rate: optax.adam(rate). "
            "For a schedule of your own, multiply it by that rate, with --lr_schedule=constant."
        )


def for_agent(agent: Agent, params: Params) -> VectorOptimizer:
    trainable = agent.trainable(jnp.int32(0))
    for method, names in {"learning_rates": agent.learning_rates(), "trainable": trainable}.items():
        refuse_unknown(f"group of weights in {type(agent).__name__}.{method}:", names, params)
    is_vector = _is_elementwise(agent) and not trainable
    return (VectorOptimizer if is_vector else TreeOptimizer)(agent, params)


def is_built_in(agent: Agent) -> bool:
    return isinstance(agent.optimizer, str) and not usercode.is_users(agent.optimizer)


def _is_elementwise(agent: Agent) -> bool:
    return is_built_in(agent) and agent.optimizer != "muon"


def _direction(agent: Agent) -> optax.GradientTransformation:
    """From a gradient to the direction of a step. The learning rate is data, so it comes later."""
    eps = agent.optimizer_epsilon
    if agent.optimizer == "adam":
        return optax.scale_by_adam(eps=eps)
    if agent.optimizer == "adamw" and agent.weight_decay is not None:
        decay = optax.add_decayed_weights(agent.weight_decay)
        return optax.chain(optax.scale_by_adam(eps=eps), decay)
    if agent.optimizer == "rmsprop":
        return optax.scale_by_rms(0.99, eps, eps_in_sqrt=False)
    if agent.optimizer == "sgd":
        return optax.identity()
    return optax.scale_by_radam(eps=eps)


def decay_factor(agent: Agent, decay: Array | float) -> Array | float:
    """What `--lr_schedule` leaves of the learning rate at this point, from 0 to 1."""
    if agent.lr_schedule == "cosine":
        return 0.5 + 0.5 * jnp.cos(jnp.pi * decay)
    return 1.0 - decay if agent.lr_schedule == "linear" else 1.0


def schedule(agent: Agent, clock: Clock, adapted: Array | None) -> Array | float:
    """The factor on every learning rate. `adapted` is the result of `adapt`, if that is in use."""
    factor = decay_factor(agent, clock.decay) if adapted is None else adapted
    if agent.lr_warmup_steps:
        steps = clock.steps + float(agent.batch_size or 0)  # So that the first update learns too.
        factor *= jnp.minimum(steps / agent.lr_warmup_steps, 1)
    return factor


def adapt(agent: Agent, factor: Array, kl: Array, target: float) -> Array:
    """The adaptive schedule's next factor: lower above twice the target, and higher below half."""
    change = jnp.where(
        kl > 2 * target, 1 / _ADAPTIVE_STEP, jnp.where(kl < target / 2, _ADAPTIVE_STEP, 1)
    )
    low, high = (bound / jnp.maximum(agent.learning_rate, 1e-30) for bound in _ADAPTIVE_RATES)
    return jnp.clip(factor * change, jnp.minimum(low, 1), jnp.maximum(high, 1))
