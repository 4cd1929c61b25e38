"""Return estimators. Arrays are [T, ...], and `values` has one more row, for what follows.

A row that is not valid holds a final observation. It has no error and passes no trace, so a
truncated step bootstraps from that row's value and nothing crosses between episodes.
"""

import chex
import jax.numpy as jnp

from jaxrl_e2e.backend import tuning
from jaxrl_e2e.core.types import Array, Psum


def gae(
    values: Array, reward: Array, discount: Array, valid: Array, lambda_: Array | float
) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016, equation 16).

    Added to the values they are lambda-returns; with greedy action values, Peng's Q(lambda).

    Args:
        values: [T + 1, N] The state values of `trajectory.inputs_and_final`.
        reward: [T, N] The reward of each step.
        discount: [T, N] The weight of the next value, as `OnPolicyAgent.discount` gives it.
        valid: [T, N] False in a row that holds a final observation. Nothing passes through it.
        lambda_: 0 for one step, 1 for all.

    Returns:
        The advantages [T, N], with 0 in rows that are not valid.
    """
    return _accumulate(reward + discount * values[1:] - values[:-1], discount * lambda_, valid)


def vtrace(
    values: Array,
    reward: Array,
    discount: Array,
    valid: Array,
    ratio: Array,
    lambda_: Array | float = 1.0,
    rho_clip: Array | float = 1.0,
    c_clip: Array | float = 1.0,
) -> tuple[Array, Array]:
    """Value targets and policy-gradient advantages (Espeholt et al. 2018, section 4)."""
    rho, c = jnp.minimum(ratio, rho_clip), lambda_ * jnp.minimum(ratio, c_clip)
    error = reward + discount * values[1:] - values[:-1]
    correction = _accumulate(rho * error, discount * c, valid)
    next_correction = jnp.concatenate([correction[1:], jnp.zeros_like(correction[:1])])
    advantage = rho * (error + discount * lambda_ * next_correction)
    return values[:-1] + correction, jnp.where(valid, advantage, 0.0)


def _accumulate(error: Array, decay: Array, valid: Array) -> Array:
    chex.assert_equal_shape([error, decay, valid])  # A stray axis would broadcast in silence.
    error, decay = jnp.where(valid, error, 0.0), jnp.where(valid, decay, 0.0)
    return tuning.linear_recurrence(error, decay, jnp.zeros_like(error[0]), reverse=True)


def mean_and_variance(x: Array, valid: Array, psum: Psum) -> tuple[Array, Array]:
    """[K] The mean and variance of `x` [K, T, N], over a member's valid rows on all devices."""
    total, count = psum((jnp.where(valid, x, 0.0).sum((1, 2)), valid.sum(dtype=jnp.float32)))
    count = jnp.maximum(count, 1.0)
    mean = total / count
    squares = jnp.where(valid, x - mean[:, None, None], 0.0) ** 2
    return mean, psum(squares.sum((1, 2))) / count


def explained_variance(variance: Array) -> dict[str, Array]:
    """The diagnostic, from the variances of the value errors and of their targets."""
    return {"explained_variance": 1 - variance[0] / jnp.maximum(variance[1], 1e-8)}
