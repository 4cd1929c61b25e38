"""Matrix products in the forms that XLA:CPU gives to its fastest kernels.

Those read the left operand row by row, and take bfloat16 only if the result is float32. A weight's
gradient reads its left operand by column, and a bfloat16 layer asks for a bfloat16 result.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxrl_e2e.backend.analysis.costs import shapes_of
from jaxrl_e2e.core.types import Array

_NARROW = 16  # Rows or columns of a result. For more, transposing costs what it gains.


def replacement(eqn: core.JaxprEqn) -> Callable[[Array, Array], Array] | None:
    """For a product in bfloat16, or the gradient of a narrow layer, the same in the fast form."""
    if eqn.primitive.name != "dot_general":
        return None
    left, right = shapes_of(eqn.invars)
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    if batch or not summed or not (left.size and right.size) or left.dtype != right.dtype:
        return None
    shorter_side = min(left.size, right.size) // math.prod(left.shape[axis] for axis in summed)
    is_narrow_gradient = left.ndim - 1 not in summed and 1 < shorter_side <= _NARROW
    if left.dtype == jnp.bfloat16 or (left.dtype == jnp.float32 and is_narrow_gradient):
        return functools.partial(_by_rows, eqn.params, shapes_of(eqn.outvars)[0])
    return None


def _by_rows(params: dict[str, Any], result: Any, left: Array, right: Array) -> Array:
    left_summed, right_summed = params["dimension_numbers"][0]
    depth = math.prod(left.shape[axis] for axis in left_summed)
    is_transposed = left.ndim - 1 not in left_summed
    rows = jnp.moveaxis(left, left_summed, range(-len(left_summed), 0)).reshape(-1, depth)
    columns = jnp.moveaxis(right, right_summed, range(len(right_summed))).reshape(depth, -1)
    product = functools.partial(
        jnp.matmul, precision=params["precision"], preferred_element_type=jnp.float32
    )
    keep = lax.optimization_barrier  # Or XLA would fold each transpose back into the product.
    if not is_transposed:
        flat = product(rows, columns)
    elif columns.shape[1] < len(rows):  # The smaller operand is the cheaper one to transpose.
        flat = keep(product(keep(columns.T), rows.T)).T
    else:
        flat = product(keep(rows), columns)
    return flat.reshape(result.shape).astype(result.dtype)
