"""Start states that are drawn ahead of the steps that need them.

Inside a batch, a reset is computed for every env, whichever has ended. Both kinds here give an env
a start that depends only on its own keys, and so not on the mesh. No start is used twice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.backend.analysis import costs
from jaxrl_e2e.core.types import Array, EnvState
from jaxrl_e2e.envs.device import DeviceEnv


class PerStep(NamedTuple):
    """For a cheap reset: those of several steps as one batch, which saves kernel launches.

    Attributes:
        state: The env's.
        starts: [steps, envs, ...] The very ones that the env would draw at each step.
        row: Of `starts`, for the next step.
    """

    state: EnvState
    starts: EnvState
    row: Array

    @classmethod
    def draw(cls, env: DeviceEnv, state: EnvState, keys: Array) -> "PerStep":
        return cls(state, jax.vmap(env._reset, (0, None))(keys, state), jnp.int32(0))

    def send(self, env: DeviceEnv, action: Array, keys: Array) -> "PerStep":
        starts = jax.tree.map(lambda x: x[self.row], self.starts)
        state = env._step_or_restart(self.state, action, keys, lambda: starts)
        return PerStep(state, self.starts, self.row + 1)


class PerEpisode(NamedTuple):
    """For a costly reset: each env's next start.

    They are drawn when a rollout's first episode ends, and again only when an env that has
    taken its start ends once more.

    Attributes:
        state: The env's.
        starts: [envs, ...]
        keys: [envs] From which the next starts are drawn.
        is_drawn: [envs] Whether `starts` holds the one for that key.
    """

    state: EnvState
    starts: EnvState
    keys: Array
    is_drawn: Array

    @classmethod
    def draw(cls, env: DeviceEnv, state: EnvState, keys: Array) -> "PerEpisode":
        first_keys = jax.vmap(jax.random.fold_in, (0, None))(keys[0], _NOT_A_SPLIT)
        return cls(state, state, first_keys, jnp.zeros(len(first_keys), bool))

    def send(self, env: DeviceEnv, action: Array, keys: Array) -> "PerEpisode":
        ended = env._has_ended(self.state)
        runs_out = (ended & ~self.is_drawn).any()
        starts = lax.cond(runs_out, lambda: env._reset(self.keys, self.state), lambda: self.starts)
        state = env._step_or_restart(self.state, action, keys, lambda: starts)
        # An env that restarts takes no step, so that step's key is free for the start after this.
        next_keys = jnp.where(ended, keys, self.keys)
        return PerEpisode(state, starts, next_keys, (self.is_drawn | runs_out) & ~ended)


WithStarts = PerStep | PerEpisode
_NOT_A_SPLIT = 2**32 - 1  # `fold_in(key, i)` equals part i of `split(key)`, which a step may use.


def is_costly(env: DeviceEnv) -> bool:
    """Whether a reset has a loop of unknown length, or computes several times what a step does."""
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1))
    traced, (state, _) = jax.make_jaxpr(jax.vmap(env._reset_varied), return_shape=True)(
        keys, env._first_params(1)
    )
    reset = costs.of_jaxpr(traced.jaxpr)
    if reset.open_loops or reset.elements < 4096:
        return bool(reset.open_loops)
    step = jax.make_jaxpr(env._step)(state, env._action_shape(1), keys)
    return reset.elements > 4 * costs.of_jaxpr(step.jaxpr).elements
