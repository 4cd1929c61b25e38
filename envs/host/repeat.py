"""The rule of `--action_repeat`, and its loop for host envs. No JAX: workers run this.

A repeat ends early at a step in which any agent of the env ends or starts an episode. So no final
observation is lost, and no reward crosses into another episode. A reset is never repeated. Rewards,
scores and costs are summed, and each other key of the info keeps its latest value.
"""

from collections.abc import Callable

import numpy as np

from jaxrl_e2e.core.info import COST
from jaxrl_e2e.core.spaces import AnyArray
from jaxrl_e2e.envs.host.buffers import Buffers, Column, Layout


def ends_early(first: AnyArray, done: AnyArray, was_done: AnyArray) -> AnyArray:
    """[envs] From the flags [envs, agents] of the latest step, and of the one before the repeat."""
    return (first | (done != was_done)).any(1)


class Repeat:
    """One repeat of some envs. Make it before their first step, and `complete` it after."""

    def __init__(self, layout: Layout, buffers: Buffers, rows: np.ndarray):
        self._scalars = buffers.scalars.reshape(-1, layout.num_agents, buffers.scalars.shape[1])
        self._rows, self._count = rows, layout.action_repeat
        self._was_done, self._summed = self._is_done(rows), [Column.REWARD, Column.SCORE]
        if COST in layout.info_keys:
            self._summed.append(layout.column_of(COST))

    def _is_done(self, rows: np.ndarray) -> np.ndarray:
        return self._scalars[rows][..., [Column.TERMINATED, Column.TRUNCATED]].any(-1)

    def complete(self, step: Callable[[np.ndarray], None]) -> None:
        """`step` takes a step in the envs with these rows, and writes to the buffers."""
        rows, was_done, scalars = self._rows, self._was_done, self._scalars
        for _ in range(self._count - 1):
            ends = ends_early(scalars[rows, :, Column.FIRST] > 0, self._is_done(rows), was_done)
            rows, was_done = rows[~ends], was_done[~ends]
            if not len(rows):
                return
            before = scalars[rows]
            step(rows)
            after = scalars[rows]
            sums = before[..., self._summed] + after[..., self._summed]
            info = after[..., Column.INFO :]
            np.copyto(info, before[..., Column.INFO :], where=np.isnan(info))
            after[..., self._summed] = sums
            scalars[rows] = after
