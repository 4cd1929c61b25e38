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

from jaxrl_e2e.agents.parts import priorities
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
        position: [rows, N] The valid rows just before this one. None unless episodes are tracked.
        priority: [rows or more, N] In proportion to the chance of being drawn. None if all steps
            have the same.
    """

    frames: Frames
    action: Array
    reward: Array
    terminated: Array
    valid: Array
    sign: Array | None
    final: Inputs | None
    position: Array | None = None
    priority: Array | None = None


class Steps(NamedTuple):
    """[samples, N, ...] Runs of up to n consecutive steps.

    Attributes:
        inputs: What the policy saw before the first step.
        action: What it did in the first step.
        is_taken: [samples, N, n] False from where the episode or the replay ends.
        reward: [samples, N, n] Of each step, not scaled.
        terminated: [samples, N, n] The step ended its episode, with no bootstrap.
        sign: [samples, N, n] In a game of turns, -1 where the move passed to the opponent.
        next_inputs: What followed the last step that is taken. In a sequence, the first step.
    """

    inputs: Inputs
    action: Array
    is_taken: Array
    reward: Array
    terminated: Array
    sign: Array | None
    next_inputs: Inputs


@dataclasses.dataclass(frozen=True)
class ReplayReader:
    """Reads a replay by age. A step's age is the number of later rows of its slot.

    Ages are arrays [samples, N, ...]. The newest step has age 0, and what followed it -1.

    Attributes:
        replay: Its arrays. If they have only one slot, as logs do, all slots read that.
        newest_row: That of the newest step.
        size: How many ages, from 0, can be read.
        stack_depth: The frames in an observation.
    """

    replay: Replay
    newest_row: Array | int
    size: Array | int
    stack_depth: int

    def row(self, age: Array) -> tuple[Array, Array]:
        """The index of these ages into the replay's arrays.

        Args:
            age: [samples, N, ...]
        """
        rows, slots = self.replay.valid.shape
        slot = jnp.arange(age.shape[1]) % slots
        return (self.newest_row - age) % rows, slot.reshape(-1, *[1] * (age.ndim - 2))

    def is_step(self, age: Array) -> Array:
        """Whether each row is there, and is a step of an episode and not a reset.

        Args:
            age: [samples, N, ...]
        """
        return self.replay.valid[self.row(age)] & (age >= 0) & (age < self.size)

    def position(self, age: Array) -> Array:
        """How many steps of its episode came before each row. It needs `tracks_episodes`.

        Args:
            age: [samples, N, ...]
        """
        if self.replay.position is None:
            raise UsageError(
                "To read positions in episodes, give the agent tracks_episodes = True."
            )
        return self.replay.position[self.row(age)]

    def steps_left(self, age: Array) -> Array:
        """The steps from each row to its episode's last observation, or to the newest one.

        That observation has the age `age - steps_left`. It needs `tracks_episodes`.

        Args:
            age: [samples, N, ...]
        """
        start, bits = self.position(age), len(self.replay.valid).bit_length()

        def bisect(number: Array, found: Array) -> Array:
            tried = found + (2 ** (bits - 1) >> number)
            is_inside = (tried <= age + 1) & (self.position(age - tried) == start + tried)
            return jnp.where(is_inside, tried, found)

        return lax.fori_loop(0, bits, bisect, jnp.zeros_like(age))

    def inputs(self, age: Array) -> Inputs:
        """What the policy saw at these rows, without memory.

        Args:
            age: [samples, N]
        """
        assert self.replay.final is not None
        frames, here, back = self.replay.frames, self.row(age), jnp.arange(self.stack_depth)[::-1]
        if frames.history is not None:
            back = jnp.minimum(back, frames.history[here][..., None])
        stack = self.row(age[..., None] + back)
        observation = jax.tree.map(
            lambda x, like: x[stack].reshape(*age.shape, *like.shape[2:]),
            frames.newest,
            self.replay.final.observation,
        )
        mask = None if frames.action_mask is None else frames.action_mask[here]
        return Inputs(observation, mask, first=None, memory=None)

    def steps(self, age: Array, n_step: int, is_sequence: bool = False) -> Steps:
        """Up to `n_step` steps from each of these ages [samples, N]."""
        replay, each = self.replay, age[..., None] - jnp.arange(n_step)
        is_taken, rows = jnp.cumsum(~self.is_step(each), -1) == 0, self.row(each)
        # Written so that with one step, the row is known before any is read.
        next_age = age - 1 - (0 if is_sequence else is_taken[..., 1:].sum(-1))
        inputs, next_inputs = self.inputs(age), self.inputs(next_age)
        if is_sequence:
            inputs = inputs._replace(first=~self.is_step(age + 1))
            next_inputs = next_inputs._replace(first=~is_taken[..., 0])
        return Steps(
            inputs=inputs,
            action=replay.action[self.row(age)],
            is_taken=is_taken,
            reward=replay.reward[rows],
            terminated=replay.terminated[rows],
            sign=None if replay.sign is None else replay.sign[rows],
            next_inputs=next_inputs,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ring:
    """The size of a replay, and the functions that write one of that size.

    Where a rollout is written follows from the number of its update, so devices keep no counter.

    Attributes:
        rollouts: How many of the newest rollouts are sampled.
        rollout_length: The steps of each.
        stack_depth: The frames in an observation.
        has_positions: Whether it keeps each row's position in its episode.
        has_priorities: Whether it keeps each step's priority.
    """

    rollouts: int
    rollout_length: int
    stack_depth: int = 1
    has_positions: bool = False
    has_priorities: bool = False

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
        return replay._replace(
            final=jax.tree.map(jnp.zeros_like, _without_memory(example.final)),
            position=jnp.zeros(replay.valid.shape, jnp.int32) if self.has_positions else None,
            priority=priorities.zeros(*replay.valid.shape) if self.has_priorities else None,
        )

    def add(self, replay: Replay, trajectory: Trajectory, update: Array) -> Replay:
        """The replay with the rollout of this update in place of its oldest."""
        start, steps = self._first_row(update), self._as_rows(trajectory)
        is_same = jax.tree.map(
            lambda ended, began: (ended[0] == began[0]).reshape(len(ended[0]), -1).all(1),
            replay.final,
            _without_memory(trajectory.inputs),
        )
        continues = jnp.stack(jax.tree.leaves(is_same)).all(0)
        if steps.frames.history is not None:
            is_self_contained = steps.frames.history <= jnp.arange(self.rollout_length)[:, None]
            steps = steps._replace(valid=steps.valid & (continues | is_self_contained))
        before, end = (start - 1) % self.rows, (start + self.rollout_length) % self.rows
        replay = replay._replace(valid=replay.valid.at[before].min(continues), final=None)
        if replay.position is not None:
            first = jnp.where(replay.valid[before], replay.position[before] + 1, 0)
            position = positions(steps.valid, first)
            steps = steps._replace(position=position[:-1])
            replay = replay._replace(position=_write(replay.position, position[-1:], end))
        if replay.priority is not None:
            expired = (start - self.rollouts * self.rollout_length) % self.rows
            priority = replay.priority.at[before].multiply(continues)
            priority = _write(priority, jnp.zeros_like(steps.reward), expired)
            replay, largest = replay._replace(priority=priority), priority.max(0)
            steps = steps._replace(priority=steps.valid * jnp.where(largest > 0, largest, 1.0))
        replay = _write(replay, steps, start)
        frames = _write(replay.frames, self._as_frames(trajectory.final), end)
        return replay._replace(frames=frames, final=_without_memory(trajectory.final))

    def reader(self, replay: Replay, update: Array) -> ReplayReader:
        """For a replay to which the rollout of this update has been added."""
        size = jnp.minimum(update + 1, self.rollouts) * self.rollout_length
        newest_row = self._first_row(update) + self.rollout_length - 1
        return ReplayReader(replay, newest_row, size, self.stack_depth)

    def draw(self, keys: Array, samples: int, update: Array) -> Array:
        """[samples, N] The ages of uniformly random rows, once `update` has been added."""
        stored = jnp.minimum(update + 1, self.rollouts) * self.rollout_length
        drawn = jax.vmap(
            lambda key: jax.random.randint(key, (samples,), 0, stored, jnp.int32), out_axes=1
        )(keys)
        newest = (update % self.rollouts + 1) * self.rollout_length - 1
        return (newest - drawn) % (self.rollouts * self.rollout_length)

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


def positions(valid: Array, first: Array | int = 0) -> Array:
    """[T + 1, N] For these rows [T, N] and the next, the valid rows just before each."""
    row = jnp.arange(len(valid) + 1, dtype=jnp.int32)[:, None]
    follows_gap = jnp.concatenate([jnp.zeros_like(valid[:1]), ~valid])
    return row - lax.cummax(jnp.where(follows_gap, row, -first))


def _without_memory(inputs: Inputs) -> Inputs:
    return inputs._replace(first=None, memory=None)


def _write(ring: _Rows, rows: _Rows, start: Array) -> _Rows:
    """In place. On a GPU, XLA would copy the whole ring into the layout of the rows, and back."""

    def row_major(x: Array) -> Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    def write(whole: Array, new: Array) -> Array:
        new = lax.platform_dependent(new, cuda=row_major, default=lambda x: x)
        return lax.dynamic_update_slice_in_dim(whole, new, start, 0, allow_negative_indices=False)

    return jax.tree.map(write, ring, rows)
