"""What MuJoCo Playground and Brax share: one env's `reset` and `step`, on a model of the robot."""

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.device import DeviceEnv, State
from jaxrl_e2e.envs.repeat import Stepped

RawEnv: TypeAlias = Any  # An env of Brax's or Playground's, or a wrapper of one.
RawState: TypeAlias = Any  # What its `reset` and `step` return.
# MuJoCo's `MjModel`, and for each picture the fields to set in its `MjData`.
Scene: TypeAlias = tuple[Any, list[dict[str, np.ndarray]]]
PhysicsModel: TypeAlias = Any  # MJX's model, or Brax's system, which extends it.
# From a model and a batch of keys to a batch of models, and the axes of its batched fields.
Randomizer = Callable[[PhysicsModel, Array], tuple[PhysicsModel, PhysicsModel]]
_RESETTING_WRAPPERS = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")


def _full_precision() -> AbstractContextManager[None]:
    """An accelerator's default keeps 10 bits or fewer in a product, too few for contact physics."""
    return jax.default_matmul_precision("highest")


def without_training_wrappers(env: RawEnv) -> RawEnv:
    """`DeviceEnv` batches, limits and resets envs itself."""
    return without_wrappers(env, lambda cls: cls.__module__ in _RESETTING_WRAPPERS)


def without_wrappers(env: RawEnv, is_unwanted: Callable[[type], bool]) -> RawEnv:
    if "env" not in vars(env):
        return env
    inner = without_wrappers(env.env, is_unwanted)
    return inner if is_unwanted(type(env)) else _replaced(env, env=inner)


def _replaced(env: RawEnv, /, **attributes: object) -> RawEnv:
    changed = object.__new__(type(env))  # `copy.copy` would recurse in a wrapper's `__getattr__`.
    vars(changed).update(vars(env), **attributes)
    return changed


class RobotEnv(DeviceEnv):
    """Its parameters are factors on the physics. Its state is the env's, and the randomised fields.

    Attributes:
        model_attribute: Where the env keeps its model.
        scaled_fields: For each parameter, the fields of the model that it multiplies.
    """

    model_attribute: str
    scaled_fields: Mapping[str, tuple[str, ...]] = {
        "mass_scale": ("body_mass", "body_inertia", "body_subtreemass"),
        "friction_scale": ("geom_friction", "pair_friction"),
        "damping_scale": ("dof_damping",),
        "motor_scale": ("actuator_gainprm", "actuator_biasprm"),
        "gravity_scale": ("opt.gravity",),
    }

    def __init__(self, env: RawEnv, time_limit: int, randomizer: Randomizer | None = None):
        self.env, self.time_limit, self._randomizer = env, time_limit, randomizer
        self.default_params = dict.fromkeys(self.scaled_fields, 1.0)
        self.frame_rate = 1 / float(env.dt) if hasattr(env, "dt") else None
        self.action_space = spaces.Box(-1, 1, (env.action_size,))
        example = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs
        self.observation_space = jax.tree.map(
            lambda x: spaces.Box(-np.inf, np.inf, x.shape), example
        )

    @property
    def _model(self) -> PhysicsModel:
        return getattr(self.env.unwrapped, self.model_attribute)

    def _scaled(self, model: PhysicsModel, name: str, factor: Array) -> PhysicsModel:
        fields = self.scaled_fields[name]
        return model.tree_replace({x: operator.attrgetter(x)(model) * factor for x in fields})

    def _simulator(self, randomized: dict[int, Array]) -> RawEnv:
        """The env on this episode's model."""
        factors = {n: x for n, x in self.params.items() if not (isinstance(x, float) and x == 1)}
        if not factors and not randomized:
            return self.env
        leaves, structure = jax.tree.flatten(self._model)
        model = jax.tree.unflatten(structure, [randomized.get(i, x) for i, x in enumerate(leaves)])
        for name, factor in factors.items():
            model = self._scaled(model, name, factor)

        def with_model(env: RawEnv) -> RawEnv:
            if "env" in vars(env):
                return _replaced(env, env=with_model(env.env))
            changed = _replaced(env, **{self.model_attribute: model})
            for name, x in vars(env).items():  # Some keep their methods as attributes.
                if getattr(x, "__self__", None) is env:
                    setattr(changed, name, x.__func__.__get__(changed))
            return changed

        return with_model(self.env)

    def _randomize(self, key: Array) -> dict[int, Array]:
        """The model's leaves that the randomiser has drawn, by position."""
        if self._randomizer is None:
            return {}
        drawn, _ = self._randomizer(self._model, jax.random.key_data(key)[None])
        pairs = enumerate(zip(*map(jax.tree.leaves, (drawn, self._model)), strict=True))
        return {i: new[0] for i, (new, old) in pairs if np.ndim(new) > np.ndim(old)}

    def reset_one(self, key: Array) -> tuple[State, TimeStep]:
        model_key, key = jax.random.split(key)
        randomized = self._randomize(model_key)
        with _full_precision():
            state = self._simulator(randomized).reset(jax.random.key_data(key))
        return (state, randomized), TimeStep(state.obs)

    def step_one(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        before, randomized = jax.tree.map(lambda x: x, state)  # `step` changes its dicts in place.
        with _full_precision():
            after = self._simulator(randomized).step(before, action)
        is_done = after.done > 0  # In some tasks that means that the physics gave NaN.
        reward = jnp.where(is_done & ~jnp.isfinite(after.reward), 0.0, after.reward)
        return (after, randomized), TimeStep(after.obs, reward, is_done, info=after.metrics)

    def frames(self, states: list[Stepped]) -> list[np.ndarray] | None:
        from jaxrl_e2e.envs.suites import robot_video

        raw = (self._bound(state)[1][0][0] for state, _ in states)
        return robot_video.draw(*self._model_and_poses(list(raw)))

    def _model_and_poses(self, states: list[RawState]) -> Scene:
        """What to draw for these states."""
        raise NotImplementedError
