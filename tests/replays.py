"""A replay in plain NumPy, against which the one on the device is checked."""

import jax
import numpy as np

from jaxrl_e2e.core.types import Inputs, Trajectory

SLOTS = 2


def made_up_rollouts(ring, count, restarts=()):
    """Rollouts of episodes that end at random. Before each update in `restarts` new ones begin."""
    random, depth = np.random.default_rng(0), ring.stack_depth

    def shown(stack, is_first):
        frame = random.integers(1, 2**20, (SLOTS, 1, 2)).astype(np.float32)
        pushed = np.concatenate([stack[:, 1:], frame], 1)
        return np.where(is_first[:, None, None], frame, pushed)

    def inputs(stacks):
        stacks = np.array(stacks)
        parts = {"pairs": stacks, "numbers": stacks[..., 0].astype(np.int32)}
        return Inputs(parts, stacks[:, :, -1] % 2 == 0, None, None)

    stack, trajectories = np.zeros((SLOTS, depth, 2), np.float32), []
    for update in range(count):
        if update == 0 or update in restarts:
            stack, has_ended = shown(stack, np.ones(SLOTS, bool)), np.zeros(SLOTS, bool)
        stacks, valid, terminated = [stack], [], []
        for _ in range(ring.rollout_length):
            stacks.append(stack := shown(stack, has_ended))
            valid.append(~has_ended)
            has_ended = ~has_ended & (random.random(SLOTS) < 0.2)
            terminated.append(has_ended & (random.random(SLOTS) < 0.5))
        action, reward = random.random((2, ring.rollout_length, SLOTS), np.float32)
        trajectories.append(
            Trajectory(
                inputs=inputs(stacks[:-1]),
                action=action,
                record=None,
                reward=reward,
                terminated=np.array(terminated),
                valid=np.array(valid),
                final=inputs(stacks[-1:]),
            )
        )
    return trajectories


def assert_holds(ring, replay, trajectories, restarts, n_step):
    """Read from every age, the replay gives what a list of whole transitions does."""
    length, update = ring.rollout_length, len(trajectories) - 1
    every = jax.tree.map(lambda *x: np.concatenate(x), *trajectories)
    after = [jax.tree.map(lambda x: np.array(x)[1:], t.inputs_and_final) for t in trajectories]
    next_inputs = jax.tree.map(lambda *x: np.concatenate(x), *after)
    valid = every.valid.copy()
    valid[[x * length - 1 for x in restarts if x <= update]] = False

    ages = np.arange(min(update + 1, ring.rollouts) * length, dtype=np.int32)

    @jax.jit
    def read(replay, age):
        reader = ring.reader(replay, np.int32(update))
        episodes = (reader.position(age), reader.steps_left(age)) if ring.has_positions else None
        return reader.steps(age, n_step), episodes

    steps, episodes = jax.device_get(read(replay, ages[:, None].repeat(SLOTS, 1)))
    if ring.has_priorities:  # No error is known, so all steps that can be drawn have the same.
        rows = (len(valid) - 1 - ages) % ring.rows
        assert (replay.priority[rows] == valid[::-1][: len(ages)]).all()
        assert replay.priority.sum() == replay.priority[rows].sum()

    def at(tree, row, slot):
        return [x[row, slot].tolist() for x in jax.tree.leaves(tree)]

    for age, slot in np.ndindex(len(ages), SLOTS):
        first = len(valid) - 1 - age
        taken = [*valid[first : first + n_step, slot], False].index(False)
        assert steps.is_taken[age, slot].tolist() == [k < taken for k in range(n_step)]
        if episodes is not None:
            assert episodes[0][age, slot] == [*valid[:first, slot][::-1], False].index(False)
            assert episodes[1][age, slot] == [*valid[first:, slot], False].index(False)
        if taken:
            rows = slice(first, first + taken)
            assert at(steps.inputs, age, slot) == at(every.inputs, first, slot)
            assert at(steps.next_inputs, age, slot) == at(next_inputs, first + taken - 1, slot)
            assert steps.action[age, slot] == every.action[first, slot]
            assert (steps.reward[age, slot, :taken] == every.reward[rows, slot]).all()
            assert (steps.terminated[age, slot, :taken] == every.terminated[rows, slot]).all()
