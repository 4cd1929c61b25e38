"""The network of PPO and IMPALA."""

import flax.linen as nn
import jax.numpy as jnp

from jaxrl_e2e.networks.heads import Head, linear
from jaxrl_e2e.networks.torsos import Architecture, Torso
from jaxrl_e2e.types import Inputs, Prediction


class ActorCritic(nn.Module):
    """A policy and a state value, on one torso or on two."""

    architecture: Architecture
    head: Head
    shared: bool

    @property
    def memory_width(self) -> int:
        return self.architecture.memory_width * (1 if self.shared else 2)

    @nn.compact
    def __call__(self, inputs: Inputs) -> Prediction:
        names = ["torso"] if self.shared else ["actor", "critic"]
        recurrent = inputs.memory is not None
        before = [None] * 2 if inputs.memory is None else jnp.split(inputs.memory, len(names), -1)
        outputs = [
            Torso(self.architecture, name=name)(inputs._replace(memory=memory))
            for name, memory in zip(names, before, strict=False)
        ]
        features, after = zip(*outputs, strict=True)
        return Prediction(
            logits=self.head.logits(self, features[0], inputs.action_mask),
            value=linear(features[-1], 1, 1.0, "value")[..., 0],
            memory=jnp.concatenate(after, -1) if recurrent else None,
        )
