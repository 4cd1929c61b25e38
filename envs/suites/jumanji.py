"""Jumanji envs."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import masks, spaces
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.device import DeviceEnv, State
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.repeat import Stepped
from jaxrl_e2e.system.errors import UsageError, require

RawEnv: TypeAlias = Any  # One of Jumanji's envs or wrappers.
RawTimeStep: TypeAlias = Any  # A `jumanji.types.TimeStep`.


def names() -> list[str]:
    return sorted(require("jumanji", "suites").registered_environments())


def make(name: str, options: EnvOptions) -> "JumanjiEnv":
    return JumanjiEnv(require("jumanji", "suites").make(name, **options.kwargs), options)


def _unwrapped(env: RawEnv) -> RawEnv:
    """The env without wrappers that batch or reset it, since `DeviceEnv` does both."""
    wrappers = require("jumanji.wrappers", "suites")
    unwanted = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper
    while type(env) in unwanted:
        env = env._env
    inner = env
    while isinstance(inner, wrappers.Wrapper):
        if isinstance(inner, unwanted):
            raise UsageError(
                f"Jumanji's {type(inner).__name__} batches envs or hides their final observations. "
                "Leave it out: envs are batched and reset for you."
            )
        inner = inner._env
    return env


def _space(spec: Any, example: spaces.Nest) -> spaces.Space:
    if not hasattr(spec, "shape"):
        parts = [key for key in spec._specs if key != spaces.MASK_KEY]
        return {key: _space(getattr(spec, key), getattr(example, key)) for key in parts}
    if spec.name == "step_count":  # Declared as a category, and one short of its last value.
        return spaces.Box(0, np.inf, example.shape)
    if hasattr(spec, "num_values") and np.max(spec.num_values) <= 32:
        return spaces.Discrete(spec.num_values)
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return spaces.Box(np.min(low), np.max(high), example.shape, example.dtype)


class JumanjiEnv(DeviceEnv):
    """One policy takes the whole action. A mask over combinations makes them one choice."""

    frame_rate = 5
    _applies_time_limit = False

    def __init__(self, env: RawEnv, options: EnvOptions):
        self.env = env = _unwrapped(env)
        spec, self._masks = env.action_spec, options.mask_actions
        self.time_limit = getattr(env, "time_limit", None)
        example = jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0))[1].observation)
        self.observation_space = _space(env.observation_spec, example)
        self._joint: tuple[int, ...] = ()
        if jnp.issubdtype(spec.dtype, jnp.floating):
            self.action_space = spaces.Box(spec.minimum, spec.maximum, spec.shape)
            return
        n = np.broadcast_to(np.asarray(spec.maximum) - np.asarray(spec.minimum) + 1, spec.shape)
        self.action_space = spaces.Discrete(n, spec.minimum)
        mask = masks.find(example)
        if mask is not None and n.size > 1 and mask.shape == tuple(n.ravel()):
            self._joint, self.action_space = mask.shape, spaces.Discrete(math.prod(mask.shape))

    def reset_one(self, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.reset(jax.random.key_data(key))
        return (state, jnp.int32(0)), self._convert(timestep)

    def step_one(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        action = jnp.stack(jnp.unravel_index(action, self._joint)) if self._joint else action
        inner, timestep = self.env.step(state[0], action)
        # Jumanji reports most time limits as terminations.
        cut = (state[1] + 1 >= (self.time_limit or 2**30)) | timestep.discount.any()
        return (inner, state[1] + 1), self._convert(timestep)._replace(
            reward=jnp.mean(timestep.reward),
            terminated=timestep.last() & ~cut,
            truncated=timestep.last() & cut,
            info=timestep.extras,
        )

    def frames(self, states: list[Stepped]) -> list[np.ndarray]:
        from jaxrl_e2e.envs.suites import drawing

        inner = [jax.tree.map(jnp.asarray, state) for (state, _), _ in states]
        return drawing.of_animation(self.env.animate(inner))

    def _convert(self, timestep: RawTimeStep) -> TimeStep:
        observation = spaces.map_leaves(
            lambda _, space, x: x, self.observation_space, timestep.observation
        )
        mask = masks.find(timestep.observation)
        if mask is not None and self._masks and isinstance(self.action_space, spaces.Discrete):
            # A trapped snake has no legal move, and must still make the one that ends its game.
            mask = mask.ravel() != 0
            masks.check(self.action_space, mask.size)
            mask |= masks.leaves_no_choice(self.action_space, mask)
        return TimeStep(observation, action_mask=mask)
