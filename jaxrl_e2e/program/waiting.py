"""Slots that decide at different steps, as Unity's agents do.

A slot that waits shows the same observation again, and keeps the decision that it made on it. So
the row in which the result arrives is a whole transition, also if it began in an earlier rollout.
"""

import jax
import jax.numpy as jnp

from jaxrl_e2e.core.types import Array, Trajectory, Tree
from jaxrl_e2e.program.members import select_envs


def keep(decision: Tree, held: Tree, is_waiting: Array) -> Tree:
    """[M, N, ...] A `Decision`, with the held action and record where a slot waits."""
    action, record = jax.vmap(select_envs)(is_waiting, held, (decision.action, decision.record))
    return decision._replace(action=action, record=record)


def close_gaps(trajectory: Trajectory, is_waiting: Array) -> Trajectory:
    """Each slot's transitions in its last rows, given [T, N] where a row's result was to wait.

    The rows before them are not valid. They show the first row's inputs, which a replay expects.
    """
    order, slots = jnp.argsort(~is_waiting, 0, stable=True), jnp.arange(is_waiting.shape[1])
    is_kept = ~is_waiting[order, slots]
    parts: Tree = trajectory
    moved = jax.tree.map(lambda x: x[order * is_kept, slots], parts._replace(final=None))
    return moved._replace(
        valid=moved.valid & is_kept,
        reward=jnp.where(is_kept, moved.reward, 0.0),
        terminated=moved.terminated & is_kept,
        final=trajectory.final,
    )
