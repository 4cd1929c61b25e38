"""The network of PPO and IMPALA."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.core.types import Array, Inputs, Observation, Params, Prediction
from jaxrl_e2e.networks.heads import Head, linear
from jaxrl_e2e.networks.torsos import Architecture, Torso

COST_VALUE = "cost_value"  # The group of weights of that head.


class PredictionWithCost(NamedTuple):
    """A `Prediction`, and the discounted cost to come [T, N]."""

    logits: Array
    value: Array
    memory: Array | None
    cost_value: Array


class ActorCritic(nn.Module):
    """A policy and a state value, on one torso or on two."""

    architecture: Architecture
    head: Head
    shared: bool
    has_cost_value: bool = False

    @nn.nowrap
    def initial_memory(self, n: int) -> Array | None:
        memory = self.architecture.initial_memory(n)
        return memory if self.shared or memory is None else jnp.concatenate([memory] * 2, -1)

    @nn.compact
    def __call__(self, inputs: Inputs, needs_value: bool = True) -> Prediction | PredictionWithCost:
        """If the value is not needed the torsos stay apart, so the compiler drops the critic."""
        is_joined = needs_value and self._joins_torsos
        features, memory = (self._joined if is_joined else self._in_turn)(inputs)
        prediction = Prediction(
            logits=self.head.logits(self, features[0], inputs.action_mask),
            value=linear(self.head.platform, features[-1], 1, 1.0, "value")[..., 0],
            memory=memory,
        )
        if not self.has_cost_value:
            return prediction
        cost_value = linear(self.head.platform, features[-1], 1, 0.1, COST_VALUE)[..., 0]
        return PredictionWithCost(*prediction, cost_value)

    @property
    def _joins_torsos(self) -> bool:
        arch = self.architecture
        is_dense_pair = not self.shared and arch.network == "mlp" and bool(arch.hidden_sizes)
        joins = backend.tuning_for(arch.platform).joins_torsos
        return joins and is_dense_pair and not arch.critic_obs and not self.is_initializing()

    @nn.nowrap
    def _in_turn(self, inputs: Inputs) -> tuple[Sequence[Array], Array | None]:
        names = ["torso"] if self.shared else ["actor", "critic"]
        before = [None] * 2 if inputs.memory is None else jnp.split(inputs.memory, len(names), -1)
        views = self.architecture, self.architecture.for_critic()
        outputs = [
            Torso(view, name=name)(inputs._replace(memory=memory))
            for name, view, memory in zip(names, views, before, strict=False)
        ]
        features, after = zip(*outputs, strict=True)
        return features, None if inputs.memory is None else jnp.concatenate(after, -1)

    @nn.nowrap
    def _joined(self, inputs: Inputs) -> tuple[Sequence[Array], Array | None]:
        """The same, with one batched product for each layer of both torsos."""

        def torso(
            params: Params, observation: Observation, memory: Array | None
        ) -> tuple[Array, Array | None]:
            module = Torso(self.architecture, parent=None)
            given = inputs._replace(observation=observation, memory=memory)
            return cast(tuple[Array, Array | None], module.apply({"params": params}, given))

        pair = (self.variables["params"][name] for name in ("actor", "critic"))
        before = None if inputs.memory is None else jnp.stack(jnp.split(inputs.memory, 2, -1))
        params = jax.tree.map(lambda *x: jnp.stack(x), *pair)
        # With the input batched too, no layer's result has to be transposed.
        twice = jax.tree.map(lambda x: jnp.broadcast_to(x, (2, *x.shape)), inputs.observation)
        features, after = jax.vmap(torso)(params, twice, before)
        return list(features), None if after is None else jnp.concatenate(list(after), -1)
