"""Start states that are drawn ahead, for costly resets."""

import jax
import numpy as np
import pytest
from probes import Maze
from support import Compiled, make_env

import jaxrl_e2e as rl

FLAGS = dict(env=Maze, agent="impala", preset="none", hidden_sizes="4", num_envs=16)


def test_every_episode_has_a_start_of_its_own_on_any_mesh():
    one, four = (Compiled(**FLAGS, rollout_length=32, mesh=m).rollouts(3) for m in ("1x1", "1x4"))
    np.testing.assert_array_equal(one.inputs.observation, four.inputs.observation)
    number, left = np.moveaxis(one.inputs.observation, -1, 0)
    is_first = ~one.valid[:-1]
    starts = number[1:][is_first]
    assert len(set(starts)) == len(starts) > 250
    assert abs(starts.mean() - 0.5) < 0.06
    np.testing.assert_array_equal(left[1:][is_first], np.ceil(1 + 4 * starts))
    np.testing.assert_array_equal(number[1:][~is_first], number[:-1][~is_first])


def test_it_is_drawn_once_in_a_rollout_in_which_each_env_ends_once():
    run = Compiled(**FLAGS, env_kwargs=dict(shortest=20, counts=True), rollout_length=32)
    jax.effects_barrier()
    Maze.drawn.clear()
    ends = run.rollouts(1).terminated
    jax.effects_barrier()
    assert ends.any(1).sum() >= 3
    assert len(Maze.drawn) == run.program.mesh.size


@pytest.mark.parametrize(
    ("env", "is_costly"),
    [("Breakout-MinAtar", False), ("navix/Navix-Empty-5x5-v0", True), (Maze, True)],
)
def test_which_resets_are_costly(env, is_costly):
    assert make_env(env).has_costly_reset == is_costly


def test_a_resume_is_exact_and_evaluation_plays():
    flags = FLAGS | dict(rollout_length=8, lr_schedule="constant", eval_every=128, log_every=128)
    whole = rl.train(**flags, total_steps=384)
    rl.train(**flags, total_steps=128, run_dir="r")
    resumed = rl.train(**flags, total_steps=384, run_dir="r")
    assert resumed.summary["members"] == whole.summary["members"]
    assert (abs(whole.metrics["eval_return"] - 3.5) < 1.5).all()
