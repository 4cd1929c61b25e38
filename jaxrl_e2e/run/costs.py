"""The arithmetic and the traffic of one update on one device, counted from the traced program.

XLA's own cost analysis counts the body of a loop once, whatever its length.
"""

import math
from typing import Any, NamedTuple

from jax.extend import core
from jax.interpreters import partial_eval


class Costs(NamedTuple):
    flops: float = 0  # In matrix products and convolutions.
    pooled_bytes: float = 0  # All-reduced over the data axis.


def of(traced: Any) -> Costs:
    return _walk(traced.jaxpr.jaxpr)


def _walk(jaxpr: Any) -> Costs:
    flops = pooled = 0.0
    # At every level, because JAX does not look for unused results inside a `while`.
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = (
                equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0]
            )
            flops += 2 * equation.outvars[0].aval.size * math.prod(summed)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            taps = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            flops += 2 * equation.outvars[0].aval.size * taps / math.prod(params["lhs_dilation"])
        elif name == "psum":
            pooled += sum(v.aval.size * v.aval.dtype.itemsize for v in equation.outvars)
        # The only `while` with products in it is the loop over updates, which counts once.
        inner = [_walk(part) for part in core.jaxprs_in_params(params)]
        for part in [max(inner)] if name == "cond" else inner:
            times = params["length"] if name == "scan" else 1
            flops, pooled = flops + times * part.flops, pooled + times * part.pooled_bytes
    return Costs(flops, pooled)
