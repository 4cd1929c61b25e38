"""An env's `compute_reward` and `compute_terminated`, as functions of the program's arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl_e2e.backend.cpu import LARGEST_CALLBACK_ARGUMENT
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.goals import ACHIEVED, DESIRED, Comparison, Goals
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError

_Method = Callable[[Any, Any, Any], Any]  # Of an achieved goal, a desired one and an info.
_RESULTS = {"compute_reward": np.float32, "compute_terminated": np.bool_}


def of(env: object, observation_space: spaces.Space, is_hosted: bool) -> Goals:
    """Those of an on-device env, or of one instance of a Python env, which is never stepped."""
    space, layers = _goal_space(observation_space), _layers(env)
    comparisons: list[Comparison | None] = []
    for name, dtype in _RESULTS.items():
        method = next((getattr(x, name) for x in layers if hasattr(x, name)), None)
        try:
            compare = method and (_on_host if is_hosted else _on_device)(method, space, dtype)
        except Exception as error:
            raise UsageError(
                f"--hindsight calls the env's {name}(achieved_goal, desired_goal, info) with an "
                f"empty info, and expects one number, but: {usercode.summarize(error)}"
            ) from error
        comparisons.append(compare)
    reward, is_ending = comparisons
    if reward is None:
        raise UsageError(
            "--hindsight needs the env's method compute_reward(achieved_goal, desired_goal, info). "
            "Add it, and give a single env with one team, in this Python."
        )
    return Goals(reward, is_ending)


def _goal_space(space: spaces.Space) -> spaces.Leaf:
    parts = space if isinstance(space, dict) else {}
    achieved, desired = parts.get(ACHIEVED), parts.get(DESIRED)
    kinds = spaces.Box, spaces.Discrete
    if not (isinstance(achieved, kinds) and isinstance(desired, kinds)) or (
        (achieved.shape, achieved.stored_dtype) != (desired.shape, desired.stored_dtype)
    ):
        raise UsageError(
            f"--hindsight needs a dict observation with the arrays {ACHIEVED} and {DESIRED}, of "
            f"one shape and dtype, but the policy's is {space}."
        )
    return desired


def _layers(env: object) -> list[Any]:
    """From the outermost wrapper to the env. None of them may hide what the reward would be."""
    is_wrapper = "RewardWrapper" in (cls.__name__ for cls in type(env).__mro__)
    if is_wrapper and not hasattr(env, "compute_reward"):
        raise UsageError(
            f"The env's {type(env).__name__} changes its rewards, so those of --hindsight would "
            "differ from them. Take the wrapper out, or give it a compute_reward of its own."
        )
    inner = getattr(env, "env", None)
    return [env] if inner is None else [env, *_layers(inner)]


def _on_device(method: _Method, space: spaces.Leaf, dtype: DTypeLike) -> Comparison:
    def of_pair(*pair: Array) -> Array:
        given = jax.dtypes.canonicalize_dtype(space.dtype)
        achieved, desired = (x.reshape(space.shape).astype(given) for x in pair)
        return jnp.asarray(method(achieved, desired, {}), dtype).reshape(())

    example = jax.ShapeDtypeStruct((space.low.size,), space.stored_dtype)
    jax.eval_shape(of_pair, example, example)
    return jnp.vectorize(of_pair, signature="(n),(n)->()")


def _on_host(method: _Method, space: spaces.Leaf, dtype: DTypeLike) -> Comparison:
    def one_by_one(achieved: np.ndarray, desired: np.ndarray) -> object:
        return [method(*pair, {}) for pair in zip(achieved, desired, strict=True)]

    def at_once(achieved: np.ndarray, desired: np.ndarray) -> object:
        return method(achieved, desired, [{}] * len(achieved))

    def call(form: Callable[..., object], *pair: np.ndarray) -> np.ndarray:
        batches = [np.array(x, space.dtype).reshape(-1, *space.shape) for x in pair]
        return np.asarray(form(*batches), dtype).reshape(len(batches[0]))

    # Few envs say whether a method takes batches. Gymnasium-Robotics' endings do not.
    examples = _example_pairs(space)
    expected = call(one_by_one, *examples)
    try:
        takes_batches = np.allclose(call(at_once, *examples), expected)
    except Exception:
        takes_batches = False
    function = functools.partial(call, at_once if takes_batches else one_by_one)
    return functools.partial(_in_callbacks, function, dtype)


def _example_pairs(space: spaces.Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Goals within the space. Some are achieved, and the others far off."""
    near = np.clip(0, space.low, space.high)
    low, high = np.maximum(space.low, near - 10), np.minimum(space.high, near + 10)
    goals = np.random.default_rng(0).uniform(low, high, (2, 7, *space.shape))
    achieved, desired = goals if space.dtype.kind == "f" else np.rint(goals)
    desired[::3] = achieved[::3]
    return achieved, desired


def _in_callbacks(
    function: Callable[..., np.ndarray], dtype: DTypeLike, achieved: Array, desired: Array
) -> Array:
    *shape, size = achieved.shape
    count = math.prod(shape)
    calls = min(
        math.ceil(achieved.size * achieved.dtype.itemsize / LARGEST_CALLBACK_ARGUMENT), count
    )
    result = jax.ShapeDtypeStruct((math.ceil(count / calls),), dtype)
    pieces = [
        jnp.pad(x.reshape(count, size), ((0, -count % calls), (0, 0)), "edge").reshape(
            calls, -1, size
        )
        for x in (achieved, desired)
    ]
    results = jax.lax.map(
        lambda pair: jax.pure_callback(function, result, *pair, vmap_method="sequential"), pieces
    )
    return results.ravel()[:count].reshape(shape)
