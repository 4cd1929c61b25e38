"""A torso of one's own: residual dense blocks.

jaxrl-e2e train --env=CartPole-v1 --network=examples/torso.py:Residual --total_steps=100k
"""

import flax.linen as nn


class Residual(nn.Module):
    """From a batch of observations, normalised and as floats, to [batch, features]."""

    width: int = 64

    @nn.compact
    def __call__(self, observation):
        x = nn.Dense(self.width)(observation.reshape(len(observation), -1))
        for _ in range(2):
            x = x + nn.Dense(self.width)(nn.relu(nn.LayerNorm()(x)))
        return nn.relu(x)
