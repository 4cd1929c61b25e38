"""Values as distributions over evenly spaced atoms (Bellemare et al. 2017)."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core.types import Array


def atoms(low: float, high: float, count: int) -> Array:
    return jnp.asarray(np.linspace(low, high, count, dtype=np.float32))


def mean(logits: Array, atoms: Array) -> Array:
    """[...] from [..., atoms]."""
    return (jax.nn.softmax(logits) * atoms).sum(-1)


def project(values: Array, probabilities: Array, atoms: Array) -> Array:
    """[..., atoms] Each of the values [..., K] shares its probability between the nearest two."""
    last = len(atoms) - 1
    position = jnp.clip((values - atoms[0]) * (last / (atoms[-1] - atoms[0])), 0, last)
    lower = jnp.minimum(position.astype(jnp.int32), last - 1)
    upper_share = probabilities * (position - lower)

    def one(lower: Array, shares: Array) -> Array:
        return jnp.zeros((last, 2), jnp.float32).at[lower].add(shares)

    shares = jnp.stack([probabilities - upper_share, upper_share], -1)
    sums = jnp.vectorize(one, signature="(k),(k,2)->(n,2)")(lower, shares)
    batch = [(0, 0)] * (values.ndim - 1)
    return jnp.pad(sums[..., 0], [*batch, (0, 1)]) + jnp.pad(sums[..., 1], [*batch, (1, 0)])


def cross_entropy(logits: Array, target: Array) -> Array:
    """[...] The target gets no gradient."""
    return -(jax.lax.stop_gradient(target) * jax.nn.log_softmax(logits)).sum(-1)
