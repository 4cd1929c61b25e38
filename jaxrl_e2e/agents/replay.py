"""A replay buffer on the device: a ring of whole rollouts.

Each rollout is stored with the inputs that follow its last row, and a row that would cross
a reset is not valid. So no sample joins two episodes, even across a restart of the envs. The write
position is the update's number, so devices need no counter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.core.types import Array, Inputs, Trajectory, Tree
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.formatting import readable_bytes


class Replay(NamedTuple):
    """[rollouts * T, N, ...], and [rollouts * (T + 1), N, ...] for the inputs."""

    inputs: Inputs
    action: Array
    reward: Array
    terminated: Array
    valid: Array


def _rows(trajectory: Trajectory) -> Replay:
    inputs = trajectory.inputs_and_final
    return Replay(
        inputs, trajectory.action, trajectory.reward, trajectory.terminated, trajectory.valid
    )


def zeros(rollout: Tree, rollouts: int) -> Tree:
    """Room for this many of the arrays [rows, N, ...] of one rollout."""
    arrays = jax.tree.leaves(rollout)
    if rollouts * max(map(len, arrays)) >= 2**31:  # Rows are numbered in 32 bits.
        size = rollouts * sum(x.size * x.dtype.itemsize for x in arrays)
        raise UsageError(
            f"The replay buffer is too large for memory: it needs {readable_bytes(size)}. "
            "Lower --replay_size."
        )
    return jax.tree.map(lambda x: jnp.zeros((rollouts * len(x), *x.shape[1:]), x.dtype), rollout)


def empty(example: Trajectory, rollouts: int) -> Replay:
    """Room for this many rollouts like the example."""
    return zeros(_rows(example), rollouts)


def add(replay: Replay, trajectory: Trajectory, update: Array) -> Replay:
    """The replay with a rollout in place of its oldest."""
    position = update % (len(replay.valid) // len(trajectory.valid))
    return jax.tree.map(
        lambda ring, x: lax.dynamic_update_slice_in_dim(ring, x, position * len(x), 0),
        replay,
        _rows(trajectory),
    )


def sample(
    replay: Replay, keys: Array, count: int, length: int, update: Array
) -> tuple[Replay, Inputs]:
    """`count` transitions of each slot, and the inputs that follow them: [count, N, ...]."""
    filled = jnp.minimum(update + 1, len(replay.valid) // length) * length
    row = jax.vmap(lambda k: jax.random.randint(k, (count,), 0, filled, jnp.int32), out_axes=1)(
        keys
    )
    slot, input_row = jnp.arange(len(keys)), row + row // length
    rows = jax.tree.map(lambda x: x[row, slot], replay._replace(inputs=None))  # type: ignore[arg-type]
    inputs, next_inputs = (
        jax.tree.map(lambda x, at=at: x[at, slot], replay.inputs)
        for at in (input_row, input_row + 1)
    )
    return rows._replace(inputs=inputs), next_inputs
