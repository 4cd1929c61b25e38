"""Env parameters that are swept, drawn for each episode, or on a schedule."""

import numpy as np
import pytest
from support import TINY, Compiled, hashes, probe, simulator

import jaxrl_e2e as rl

DIAL = dict(env=probe("Dial"), preset="none", **TINY)


def test_a_list_is_a_sweep_that_reports_tell_apart():
    flags = dict(env_params={"pay": [2, 5], "steps": 3}, num_seeds=2, mesh="2x2", total_steps=64)
    run = rl.train(**DIAL, **flags)
    members = run.summary["members"]
    assert [(m["hyper"]["env.pay"], m["episode_return"]) for m in members] == [
        *[(2, 6)] * 2,
        *[(5, 15)] * 2,
    ]
    frame = rl.load_runs(run).to_pandas()
    assert frame.groupby("env.pay").episode_return.mean().to_dict() == {2: 6, 5: 15}
    assert [m["mean"] for m in rl.evaluate(run, episodes=2)["members"]] == [6, 6, 15, 15]


def test_a_range_is_drawn_once_per_episode_on_any_mesh():
    flags = DIAL | dict(env_params={"pay": "uniform(2,3)"}, policy_lag=1, rollout_length=30)
    one, two = (Compiled(**flags, mesh=mesh).rollouts(1) for mesh in ("1x1", "1x2"))
    paid = one.reward.reshape(10, 3, 4)
    assert (paid[:, 0] == paid[:, 1]).all()
    assert len(np.unique(paid[:, 0])) == 40
    assert 2 <= paid[:, 0].min() < 2.2
    assert 2.8 < paid.max() <= 3
    np.testing.assert_array_equal(one.reward, two.reward)


def test_a_curriculum_resumes_and_is_evaluated_at_its_end():
    flags = DIAL | dict(env_params={"pay": rl.linear(1, 5)}, total_steps=128, log_every=32)
    rl.train(**flags, eval_every=64, run_dir="resumed", callback=lambda rows: True)
    run, _ = (rl.train(**flags, eval_every=64, run_dir=name) for name in ("resumed", "whole"))
    assert hashes("whole") == hashes("resumed")
    np.testing.assert_allclose(run.metrics["reward_per_step"][0], [1, 2, 3, 4])
    np.testing.assert_allclose(run.metrics["env.pay"][0], [1, 2, 3, 4])
    assert run.metrics["eval_return"][0, 1] == rl.evaluate(run, episodes=2)["iqm"] == 10
    assert rl.evaluate(run, episodes=2, env_params={"pay": 7})["iqm"] == 14
    with pytest.raises(rl.UsageError, match="once for each value"):
        rl.evaluate(run, env_params={"pay": [1, 2]})


@pytest.mark.slow
def test_a_member_of_a_gymnax_sweep_is_the_run_with_that_value():
    flags = dict(env="Pendulum-v1", policy_lag=1, **TINY)
    swept = Compiled(**flags, env_params={"m": [0.5, 2.0]}).rollouts(1, member=1).reward
    fixed, default = (Compiled(**flags, env_params={"m": m}).rollouts(1).reward for m in (2.0, 1.0))
    np.testing.assert_allclose(swept, fixed, rtol=1e-4)
    assert np.abs(swept - default).max() > 0.01


@pytest.mark.parametrize(
    ("env", "params", "message"),
    [
        (probe("Dial"), {"width": [1, 2]}, "decides a shape.*search --grid"),
        (probe("Dial"), {"pai": 1}, "Did you mean.*pay"),
        (probe("Dial"), {"steps": [1.5, 2]}, "whole number"),
        (probe("Dial"), {"pay": "uniform(3,1)"}, "pay"),
        (probe("Drift"), {"pay": 1}, "default_params"),
        (simulator("Walk"), {"at": [1, 2]}, "--env_kwargs"),
    ],
)
def test_what_cannot_be_data_is_refused(env, params, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(env, env_params=params)
