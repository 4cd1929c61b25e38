"""Navix: MiniGrid in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.types import Array, EnvState, TimeStep
from jaxrl_e2e.envs.device import DeviceEnv
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system.errors import require, unknown

_TRUNCATION, _TERMINATION = 1, 2  # Navix's step types.
_SYMBOLS = 13  # From -1 to 11. Navix declares fewer than it uses.


def names() -> list[str]:
    return list(require("navix", "suites").registry())


def make(name: str, options: EnvOptions) -> "NavixEnv":
    navix, kwargs = require("navix", "suites"), dict(options.kwargs)
    view = kwargs.get("observation_fn")
    if isinstance(view, str):  # So that JSON can choose it.
        if not hasattr(navix.observations, view):
            raise unknown("observation_fn", view, dir(navix.observations))
        kwargs["observation_fn"] = getattr(navix.observations, view)
    return NavixEnv(navix.make(name, **kwargs), options)


class NavixEnv(DeviceEnv):
    frame_rate = 5

    def __init__(self, env: Any, options: EnvOptions):
        self.env, space = env, env.observation_space
        self.action_space = spaces.Discrete(len(env.action_set))
        example = jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0)).observation)
        self.observation_space = spaces.Box(0, 255, example.shape, example.dtype)
        has_codes = np.max(space.maximum) < _SYMBOLS  # Kinds of thing, which have no order.
        if options.correct_spaces:  # This view declares 256 values.
            has_codes |= getattr(env.observation_fn, "__name__", "") == "symbolic_first_person"
        if has_codes:
            self.observation_space = spaces.Discrete(np.full(example.shape, _SYMBOLS), start=-1)

    def reset_one(self, key: Array) -> tuple[EnvState, TimeStep]:
        state = self.env.reset(jax.random.key_data(key))
        return state, TimeStep(self._observation(state))

    def step_one(self, state: EnvState, action: Array, key: Array) -> tuple[EnvState, TimeStep]:
        state = self.env._step(state, action)  # `step` would also compute a reset every time.
        terminated, truncated = state.step_type == _TERMINATION, state.step_type == _TRUNCATION
        return state, TimeStep(
            self._observation(state), state.reward, terminated, truncated, info=state.info
        )

    def _observation(self, state: EnvState) -> Array:
        """KeyCorridor's locked door is -2, which Navix stores in a byte without a sign."""
        has_codes = isinstance(self.observation_space, spaces.Discrete)
        return state.observation.astype(jnp.int8) if has_codes else state.observation

    def render_one(self, state: EnvState) -> Array:
        return jax.jit(require("navix", "suites").observations.rgb)(state.state)
