"""Running sums that stay accurate. A plain float32 stops counting at 16.7 million."""

from typing import NamedTuple, Self

import jax.numpy as jnp

from jaxrl_e2e.core.types import Array


class CompensatedSum(NamedTuple):
    """A float32, `high`, with its rounding error, `low`. It counts exactly up to 2**47."""

    high: Array
    low: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> Self:
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    def add(self, x: Array) -> "CompensatedSum":
        """Knuth's two-sum, twice: the second folds the error back in."""
        high, error = _two_sum(self.high, x)
        return CompensatedSum(*_two_sum(high, self.low + error))


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
