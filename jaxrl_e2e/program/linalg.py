"""Keeps batched linear algebra from deadlocking on CPU.

jaxlib shares a large batch of matrices out among XLA's threads, and blocks one of those same
threads until it is done. When all block at once, as with a device on each core, none is left to do
the work. The batch can come from orthogonal weights, or from a user's env, network or loss, so the
traced program is mended as a whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxrl_e2e.types import Array, Tree

LAPACK = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal"),
}
SMALL = 10_000  # Products in a batch. jaxlib shares out none of under 200,000 operations.


def in_small_batches(f: Callable[..., Tree]) -> Callable[..., Tree]:
    """The same function, with each LAPACK call as a loop that even `vmap` leaves a loop."""

    @functools.wraps(f)
    def mended(*args: Tree) -> Tree:
        traced, results = jax.make_jaxpr(f, return_shape=True)(*args)
        flat = core.jaxpr_as_fun(_mend(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    return mended


def _calls_lapack(eqn: core.JaxprEqn) -> bool:
    within = (inner for jaxpr in core.jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return eqn.primitive.name in LAPACK or any(map(_calls_lapack, within))


def _mend(node: Any) -> Any:
    """A program, or any parameter of an equation."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=[_mend_call(e) if _calls_lapack(e) else e for e in node.eqns])
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=_mend(node.jaxpr))
    return jax.tree.map(_mend, node) if isinstance(node, tuple) else node


def _mend_call(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive.name not in LAPACK:
        return eqn.replace(params={name: _mend(x) for name, x in eqn.params.items()})
    operands: list[Any] = [variable.aval for variable in eqn.invars]
    lead = operands[0].shape[:-2]
    side = max(n for x in operands for n in (1, *x.shape[len(lead) :]))
    call = functools.partial(eqn.primitive.bind, **eqn.params)

    @jax.custom_batching.sequential_vmap
    def loop(*batches: Array) -> Tree:
        rows = [lax.collapse(x[None], 0, 1 + len(lead)) for x in batches]
        results = lax.map(lambda row: call(*row), rows, batch_size=max(SMALL // side**3, 1))
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), results)

    either = jax.jit(functools.partial(lax.platform_dependent, cpu=loop, default=call))
    (mended,) = jax.make_jaxpr(either)(*operands).eqns
    return mended.replace(invars=eqn.invars, outvars=eqn.outvars)
