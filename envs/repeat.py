"""`--action_repeat` for on-device envs, by the rule in `host/repeat.py`."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_e2e.core.info import COST
from jaxrl_e2e.core.trees import select_rows
from jaxrl_e2e.core.types import Array, Env, EnvState, TimeStep
from jaxrl_e2e.envs.host.repeat import ends_early

Stepped: TypeAlias = tuple[EnvState, TimeStep]  # A state, and the timestep that it shows.


def repeated(
    step: Callable[[EnvState, Array], Stepped], start: Stepped, keys: Array, count: int
) -> Stepped:
    """The result of up to `count` steps. `step` takes a state and keys [envs], and one action."""
    if count == 1:
        return step(start[0], keys)
    was_done = start[1].done

    def again(before: Stepped, number: Array) -> tuple[Stepped, None]:
        so_far = before[1]
        flags = so_far.first, so_far.done, was_done
        ends = ends_early(*(x.reshape(len(keys), -1) for x in flags))
        # From the top, since `fold_in(key, i)` equals part i of `split(key)`, which a step may use.
        state, new = step(before[0], jax.vmap(jax.random.fold_in, (0, None))(keys, ~number))
        info = jax.tree.map(lambda a, b: jnp.where(jnp.isnan(b), a, b), so_far.info, new.info)
        if COST in info:
            info[COST] = so_far.info[COST] + new.info[COST]
        summed = new._replace(
            reward=so_far.reward + new.reward,
            score=jax.tree.map(jnp.add, so_far.score, new.score),
            info=info,
        )
        return select_rows(ends, before, (state, summed)), None

    return lax.scan(again, step(start[0], keys), jnp.arange(1, count, dtype=jnp.uint32))[0]


class Repeated(Env):
    """Repeats the actions of an env that batches and resets itself, and fills its timesteps."""

    def __init__(self, env: Env, count: int):
        self._env, self._count = env, count
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.num_agents, self.info_keys = env.num_agents, env.info_keys
        self.frames_per_step, self.time_limit = env.frames_per_step, env.time_limit

    def reset(self, keys: Array) -> Stepped:
        return self.recv(self._env.reset(keys))

    def send(self, state: Stepped, action: Array, keys: Array) -> Stepped:
        def step(inner: EnvState, keys: Array) -> Stepped:
            return self._env.recv(self._env.send(inner, action, keys))

        return repeated(step, state, keys, self._count)

    def recv(self, state: Stepped) -> Stepped:
        return state, state[1]

    def frames(self, states: list[Stepped]) -> list[np.ndarray] | None:
        return self._env.frames([inner for inner, _ in states])

    def close(self) -> None:
        self._env.close()
