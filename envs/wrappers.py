"""The last wrapper of every env, after which the program can rely on shapes and dtypes."""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl_e2e.agents.checks import strongly_typed
from jaxrl_e2e.core import conversion, masks, sets, spaces
from jaxrl_e2e.core.goals import Goals
from jaxrl_e2e.core.info import refuse_missing
from jaxrl_e2e.core.program_env import EnvModel, HostedEnv, ProgramEnv
from jaxrl_e2e.core.trees import select_rows
from jaxrl_e2e.core.types import (
    SOLE_TEAM,
    Array,
    Env,
    EnvAction,
    EnvState,
    Observation,
    PerSlot,
    TimeStep,
)
from jaxrl_e2e.envs import effects, goals, planning, repeat, resets
from jaxrl_e2e.envs import params as env_params
from jaxrl_e2e.envs.device import DeviceEnv
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites.gymnax import GymnaxEnv
from jaxrl_e2e.networks import frames
from jaxrl_e2e.program import faults
from jaxrl_e2e.program.metrics import ACHIEVEMENT
from jaxrl_e2e.system.errors import UsageError


class StandardEnv(ProgramEnv):
    """Moves a mask out of the observation, fills in defaults, and applies the flags that wrap envs.

    Attributes:
        inner: The env that it wraps.
        is_masked: Whether its timesteps have an action mask.
        frame_space: The space of one observation, before any stacking.
        given_params: Its parameters that differ from their defaults, as `--env_params` takes them.
        replaced_kwargs: The env arguments that have given way to parameters of the same names.
        named_teams: Its teams, if it has several.
    """

    given_params: Mapping[str, object] = {}
    replaced_kwargs: Collection[str] = ()
    named_teams: Mapping[str, "StandardEnv"] = {}
    _mask_index: np.ndarray | None = None
    _model: EnvModel | None = None

    def __init__(self, inner: Env, options: EnvOptions):
        self.inner, self._options = inner, options
        self.num_agents, count = inner.num_agents, options.action_repeat
        self.info_keys, self.agent_info = inner.info_keys, options.agent_info
        self.frames_per_step = inner.frames_per_step * count
        self.time_limit = inner.time_limit and math.ceil(inner.time_limit / count)
        self.frame_rate = inner.frame_rate and inner.frame_rate / count
        self.staggers_starts = options.stagger_starts
        if self.staggers_starts and not (self.time_limit and self.time_limit < 2**27):
            raise UsageError(
                "--stagger_starts needs an env with a time limit: `time_limit` on the device, and "
                "`max_episode_steps` or `max_cycles` in Python."
            )
        self.action_space = conversion.convert_action(inner.action_space)
        self._inner_space = conversion.convert_observation(
            inner.observation_space, options.drop_obs
        )
        self.frame_space, self._world_space = self._inner_space, None
        if options.central_critic and spaces.WORLD_KEY not in spaces.part_names(self.frame_space):
            if self.num_agents == 1:
                raise UsageError("--central_critic needs an env with several agents. Leave it out.")
            self._world_space = spaces.stacked(self.frame_space, self.num_agents)
            self.frame_space = spaces.with_world_state(self.frame_space, self._world_space)
        # Tracing here reports a mistake in the env as the env's.
        _, timestep = jax.eval_shape(lambda: self.reset(jax.random.split(jax.random.key(0), 2)))
        self.is_masked = timestep.action_mask is not None
        self.has_turns = timestep.player is not None
        self.has_hidden_information = inner.has_hidden_information
        if self.has_turns or (self.has_hidden_information and self.num_agents == 1):
            _check_turns(self, options)
        if options.agent_index:
            index = spaces.Discrete(2 if self.has_turns else self.num_agents)
            self.frame_space = {"agent_index": index, "observation": self.frame_space}
        if options.frame_stack > 1 and sets.sizes(self.frame_space):
            raise UsageError(
                "The items of a set have no order, so --frame_stack could not follow one from "
                "frame to frame. Use --memory, or give each item its velocity."
            )
        self.observation_space = spaces.stacked(self.frame_space, options.frame_stack)
        is_as_given = count == 1 and self.frame_space is self._inner_space
        self.stack_depth = inner.stack_depth if is_as_given else 1
        if options.frame_stack > 1:
            self.stack_depth = options.frame_stack
        self.frame_stack, self.has_waits = options.frame_stack, timestep.waiting is not None
        if self.has_waits or self.has_turns:  # Then a row's stack is not made of the rows before.
            self.stack_depth = 1

    @property
    def teams(self) -> Mapping[str, "StandardEnv"]:
        return self.named_teams or {SOLE_TEAM: self}

    @property
    def scored(self) -> "StandardEnv":
        """The team whose returns are the run's, as an env."""
        return self.teams[self.scored_team]

    def goals(self) -> Goals:
        if self._options.action_repeat > 1 or self.has_turns or self.has_waits:
            raise UsageError(
                "--hindsight gives each step the reward of one goal, so it cannot be used with "
                "--action_repeat, in a game of turns, or where agents wait."
            )
        owner = getattr(self.inner, "sample", None) if self.is_hosted else self.inner
        return goals.of(owner, self.frame_space, self.is_hosted)

    def as_model(self) -> EnvModel:
        self._model = self._model or planning.model_of(self, self._step_within_episode)
        return self._model

    def _step_within_episode(
        self, state: EnvState, action: Array, keys: Array
    ) -> tuple[EnvState, TimeStep]:
        return self.step(state, action, keys)

    def order_masks_for(self, space: spaces.ActionSpace) -> None:
        """From now on, give masks as a policy on this space reads them."""
        if (index := masks.reordering(self.action_space, space)) is not None:
            assert isinstance(space, spaces.Composite)
            reordered = cast(spaces.Composite, copy.copy(self.action_space))
            reordered.mask_order = space.mask_order
            self.action_space, self._mask_index = reordered, index

    def check_given(self, kwargs: Collection[str], params: object) -> None:
        """Refuse env arguments and parameters that the user has just given, if they are in vain.

        Those of a stored run are not checked, since it must still open.
        """

    def check_masks(self) -> None:
        """Refuse masks that leave some steps out. Only a new run is checked."""

    def reset(
        self,
        keys: Array,
        index: Array | None = None,
        num_pools: int = 1,
        params: Mapping[str, Array] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        return self._conform(*self.inner.reset(keys))

    def send(self, state: EnvState, action: Array, keys: Array) -> EnvState:
        return self.inner.send(state, self._for_inner(action), keys)

    def _for_inner(self, action: Array) -> EnvAction:
        """Only the user's own `Env` needs a nest here. A `DeviceEnv` makes its own."""
        is_split = not isinstance(self.inner, DeviceEnv) and not isinstance(
            self.inner.action_space, spaces.Composite
        )
        return spaces.as_traced_action(self.action_space, action) if is_split else action

    def recv(self, state: EnvState) -> tuple[EnvState, TimeStep]:
        return self._conform(*self.inner.recv(state))

    def stack_frames(self, timestep: TimeStep, previous: Observation = None) -> TimeStep:
        if self.frame_stack == 1:
            return timestep
        stack = frames.push(self.observation_space, previous, timestep.observation, timestep.first)
        if timestep.waiting is not None and previous is not None:
            stack = select_rows(timestep.waiting, previous, stack)
        return timestep._replace(observation=stack)

    def frames(self, states: list[EnvState]) -> list[np.ndarray] | None:
        return self.inner.frames(states)

    def close(self) -> None:
        self.inner.close()

    def _conform(self, state: EnvState, timestep: TimeStep) -> tuple[EnvState, TimeStep]:
        slots = len(jax.tree.leaves(timestep.observation)[0])

        def part(path: str, space: spaces.Leaf, x: Array) -> Array:
            if x.size != slots * space.low.size:
                raise UsageError(
                    f"The env's {path} has shape {x.shape[1:]}, but its space says {space.shape}."
                )
            return x.astype(space.stored_dtype).reshape(slots, *space.shape)

        def per_slot(x: PerSlot, dtype: DTypeLike) -> PerSlot:
            return None if x is None else jnp.broadcast_to(jnp.asarray(x, dtype), (slots,))

        observation = spaces.map_leaves(part, self._inner_space, timestep.observation)
        observation = sets.blanked(self._inner_space, observation, jnp)
        if self._world_space is not None:
            world = spaces.map_leaves(self._of_all_agents, self._world_space, observation)
            observation = spaces.with_world_state(observation, world)
        if self._options.agent_index:
            index = jnp.arange(slots, dtype=jnp.int32) % self.num_agents
            index = index if timestep.player is None else per_slot(timestep.player, jnp.int32)
            observation = {"agent_index": index, "observation": observation}
        mask, info = timestep.action_mask, timestep.info or {}
        mask = masks.find(timestep.observation) if mask is None else mask
        if not self._options.mask_actions:
            mask = None
        elif mask is not None:
            parts = jax.tree.leaves(masks.parts(self.action_space, mask))
            mask = jnp.concatenate([x.reshape(slots, -1) != 0 for x in parts], 1)
            masks.check(self.action_space, mask.shape[1])
            mask = mask if self._mask_index is None else mask[:, self._mask_index]
        refuse_missing(self.info_keys, info)
        return strongly_typed(state), TimeStep(
            observation=observation,
            reward=per_slot(timestep.reward, jnp.float32),
            terminated=per_slot(timestep.terminated, bool),
            truncated=per_slot(timestep.truncated, bool),
            first=per_slot(timestep.first, bool),
            action_mask=mask,
            score=per_slot(timestep.score, jnp.float32),
            game_over=per_slot(timestep.game_over, bool),
            info={name: per_slot(info[name], jnp.float32) for name in self.info_keys},
            player=per_slot(timestep.player, jnp.int32),
            waiting=per_slot(timestep.waiting, bool),
        )

    def _of_all_agents(self, path: str, space: spaces.Leaf, x: Array) -> Array:
        """For each slot, a part of the observations of all agents in its env."""
        if jnp.issubdtype(x.dtype, jnp.floating):  # An agent that has left may show NaN.
            x = jnp.where(jnp.isfinite(x), x, 0)
        return x.reshape(-1, *space.shape).repeat(self.num_agents, 0)


def _check_turns(env: Env, options: EnvOptions) -> None:
    if options.frame_stack > 1 and not env.has_turns:
        raise UsageError(
            "In this cooperative game one slot plays both sides, so --frame_stack would show each "
            "player what its partner has seen. Leave it out."
        )
    if env.num_agents > 1:
        raise UsageError("In an env whose timesteps have a `player`, one slot plays both sides.")
    if options.action_repeat > 1:
        raise UsageError(
            "In a game of turns one slot plays both sides, so --action_repeat would make one "
            "player's move for the other. Leave it out."
        )


class _StandardHostedEnv(StandardEnv, HostedEnv):
    """The standard form of a host env."""

    inner: HostedEnv

    def __init__(self, inner: HostedEnv, options: EnvOptions):
        super().__init__(inner, options)
        self.host, self.envs_per_simulator = inner.host, inner.envs_per_simulator

    def reset(
        self,
        keys: Array,
        index: Array | None = None,
        num_pools: int = 1,
        params: Mapping[str, Array] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        return self._conform(*self.inner.reset(keys, index, num_pools))

    def step(self, state: EnvState, action: Array, keys: Array) -> tuple[EnvState, TimeStep]:
        return self._conform(*self.inner.step(state, action, keys))

    def step_some(
        self, state: EnvState, action: Array, keys: Array, is_active: Array
    ) -> tuple[EnvState, TimeStep]:
        return self._conform(*self.inner.step_some(state, action, keys, is_active))

    def exchange(
        self, state: EnvState, action: Array, keys: Array, other: EnvState
    ) -> tuple[EnvState, EnvState, TimeStep]:
        sent, other, timestep = self.inner.exchange(state, action, keys, other)
        return sent, *self._conform(other, timestep)

    def order_after(self, state: EnvState, dependency: Array) -> EnvState:
        return self.inner.order_after(state, dependency)

    def zero_after(self, state: EnvState) -> Array:
        return self.inner.zero_after(state)

    def is_halted(self, state: EnvState) -> Array:
        return self.inner.is_halted(state)


class _StandardDeviceEnv(StandardEnv):
    """The standard form of a `DeviceEnv`, whose start states can be drawn ahead."""

    inner: DeviceEnv

    def __init__(self, inner: DeviceEnv, options: EnvOptions):
        inner._action_repeat *= options.action_repeat  # A suite may have its own.
        options = dataclasses.replace(options, action_repeat=inner._action_repeat)
        self.given_params = inner._changed_params
        self.replaced_kwargs = inner._params_from_kwargs.keys() & options.overriding_params
        if inner._variation is not None:
            effects.check_traceable(inner, inner._variation)
            self.member_params = inner._variation.by_member
            self.given_params = {**self.given_params, **inner._variation.as_given()}
        super().__init__(inner, options)
        self.has_costly_reset = resets.is_costly(inner)

    def reset(
        self,
        keys: Array,
        index: Array | None = None,
        num_pools: int = 1,
        params: Mapping[str, Array] | None = None,
    ) -> tuple[EnvState, TimeStep]:
        return self._conform(
            *self.inner._start(keys, dict(params or {}) or self.inner._first_params(len(keys)))
        )

    def check_given(self, kwargs: Collection[str], params: object) -> None:
        effects.check_params(self.inner, kwargs, params)

    def check_masks(self) -> None:
        if self.is_masked:
            effects.check_first_mask(self.inner)

    def with_params(self, state: EnvState, params: dict[str, Array]) -> EnvState:
        (inner, values), timestep = state
        return (inner, values | params), timestep

    def with_starts(self, state: EnvState, keys: Array) -> resets.WithStarts:
        kind = resets.PerEpisode if self.has_costly_reset else resets.PerStep
        return kind.draw(self.inner, state, keys)

    def without_starts(self, state: EnvState) -> EnvState:
        return state.state if isinstance(state, resets.WithStarts) else state

    def step(self, state: EnvState, action: Array, keys: Array) -> tuple[EnvState, TimeStep]:
        if not isinstance(state, resets.WithStarts):
            return super().step(state, action, keys)
        sent = state.send(self.inner, action, keys)
        state, timestep = self.recv(sent.state)
        return sent._replace(state=state), timestep

    def _step_within_episode(
        self, state: EnvState, action: Array, keys: Array
    ) -> tuple[EnvState, TimeStep]:
        return self.recv(self.inner._advance(state, action, keys))


def _with_given_params(env: DeviceEnv, given: object) -> DeviceEnv:
    defaults = getattr(env, "default_params", None)
    if not isinstance(defaults, Mapping) or not isinstance(given, Mapping):
        raise UsageError(
            f"--env_params needs the env to declare them. Give {type(env).__name__} a dict "
            "`default_params` and read `self.params`, or use --env_kwargs for its constructor."
        )
    fixed, variation = env_params.split(given, env.params)
    env = env._with_params(fixed)
    env._changed_params, env._variation = fixed, variation
    return env


def standardize(env: Env, options: EnvOptions) -> StandardEnv:
    methods = "reset", "send", "recv"
    is_plain = all(getattr(type(env), name) is getattr(DeviceEnv, name) for name in methods)
    if options.params and not is_plain:
        raise UsageError(
            "--env_params is for gymnax envs, robots and subclasses of rl.DeviceEnv, whose "
            "parameters can be data. Give this env's as --env_kwargs. To compare several, use "
            "`jaxrl-e2e search --grid` with --env_kwargs='choice({...},{...})'."
        )
    info_keys = options.info_keys
    if isinstance(env, DeviceEnv):
        info_keys += tuple(ACHIEVEMENT + name for name in env._achievements)
        info_keys += tuple(faults.INFO_PREFIX + name for name in env._faults)
        env = copy.copy(env)  # The user may pass one instance to several runs.
        env._applies_time_limit &= options.enforce_time_limit
        if options.params and not isinstance(env, GymnaxEnv):
            env = _with_given_params(env, options.params)
    env.info_keys = info_keys
    if isinstance(env, HostedEnv):  # Its simulators have dropped them.
        return _StandardHostedEnv(env, dataclasses.replace(options, drop_obs=()))
    if is_plain:
        return _StandardDeviceEnv(cast(DeviceEnv, env), options)
    if options.action_repeat > 1:
        single = dataclasses.replace(options, action_repeat=1, frame_stack=1)
        single = dataclasses.replace(single, agent_index=False, central_critic=False)
        env = repeat.Repeated(StandardEnv(env, single), options.action_repeat)
        options = dataclasses.replace(options, drop_obs=())
    return StandardEnv(env, options)
