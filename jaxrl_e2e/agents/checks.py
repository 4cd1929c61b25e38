"""What an agent's methods return, checked while they are traced. Each check returns its value."""

from typing import Any, NoReturn, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.base import Agent, Diagnostics
from jaxrl_e2e.core.types import Array, Inputs, Minibatches
from jaxrl_e2e.system.errors import UsageError

Unchecked: TypeAlias = Any  # Whatever a user's method has returned.
_Pytree = TypeVar("_Pytree")


def _refuse(agent: Agent, method: str, expected: str, got: Unchecked) -> NoReturn:
    shown = jax.tree.map(lambda x: jax.typeof(x).str_short() if hasattr(x, "dtype") else x, got)
    text = repr(shown).replace("'", "")
    raise UsageError(f"{type(agent).__name__}.{method} must return {expected}, not {text:.200}.")


def strongly_typed(tree: _Pytree) -> _Pytree:
    """The tree as arrays. A weak type would turn strong after a step, and compile again."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, arrays)


def params(agent: Agent, result: Unchecked) -> dict[str, Any]:
    if not isinstance(result, dict) or not jax.tree.leaves(result):
        _refuse(agent, "init_params", "a dict of groups of weights", result)
    return jax.tree.map(jnp.float32, result)


def state(agent: Agent, result: Unchecked) -> dict[str, Any]:
    if not isinstance(result, dict):
        _refuse(agent, "init_state", "a dict", result)
    return strongly_typed(result)


def like(agent: Agent, method: str, result: Unchecked, example: _Pytree, what: str = "") -> _Pytree:
    """The result in the dtypes of `example`, whose structure and shapes it must have."""
    if len({jax.tree.structure(result), jax.tree.structure(example)}) > 1:
        _refuse(
            agent, method, f"{what or 'a tree'} like {jax.tree.map(jnp.shape, example)}", result
        )
    for (path, old), new in zip(
        jax.tree.leaves_with_path(example), jax.tree.leaves(result), strict=True
    ):
        if jnp.shape(new) != old.shape:
            name = what + jax.tree_util.keystr(path)
            _refuse(agent, method, f"{name or 'an array'} with shape {old.shape}", new)
    return jax.tree.map(
        lambda x, to: x if getattr(x, "dtype", None) == to.dtype else jnp.asarray(x, to.dtype),
        result,
        example,
    )


def prediction(agent: Agent, result: Unchecked, inputs: Inputs) -> None:
    shape = jax.tree.leaves(inputs.observation)[0].shape[:2]
    if getattr(result, "_fields", ())[:3] != ("logits", "value", "memory"):
        _refuse(agent, "build_network's module", "rl.Prediction(logits, value, memory)", result)
    if jnp.shape(result.value) != shape:
        _refuse(
            agent, "build_network's module", f"a value of shape [T, N], here {shape}", result.value
        )


def noise(agent: Agent, result: _Pytree, length: int) -> _Pytree:
    if any(jnp.shape(x)[:1] != (length,) for x in jax.tree.leaves(result)):
        _refuse(agent, "noise", f"arrays of shape [length, ...], here ({length}, ...)", result)
    return result


def decision(
    agent: Agent, result: Unchecked, inputs: Inputs, example: Array
) -> tuple[Array, Any, Any]:
    """The action, record and memory from `act`. `example` has the shape and dtype of an action."""
    if not isinstance(result, tuple) or len(result) != 3:
        _refuse(agent, "act", "(actions, record, memory)", result)
    action, record, memory = result
    if jnp.issubdtype(example.dtype, jnp.integer) and jnp.result_type(action).kind == "f":
        _refuse(agent, "act", f"integer actions with shape {example.shape}", action)
    if any(jnp.shape(x)[:2] != example.shape[:2] for x in jax.tree.leaves(record)):
        _refuse(agent, "act", f"a record of shape [1, N, ...], here {example.shape[:2]}", record)
    action = like(agent, "act", action, example, "actions")
    return action, record, like(agent, "act", memory, inputs.memory, "a memory")


def prepared(agent: Agent, result: Unchecked) -> tuple[Minibatches, Diagnostics]:
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and isinstance(result[0], Minibatches) and isinstance(result[1], dict)):
        _refuse(agent, "prepare", "(self.make_minibatches(data, shard), dict of scalars)", result)
    if any(map(jnp.ndim, result[1].values())):
        _refuse(agent, "prepare", "diagnostics of shape (), as from shard.mean", result[1])
    return result


def method_of(error: BaseException) -> str | None:
    """The outermost method of an agent that an exception passed through."""
    trace = error.__traceback__
    while trace is not None:
        if isinstance(agent := trace.tb_frame.f_locals.get("self"), Agent):
            return f"{type(agent).__name__}.{trace.tb_frame.f_code.co_name}"
        trace = trace.tb_next
    return None
