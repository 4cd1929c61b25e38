"""The replay buffer: on the device, a ring of each slot's steps in time order.

A step's next inputs are those of the next row. The row that follows an episode's last step holds
the final observation and is not valid, so no sample joins two episodes. Where a rollout does not
begin where the last one ended, as after a restart of the envs, the step before it stops being
valid. Of a stack of frames, a row holds only the newest frame.
"""

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxrl_e2e.core.types import Array, Inputs, Trajectory
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.formatting import readable_bytes

Frame: TypeAlias = Any  # One flat array for each part of an observation, in its structure.
_Rows = TypeVar("_Rows")  # A pytree of arrays [rows, N, ...].


class Frames(NamedTuple):
    """[rows, N, ...] What the policy saw, without the frames that earlier rows hold.

    Attributes:
        newest: The last frame of the observation.
        history: How many earlier rows the stack reaches back. Before those it repeats its oldest
            frame. None if frames are not stacked.
        action_mask: True where an action is legal, or None if the env has no mask.
    """

    newest: Frame
    history: Array | None
    action_mask: Array | None


class Replay(NamedTuple):
    """The arrays of a replay buffer.

    Attributes:
        frames: [rows, N, ...] What the policy saw. The row after the newest step holds `final`.
        action: [rows, N, ...] What it did.
        reward: [rows, N] For that action, not scaled.
        terminated: [rows, N] The step ended its episode, with no bootstrap.
        valid: [rows, N] The row is a step of an episode, and its inputs and next inputs are here.
        sign: [rows, N] In a game of turns, -1 where the move passed to the opponent, and else 1.
        final: [1, N, ...] The whole inputs that follow the newest step.
    """

    frames: Frames
    action: Array
    reward: Array
    terminated: Array
    valid: Array
    sign: Array | None
    final: Inputs | None


class Steps(NamedTuple):
    """[samples, N, ...] Runs of up to n consecutive steps.

    Attributes:
        inputs: What the policy saw before the first step.
        action: What it did in the first step.
        is_taken: [samples, N, n] False from where the episode or the replay ends.
        reward: [samples, N, n] Of each step, not scaled.
        terminated: [samples, N, n] The step ended its episode, with no bootstrap.
        sign: [samples, N, n] In a game of turns, -1 where the move passed to the opponent.
        next_inputs: What followed the last step that is taken.
    """

    inputs: Inputs
    action: Array
    is_taken: Array
    reward: Array
    terminated: Array
    sign: Array | None
    next_inputs: Inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ring:
    """The size of a replay, and the functions that write and read one of that size.

    Where a rollout is written follows from the number of its update, so devices keep no counter.

    Attributes:
        rollouts: How many of the newest rollouts are sampled.
        rollout_length: The steps of each.
        stack_depth: The frames in an observation.
    """

    rollouts: int
    rollout_length: int
    stack_depth: int = 1

    @property
    def rows(self) -> int:
        """With spare rollouts, for the frames before the oldest step and after the newest."""
        spare = math.ceil(self.stack_depth / self.rollout_length)
        return (self.rollouts + spare) * self.rollout_length

    def empty(self, example: Trajectory) -> Replay:
        """A replay with no valid step, for rollouts with the shapes of the example."""
        steps = self._as_rows(example)
        if self.rows >= 2**31:  # Rows are numbered in 32 bits.
            size = self.rows * sum(x[0].size * x.dtype.itemsize for x in jax.tree.leaves(steps))
            raise UsageError(
                f"The replay buffer is too large for memory: it needs {readable_bytes(size)}. "
                "Lower --replay_size."
            )
        replay = jax.tree.map(lambda x: jnp.zeros((self.rows, *x.shape[1:]), x.dtype), steps)
        return replay._replace(final=jax.tree.map(jnp.zeros_like, example.final))

    def add(self, replay: Replay, trajectory: Trajectory, update: Array) -> Replay:
        """The replay with the rollout of this update in place of its oldest."""
        start, steps = self._first_row(update), self._as_rows(trajectory)
        is_same = jax.tree.map(
            lambda ended, began: (ended[0] == began[0]).reshape(len(ended[0]), -1).all(1),
            replay.final,
            trajectory.inputs,
        )
        continues = jnp.stack(jax.tree.leaves(is_same)).all(0)
        if steps.frames.history is not None:
            is_self_contained = steps.frames.history <= jnp.arange(self.rollout_length)[:, None]
            steps = steps._replace(valid=steps.valid & (continues | is_self_contained))
        valid = replay.valid.at[(start - 1) % self.rows].min(continues)
        replay = _write(replay._replace(valid=valid, final=None), steps, start)
        end = (start + self.rollout_length) % self.rows
        frames = _write(replay.frames, self._as_frames(trajectory.final), end)
        return replay._replace(frames=frames, final=trajectory.final)

    def draw(self, keys: Array, samples: int, update: Array) -> Array:
        """[samples, N] The ages of uniformly random steps, from a key for each slot.

        A step's age is the number of later steps in the replay, once `update` has been added.
        """
        stored = jnp.minimum(update + 1, self.rollouts) * self.rollout_length
        drawn = jax.vmap(
            lambda key: jax.random.randint(key, (samples,), 0, stored, jnp.int32), out_axes=1
        )(keys)
        newest = (update % self.rollouts + 1) * self.rollout_length - 1
        return (newest - drawn) % (self.rollouts * self.rollout_length)

    def read(self, replay: Replay, age: Array, n_step: int, update: Array) -> Steps:
        """Up to `n_step` steps from each of these ages [samples, N], with `update` the newest."""
        first = self._first_row(update) + self.rollout_length - 1 - age
        slot, offset = jnp.arange(age.shape[1]), jnp.arange(n_step)
        each = (first[..., None] + offset) % self.rows, slot[:, None]
        is_usable = replay.valid[each] & (offset <= age[..., None])
        is_taken = jnp.cumsum(~is_usable, -1) == 0
        return Steps(
            inputs=self._inputs_at(replay, first),
            action=replay.action[first % self.rows, slot],
            is_taken=is_taken,
            reward=replay.reward[each],
            terminated=replay.terminated[each],
            sign=None if replay.sign is None else replay.sign[each],
            # Written so that with one step, the row is known before any is read.
            next_inputs=self._inputs_at(replay, first + 1 + is_taken[..., 1:].sum(-1)),
        )

    def _first_row(self, update: Array) -> Array:
        return update % (self.rows // self.rollout_length) * self.rollout_length

    def _as_rows(self, trajectory: Trajectory) -> Replay:
        """A rollout as rows of a replay, with no `final`."""
        return Replay(
            frames=self._as_frames(trajectory.inputs),
            action=trajectory.action,
            reward=trajectory.reward,
            terminated=trajectory.terminated,
            valid=trajectory.valid,
            sign=trajectory.sign,
            final=None,
        )

    def _as_frames(self, inputs: Inputs) -> Frames:
        depth, history = self.stack_depth, None
        stacks = jax.tree.map(lambda x: x.reshape(*x.shape[:2], depth, -1), inputs.observation)
        if depth > 1:
            by_part = [(x != x[:, :, :1]).any(-1) for x in jax.tree.leaves(stacks)]
            differs = jnp.stack(by_part).any(0)  # [T, N, depth] From the oldest frame.
            history = jnp.where(differs.any(-1), depth - differs.argmax(-1), 0).astype(jnp.int16)
        return Frames(jax.tree.map(lambda x: x[:, :, -1], stacks), history, inputs.action_mask)

    def _inputs_at(self, replay: Replay, row: Array) -> Inputs:
        """[samples, N, ...] The whole inputs of these rows, which may lie past the ring's ends."""
        assert replay.final is not None
        frames, slot = replay.frames, jnp.arange(row.shape[1])
        here, back = (row % self.rows, slot), jnp.arange(self.stack_depth)[::-1]
        if frames.history is not None:
            back = jnp.minimum(back, frames.history[here][..., None])
        stack = (row[..., None] - back) % self.rows, slot[:, None]
        observation = jax.tree.map(
            lambda x, like: x[stack].reshape(len(row), *like.shape[1:]),
            frames.newest,
            replay.final.observation,
        )
        mask = None if frames.action_mask is None else frames.action_mask[here]
        return Inputs(observation, mask, first=None, memory=None)


def _write(ring: _Rows, rows: _Rows, start: Array) -> _Rows:
    """In place. On a GPU, XLA would copy the whole ring into the layout of the rows, and back."""

    def row_major(x: Array) -> Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    def write(whole: Array, new: Array) -> Array:
        new = lax.platform_dependent(new, cuda=row_major, default=lambda x: x)
        return lax.dynamic_update_slice_in_dim(whole, new, start, 0, allow_negative_indices=False)

    return jax.tree.map(write, ring, rows)
