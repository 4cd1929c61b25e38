"""Values as distributions over evenly spaced atoms (Bellemare et al. 2017)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.types import Array, Env
from jaxrl_e2e.system.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Atoms:
    """`count` evenly spaced values from `low` to `high`, on which a distribution lies."""

    low: float
    high: float
    count: int

    @property
    def values(self) -> Array:
        return jnp.asarray(np.linspace(self.low, self.high, self.count, dtype=np.float32))

    def mean(self, logits: Array) -> Array:
        """[...] The means of the distributions with these logits [..., atoms]."""
        return (jax.nn.softmax(logits) * self.values).sum(-1)

    def project(self, values: Array, probabilities: Array) -> Array:
        """[..., atoms] Each value [..., K] shares its probability between the nearest two atoms."""
        last, atoms = self.count - 1, self.values
        position = jnp.clip((values - atoms[0]) * (last / (atoms[-1] - atoms[0])), 0, last)
        lower = jnp.minimum(position.astype(jnp.int32), last - 1)
        upper_share = probabilities * (position - lower)

        def one(lower: Array, shares: Array) -> Array:
            return jnp.zeros((last, 2), jnp.float32).at[lower].add(shares)

        shares = jnp.stack([probabilities - upper_share, upper_share], -1)
        sums = jnp.vectorize(one, signature="(k),(k,2)->(n,2)")(lower, shares)
        batch = [(0, 0)] * (values.ndim - 1)
        return jnp.pad(sums[..., 0], [*batch, (0, 1)]) + jnp.pad(sums[..., 1], [*batch, (1, 0)])


def atoms_for(count: int, is_given: bool, env: Env, has_unknown_range: bool) -> int:
    """The atoms of a run. Where values cannot be distributions, a default yields to 1."""
    has_choices = isinstance(env.action_space, spaces.Discrete) and env.action_space.shape
    if count == 1 or not (has_choices or has_unknown_range):
        return count
    if is_given:
        why = (
            "The value of a multi-discrete action is a sum over its choices"
            if has_choices
            else "With --hindsight, rewards cannot be scaled to fit atoms"
        )
        raise UsageError(f"{why}, so values are not distributions. Leave out --num_atoms.")
    return 1


def cross_entropy(logits: Array, target: Array) -> Array:
    """[...] Of logits against probabilities, both [..., atoms]. The target gets no gradient."""
    return -(jax.lax.stop_gradient(target) * jax.nn.log_softmax(logits)).sum(-1)
