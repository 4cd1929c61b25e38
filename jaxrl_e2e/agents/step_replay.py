"""A replay buffer of consecutive steps, for n-step returns and for stacks of frames.

A row holds only the newest frame of its observation, and the stack is put together again when it is
sampled. The inputs that follow a rollout lie in the next one's first row. Where that rollout turns
out to begin elsewhere, because the envs were restarted, the step before it stops being valid.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.agents import replay as rollout_replay
from jaxrl_e2e.core.types import Array, Inputs, Trajectory, Tree


class Frames(NamedTuple):
    """[rows, N, ...] Inputs, without the frames that earlier rows hold.

    Attributes:
        newest: The last frame of each part of the observation, flattened.
        history: How many earlier rows the stack reaches back. Before those it repeats its oldest.
        action_mask: As in `Inputs`.
    """

    newest: Tree
    history: Array
    action_mask: Array | None


class StepReplay(NamedTuple):
    """[rows, N, ...], and in `final` [1, N, ...] the whole inputs that follow the newest row."""

    frames: Frames
    action: Array
    reward: Array
    terminated: Array
    valid: Array
    final: Inputs


class Steps(NamedTuple):
    """[count, N, ...] Samples of up to n steps each.

    Attributes:
        inputs: Before the first step.
        action: Of the first step.
        reward: [count, N, n]
        is_taken: [count, N, n] False from where the episode or the replay ends.
        terminated: [count, N, n] The step was taken, and ended its episode with no bootstrap.
        next_inputs: After the last step taken.
    """

    inputs: Inputs
    action: Array
    reward: Array
    is_taken: Array
    terminated: Array
    next_inputs: Inputs


def _frames(inputs: Inputs, depth: int) -> Frames:
    stacks = jax.tree.map(lambda x: x.reshape(*x.shape[:2], depth, -1), inputs.observation)
    differs = jnp.stack([(x != x[:, :, :1]).any(-1) for x in jax.tree.leaves(stacks)]).any(0)
    history = jnp.where(differs.any(-1), depth - differs.argmax(-1), 0).astype(jnp.int16)
    return Frames(jax.tree.map(lambda x: x[:, :, -1], stacks), history, inputs.action_mask)


def _rows(trajectory: Trajectory, depth: int) -> tuple[Frames, Array, Array, Array, Array]:
    frames = _frames(trajectory.inputs, depth)
    return frames, trajectory.action, trajectory.reward, trajectory.terminated, trajectory.valid


def empty(example: Trajectory, rollouts: int, depth: int) -> StepReplay:
    """Room for this many rollouts like the example, and for the frames before the oldest."""
    rollouts += -(-depth // len(example.valid))
    rings = rollout_replay.zeros(_rows(example, depth), rollouts)
    return StepReplay._make([*rings, jax.tree.map(jnp.zeros_like, example.final)])


def add(replay: StepReplay, trajectory: Trajectory, update: Array, depth: int) -> StepReplay:
    """The replay with a rollout in place of its oldest."""
    (length, slots), capacity = trajectory.valid.shape, len(replay.valid)
    start = update % (capacity // length) * length
    pairs = zip(*map(jax.tree.leaves, (replay.final, trajectory.inputs)), strict=True)
    continues = jnp.stack([(a[0] == b[0]).reshape(slots, -1).all(1) for a, b in pairs]).all(0)
    rows = _rows(trajectory, depth)
    has_its_frames = continues | (rows[0].history <= jnp.arange(length)[:, None])

    def write(rings: Tree, new: Tree, row: Array) -> Tree:
        return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, row, 0), rings, new)

    rings = *replay[:4], replay.valid.at[(start - 1) % capacity].min(continues)
    frames, *others = write(rings, (*rows[:4], trajectory.valid & has_its_frames), start)
    frames = write(frames, _frames(trajectory.final, depth), (start + length) % capacity)
    return StepReplay._make([frames, *others, trajectory.final])


def sample(
    replay: StepReplay, keys: Array, count: int, length: int, update: Array, depth: int, n: int
) -> Steps:
    """`count` samples of each slot. `length` is that of a rollout."""
    capacity, slot = len(replay.valid), jnp.arange(len(keys))
    end = (update % (capacity // length) + 1) * length
    rollouts = (capacity - depth) // length
    stored = jnp.minimum(update + 1, rollouts) * length
    draw = jax.vmap(lambda key: jax.random.randint(key, (count,), 0, stored, jnp.int32), out_axes=1)
    later_rows = ((update % rollouts + 1) * length - 1 - draw(keys)) % (rollouts * length)
    first = end - 1 - later_rows
    rows = (first[..., None] + jnp.arange(n)) % capacity, slot[:, None]
    is_usable = replay.valid[rows] & (jnp.arange(n) <= later_rows[..., None])
    is_taken = jnp.cumsum(~is_usable, -1) == 0  # The row after an episode's end is not valid.

    def inputs_at(row: Array) -> Inputs:
        frames, here = replay.frames, (row % capacity, slot)
        back = jnp.minimum(jnp.arange(depth)[::-1], frames.history[here][..., None])
        stack = (row[..., None] - back) % capacity, slot[:, None]
        observation = jax.tree.map(
            lambda x, like: x[stack].reshape(count, *like.shape[1:]),
            frames.newest,
            replay.final.observation,
        )
        return Inputs(observation, jax.tree.map(lambda x: x[here], frames.action_mask), None, None)

    return Steps(
        inputs=inputs_at(first),
        action=replay.action[first % capacity, slot],
        reward=replay.reward[rows],
        is_taken=is_taken,
        terminated=replay.terminated[rows] & is_taken,
        next_inputs=inputs_at(first + is_taken.sum(-1)),
    )
