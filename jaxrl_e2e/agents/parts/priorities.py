"""Drawing rows in proportion to their priorities (Schaul et al. 2016).

Each slot draws from its own rows, so the mesh does not matter. The tree of sums is built anew for
each draw, which takes one pass over the priorities, and so it cannot drift from them.
"""

import math

import jax.numpy as jnp

from jaxrl_e2e.core.types import Array, Shard

_BRANCHES = 16
_LEAST_ERROR = 1e-4  # So that every step can be drawn again.
# In the error of a sequence. The rest is its mean (Kapturowski et al. 2019).
_SHARE_OF_LARGEST = 0.9


def zeros(rows: int, slots: int) -> Array:
    """With rows to spare, so that the lowest level of the tree needs no padded copy."""
    return jnp.zeros((math.ceil(rows / _BRANCHES) * _BRANCHES, slots), jnp.float32)


def draw(priority: Array, shard: Shard, samples: int) -> tuple[Array, Array]:
    """[samples, N] Random rows, and the chance that each had among those of its slot."""
    levels, sums = [], priority
    while len(sums) > 1:
        padded = jnp.pad(sums, ((0, -len(sums) % _BRANCHES), (0, 0)))
        levels.append(padded)
        sums = padded.reshape(-1, _BRANCHES, padded.shape[1]).sum(1)
    slot, random = jnp.arange(priority.shape[1]), shard.uniform(samples, len(levels))
    row = jnp.zeros(random.shape[:2], jnp.int32)
    for depth, level in enumerate(reversed(levels)):
        children = level[row[..., None] * _BRANCHES + jnp.arange(_BRANCHES), slot[:, None]]
        ends = children.cumsum(-1)
        passed = ends[..., :-1] <= random[..., depth, None] * ends[..., -1:]
        row = row * _BRANCHES + jnp.where(ends[..., -1] > 0, passed.sum(-1), 0)
    return row, priority[row, slot] / jnp.maximum(sums[0], 1e-30)


def importance(chance: Array, exponent: Array | float, shard: Shard) -> Array:
    """[samples, N] Weights with a mean of 1. With an exponent of 1 they undo the preference."""
    weight = jnp.where(chance > 0, chance**-exponent, 0.0)
    return weight / jnp.maximum(shard.mean(weight, chance > 0), 1e-30)


def revised(priority: Array, rows: tuple[Array, Array], error: Array, exponent: float) -> Array:
    """With new priorities at these rows [samples, N], from their sequences' errors [L, samples, N].

    An error is NaN where it is not known. Of a row that was drawn twice, the larger counts.
    """
    size = abs(error)
    size = _SHARE_OF_LARGEST * jnp.nanmax(size, 0) + (1 - _SHARE_OF_LARGEST) * jnp.nanmean(size, 0)
    is_known = jnp.isfinite(size) & (priority[rows] > 0)
    known = jnp.where(is_known, rows[0], len(priority)), rows[1]
    cleared = priority.at[known].set(0.0, mode="drop")
    return cleared.at[known].max((size + _LEAST_ERROR) ** exponent, mode="drop")
