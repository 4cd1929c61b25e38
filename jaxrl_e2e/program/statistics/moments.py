"""A running mean and variance, over all of a member's devices."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.backend import tuning
from jaxrl_e2e.core.types import Array, Psum, Shard
from jaxrl_e2e.program.statistics.compensated import CompensatedSum

ROUNDING = 2.0**-26  # Of a float32, relative to its size. No real spread is smaller.


class Moments(NamedTuple):
    """The running mean and variance of each element of an array. Start with `Moments.zeros`.

    They are compensated, since after billions of samples a batch moves them by less than rounding.
    Those of rewards and returns may also hold the `largest` size so far.
    """

    samples: CompensatedSum
    mean: CompensatedSum
    variance: CompensatedSum
    largest: Array | None = None

    @classmethod
    def zeros(cls, shape: tuple[int, ...] = ()) -> "Moments":
        """With no samples yet.

        Args:
            shape: Of one sample.
        """
        return cls.near(jnp.zeros(shape, jnp.float32))

    def update(self, x: Array, valid: Array, shard: Shard) -> "Moments":
        """With the member's valid samples added, from all of its devices.

        Args:
            x: [T, N, ...]
            valid: [T, N]
            shard: As `Agent.update_state` got it.
        """
        return self.merge(x, valid, shard.psum, center=shard.mean(x, valid))

    def standardize(self, x: Array, center: bool = True) -> Array:
        """`(x - mean) / standard deviation`.

        Args:
            x: [..., *shape]
            center: False leaves the mean in.
        """
        return (x - self.mean.high if center else x) * self.scale()

    @classmethod
    def near(cls, guess: Array) -> "Moments":
        """No samples yet. Deviations are squared about the mean, so it starts near the data."""
        zeros = CompensatedSum.zeros(guess.shape)
        return cls(
            CompensatedSum.zeros(()),
            zeros._replace(high=jnp.nan_to_num(guess, posinf=0, neginf=0)),
            zeros,
        )

    def merge(self, x: Array, valid: Array, psum: Psum, center: Array | None = None) -> "Moments":
        """Add the valid rows of [T, N, ...] (Chan et al. 1979).

        Deviations are squared about `center`, by default the mean so far. If that is far from the
        rows, their variance is lost in rounding.
        """
        about = self.mean.high if center is None else center

        def powers(row: Array, valid: Array) -> Array:
            deviation = jnp.where(valid, row.astype(jnp.float32) - about, 0.0)
            return jnp.stack([deviation, deviation**2])

        rows = x.reshape(valid.size, *x.shape[2:]), valid.ravel()
        sums = tuning.sum_over_rows(powers, jnp.zeros((2, *x.shape[2:]), jnp.float32), *rows)
        sums, n = psum((sums, valid.sum(dtype=jnp.float32)))
        offset, square = sums / jnp.maximum(n, 1.0)
        count, shift = self.samples.add(n), offset - self.mean.low
        shift = shift if center is None else shift + (center - self.mean.high)
        share = n / jnp.maximum(count.high, 1.0)
        variance = jnp.maximum(square - offset**2, 0.0) + (1 - share) * shift**2
        return self._replace(
            samples=count,
            mean=self.mean.add(share * shift),
            variance=self.variance.add(share * (variance - self.variance.high)),
        )

    def scale(self, epsilon: Array | float = 0.0) -> Array:
        """One over the standard deviation, however small that is. 1 if all samples were zero."""
        variance = jnp.where(self.samples.high > 0, jnp.maximum(self.variance.high, 0.0), 1.0)
        variance += epsilon + (ROUNDING * self.mean.high) ** 2
        return lax.rsqrt(jnp.where(variance > 0, variance, 1.0))
