"""SAC's network: an actor, twin critics and a temperature."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.parts.categorical import Atoms
from jaxrl_e2e.core.types import Array, Inputs, Memory, Prediction
from jaxrl_e2e.networks.heads import ILLEGAL, DiscreteHead, Head, linear
from jaxrl_e2e.networks.torsos import Architecture, Torso

_NEAR_BOUND = 0.99  # A squashed action never reaches its bound.
_BLUR = 0.1  # The least spread of a clone, before squashing.


class Actor(nn.Module):
    """The logits of discrete actions, or the mean and log deviation of each continuous one."""

    architecture: Architecture
    head: Head

    @nn.compact
    def __call__(self, inputs: Inputs) -> tuple[Array, Memory]:
        features, memory = Torso(self.architecture, name="torso")(inputs)
        if isinstance(self.head, DiscreteHead):
            return self.head.logits(self, features, inputs.action_mask), memory
        mean, log_std = jnp.split(
            linear(self.head.platform, features, 2 * self.head.size, 0.01, "policy"), 2, -1
        )
        return jnp.stack([mean, -1.5 + 3.5 * jnp.tanh(log_std)], -2), memory  # Bounded to [-5, 2].


class Critics(nn.Module):
    """[2, T, N, K * atoms]: twins, for all K discrete actions or for one given continuous one.

    With memory, both read a summary of the episode so far, which no action in question changes.
    """

    architecture: Architecture
    head: Head
    num_atoms: int

    @nn.compact
    def __call__(self, inputs: Inputs, action: Array | None) -> tuple[Array, Memory]:
        size = (self.head.size if action is None else 1) * self.num_atoms
        scale, further, memory = 1.0 if self.num_atoms == 1 else 0.1, action, None
        if inputs.memory is not None:
            history, memory = Torso(self.architecture, name="history")(inputs)
            further = history if action is None else jnp.concatenate([history, action], -1)
        plain = dataclasses.replace(self.architecture, memory="none")
        twins = [Torso(plain, name=f"torso_{i}")(inputs, further)[0] for i in range(2)]
        q = jnp.stack(
            [linear(self.head.platform, x, size, scale, f"q_{i}") for i, x in enumerate(twins)]
        )
        return self.head.as_terms(q) if isinstance(self.head, DiscreteHead) else q, memory


class SoftNetwork(nn.Module):
    """Its value is the policy's mean of the lower critic. With one atom, a critic is a number.

    Its memory is the actor's, and then the critics'.
    """

    architecture: Architecture
    critic_architecture: Architecture
    head: Head
    atoms: Atoms

    def setup(self) -> None:
        self.actor = Actor(self.architecture, self.head)
        self.critics = Critics(self.critic_architecture, self.head, self.atoms.count)
        self.log_temperature = self.param("log_temperature", nn.initializers.zeros, (), jnp.float32)

    @nn.nowrap
    def initial_memory(self, n: int) -> Array | None:
        memory = self.architecture.initial_memory(n)
        return None if memory is None else jnp.concatenate([memory] * 2, -1)

    def __call__(self, inputs: Inputs) -> Prediction:
        logits, memory = self.actor(_with_half_of_memory(inputs, 0))
        action, weight, _ = expectation_terms(self.head, logits, jnp.zeros((), jnp.float32))
        if memory is not None:
            _, of_critics = self.critics(_with_half_of_memory(inputs, 1), action)
            memory = jnp.concatenate([memory, of_critics], -1)
        return Prediction(logits, (weight * self.q(inputs, action).min(0)).sum(-1), memory)

    def logits(self, inputs: Inputs) -> Array:
        return self.actor(_with_half_of_memory(inputs, 0))[0]

    def q(self, inputs: Inputs, action: Array | None) -> Array:
        """[2, T, N, K] Each critic's value of every discrete action, or of the given action."""
        logits = self.q_logits(inputs, action)
        return logits[..., 0] if self.atoms.count == 1 else self.atoms.mean(logits)

    def q_logits(self, inputs: Inputs, action: Array | None) -> Array:
        """[2, T, N, K, atoms] The logits of the distributions whose means `q` gives."""
        flat, _ = self.critics(_with_half_of_memory(inputs, 1), action)
        return flat.reshape(*flat.shape[:3], -1, self.atoms.count)


def _with_half_of_memory(inputs: Inputs, half: int) -> Inputs:
    if inputs.memory is None:
        return inputs
    return inputs._replace(memory=jnp.split(inputs.memory, 2, -1)[half])


def cloning_loss(head: Head, logits: Array, action: Array) -> Array:
    """[T, N] The negative likelihood of an action, but for a term that the policy cannot change.

    A continuous action counts as blurred. The clone of a controller without noise would otherwise
    not explore, and its critics would never learn what other actions are worth.
    """
    if isinstance(head, DiscreteHead):
        return -head.log_prob(logits, action)
    unsquashed = jnp.arctanh(jnp.clip(action, -_NEAR_BOUND, _NEAR_BOUND))
    blur = 0.5 * (_BLUR * jnp.exp(-logits[..., 1, :])) ** 2
    return blur.sum(-1) - head.log_prob(logits, unsquashed)


def expectation_terms(head: Head, logits: Array, noise: Array) -> tuple[Array | None, Array, Array]:
    """The terms of an expectation over the policy: an action, K weights and K log-probabilities.

    For discrete actions K is the size of their space, and the action is None. For continuous ones
    K is 1, and the action is a squashed sample.
    """
    if isinstance(head, DiscreteHead):
        log_prob, is_legal = map(head.flatten, (jax.nn.log_softmax(logits), logits > ILLEGAL))
        return None, jnp.exp(log_prob), jnp.where(is_legal, log_prob, 0.0)
    raw = head.sample(logits, noise)
    # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
    squash = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
    gaussian = -0.5 * noise**2 - logits[..., 1, :] - 0.5 * math.log(2 * math.pi)
    return jnp.tanh(raw), jnp.ones((), jnp.float32), (gaussian - squash).sum(-1, keepdims=True)
