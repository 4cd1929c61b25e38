"""Simulators that batch themselves, in Gymnasium's vector API. No JAX: this runs in workers."""

import dataclasses
from typing import Any

import numpy as np

from jaxrl_e2e.core import masks, sets, spaces
from jaxrl_e2e.envs.host import simulators
from jaxrl_e2e.envs.host.buffers import Buffers, Column, Layout
from jaxrl_e2e.envs.host.simulators import Info, PythonEnv
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system.errors import UsageError

# Keys of the info: `TimeStep.waiting`, and after a reset, the envs that have yet to begin.
WAITING, ABSENT = "jaxrl_e2e.waiting", "jaxrl_e2e.absent"
NEXT_STEP = (
    "All its envs step together, so an env that has ended needs a step of its own to reset. Build "
    "it with autoreset_mode=gymnasium.vector.AutoresetMode.NEXT_STEP, or give a single env."
)
RESETS_AT_ONCE = f"It resets in the step that ends an episode. {NEXT_STEP}"


def is_vector(env: PythonEnv) -> bool:
    return hasattr(env, "single_observation_space")


def layout_of(
    name: str, env: PythonEnv, first: simulators.Reset, options: EnvOptions, takes_num_envs: bool
) -> Layout:
    """A vector env's layout, from what its reset has returned."""
    mode = getattr(env, "metadata", {}).get("autoreset_mode")
    if getattr(mode, "value", mode) not in ("NextStep", None):
        raise UsageError(f"Its autoreset mode is {getattr(mode, 'value', mode)}. {NEXT_STEP}")
    if options.action_repeat > 1 or options.stagger_starts:
        raise UsageError(
            "--action_repeat and --stagger_starts step some envs without the others, which a "
            "vector env cannot. Leave them out, or give a single env."
        )
    has_waits = WAITING in first[1]
    return dataclasses.replace(
        simulators.layout_of(name, env, first, options, prefix="single_"),
        info_keys=options.info_keys + ((WAITING,) if has_waits else ()),
        has_waits=has_waits,
        vector_size=0 if takes_num_envs else int(env.num_envs),
        declares_autoreset=has_waits or mode is not None,
    )


class VectorEnv(simulators.Simulator):
    """One vector env in some slots. An evaluation may use only the first of its envs."""

    def __init__(self, env: PythonEnv, layout: Layout, buffers: Buffers, slots: slice):
        super().__init__(env, layout, buffers, slots)
        self._size, self._count = int(env.num_envs), slots.stop - slots.start

    def show(self, observation: spaces.Nest, info: Info) -> None:
        scalars, zeros = self.buffers.scalars[self.slots], np.zeros(self._size)
        scalars[:, Column.TERMINATED], scalars[:, Column.GAME_OVER] = 1, 0  # So this is first.
        self._write(observation, zeros, info.get(ABSENT, zeros), zeros, info)

    def step(self) -> None:
        action = self.buffers.action[self.slots][np.arange(self._size) % self._count]
        action = spaces.as_host_action(self.layout.action_space, action)
        result = simulators.with_cost_in_info(self.env.step(action))
        if len(result) != 5 or any(key in result[4] for key in simulators.FINAL_KEYS):
            raise UsageError(RESETS_AT_ONCE)
        if np.size(result[1]) != self._size:
            raise UsageError(
                f"Its rewards must be one number for each env, but they have the shape "
                f"{np.shape(result[1])}. {simulators.ONE_REWARD}"
            )
        self._write(*result)

    def _write(
        self, observation: spaces.Nest, reward: Any, terminated: Any, truncated: Any, info: Info
    ) -> None:
        layout, buffers, rows, count = self.layout, self.buffers, self.slots, self._count

        def copy(path: str, space: spaces.Leaf, into: np.ndarray, value: spaces.Nest) -> None:
            simulators.copy_part(rows, path, space, into, value[:count])

        padded = sets.map_sets(sets.padded_batch, layout.observation_space, observation)
        spaces.map_leaves(copy, layout.observation_space, buffers.observation, padded)
        scalars = buffers.scalars[rows]
        was_done = scalars[:, Column.TRUNCATED] + scalars[:, Column.TERMINATED] > 0
        scalars[:, Column.REWARD] = scalars[:, Column.SCORE] = reward[:count]
        if not layout.declares_autoreset and scalars[was_done, Column.REWARD].any():
            raise UsageError(RESETS_AT_ONCE)  # A step that only resets earns nothing.
        scalars[:, Column.TERMINATED] = terminated[:count]
        scalars[:, Column.TRUNCATED] = truncated[:count]
        is_done = np.logical_or(terminated, truncated)[:count]
        has_begun = ~was_done | (scalars[:, Column.GAME_OVER] > 0)
        scalars[:, Column.GAME_OVER] = is_done & has_begun
        scalars[:, Column.FIRST] = was_done & ~is_done
        for column, key in enumerate(layout.info_keys, Column.INFO):
            values = np.where(info.get(f"_{key}", True), info.get(key, np.nan), np.nan)
            scalars[:, column] = np.broadcast_to(values, len(reward))[:count]
        if buffers.mask is not None:
            buffers.mask[rows] = self._mask(observation, info)[:count]

    def _mask(self, observation: spaces.Nest, info: Info) -> np.ndarray:
        """[envs, size] An env that has ended may give none, which then allows nothing."""
        space, nothing = self.layout.action_space, np.zeros(self.layout.action_space.size, bool)
        mask = self.mask_method() if self.mask_method else masks.find(observation, info)
        if mask is None:
            return np.tile(nothing, (self._size, 1))
        # Gymnasium batches only arrays and dicts. Anything else is kept as an object for each env.
        is_by_env = self.mask_method or getattr(mask, "dtype", None) == np.dtype(object)
        if is_by_env:
            return np.array([nothing if x is None else masks.flat(space, x) for x in mask])
        joined = np.hstack([np.reshape(x, (len(x), -1)) for x in masks.parts(space, mask)])
        masks.check(space, joined.shape[1])
        return joined
