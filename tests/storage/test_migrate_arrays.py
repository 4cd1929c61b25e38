"""Replays that earlier releases saved resume with their contents."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from replays import assert_holds, made_up_rollouts
from support import TESTS

import jaxrl_e2e as rl
from jaxrl_e2e.agents.parts.replay import Ring
from jaxrl_e2e.storage import checkpoints, snapshot
from jaxrl_e2e.storage.array_names import filled, named
from jaxrl_e2e.storage.migrate.arrays import SavedArrays


def ring_of_rollouts(trajectories, rollouts, prefix):
    """A checkpoint of one member with the earlier layout, in which a rollout has T + 1 inputs."""
    arrays = {}
    for update, trajectory in enumerate(trajectories):
        steps = {x: getattr(trajectory, x) for x in ("action", "reward", "terminated", "valid")}
        for name, x in named(steps | {"inputs": trajectory.inputs_and_final}, prefix).items():
            ring = arrays.setdefault(name, np.zeros((1, rollouts * len(x), *x.shape[1:]), x.dtype))
            ring[0, update % rollouts * len(x) :][: len(x)] = x
    return SimpleNamespace(
        arrays={name: [list(x.shape), x.dtype.name] for name, x in arrays.items()},
        progress={"update": len(trajectories)},
        on_host=lambda prefixes: {n: x for n, x in arrays.items() if n.startswith(prefixes)},
        read=lambda targets: {name: arrays[name] for name in targets},
    )


def of_one_member(replay, prefix):
    return named(jax.tree.map(lambda x: x[None], replay), prefix)


@pytest.mark.parametrize(
    ("prefix", "depth", "length", "updates"),
    [("replay", 1, 3, 2), ("replay.left", 1, 3, 8), ("replay", 4, 2, 8), ("replay.left", 3, 3, 6)],
)
def test_a_ring_of_rollouts_becomes_a_ring_of_the_same_steps(prefix, depth, length, updates):
    ring = Ring(rollouts=4, rollout_length=length, stack_depth=depth)
    restarts = {5}
    trajectories = made_up_rollouts(ring, updates + 1, restarts)
    empty = ring.empty(trajectories[0])
    fresh = of_one_member(empty, prefix)
    saved = SavedArrays(ring_of_rollouts(trajectories[:-1], 4, prefix), fresh)
    assert saved.layout == {name: [list(x.shape), x.dtype.name] for name, x in fresh.items()}
    replay = filled(empty, prefix, {name: x[0] for name, x in saved.read(fresh).items()})
    assert_holds(ring, replay, trajectories[:-1], restarts, n_step=1)
    replay = ring.add(replay, trajectories[-1], np.int32(updates))
    assert_holds(ring, replay, trajectories, restarts, n_step=1)


def test_a_ring_of_other_observations_is_left_as_it_was_saved():
    old, new = (Ring(rollouts=2, rollout_length=3, stack_depth=depth) for depth in (3, 2))
    checkpoint = ring_of_rollouts(made_up_rollouts(old, 2), 2, "replay")
    fresh = of_one_member(new.empty(made_up_rollouts(new, 1)[0]), "replay")
    assert SavedArrays(checkpoint, fresh).layout == checkpoint.arrays


@pytest.mark.parametrize(
    "run", ["format_1/sac_lag_1", "revision_1/dqn_frames", "revision_1/sac_atoms"]
)
def test_a_released_run_resumes_with_the_steps_that_it_saved(run, in_empty_folder, monkeypatch):
    shutil.copytree(TESTS / run, "run")
    saved = checkpoints.newest_good(Path("run")).on_host(("replay.",))
    restore = snapshot.restore

    class RestoredError(Exception):
        pass

    def stop_once_restored(*arguments, **keywords):
        state, _ = restore(*arguments, **keywords)
        raise RestoredError(jax.device_get(state.teams[""].replay))

    monkeypatch.setattr(snapshot, "restore", stop_once_restored)
    with pytest.raises(RestoredError) as stop:
        rl.train(run_dir="run", mesh="1x1")
    replay = stop.value.args[0]
    for field in ("action", "reward", "terminated", "valid"):  # Two rollouts of 8 steps.
        np.testing.assert_array_equal(
            getattr(replay, field)[:, :16], saved[f"replay.{field}"][:, :16]
        )
    frames = saved.get("replay.frames.newest")
    if frames is None:
        frames = np.delete(saved["replay.inputs.observation"], 8, 1)
    np.testing.assert_array_equal(replay.frames.newest[:, :17], frames[:, :17])
