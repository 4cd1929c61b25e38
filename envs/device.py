"""On-device envs, written one env at a time."""

import abc
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxrl_e2e.backend import tuning
from jaxrl_e2e.core import conversion, masks, spaces
from jaxrl_e2e.core.info import refuse_missing
from jaxrl_e2e.core.trees import is_key, select_rows
from jaxrl_e2e.core.types import Array, Env, PerSlot, TimeStep
from jaxrl_e2e.envs.params import Values, Variation
from jaxrl_e2e.envs.repeat import Stepped, repeated

State: TypeAlias = Any  # One env's pytree, in the form that its `reset_one` chooses.
# With a time limit that is paired with the step count, and if parameters vary, then with those.
FullState: TypeAlias = Any
_PARAMS_STREAM = 2**31  # Far from the parts of `split(key)`, which a reset may use.


class DeviceEnv(Env):
    """Batches `reset_one` and `step_one`, and starts a fresh episode after each one ends.

    With several agents, actions and observations have a leading axis of `num_agents`, and a reward
    or flag is either one for all or one for each. An agent that is done stays so until it
    respawns. The episode ends when every agent is done, or is truncated after `time_limit` steps.

    Attributes:
        default_params: Optional: a dict of numbers and arrays, which `--env_params` can change.
        params: Their values for this env and episode. Read it in `reset_one` and `step_one`.
    """

    # The number of steps joins the state. Off in adapters that count steps themselves.
    _applies_time_limit = True
    _action_repeat = 1
    _variation: Variation | None = None  # With one, its values join the state.
    _achievements: tuple[str, ...] = ()  # Its info has each under `ACHIEVEMENT`. All are logged.
    _faults: tuple[str, ...] = ()  # The faults that its info reports, under `faults.INFO_PREFIX`.
    _changed_params: Mapping[str, object] = {}  # The fixed ones that differ from their defaults.
    _why_unread: Mapping[str, str] = {}  # For the parameters that are known to have no effect.
    _params_from_kwargs: Mapping[str, object] = {}  # The parameters given as env arguments.

    @functools.cached_property
    def params(self) -> Any:
        return self._default_values()

    def _default_values(self) -> dict[str, Any]:
        return dict(getattr(self, "default_params", {}))

    def _spaces_and_limit(self) -> tuple[object, object, object]:
        """Its observation space, action space and time limit, at its present parameters."""
        return self.observation_space, self.action_space, self.time_limit

    def _with_params(self, values: Mapping[str, object]) -> Self:
        """A copy with some parameters replaced, perhaps by traced values."""
        changed = copy.copy(self)
        changed.params = {**self.params, **values}
        return changed

    @abc.abstractmethod
    def reset_one(self, key: Array) -> tuple[State, TimeStep]:
        """Start an episode of one env.

        Args:
            key: A random key.

        Returns:
            Its state, and a timestep of which only the observation, the action mask and the player
            are read.
        """

    @abc.abstractmethod
    def step_one(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        """Take one step of one env, with no reset.

        Args:
            state: From `reset_one` or the step before.
            action: In the action space; with several agents, [num_agents, ...].
            key: A random key.

        Returns:
            The next state, and its timestep.
        """

    def render_one(self, state: State) -> spaces.AnyArray:
        """Optional: a picture for videos. It is not traced.

        Args:
            state: One env's state, as NumPy arrays.

        Returns:
            RGB bytes [height, width, 3].
        """

    def frames(self, states: list[Stepped]) -> list[np.ndarray] | None:
        bound = (self._bound(state) for state, _ in states)
        pictures = [env.render_one(x[0] if self._counts_steps else x) for env, x in bound]
        return None if pictures[0] is None else [np.asarray(picture) for picture in pictures]

    @property
    def _counts_steps(self) -> bool:
        return self._applies_time_limit and self.time_limit is not None

    def _bound(self, state: FullState) -> tuple[Self, FullState]:
        """The env with the parameters in one env's state, and the rest of that state."""
        if self._variation is None:
            return self, state
        return self._with_params(self._variation.typed(state[1])), state[0]

    def _reset_varied(self, key: Array, given: Values | None) -> tuple[FullState, TimeStep]:
        """`reset_one` with a full state. `given` has the parameters that belong to the member."""
        env, values = self, None
        if self._variation is not None:
            values = (given or {}) | self._variation.draw(jax.random.fold_in(key, _PARAMS_STREAM))
            env = self._with_params(self._variation.typed(values))
        state, timestep = env.reset_one(key)
        state = (state, jnp.int32(0)) if env._counts_steps else state
        return state if values is None else (state, values), timestep

    def _step_varied(
        self, state: FullState, action: Array, key: Array
    ) -> tuple[FullState, TimeStep]:
        """`step_one` with a full state, truncated at the time limit."""
        env, inner = self._bound(state)
        after, timestep = env.step_one(inner[0] if env._counts_steps else inner, action, key)
        if env._counts_steps:
            steps = inner[1] + 1
            is_cut = steps >= min(env.time_limit or 0, 2**31 - 1)
            timestep = timestep._replace(truncated=jnp.bool_(timestep.truncated) | is_cut)
            after = after, steps
        return after if self._variation is None else (after, state[1]), timestep

    def _first_params(self, envs: int) -> Values | None:
        return self._variation.first_values(envs) if self._variation else None

    def reset(self, keys: Array) -> tuple[Stepped, TimeStep]:
        return self._start(keys, self._first_params(len(keys)))

    def _start(self, keys: Array, given: Values | None) -> tuple[Stepped, TimeStep]:
        # A state's dtypes may change in its first step; a loop needs them fixed.
        state = jax.eval_shape(jax.vmap(self._reset_varied), keys, given)[0]
        example = jax.eval_shape(self._step, state, self._action_shape(len(keys)), keys)
        return self.recv(self._reset_with(keys, example, given))

    def _action_shape(self, envs: int) -> jax.ShapeDtypeStruct:
        space = conversion.convert_action(self.action_space)
        dtype = jnp.int32 if isinstance(space, spaces.Discrete) else jnp.float32
        return jax.ShapeDtypeStruct((envs * self.num_agents, *space.shape), dtype)

    def send(self, state: Stepped, action: Array, keys: Array) -> Stepped:
        # An env either steps or resets, so one key serves both.
        return self._step_or_restart(state, action, keys, lambda: self._reset(keys, state))

    def _has_ended(self, state: Stepped) -> Array:
        done = state[1].done
        return done.reshape(len(done), -1).all(1)

    def _advance(self, state: Stepped, action: Array, keys: Array) -> Stepped:
        """Hold an action for its steps, also in an env whose episode has ended."""

        def step(inner: FullState, keys: Array) -> Stepped:
            return _cast(self._step(inner, action, keys), state)

        return repeated(step, state, keys, self._action_repeat)

    def _step_or_restart(
        self, state: Stepped, action: Array, keys: Array, starts: Callable[[], Stepped]
    ) -> Stepped:
        ended, stepped = self._has_ended(state), self._advance(state, action, keys)
        if self.num_agents > 1:  # An agent that respawns starts a new episode.
            respawned = state[1].done & ~stepped[1].done
            stepped = stepped[0], stepped[1]._replace(first=stepped[1].first | respawned)

        def restart(stepped: Stepped) -> Stepped:
            return select_rows(ended, starts(), stepped)

        return tuning.apply_if_needed(ended.any(), restart, stepped)

    def recv(self, state: Stepped) -> tuple[Stepped, TimeStep]:
        timestep = state[1]
        if self.num_agents > 1:
            over = jnp.broadcast_to(timestep.done.all(1, keepdims=True), timestep.done.shape)
            timestep = timestep._replace(game_over=over)
            timestep = jax.tree.map(lambda x: x.reshape(over.size, *x.shape[2:]), timestep)
        return state, timestep

    def _step(self, state: FullState, action: Array, keys: Array) -> Stepped:
        def one(state: FullState, action: Array, key: Array) -> Stepped:
            state, timestep = self._step_varied(state, action, key)
            info = timestep.info or {}
            refuse_missing(self.info_keys, info)
            return state, self._complete(timestep, {name: info[name] for name in self.info_keys})

        if self.num_agents > 1:
            action = action.reshape(len(keys), self.num_agents, *action.shape[1:])
        action = spaces.as_traced_action(conversion.convert_action(self.action_space), action)
        return jax.vmap(one)(state, action, keys)

    def _reset(self, keys: Array, state: Stepped) -> Stepped:
        """The next episodes of the envs with this state."""
        return self._reset_with(keys, state, state[0][1] if self._variation else None)

    def _reset_with(self, keys: Array, example: Stepped, given: Values | None) -> Stepped:
        def one(key: Array, given: Values | None) -> Stepped:
            state, start = self._reset_varied(key, given)
            mask = start.action_mask
            if mask is None and example[1].action_mask is not None:
                mask = jax.tree.map(lambda x: jnp.ones(x.shape[1:], bool), example[1].action_mask)
            timestep = TimeStep(start.observation, first=True, action_mask=mask)
            timestep = timestep._replace(score=None if example[1].score is None else 0.0)
            if example[1].player is not None:
                timestep = timestep._replace(player=0 if start.player is None else start.player)
            return state, self._complete(timestep, dict.fromkeys(self.info_keys, jnp.nan))

        return _cast(jax.vmap(one)(keys, given), example)

    def _complete(self, timestep: TimeStep, info: Mapping[str, PerSlot]) -> TimeStep:
        """One env's timestep with a value of the right dtype for each agent."""
        shape = (self.num_agents,) if self.num_agents > 1 else ()
        if isinstance(timestep.action_mask, Mapping):  # Checked here, before `vmap` sorts its keys.
            masks.parts(conversion.convert_action(self.action_space), timestep.action_mask)

        def full(x: PerSlot, dtype: DTypeLike = jnp.float32) -> Array:
            return jnp.broadcast_to(jnp.asarray(x, dtype).squeeze(), shape)

        return timestep._replace(
            reward=full(timestep.reward),
            terminated=full(timestep.terminated, bool),
            truncated=full(timestep.truncated, bool),
            first=full(timestep.first, bool),
            score=jax.tree.map(full, timestep.score),
            game_over=None,
            player=None if timestep.player is None else full(timestep.player, jnp.int32),
            info={name: full(x) for name, x in info.items()},
        )


def _cast(tree: Stepped, example: Stepped) -> Stepped:
    def cast(x: Array, target: Array) -> Array:
        return x if is_key(x) else lax.convert_element_type(x, target.dtype).reshape(target.shape)

    return jax.tree.map(cast, tree, example)
