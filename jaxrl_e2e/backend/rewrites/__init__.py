"""Replacing the operations of a traced program that the CPU runs badly.

They can come from a user's env, network or loss, or from a gradient that JAX has derived, so the
program is rewritten as a whole. Other platforms keep the original operations.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core

from jaxrl_e2e.backend.analysis.costs import shapes_of
from jaxrl_e2e.backend.rewrites import convolutions, lapack, products

_Result = TypeVar("_Result")


def with_cpu_rewrites(f: Callable[..., _Result]) -> Callable[..., _Result]:
    """The same function, with LAPACK calls in small batches, and layers in their fast forms."""

    @functools.wraps(f)
    def rewritten(*args: object) -> _Result:
        traced, results = jax.make_jaxpr(f, return_shape=True)(*args)
        flat = core.jaxpr_as_fun(_rewrite(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    return rewritten


def _replacement(eqn: core.JaxprEqn) -> Callable[..., object] | None:
    return lapack.replacement(eqn) or convolutions.replacement(eqn) or products.replacement(eqn)


def _needs_rewrite(eqn: core.JaxprEqn) -> bool:
    within = (inner for jaxpr in core.jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return _replacement(eqn) is not None or any(map(_needs_rewrite, within))


def _rewrite(node: Any) -> Any:
    """A program, or any parameter of an equation, with the operations in it replaced."""
    if isinstance(node, core.Jaxpr):
        return node.replace(
            eqns=[_rewrite_equation(e) if _needs_rewrite(e) else e for e in node.eqns]
        )
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=_rewrite(node.jaxpr))
    return jax.tree.map(_rewrite, node) if isinstance(node, tuple) else node


def _rewrite_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if (replacement := _replacement(eqn)) is None:
        return eqn.replace(params={name: _rewrite(x) for name, x in eqn.params.items()})
    # A later `vmap` must not turn it back into one large call.
    on_cpu = jax.custom_batching.sequential_vmap(replacement)
    original = functools.partial(eqn.primitive.bind, **eqn.params)
    either = jax.jit(functools.partial(lax.platform_dependent, cpu=on_cpu, default=original))
    (replaced,) = jax.make_jaxpr(either)(*shapes_of(eqn.invars)).eqns
    return replaced.replace(invars=eqn.invars, outvars=eqn.outvars)
