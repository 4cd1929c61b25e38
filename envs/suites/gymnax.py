"""gymnax envs, in the current API and in the older one."""

import copy
import dataclasses
import importlib
import inspect
import numbers
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import conversion, masks, spaces
from jaxrl_e2e.core.trees import select
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs import params as env_params
from jaxrl_e2e.envs.device import DeviceEnv, State
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system import fingerprints, usercode
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

_TIME_LIMITS = ("max_steps_in_episode", "max_steps", "max_episode_steps")
_NEVER = 2**30


RawEnv: TypeAlias = Any  # An env of gymnax's, or a wrapper or an imitation of one.
Params: TypeAlias = Any  # Its parameters: usually a dataclass.
# For a process that we started. A user's process is never left with stand-ins for its modules.
defers_plotting_imports = False


class _Deferred(ModuleType):
    """Stands in for a module until something in it is used."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or sys.modules.get(self.__name__) is self:
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


def _constructors() -> Mapping[str, Callable[..., RawEnv]]:
    """Importing gymnax starts JAX's backend, and imports plotting libraries for over a second."""
    plotting = {"matplotlib.pyplot", "seaborn"} - sys.modules.keys()
    deferred = plotting if defers_plotting_imports and "gymnax" not in sys.modules else set()
    sys.modules.update({name: _Deferred(name) for name in deferred})
    try:
        return importlib.import_module("gymnax").registration._registry
    finally:
        for name in deferred:
            del sys.modules[name]


def names() -> list[str]:
    return list(_constructors())


def make(name: str, options: EnvOptions) -> "GymnaxEnv":
    kwargs = options.kwargs
    if name.startswith("MNISTBandit"):
        raise UsageError(
            f"{name} downloads a data set, which is not supported. Choose another env."
        )
    constructor = _constructors()[name]
    accepted = usercode.arguments_of(constructor)
    env = constructor(**{key: value for key, value in kwargs.items() if key in accepted})
    rest = {key: value for key, value in kwargs.items() if key not in accepted}
    return adapt(env, None, options, rest, accepted)


def adapt(
    env: RawEnv,
    factory_params: Params,
    options: EnvOptions,
    values: Mapping[str, object],
    arguments: list[str],
) -> "GymnaxEnv":
    """An env whose parameters are `options.params`, else its factory's, else its defaults.

    Args:
        env: A gymnax env.
        factory_params: Those that its factory gave, or None.
        options: Its `params` may also be some of the fields by name.
        values: Env arguments that the constructor did not take, which set fields too.
        arguments: Those that the constructor takes, for messages.
    """
    given, base = options.params, env.default_params if factory_params is None else factory_params
    variation = None
    if given is None or (isinstance(given, Mapping) and (_fields(base) or not given)):
        fixed, variation = env_params.split(given or {}, _fields(base))
        given = _with_values(base, fixed, [])
    if variation and (name := next(filter(variation.defaults.__contains__, _TIME_LIMITS), None)):
        raise UsageError(
            f"The time limit {name} cannot vary. {env_params.ONE_RUN_EACH.format(name)}"
        )
    kept = {name: x for name, x in values.items() if name not in options.overriding_params}
    adapter = GymnaxEnv(env, _with_values(given, kept, arguments))
    adapter._params_from_kwargs, adapter._base_params = values, base
    adapter._changed_params, adapter._variation = _changed_fields(given, base), variation
    return adapter


def _changed_fields(params: Params, defaults: Params) -> dict[str, object]:
    """The fields of an env's parameters that differ from its defaults."""
    if not _fields(params):
        is_default = fingerprints.of(params) == fingerprints.of(defaults)
        return (
            {} if is_default else dict(params) if isinstance(params, Mapping) else {"all": params}
        )

    def is_same(a: Any, b: Any) -> bool:
        are_numbers = all(isinstance(x, numbers.Number | np.ndarray | jax.Array) for x in (a, b))
        return np.array_equal(a, b) if are_numbers else fingerprints.of(a) == fingerprints.of(b)

    return {n: x for n, x in _fields(params).items() if not is_same(x, getattr(defaults, n, None))}


def _with_values(params: Params, values: Mapping[str, object], arguments: list[str]) -> Params:
    """The env's parameters with some replaced, each by a value of its default's kind."""
    refuse_unknown("env argument", values, [*arguments, *_fields(params)])
    changes = {key: env_params.checked(key, x, getattr(params, key)) for key, x in values.items()}
    return dataclasses.replace(params, **changes) if changes else params


def _fields(params: Params) -> dict[str, Any]:
    fields = dataclasses.fields(params) if dataclasses.is_dataclass(params) else ()
    return {field.name: getattr(params, field.name) for field in fields}


def is_gymnax(env: RawEnv) -> bool:
    return hasattr(env, "default_params") and callable(getattr(env, "action_space", None))


def _overrides(env: RawEnv, method: str) -> bool:
    """Whether the env defines a method, rather than inheriting gymnax's default."""
    owner = next((cls for cls in type(env).__mro__ if method in vars(cls)), None)
    return owner is not None and owner.__module__ != "gymnax.environments.environment"


def _is_wrapped(env: RawEnv) -> bool:
    """Whether `step_env` and `reset_env` would skip some of what `step` and `reset` do."""
    has_raw_step = any("step_env" in vars(cls) for cls in type(env).__mro__)  # Not by forwarding.
    return _overrides(env, "step") or _overrides(env, "reset") or not has_raw_step


class GymnaxEnv(DeviceEnv):
    """Uses `step_env` and `reset_env`, which neither reset by themselves nor apply the limit.

    A wrapper offers only `step`, which does both. The older API folds the time limit into `done`.
    So these envs are also stepped with their limit lifted, which shows the final observation and
    whether the episode would have gone on. The compiler shares the work of the two steps.
    """

    _applies_time_limit = False
    _base_params: Params  # Before any of the user's changes.

    def __init__(self, env: RawEnv, params: Params):
        self.env, self.params = env, params
        self._is_wrapped = _is_wrapped(env)
        self._separates_limit = _overrides(env, "is_terminated") or _overrides(env, "is_truncated")
        self._separates_limit |= type(env).__module__.startswith("gymnax.environments")
        limits = {name: getattr(params, name) for name in _TIME_LIMITS if name in _fields(params)}
        self._unlimited_params = (
            dataclasses.replace(params, **dict.fromkeys(limits, _NEVER)) if limits else params
        )
        if limits.get(_TIME_LIMITS[0]) == 1 and not _declares(params, _TIME_LIMITS[0]):
            del limits[_TIME_LIMITS[0]]  # The base class's placeholder, which `step` would apply.
            self.params = self._unlimited_params if self._is_wrapped and not limits else params
        self.time_limit = next((int(limit) for limit in limits.values() if limit is not None), None)
        self.action_space = conversion.convert_action(env.action_space(params))
        example = jax.eval_shape(lambda: self._reset_env(jax.random.key(0))[0])
        declared = conversion.convert(env.observation_space(params))
        self.observation_space = spaces.map_leaves(self._observed, declared, example)
        self._info_has_final = self._is_wrapped and self._keeps_final_observation()

    def _with_params(self, values: Mapping[str, object]) -> Self:
        changed = copy.copy(self)
        changed.params = dataclasses.replace(self.params, **values)
        changed._unlimited_params = dataclasses.replace(self._unlimited_params, **values)
        return changed

    def _default_values(self) -> dict[str, Any]:
        base = self._base_params
        return base if isinstance(base, dict) else _fields(base)

    def _spaces_and_limit(self) -> tuple[object, object, object]:
        limits = [getattr(self.params, name, None) for name in _TIME_LIMITS]
        return self.env.observation_space(self.params), self.env.action_space(self.params), limits

    def _keeps_final_observation(self) -> bool:
        """Whether `info["final_observation"]` has been through the same wrappers as the others."""

        @jax.jit
        def first_step(key: Array) -> tuple[spaces.Nest, spaces.Nest, Array]:
            space = getattr(self.action_space, "parts", self.action_space)
            state = self._reset_env(key)[1]
            action = spaces.map_leaves(
                lambda _, x: jnp.asarray(np.clip(0, x.low, x.high), x.stored_dtype),
                cast(spaces.Space, space),
            )
            observation, _, _, *flags, info = self.env.step(key, state, action, self.params)
            return observation, (info or {}).get("final_observation"), jnp.array(flags).any()

        with jax.ensure_compile_time_eval():
            observation, final, has_ended = first_step(jax.random.key(0))
        if jax.tree.map(jnp.shape, final) != jax.tree.map(jnp.shape, observation):
            return False
        return bool(has_ended) or jax.tree.all(jax.tree.map(np.allclose, final, observation))

    def _observed(self, path: str, space: spaces.Leaf, x: Array) -> spaces.Leaf:
        """Declared shapes and dtypes are not always those that the env gives."""
        if isinstance(space, spaces.Discrete) or space.in_set:
            return space
        if type(self.env).__module__.startswith("gymnax.environments.minatar"):
            return spaces.Box(0, 1, x.shape, "uint8")  # A quarter of the memory traffic.
        low, high = (space.low, space.high) if space.shape == x.shape else (-np.inf, np.inf)
        return spaces.Box(low, high, x.shape, x.dtype)

    def _reset_env(self, key: Array) -> tuple[spaces.Nest, State]:
        return (self.env.reset if self._is_wrapped else self.env.reset_env)(key, self.params)

    def _as_stored(self, observation: spaces.Nest) -> spaces.Nest:
        def cast(path: str, space: spaces.Leaf, x: Array) -> Array:
            return jnp.asarray(x).astype(space.stored_dtype)

        return spaces.map_leaves(cast, self.observation_space, observation)

    def reset_one(self, key: Array) -> tuple[State, TimeStep]:
        observation, state = self._reset_env(key)
        timestep = TimeStep(self._as_stored(observation), action_mask=masks.find(observation))
        return (state, jnp.int32(0)), timestep

    def step_one(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        before, time = state[0], state[1] + 1
        step = self.env.step if self._is_wrapped else self.env.step_env
        observation, after, reward, *flags, info = step(key, before, action, self.params)
        terminated, truncated = jnp.bool_(flags[0]), time >= (self.time_limit or _NEVER)
        if self._is_wrapped or not self._separates_limit:
            unlimited = step(key, before, action, self._unlimited_params)
            if len(flags) == 2:  # A wrapper may add a limit, or take several steps.
                truncated |= jnp.bool_(flags[1])
            truncated |= terminated & ~jnp.bool_(unlimited[3])
            terminated &= jnp.bool_(unlimited[3])
            if self._is_wrapped:
                final = unlimited[0]
                if self._info_has_final:  # The wrapper's limit may have ended that step too.
                    has_ended = jnp.array(unlimited[3:-1]).any()
                    final = select(has_ended, info["final_observation"], final)
                observation = select(truncated & ~terminated, final, observation)
        elif _overrides(self.env, "is_truncated"):
            truncated = self.env.is_truncated(after, self.params)
        mask = masks.find(observation, info)
        timestep = TimeStep(
            self._as_stored(observation), reward, terminated, truncated, action_mask=mask
        )
        return (after, time), timestep._replace(info=info)

    def render_one(self, state: State) -> np.ndarray | None:
        if not hasattr(self.env, "render"):
            return None
        from jaxrl_e2e.envs.suites import drawing

        return drawing.of_drawing(self.env.render(state[0], self.params))


def _declares(params: Params, field: str) -> bool:
    classes = (
        cls for cls in type(params).__mro__ if cls.__module__ != "gymnax.environments.environment"
    )
    return any(field in inspect.get_annotations(cls) for cls in classes)
