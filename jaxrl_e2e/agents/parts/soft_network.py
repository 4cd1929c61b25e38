"""SAC's network: an actor, twin critics and a temperature."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.parts.categorical import Atoms
from jaxrl_e2e.core.types import Array, Inputs, Prediction
from jaxrl_e2e.networks.heads import ILLEGAL, DiscreteHead, Head, linear
from jaxrl_e2e.networks.torsos import Architecture, Torso


class Actor(nn.Module):
    """The logits of discrete actions, or the mean and log deviation of each continuous one."""

    architecture: Architecture
    head: Head

    @nn.compact
    def __call__(self, inputs: Inputs) -> Array:
        features, _ = Torso(self.architecture, name="torso")(inputs)
        if isinstance(self.head, DiscreteHead):
            return self.head.logits(self, features, inputs.action_mask)
        mean, log_std = jnp.split(
            linear(self.head.platform, features, 2 * self.head.size, 0.01, "policy"), 2, -1
        )
        return jnp.stack([mean, -1.5 + 3.5 * jnp.tanh(log_std)], -2)  # Bounded to [-5, 2].


class Critics(nn.Module):
    """[2, T, N, K * atoms]: twins, for all K discrete actions or for one given continuous one."""

    architecture: Architecture
    head: Head
    num_atoms: int

    @nn.compact
    def __call__(self, inputs: Inputs, action: Array | None) -> Array:
        size = (self.head.size if action is None else 1) * self.num_atoms
        platform = self.head.platform
        scale = 1.0 if self.num_atoms == 1 else 0.1
        twins = [Torso(self.architecture, name=f"torso_{i}")(inputs, action)[0] for i in range(2)]
        return jnp.stack([linear(platform, x, size, scale, f"q_{i}") for i, x in enumerate(twins)])


class SoftNetwork(nn.Module):
    """Its value is the policy's mean of the lower critic. With one atom, a critic is a number."""

    architecture: Architecture
    critic_architecture: Architecture
    head: Head
    atoms: Atoms

    def setup(self) -> None:
        self.actor = Actor(self.architecture, self.head)
        self.critics = Critics(self.critic_architecture, self.head, self.atoms.count)
        self.log_temperature = self.param("log_temperature", nn.initializers.zeros, (), jnp.float32)

    def __call__(self, inputs: Inputs) -> Prediction:
        logits = self.actor(inputs)
        action, weight, _ = expectation_terms(self.head, logits, jnp.zeros((), jnp.float32))
        return Prediction(logits, (weight * self.q(inputs, action).min(0)).sum(-1))

    def logits(self, inputs: Inputs) -> Array:
        return self.actor(inputs)

    def q(self, inputs: Inputs, action: Array | None) -> Array:
        """[2, T, N, K] Each critic's value of every discrete action, or of the given action."""
        if self.atoms.count == 1:
            return self.critics(inputs, action)
        return self.atoms.mean(self.q_logits(inputs, action))

    def q_logits(self, inputs: Inputs, action: Array | None) -> Array:
        """[2, T, N, K, atoms] The logits of the distributions whose means `q` gives."""
        flat = self.critics(inputs, action)
        return flat.reshape(*flat.shape[:3], -1, self.atoms.count)


def expectation_terms(head: Head, logits: Array, noise: Array) -> tuple[Array | None, Array, Array]:
    """The terms of an expectation over the policy: an action, K weights and K log-probabilities.

    For discrete actions K is their number, and the action is None. For continuous ones K is 1, and
    the action is a squashed sample.
    """
    if isinstance(head, DiscreteHead):
        log_prob = jax.nn.log_softmax(logits)
        return None, jnp.exp(log_prob), jnp.where(logits > ILLEGAL, log_prob, 0.0)
    raw = head.sample(logits, noise)
    # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
    squash = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
    gaussian = -0.5 * noise**2 - logits[..., 1, :] - 0.5 * math.log(2 * math.pi)
    return jnp.tanh(raw), jnp.ones((), jnp.float32), (gaussian - squash).sum(-1, keepdims=True)
