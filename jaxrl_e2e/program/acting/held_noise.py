"""`--noise_hold`: exploration that is correlated in time.

Noise that is new in each step cancels out, so a system with inertia goes nowhere, and a walk on a
grid covers only the root of its length. Noise that is held pushes one way for a while. Each step's
noise has the distribution that it had, so the probability of an action does not change.
"""

import jax
import jax.numpy as jnp

from jaxrl_e2e.core.types import Array, Clock, Noise

_HELD_PART = 0.5  # Of the run. A policy that is to act without the hold must also learn without it.


def held(noise: Noise, key: Array, longest: Array | float, clock: Clock) -> Noise:
    """One slot's noise [length, ...], where most steps repeat the one before.

    The mean length of a hold is drawn for each slot and rollout, log-uniformly from 1 to `longest`,
    so some slots suit the env whatever its time scale. The upper end falls to 1 in mid-run.
    """
    length = len(jax.tree.leaves(noise)[0])
    draws = jax.random.uniform(key, (1 + length,))
    mean_hold = longest ** (draws[0] * jnp.maximum(1 - clock.progress / _HELD_PART, 0))
    is_renewed = draws[1:] * mean_hold < 1
    source = jax.lax.cummax(jnp.where(is_renewed, jnp.arange(length), 0))
    return jax.tree.map(lambda x: x[source], noise)
