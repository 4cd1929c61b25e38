"""Craftax and Craftax-Classic, with their achievements."""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.settings import Setting
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.device import DeviceEnv, State
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.program.metrics import ACHIEVEMENT
from jaxrl_e2e.system.errors import refuse_unknown, require

_LIMIT, _NEVER = "max_timesteps", 2**31 - 1


def names() -> list[str]:
    require("craftax", "craftax")
    return [
        f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
    ]


def family(name: str) -> str | None:
    return "craftax" if "Symbolic" in name else None


def make(name: str, options: EnvOptions) -> "CraftaxEnv":
    refuse_unknown("env argument", options.kwargs, [_LIMIT])
    limit = Setting(f"env_kwargs {_LIMIT}", int, True, None, low=1).read(options.kwargs.get(_LIMIT))
    with contextlib.redirect_stdout(sys.stderr):  # It reports on its textures.
        return CraftaxEnv(name, limit)


class CraftaxEnv(DeviceEnv):
    """Craftax counts its time limit as a death, so that is lifted, and `DeviceEnv` applies it."""

    frame_rate = 10

    def __init__(self, name: str, time_limit: int | None):
        make = require("craftax.craftax_env", "craftax").make_craftax_env_from_name
        self.env = make(name, auto_reset=False)
        self._package = "craftax.craftax_classic" if "Classic" in name else "craftax.craftax"
        self._constants = importlib.import_module(f"{self._package}.constants")
        self._achievements = tuple(x.name.lower() for x in self._constants.Achievement)
        defaults = dataclasses.asdict(self.env.default_params)
        self.time_limit = time_limit or defaults[_LIMIT]
        self.default_params = {n: x for n, x in defaults.items() if np.isscalar(x) and n != _LIMIT}
        self.action_space = spaces.Discrete(self.env.num_actions)
        seen = self.env.observation_space(self.env.default_params)
        self.observation_space = spaces.Box(0, 1, seen.shape)

    @property
    def _raw_params(self) -> object:
        return self.env.default_params.replace(**self.params, **{_LIMIT: _NEVER})

    def reset_one(self, key: Array) -> tuple[State, TimeStep]:
        observation, state = self.env.reset_env(key, self._raw_params)
        return state, TimeStep(observation)

    def step_one(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        observation, state, reward, done, info = self.env.step_env(
            key, state, action, self._raw_params
        )
        # From the state, since Craftax's info has none when the time is up.
        percent = 100 * jnp.float32(state.achievements)
        info |= {
            ACHIEVEMENT + x.name.lower(): percent[x.value] for x in self._constants.Achievement
        }
        return state, TimeStep(observation, reward, terminated=done, info=info)

    def render_one(self, state: State) -> np.ndarray:
        draw = _renderer(self._package, self._constants.BLOCK_PIXEL_SIZE_IMG)
        return np.asarray(draw(state)).astype(np.uint8)


@functools.cache
def _renderer(package: str, block_size: int) -> Callable[[State], Array]:
    with contextlib.redirect_stdout(sys.stderr):
        module = importlib.import_module(f"{package}.renderer")
        return jax.jit(module.make_craftax_pixel_renderer(block_size))
