"""`--action_repeat`, `--frame_stack`, `--drop_obs` and `--stagger_starts`, on every kind of env."""

import numpy as np
import onnxruntime
import pytest
from support import EXAMPLES, TINY, Compiled, probe, simulator

import jaxrl_e2e as rl

DAYS = {
    "device": dict(env=probe("Day")),
    "host": dict(env=simulator("Day"), env_workers=0),
}
RECORDED = TINY | dict(policy_lag=1, preset="none")


@pytest.mark.parametrize("kind", DAYS)
def test_repeats_and_stacks_stop_at_an_episodes_end(kind):
    with Compiled(**DAYS[kind], **RECORDED, action_repeat=6, frame_stack=3) as run:
        rollout, metrics = run.rollouts(1), run.metrics()
    stacks = [[0, 0, 0], [0, 0, 6], [0, 6, 12], [6, 12, 18], [12, 18, 20], [0, 0, 0], [0, 0, 6]]
    assert rollout.inputs.observation[:7, 0].reshape(7, 3).tolist() == stacks
    assert rollout.reward[:6, 0].tolist() == [21, 57, 93, 39, 0, 21]
    assert rollout.valid[:6, 0].tolist() == [1, 1, 1, 1, 0, 1]
    assert not rollout.terminated.any()
    assert (metrics["episode_return"], metrics["episode_length"]) == (210, 4)


def test_an_env_with_its_own_resets_repeats_too():
    lengths = [
        Compiled(env=f"{EXAMPLES}/native_env.py:Recall", action_repeat=count, **RECORDED)
        .advance(2)
        .metrics()["episode_length"]
        for count in (1, 4)
    ]
    assert lengths[1] == np.ceil(lengths[0] / 4) < lengths[0]


def test_envpool_repeats_as_its_raw_env_steps():
    flags = dict(env="envpool/Pendulum-v1", action_repeat=64, **RECORDED)
    with Compiled(**flags) as run:
        assert run.advance(2).metrics()["episode_length"] == 4  # 200 steps.
    with pytest.raises(rl.UsageError, match="frame_skip"):
        rl.train("envpool/Pong-v5", action_repeat=2)


@pytest.mark.slow
def test_a_policy_and_its_onnx_file_stack_and_repeat_as_training_did():
    flags = dict(frame_stack=2, action_repeat=3, memory="mingru", memory_size=4, normalize_obs=True)
    run = rl.train("Pendulum-v1", total_steps=64, learning_rate=0.05, **flags, **TINY)
    policy = run.policy()
    steps = rl.rollout(policy, steps=200)
    played = rl.evaluate(run, episodes=1, greedy=True)["members"][0]
    assert steps.reward.sum() == pytest.approx(played["mean"], rel=1e-3)
    held = steps.action[:198].reshape(-1, 3)
    assert (held == held[:, :1]).all()
    assert len(set(held[:, 0])) > 10
    session, carry = onnxruntime.InferenceSession(policy.export("policy.onnx")), None
    memory = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for observation, action in zip(steps.observation[:10], steps.action, strict=False):
        ours, carry = policy.step(observation, carry)
        exported, memory = session.run(None, {"observation": observation[None], "memory": memory})
        np.testing.assert_allclose([ours, exported[0]], [action, action], atol=1e-4)
    with pytest.raises(rl.UsageError, match="policy.step"):
        policy.act(steps.observation[0])


def test_a_dropped_part_may_be_of_any_space_and_a_policy_ignores_it():
    flags = DAYS["host"] | dict(env_kwargs={"note": True}, total_steps=32, **TINY)
    with pytest.raises(rl.UsageError, match="--drop_obs=note"):
        rl.train(**flags)
    with pytest.raises(rl.UsageError, match="Did you mean.*note"):
        rl.train(**flags, drop_obs="notes")
    policy = rl.train(**flags, drop_obs="note").policy()
    assert policy.value({"time": [3.0], "note": "text"}) == policy.value({"time": [3.0]})


@pytest.mark.parametrize("kind", DAYS)
def test_staggered_envs_cover_the_limit_and_only_whole_episodes_count(kind):
    with Compiled(**DAYS[kind], **RECORDED, stagger_starts=True, mesh="1x2") as run:
        assert run.rollouts(1).inputs.observation[0].ravel().tolist() == [0, 5, 10, 15]
        assert run.metrics()["episodes"] == 0
        metrics = run.advance(4).metrics()
    assert (metrics["episodes"], metrics["episode_return"]) == (4, 210)


def test_staggering_needs_a_time_limit():
    with pytest.raises(rl.UsageError, match="time limit"):
        rl.train(probe("Drift"), stagger_starts=True)
