"""Which of its inputs a traced function needs."""

from collections.abc import Callable, Mapping

import jax
from jax.interpreters import partial_eval

from jaxrl_e2e.core.types import Array


def unread(
    function: Callable[..., object], values: Mapping[str, Array], *rest: object
) -> list[str]:
    """The names of those `values` on which no result of `function(values, *rest)` depends."""
    jaxpr = jax.make_jaxpr(function)(dict(values), *rest).jaxpr
    _, is_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return [name for name, read in zip(sorted(values), is_read, strict=False) if not read]
