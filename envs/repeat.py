"""`--action_repeat` for on-device envs.

A repeat ends early at a step in which any agent of the env ends or starts an episode. So no final
observation is lost, and no reward crosses into another episode. A reset is never repeated.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_e2e.core.types import Array, Env, TimeStep, Tree
from jaxrl_e2e.program.members import select_envs

Stepped = tuple[Tree, TimeStep]


def complete(
    step: Callable[[Tree, Array], Stepped],
    stepped: Stepped,
    was_done: Array,
    keys: Array,
    count: int,
) -> Stepped:
    """The result of up to `count` steps, given that of the first.

    Args:
        step: From a state and keys, with the same action.
        stepped: The state and the timestep after the first step.
        was_done: For each slot, before that.
        keys: [envs] Those of the first step.
        count: Steps in all.
    """

    def again(before: Stepped, number: Array) -> tuple[Stepped, None]:
        so_far = before[1]
        has_changed = (so_far.first | (so_far.done != was_done)).reshape(len(keys), -1).any(1)
        # From the top, since `fold_in(key, i)` equals part i of `split(key)`, which a step may use.
        state, new = step(before[0], jax.vmap(jax.random.fold_in, (0, None))(keys, ~number))
        summed = new._replace(
            reward=so_far.reward + new.reward,
            score=jax.tree.map(jnp.add, so_far.score, new.score),
            info=jax.tree.map(lambda a, b: jnp.where(jnp.isnan(b), a, b), so_far.info, new.info),
        )
        return select_envs(has_changed, before, (state, summed)), None

    return lax.scan(again, stepped, jnp.arange(1, count, dtype=jnp.uint32))[0]


class Repeated(Env):
    """For an env that handles its own batch and resets. Its timesteps must be complete."""

    def __init__(self, env: Env, count: int):
        self._env, self._count = env, count
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.num_agents, self.info_keys = env.num_agents, env.info_keys
        self.frames_per_step, self.time_limit = env.frames_per_step, env.time_limit

    def reset(self, keys: Array) -> Stepped:
        return self.recv(self._env.reset(keys))

    def send(self, state: Stepped, action: Array, keys: Array) -> Stepped:
        def step(inner: Tree, keys: Array) -> Stepped:
            return self._env.recv(self._env.send(inner, action, keys))

        return complete(step, step(state[0], keys), state[1].done, keys, self._count)

    def recv(self, state: Stepped) -> Stepped:
        return state, state[1]

    def frames(self, states: list[Tree]) -> list[np.ndarray] | None:
        return self._env.frames([inner for inner, _ in states])

    def close(self) -> None:
        self._env.close()
