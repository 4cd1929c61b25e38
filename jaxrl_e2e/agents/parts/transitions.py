"""Samples from a replay, as single transitions or as sequences of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.parts.replay import Steps
from jaxrl_e2e.core.types import Array, Inputs, Samples
from jaxrl_e2e.networks.model import Model


class Origin(NamedTuple):
    """[samples, N] Where transitions come from.

    Attributes:
        age: Of the first step, for a `ReplayReader`.
        is_logged: Whether that is in the `--demonstrations`, and not in the replay.
        steps: How many env steps the transition spans.
        importance: The weight of its loss. None if all weigh the same.
        position: The steps of its episode before it. None without `tracks_episodes`.
        steps_left: The stored steps of its episode from it on. None without `tracks_episodes`.
    """

    age: Array
    is_logged: Array
    steps: Array
    importance: Array | None
    position: Array | None
    steps_left: Array | None


class Transitions(NamedTuple):
    """Samples from the replay: [samples, N, ...]. With memory, sequences lie end to end.

    Attributes:
        inputs: What the policy saw.
        action: What the policy did.
        reward: The discounted sum of up to `n_step` rewards, scaled if rewards are normalised. In a
            game of turns, the opponent's rewards count as negative.
        discount: `gamma` to the power of the steps taken, or 0 where the episode terminated. In a
            game of turns, it is negative where `next_inputs` are the opponent's.
        next_inputs: What followed the steps taken. At a time limit, the final observation.
        valid: False for resets, for a burn-in, and during the warm-up.
        origin: Each one's `Origin`.
    """

    inputs: Inputs
    action: Array
    reward: Array
    discount: Array
    next_inputs: Inputs
    valid: Array
    origin: Origin | None = None


class Window(NamedTuple):
    """The rows of one sample. The default is a single transition.

    A sequence starts from an empty memory. It may run past an episode's end, where the memory is
    emptied again and no return goes on.

    Attributes:
        burn_in: The first rows, which only fill the memory.
        learned: The rows after them, which have a loss.
        ahead: The last rows, from which returns of several steps bootstrap.
    """

    burn_in: int = 0
    learned: int = 1
    ahead: int = 0

    @property
    def length(self) -> int:
        return self.burn_in + self.learned + self.ahead

    def ages(self, age: Array) -> Array:
        """[samples * length, N] Of all rows, given that of each first learned one: [samples, N]."""
        rows = age[:, None] + self.burn_in - jnp.arange(self.length)[:, None]
        return rows.reshape(-1, age.shape[1])

    def is_learned(self, samples: int) -> Array:
        """[samples * length, 1]"""
        row = jnp.arange(samples * self.length)[:, None] % self.length - self.burn_in
        return (row >= 0) & (row < self.learned)


def with_empty_memory(model: Model, steps: Steps) -> Steps:
    memory = model.initial_memory((1, steps.reward.shape[1]))
    return steps._replace(
        inputs=steps.inputs._replace(memory=memory),
        next_inputs=steps.next_inputs._replace(memory=memory),
    )


def discounted(model: Model, steps: Steps, gamma: float) -> tuple[Array, Array]:
    """[samples, N] The `reward` and the `discount` of the transitions that these steps make."""
    reward = steps.reward  # Stored raw, since the normaliser moves.
    if model.reward_scaler is not None:
        reward = model.reward_scaler.center(reward, steps.terminated, gamma)
    discount = jnp.where(steps.terminated, 0.0, gamma)
    if steps.sign is not None:
        discount *= steps.sign
    after_step = jnp.cumprod(jnp.where(steps.is_taken, discount, 1.0), -1)
    before_step = jnp.concatenate([jnp.ones_like(discount[..., :1]), after_step[..., :-1]], -1)
    total = jnp.where(steps.is_taken, before_step * model.scale_reward(reward), 0.0).sum(-1)
    return total, after_step[..., -1]


def at_bootstrap(batch: Samples, values: Array) -> Array:
    """[L, B, ...] What was computed from `next_inputs`, at the end of each transition's steps.

    A memory needs every row, so in a sequence `next_inputs` are only one step ahead.
    """
    if len(values) == 1 or batch.origin is None:
        return values
    time = jnp.arange(len(values))[:, None] + jnp.maximum(batch.origin.steps - 1, 0)
    return jax.vmap(lambda x, rows: x[rows], 1, 1)(values, jnp.minimum(time, len(values) - 1))
