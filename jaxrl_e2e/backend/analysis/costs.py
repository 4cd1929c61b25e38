"""The arithmetic and the traffic of a function on one device, counted from its trace.

XLA's own cost analysis counts the body of a loop once, whatever its length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
from jax.extend import core
from jax.interpreters import partial_eval


class Costs(NamedTuple):
    """A branch counts as its costlier side, and a loop of unknown length as one turn.

    Attributes:
        flops: In matrix products and convolutions.
        all_reduced_bytes: Over the data axis.
        operations: Of any kind.
        elements: In their results.
        open_loops: Those whose length depends on data.
        convolutions: How many of the operations are.
    """

    flops: float = 0
    all_reduced_bytes: float = 0
    operations: float = 0
    elements: float = 0
    open_loops: float = 0
    convolutions: float = 0


def of(traced: jax.stages.Traced) -> Costs:
    return of_jaxpr(traced.jaxpr.jaxpr)


def shapes_of(variables: Sequence[core.Var | core.Literal]) -> list[jax.core.ShapedArray]:
    """The shapes and dtypes of an equation's operands or results."""
    return [cast(jax.core.ShapedArray, variable.aval) for variable in variables]


def of_jaxpr(jaxpr: core.Jaxpr) -> Costs:
    # At every level, because JAX does not look for unused results inside a `while`.
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    parts = [Costs()]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inner = [of_jaxpr(part) for part in core.jaxprs_in_params(params)]
        parts.append(Costs(open_loops=name == "while") if inner else _of_operation(equation))
        for part in [max(inner)] if name == "cond" else inner:
            parts.append(Costs(*(x * (params["length"] if name == "scan" else 1) for x in part)))
    return Costs(*map(sum, zip(*parts, strict=True)))


def _of_operation(equation: core.JaxprEqn) -> Costs:
    name, params = equation.primitive.name, equation.params
    operands, results = shapes_of(equation.invars), shapes_of(equation.outvars)
    costs = Costs(operations=1, elements=sum(getattr(x, "size", 0) for x in results))
    if name == "psum":
        return costs._replace(all_reduced_bytes=sum(x.size * x.dtype.itemsize for x in results))
    if name == "dot_general":
        terms: float = math.prod(operands[0].shape[i] for i in params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        kernel, costs = operands[1], costs._replace(convolutions=1)
        taps = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        terms = taps / math.prod(params["lhs_dilation"])
    else:
        return costs
    return costs._replace(flops=2 * results[0].size * terms)
