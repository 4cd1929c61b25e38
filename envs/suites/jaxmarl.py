"""JaxMARL's envs, whose agents all act at every step."""

import contextlib
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import conversion, spaces
from jaxrl_e2e.core.padding import AgentSpaces, Padding
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.device import DeviceEnv, State
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import robots
from jaxrl_e2e.system.errors import UsageError, refuse_unknown, require

_MAP_PREFIX = "SMAX_"  # Of a name for one of SMAX's maps, against its scripted enemy.
_SHAPING = "reward_shaping"  # The weight of Overcooked's `shaped_reward`.
_MASK_METHODS = ("get_legal_moves", "get_avail_actions")

Layer: TypeAlias = Any  # An env, or a wrapper around one.
RawState: TypeAlias = Any  # The state of a layer.
ByAgent: TypeAlias = dict[str, Array]
Ending: TypeAlias = Callable[[Array, RawState, ByAgent], Array]  # Whether a step is the last.


def _package() -> ModuleType:
    with contextlib.redirect_stdout(io.StringIO()):  # It reports on its optional parts.
        return require("jaxmarl", "games")


def _maps() -> dict[str, object]:
    return _package().environments.smax.smax_env.MAP_NAME_TO_SCENARIO


def names() -> list[str]:
    return [*_package().registered_envs, *(_MAP_PREFIX + name for name in _maps())]


def family(name: str) -> str | None:
    return "smax" if "SMAX" in name else None


def make(name: str, options: EnvOptions) -> "JaxMarlEnv":
    kwargs = dict(options.kwargs)
    if name.startswith(_MAP_PREFIX):
        name, kwargs["scenario"] = "HeuristicEnemySMAX", name.removeprefix(_MAP_PREFIX)
    if isinstance(scenario := kwargs.get("scenario"), str):
        refuse_unknown("SMAX map", [scenario], _maps())
        kwargs["scenario"] = _maps()[scenario]
    with contextlib.redirect_stdout(io.StringIO()):
        return JaxMarlEnv(_package().make(name, **kwargs), options)


def _action_space(space: Any) -> spaces.ActionSpace:
    choices = getattr(space, "num_categories", None)
    return conversion.convert_action(space) if choices is None else spaces.Discrete(choices)


def _parts(env: Layer) -> dict[str, Layer]:
    """The layers that this one wraps, by attribute."""
    others = {n: x for n, x in vars(env).items() if x is not env and not isinstance(x, type)}
    return {name: x for name, x in others.items() if hasattr(x, "step_env")}


def _layers(env: Layer) -> list[Layer]:
    """The env and all that it wraps, from the outside in."""
    return [env, *(layer for part in _parts(env).values() for layer in _layers(part))]


def _defines(env: Layer, name: str) -> bool:
    """Whether a layer has this attribute itself. A wrapper passes other names on."""
    return name in vars(env) or hasattr(type(env), name)


def _is_brax(env: Layer) -> bool:
    return any(cls.__name__ == "MABraxEnv" for cls in type(env).__mro__)


def _without_resets(env: Layer, more_steps: int = 0, is_guarded: bool = True) -> Layer:
    """A copy whose `step` returns an episode's last observation, not the next one's first.

    Wrappers override `step`, which at the bottom is `step_env` and a reset. Here it is `step_env`.

    Args:
        env: With its wrappers.
        more_steps: Added to `max_steps`.
        is_guarded: Whether a `step` that calls `reset` is refused. A `step_env` may call it.
    """
    base, cls = _package().environments.multi_agent_env.MultiAgentEnv, type(env)
    if isinstance(env, base):  # This comes just before `base`, so `super().step` reaches it too.

        def step(
            self: Layer, key: Array, state: RawState, actions: ByAgent, *_: Any, **__: Any
        ) -> Any:
            return self.step_env(key, state, actions)

        cls = type(cls.__name__, (cls, type("WithoutResets", (base,), {"step": step})), {})
    copy = object.__new__(cls)  # `copy.copy` would recurse in a wrapper's `__getattr__`.
    parts = {name: _without_resets(x, more_steps, is_guarded) for name, x in _parts(env).items()}
    vars(copy).update(vars(env), **parts)
    if _is_brax(env):
        copy.env = robots.without_wrappers(env.env, lambda x: x.__name__ == "AutoResetWrapper")
    if more_steps and getattr(env, "max_steps", None):
        vars(copy)["max_steps"] = env.max_steps + more_steps
    if is_guarded:
        unguarded = _without_resets(env, more_steps, is_guarded=False)
        vars(copy).update(reset=_refuse_reset, step_env=unguarded.step_env)
    for missing, other in (("step", "step_env"), ("step_env", "step")):
        if not _defines(env, missing) and _defines(env, other):
            vars(copy)[missing] = getattr(copy, other)
    return copy


def _refuse_reset(*_: object, **__: object) -> NoReturn:
    raise UsageError(
        "The JaxMARL env, or a wrapper of it, calls `reset` in its own `step`, which hides an "
        "episode's last observation. Leave resetting to `super().step`, or to the `step` of the "
        "env that it wraps."
    )


def _first_state(env: Layer) -> RawState:
    return jax.eval_shape(env.reset, jax.random.key(0))[1]


def _state_finder(env: Layer, inner: Layer) -> Callable[[RawState], RawState]:
    """From the state of `env` to that of a layer inside, which wrappers may nest in theirs."""
    if inner is env:
        return lambda state: state
    wanted: object = jax.tree.structure(_first_state(inner))

    def fits(part: RawState) -> bool:
        return wanted == jax.tree.structure(part)

    def find(state: RawState) -> RawState:
        found = list(filter(fits, jax.tree.leaves(state, is_leaf=fits)))
        if len(found) > 1 and hasattr(state, "env_state"):
            return find(state.env_state)
        if len(found) != 1:
            raise UsageError(
                f"The state of {type(inner).__name__} is needed, and its wrappers' state holds "
                f"{len(found)} of that form. Keep it unchanged, in a field named env_state."
            )
        return found[0]

    return find


def _mask_reader(env: Layer) -> Callable[[RawState], ByAgent] | None:
    """From the state of `env` to each agent's legal actions, if it says which those are."""
    owners = ((x, name) for x in _layers(env) for name in _MASK_METHODS if _defines(x, name))
    owner, name = next(owners)
    try:
        if jax.eval_shape(getattr(owner, name), _first_state(owner)) is None:
            return None
    except NotImplementedError:
        return None
    find = _state_finder(env, owner)
    return lambda state: getattr(owner, name)(find(state))


class JaxMarlEnv(DeviceEnv):
    """Its state is JaxMARL's, and the steps so far.

    Only the end of the whole episode counts: a dead unit is `done` while its team goes on earning.
    JaxMARL has one flag for that and for the time limit, so they are told apart here.
    """

    _applies_time_limit = False  # Some envs end one step after their `max_steps`.

    def __init__(self, env: Layer, options: EnvOptions):
        self.env, self.agent_names = env, tuple(map(str, env.agents))
        self.num_agents, layers = len(env.agents), _layers(env)
        self._raw_step = _without_resets(env).step
        limits = (getattr(x, "max_steps", None) for x in layers)
        self._max_steps = min(filter(None, limits), default=None)
        self.time_limit = self._max_steps and self._max_steps + 1
        self._brax_state = self._battle_state = None
        for layer in layers:
            if _is_brax(layer):
                self._brax_state = _state_finder(env, layer)
                length = -(-layer.episode_length // layer.action_repeat)
                self.time_limit = min(length, self.time_limit or length)
            if _defines(layer, "won_battle_bonus") and _defines(layer, "agent_ids"):
                self._battle, self._battle_state = layer, _state_finder(env, layer)
        if any("overcooked" in type(layer).__module__ for layer in layers):
            self.default_params = {_SHAPING: 0.0}
        seen, state = jax.eval_shape(env.reset, jax.random.key(0))
        self._shows_state = options.central_critic and spaces.WORLD_KEY in seen
        self._masks = _mask_reader(env)
        is_masked = self._masks is not None

        def box(name: object) -> spaces.Box:
            """From a real observation, since several envs declare another shape."""
            return spaces.Box(-np.inf, np.inf, seen[name].shape)

        each = [
            AgentSpaces(box(agent), _action_space(env.action_space(agent)), is_masked)
            for agent in env.agents
        ]
        self.padding = padding = Padding.if_needed(each)
        self.observation_space = padding.observation_space if padding else each[0].observation
        self.action_space = padding.action_space if padding else each[0].action
        if self._shows_state:
            world = box(spaces.WORLD_KEY)
            self.observation_space = spaces.with_world_state(self.observation_space, world)
        self._has_ended_anyway = None
        if self._max_steps and not self._battle_state:
            self._has_ended_anyway = self._ending_without_limit(state)

    def _ending_without_limit(self, state: RawState) -> Ending | None:
        """Whether a step ends the episode even with a later `max_steps`.

        The compiler keeps only what that flag needs. None if the flag does not depend on
        `max_steps`, as when the env has copied the number elsewhere.
        """

        def ending(more_steps: int) -> Ending:
            step = _without_resets(self.env, more_steps).step
            return lambda key, state, actions: step(key, state, actions)[3]["__all__"]

        def program(function: Ending) -> str:
            def flag(key: Array, state: RawState, action: Array) -> Array:
                return function(key, state, self._by_agent(action))

            return jax.jit(flag).lower(jax.random.key(0), state, self._action_shape(1)).as_text()

        later = ending(2)
        try:
            return later if program(later) != program(ending(3)) else None
        except (TypeError, ValueError):  # The number is also a shape. Other faults recur in `step`.
            return None

    def _show(self, seen: ByAgent, state: RawState) -> TimeStep:
        legal, each = self._masks and self._masks(state), []
        for number, agent in enumerate(self.env.agents):
            observation, mask = jnp.float32(seen[agent]), legal and legal[agent] != 0
            if self.padding:
                observation, mask = self.padding.pad(number, observation, mask), None
            if self._shows_state:
                observation = spaces.with_world_state(observation, seen[spaces.WORLD_KEY])
            each.append((observation, mask))
        observation, mask = jax.tree.map(lambda *x: jnp.stack(x), *each)
        return TimeStep(observation, action_mask=mask)

    def _action_of(self, number: int, action: Array) -> Array:
        if not self.padding:
            return action
        space = self.padding.spaces_of_agent(number).action
        return self.padding.action_of(number, action).astype(space.stored_dtype)

    def _by_agent(self, action: Array) -> ByAgent:
        return {agent: self._action_of(i, action[i]) for i, agent in enumerate(self.env.agents)}

    def _outcome(self, state: RawState) -> tuple[Array, Array]:
        """Whether a side of the battle has no unit left, and whether each agent's has won."""
        alive, allies = state.unit_alive, self._battle.num_allies
        sides = jnp.stack([alive[:allies].any(), alive[allies:].any()])
        side = np.array([self._battle.agent_ids[x] >= allies for x in self.env.agents], int)
        return ~sides.all(), sides[side] & ~sides[1 - side]

    def reset_one(self, key: Array) -> tuple[State, TimeStep]:
        seen, state = self.env.reset(key)
        return (state, jnp.int32(0)), self._show(seen, state)

    def step_one(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        agents, steps, actions = self.env.agents, state[1] + 1, self._by_agent(action)
        seen, after, rewards, dones, info = self._raw_step(key, state[0], actions)

        def stacked(by_agent: ByAgent) -> Array:
            return jnp.stack([jnp.float32(by_agent[agent]).reshape(()) for agent in agents])

        reward, is_over = stacked(rewards), dones["__all__"]
        is_cut = is_over & (steps >= (self._max_steps or np.inf))
        if self._has_ended_anyway:
            is_cut &= ~self._has_ended_anyway(key, state[0], actions)
        if self._brax_state:
            is_cut |= self._brax_state(after).info["truncation"] > 0
        info = {
            n: stacked(x) if isinstance(x, dict) else x
            for n, x in info.items()
            if n in self.info_keys or n == "shaped_reward"
        }
        if self._battle_state:
            is_decided, info["won"] = self._outcome(self._battle_state(after))
            is_cut &= ~is_decided
        timestep = self._show(seen, after)._replace(
            reward=reward, terminated=is_over & ~is_cut, truncated=is_cut, info=info
        )
        if _SHAPING in self.params and "shaped_reward" in info:
            shaped = reward + self.params[_SHAPING] * info["shaped_reward"]
            timestep = timestep._replace(reward=shaped, score=reward)
        elif not isinstance(weight := self.params.get(_SHAPING, 0.0), float) or weight:
            raise UsageError(
                f"{_SHAPING} needs shaped_reward in the env's info. Have its wrappers pass that on."
            )
        return (after, steps), timestep
