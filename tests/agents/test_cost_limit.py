"""Entries of `info` in a trajectory, and PPO under a limit on their sum."""

import dataclasses
import json
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, Compiled

import jaxrl_e2e as rl
from jaxrl_e2e.agents.parts.cost_limit import Lengths
from jaxrl_e2e.experiments import report
from jaxrl_e2e.storage.scores import WeightedMeans


class Orders(rl.DeviceEnv):
    """Ten orders worth 0 to 1, each at a cost of `price`. Of five, the best are worth 3.75."""

    observation_space, action_space, time_limit = rl.Box(0, 1, (1,)), rl.Discrete(2), 10

    def __init__(self, price=1.0):
        self.price = price

    def reset_one(self, key):
        worth = jax.random.uniform(key, (1,))
        return worth, rl.TimeStep(worth)

    def step_one(self, worth, action, key):
        following, timestep = self.reset_one(key)
        info = {"cost": self.price * action}
        return following, timestep._replace(reward=action * worth[0], info=info)


class Meter(rl.DeviceEnv):
    """Step t of four costs t, whatever is done, so an episode costs 10."""

    observation_space, action_space, time_limit = rl.Box(0, 4, (1,)), rl.Discrete(2), 4

    def reset_one(self, key):
        return jnp.zeros(1), rl.TimeStep(jnp.zeros(1))

    def step_one(self, time, action, key):
        return time + 1, rl.TimeStep(time + 1, info={"cost": time[0] + 1, "twice": 2 * time[0]})


class SafetyMeter:
    """The same with Safety-Gymnasium's step. From step `silent` on, it has Gymnasium's."""

    observation_space = gymnasium.spaces.Box(0, 4, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, silent=5):
        self.silent = silent

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        cost = [float(self.time)] if self.time < self.silent else []
        return np.float32([self.time]), 0.0, *cost, False, self.time == 4, {}


SHORT = dict(**TINY, total_steps=128, env_workers=0, quiet=True)


@pytest.mark.slow
def test_the_cost_ends_at_each_limit_with_the_best_return_that_it_allows():
    limits = [20, 50, 1000]
    flags = dict(cost_limit=limits, total_steps=200_000, num_epochs=4, hidden_sizes="16")
    run = rl.train(Orders(price=10), quiet=True, **flags)
    members = run.summary["members"]
    assert [m["episode_cost"] for m in members] == pytest.approx([20, 50, 100], rel=0.1)
    assert [m["episode_return"] for m in members] == pytest.approx([1.8, 3.75, 5], rel=0.1)
    late = run.metrics["episode_cost"][1, 50:]
    assert abs(late - 50).max() < 7.5, "it oscillates"
    assert not run.metrics["cost_multiplier"][2].any()
    assert "over_cost_limit" not in str(run.summary["diagnosis"])


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize("env", [Meter, SafetyMeter])
def test_an_episode_s_cost_is_the_sum_over_the_raw_env_s_steps(env, repeat):
    run = rl.train(env, cost_limit=5, action_repeat=repeat, eval_every=64, **SHORT)
    assert set(run.metrics["episode_cost"].ravel()) == {10}
    assert np.nanmax(run.metrics["eval_cost"]) == 10
    assert run.metrics["cost_excess"][0, -1] == pytest.approx(1, abs=0.1)
    assert "at 10 for a limit of 5" in run.summary["diagnosis"][0]["text"]
    (member,) = rl.evaluate(run, env, episodes=3)["members"]
    assert list(member["costs"]) == [10, 10, 10]


def test_an_agent_gets_the_entries_that_it_asks_for():
    class Asking(rl.PPO):
        info_keys = ("twice",)

    with Compiled(env=Meter, agent=Asking, policy_lag=1, log_info="cost", **TINY) as compiled:
        steps = compiled.rollouts(2)
    assert list(steps.info) == ["twice"]
    np.testing.assert_array_equal(
        steps.info["twice"], 2 * steps.inputs.observation[..., 0] * steps.valid
    )


def test_lengths_are_those_of_the_episodes_that_have_ended():
    def rollout(*ends):
        ended = np.array(ends, bool).T
        valid = ~np.vstack([np.zeros(2, bool), ended[:-1]])
        return rl.Trajectory(None, None, None, None, ended, valid, None, truncated=False)

    lengths = Lengths.zeros().after(rollout([1, 0, 0, 1, 0, 0], [0] * 6))
    np.testing.assert_array_equal(lengths, [[1, 6], [3, 0], [2, 0]])
    lengths = lengths.after(rollout([0] * 6, [0, 1, 0, 0, 0, 0]))
    np.testing.assert_array_equal(lengths, [[7, 3], [3, 8], [2, 1]])


def test_the_units_of_cost_and_the_mesh_change_nothing():
    def weights(price, mesh):
        flags = dict(cost_limit=3 * price, mesh=mesh, **TINY)
        return Compiled(env=Orders(price), **flags).advance(5).weights()

    np.testing.assert_allclose(weights(1, "1x1"), weights(1024, "1x2"), atol=1e-5)


def test_a_missing_cost_is_refused_at_once_or_stops_the_run():
    for env in ("CartPole-v1", lambda: SafetyMeter(silent=0)):
        with pytest.raises(rl.UsageError, match="reports no cost"):
            rl.train(env, cost_limit=1, **SHORT)
    with pytest.raises(rl.RunError, match="Every step must give a finite number"):
        rl.train(lambda: SafetyMeter(silent=4), cost_limit=1, **SHORT)


def test_a_subclass_that_would_drop_the_limit_is_refused():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class OwnLoss(rl.PPO):
        def loss(self, model, params, batch):
            return model(params, batch.inputs).value ** 2, {}

    class OwnState(rl.PPO):
        def init_state(self, model, params, inputs):
            return {}

    for agent in (OwnLoss, OwnState):
        with pytest.raises(rl.UsageError, match="would not keep to --cost_limit"):
            rl.train(Meter, agent, cost_limit=1, **SHORT)


def test_a_free_policy_gains_a_limit_and_is_exported_and_reported():
    free = rl.train(Orders(), run_dir="free", **SHORT)
    limited = rl.train(Orders(), init_from="free", cost_limit=5, run_dir="limited", **SHORT)
    assert "episode_cost" not in free.metrics
    assert limited.policy().export("policy.onnx").exists()
    with pytest.raises(rl.UsageError, match="would break this run's --cost_limit"):
        rl.evaluate(limited, Orders(), simulations=4)
    assert report.main(["limited", "--out=report.html"]) == 0
    page = Path("report.html").read_text("utf-8")
    cost = json.loads(Path("limited/summary.json").read_text())["members"][0]["episode_cost"]
    assert ">cost" in page
    assert f"at a cost of {cost:.3g}" in page


@pytest.mark.parametrize("column", ["episode_return", "eval_return"])
def test_a_search_ranks_those_that_break_the_limit_last_and_by_how_far(column):
    rows = [
        dict(member=member, step=1, episodes=1, cost_excess=excess) | {column: score}
        for member, (score, excess) in enumerate([(100.0, 1.0), (12.0, 0.5), (-5.0, 0.05)])
    ]
    worst, bad, kept = WeightedMeans(rows, 3, [column], 0).for_ranking(column)
    assert worst < bad < kept == -5
