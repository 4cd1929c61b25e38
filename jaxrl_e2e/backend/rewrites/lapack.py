"""Keeps batched linear algebra from deadlocking on CPU.

jaxlib splits a large batch of matrices among XLA's threads, and blocks one of those same
threads until it is done. When all block at once, as with a device on each core, none is left to do
the work. Such a batch can come from orthogonal weights, or from a user's env, network or loss.
"""

from collections.abc import Callable

import jax
from jax import lax
from jax.extend import core

from jaxrl_e2e.backend.analysis.costs import shapes_of
from jaxrl_e2e.core.types import Array

LAPACK = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal"),
}
_MOST_PRODUCTS = 10_000  # In a batch. jaxlib splits none of under 200,000 operations.


def replacement(eqn: core.JaxprEqn) -> Callable[..., Array | list[Array]] | None:
    """For a LAPACK call, the same as a loop over small batches."""
    if eqn.primitive.name not in LAPACK:
        return None
    operands = shapes_of(eqn.invars)
    batch_shape = operands[0].shape[:-2]
    side = max(n for x in operands for n in (1, *x.shape[len(batch_shape) :]))

    def loop(*batches: Array) -> Array | list[Array]:
        results = lax.map(
            lambda row: eqn.primitive.bind(*row, **eqn.params),
            [lax.collapse(x[None], 0, 1 + len(batch_shape)) for x in batches],
            batch_size=max(_MOST_PRODUCTS // side**3, 1),
        )
        return jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), results)

    return loop
