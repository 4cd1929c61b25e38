"""Vector envs, uneven decisions, the old gym API, nested actions and saved simulators."""

import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
import simulators
from support import EXAMPLES, TINY, Compiled, hashes, probe, rows, simulator

import jaxrl_e2e as rl

RECORDED = TINY | dict(policy_lag=1, preset="none")


def test_a_vector_envs_rows_are_those_of_the_raw_env():
    seeds = []

    class Noting(gymnasium.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    def factory(num_envs):
        return Noting(simulators.cartpoles(num_envs))

    with Compiled(env=factory, mesh="1x1", **RECORDED) as run:
        ours = run.rollouts(4)
    raw = simulators.cartpoles(4)
    seen, done, cuts = raw.reset(seed=seeds[-1])[0], np.zeros(4, bool), 0
    for time, action in enumerate(ours.action):
        np.testing.assert_array_equal(ours.inputs.observation[time], seen)
        np.testing.assert_array_equal(ours.valid[time], ~done)
        seen, reward, terminated, truncated, _ = raw.step(action)
        np.testing.assert_array_equal(
            [ours.reward[time], ours.terminated[time]], [reward, terminated]
        )
        done, cuts = terminated | truncated, cuts + truncated.sum()
    assert cuts
    assert ours.terminated.any()


def test_vector_envs_of_a_fixed_size_serve_members_groups_workers_and_an_evaluation():
    flags = TINY | dict(env=simulator("three_walks"), total_steps=96, log_info="is_success")
    with pytest.raises(rl.UsageError, match="multiple of 3"):
        rl.train(**flags)
    flags |= dict(num_envs=6, num_seeds=2, env_groups=2, env_workers=2, policy_lag=1, mesh="1x1")
    run = rl.train(**flags)
    assert 0 < np.nanmean(run.metrics["final_info/is_success"]) <= 1
    assert len(rl.evaluate(run, episodes=5, num_envs=2)["members"][1]["returns"]) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env_kwargs={"mode": "SameStep"}), "SameStep.*NEXT_STEP"),
        (dict(env_kwargs={"mode": "Disabled"}), "Disabled.*NEXT_STEP"),
        (dict(action_repeat=2), "without the others"),
        (dict(env=simulator("Hybrid"), agent="sac"), "ppo or impala"),
        (dict(env_python="absent/python"), "cannot be run"),
        (
            dict(env_python=sys.executable, env="absent_package:Env"),
            "-m pip install absent_package",
        ),
        (dict(env_python=sys.executable, env=simulators.Walk()), "as file.py:attr"),
        (dict(env="unity/editor"), "Python 3.10"),
        (dict(env="unity/absent", env_python=sys.executable), "no Unity player"),
    ],
)
def test_what_cannot_be_right_is_refused(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(**dict(env=simulator("cartpoles")) | flags)


def test_a_slot_that_waits_gives_whole_transitions_across_rollouts():
    with Compiled(env=simulator("Irregular"), frame_stack=2, mesh="1x1", **RECORDED) as run:
        each = [run.rollouts(1) for _ in range(5)]
        assert run.metrics()["episode_length"] == 3
    for rollout in each:
        (before, count), valid = (
            np.moveaxis(rollout.inputs_and_final.observation, -1, 0),
            rollout.valid,
        )
        assert (rollout.reward == 10 * count[:-1] + rollout.action)[valid].all()
        assert (count[1:] == count[:-1] + 1)[valid].all()
        assert (before == np.maximum(count - 1, 0)).all()
    assert sum(x.valid.sum(0) for x in each).tolist() == [30, 17, 12, 9]


WAITS_AND_RECALLS = dict(env=simulator("IrregularRecall"), memory="gru", memory_size=8, mesh="1x1")
WAITS_AND_RECALLS |= dict(num_envs=4, hidden_sizes="8", num_minibatches=1)


def test_the_loss_sees_the_memory_with_which_a_waiting_slot_decided():
    """Fixed weights give the same values again. Short rollouts make many transitions span two."""

    class Audited(rl.PPO):
        def loss(self, model, params, batch):
            gap = abs(model(params, batch.inputs).value - batch.value)
            return super().loss(model, params, batch)[0], {"gap": gap}

    flags = dict(rollout_length=5, learning_rate=0, normalize_obs=False, value_clip=1)
    with Compiled(**WAITS_AND_RECALLS, agent=Audited, **flags) as run:
        assert run.advance(8).metrics()["gap"] < 1e-6


@pytest.mark.slow
def test_slots_that_wait_learn_to_remember():
    flags = dict(rollout_length=32, total_steps=12_800, learning_rate=0.02, entropy_coef=0)
    policy = rl.train(**WAITS_AND_RECALLS, **flags).policy()
    assert rl.evaluate(policy, episodes=32, num_envs=4, greedy=True)["iqm"] == 1


@pytest.mark.parametrize("python", [None, sys.executable])
def test_the_old_gym_api_tells_time_limits_apart_under_any_python(python):
    with Compiled(env=simulator("OldGym"), env_python=python, env_workers=0, **RECORDED) as run:
        rollout = run.rollouts(1)
    assert rollout.valid[:6, 0].tolist() == [1, 1, 0, 1, 1, 0]
    assert rollout.terminated[:6, 0].tolist() == [0, 0, 0, 0, 1, 0]


@pytest.mark.slow
def test_another_python_gives_the_same_run_and_is_not_run_on_a_strangers_word():
    flags = dict(env=simulator("Strict"), total_steps=64, env_workers=2, **TINY)
    rl.train(**flags, run_dir="here")
    run = rl.train(**flags, run_dir="there", env_python=sys.executable)
    assert hashes("here") == hashes("there")
    with pytest.raises(rl.UsageError, match="names the program"):
        rl.evaluate(run, env=flags["env"], trust_code=False)


@pytest.mark.parametrize(
    ("env", "agent"),
    [(simulator("Hybrid"), "ppo"), pytest.param(probe("Hybrid"), "impala", marks=pytest.mark.slow)],
)
def test_both_parts_of_a_hybrid_action_are_learned_and_exported(env, agent):
    flags = dict(num_envs=16, rollout_length=16, hidden_sizes="16", entropy_coef=0)
    steps = 12_000 if agent == "ppo" else 150_000
    flags["learning_rate"] = 0.02 if agent == "ppo" else 0.004
    policy = rl.train(
        env, agent, total_steps=steps, num_minibatches=4, env_workers=0, **flags
    ).policy()
    mask = (
        {"action_mask": np.tile([True, True, False, True, True], (2, 1))} if agent == "ppo" else {}
    )
    action = policy.act([0, 1], **mask)
    np.testing.assert_allclose(action["force"], [[2], [6]], atol=0.4)
    assert action["rest"][0].tolist() == [1, 2]
    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    feed = {"observation": np.int32([0, 1]), **mask}
    force, gear = session.run(["action.force", "action.rest.0"], feed)
    np.testing.assert_allclose(force, action["force"], atol=1e-4)
    assert gear.tolist() == [1, 2]
    assert rl.rollout(policy, steps=3).action["force"].shape == (3, 1)


@pytest.mark.parametrize(
    "flags",
    [
        dict(env=simulator("Saved"), env_workers=0, frame_stack=2, action_repeat=2, num_seeds=2),
        pytest.param(
            dict(
                env=f"{EXAMPLES}/constellation/in_python.py:Constellation",
                env_kwargs={"seconds": 11},
                policy_lag=1,
                env_groups=2,
                env_workers=2,
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_an_env_with_get_state_resumes_exactly(flags):
    flags = flags | dict(total_steps=128, log_every=32, **TINY)
    rl.train(**flags, run_dir="resumed", callback=lambda rows: rows[0]["step"] > 50)
    for name in ("resumed", "whole"):
        rl.train(**flags, run_dir=name)
    assert hashes("whole") == hashes("resumed")
    assert rows("whole") == rows("resumed")


def test_a_state_that_cannot_be_saved_does_not_end_the_run(capsys):
    flags = dict(env_kwargs={"fault": "state"}, env_workers=1, checkpoint_secs=0, total_steps=96)
    assert rl.train(simulator("Saved"), **flags, **TINY).summary["status"] == "finished"
    assert "get_state failed" in capsys.readouterr().err
