"""Teams, each with a policy of its own, and the central critic."""

import flax.linen as nn
import games
import numpy as np
import onnxruntime
import pytest
from support import TINY, Compiled, hashes, make_env, probe, rows, simulator

import jaxrl_e2e as rl
from jaxrl_e2e.config import flagfiles
from jaxrl_e2e.envs import check
from jaxrl_e2e.experiments import breed, export, train
from jaxrl_e2e.storage import weights

SIDES = dict(env=f"{games.__file__}:Sides", teams={"left_*": "a", "*": "b"}, **TINY)
LEARNING = SIDES | dict(total_steps=1024, learning_rate=0.03, entropy_coef=0)
UNLIKE = dict(env=simulator("Unlike"), env_workers=0, **TINY)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rl.train(**LEARNING, team="b", eval_every=512, run_dir=tmp_path_factory.mktemp("run"))


def test_each_team_has_its_own_policy_returns_and_normalisers(run):
    (member,) = run.summary["members"]
    assert member["team/a/episode_return"] > 2.8
    assert member["episodes"] == 1024 // 4
    assert member["episode_return"] == member["team/b/episode_return"] > 28
    assert run.metrics["eval_return"][0, -1] == 30
    for team, (mean, action) in {"a": (0, 0), "b": (50, 1)}.items():
        policy = run.policy(team=team, checkpoint="best")
        assert policy.act([mean]) == action
        stored = np.load(policy.export("w.npz"))["learner.moments.observation.mean.high"]
        assert stored == pytest.approx([mean], abs=0.2)
    with pytest.raises(rl.UsageError, match="each of the teams a, b"):
        run.policy()
    assert export.main([f"--run_dir={run.run_dir}", "--team=b", "--out=b.onnx"]) == 0
    feed = {"observation": np.full((1, 1), 50, np.float32)}
    assert onnxruntime.InferenceSession("b.onnx").run(None, feed)[0] == 1


def test_two_teams_play_a_random_opponent_in_both_seats(run):
    assert rl.evaluate(run, episodes=2, greedy=True)["members"][0]["teams"] == {"a": 3, "b": 30}
    (member,) = rl.evaluate(run, against="random", episodes=200, greedy=True)["members"]
    assert member["teams"] == {"a": 3, "b": 30}
    assert member["opponent_teams"] == pytest.approx({"a": 1.5, "b": 15}, rel=0.15)
    assert 100 < member["wins"] < 130
    assert member["wins"] + member["losses"] == 200


def test_a_rollout_has_one_teams_steps(run):
    steps = rl.rollout(run.policy(team="a"), steps=6)
    assert steps.reward.tolist() == [[1, 1]] * 6
    assert steps.truncated[:, 0].tolist() == [False, False, True] * 2
    assert rl.rollout(run.policy(team="b"), steps=6).reward.tolist() == [10] * 6


def test_teams_may_differ_in_their_floats():
    own = {"a": {"learning_rate": 0}, "b": {"gamma": 0}}
    run = rl.train(
        **LEARNING, team_settings=own, normalize_reward=False, gamma="linear(1,0.9)", team="b"
    )
    assert not run.metrics["gamma"].any()
    (member,) = run.summary["members"]
    assert member["team/a/episode_return"] == pytest.approx(1.5, abs=0.3)
    assert member["team/b/episode_return"] > 28
    assert run.policy(team="b").value([50.0]) == pytest.approx(10, abs=1.5)  # With no future.
    assert weights.read_npz(str(run.policy(team="b").export("b.npz")))[1]["flags"]["gamma"] == 0


@pytest.mark.slow
def test_teams_learn_while_their_simulators_step():
    flags = LEARNING | dict(env=simulator("Pairs"), total_steps=2048, policy_lag=1, mesh="1x1")
    (member,) = rl.train(**flags, env_workers=0).summary["members"]
    assert member["team/a/episode_return"] > 2.8
    assert member["team/b/episode_return"] > 2.8


@pytest.mark.slow
def test_teams_are_bred_as_a_whole(run, capsys):
    untrained = rl.train(**LEARNING | dict(total_steps=32), team="b", seed=1)
    for name, source in {"good": run, "bad": untrained}.items():
        assert export.main([f"--run_dir={source.run_dir}", f"--out={name}.npz"]) == 0
    run.policy(team="a").export("half.npz")
    server = [f"--env={SIDES['env']}", "--out=next", "--episodes=8", "--total_steps=64"]
    assert breed.main(["good.npz", "bad.npz", "half.npz", "--population=2", *server]) == 0
    assert "half.npz is refused: it holds only one of several teams" in capsys.readouterr().err
    assert train.main([*flagfiles.expand(["--flagfile=next/1.flags"]), "--run_dir=child"]) == 0
    (child,) = rl.load_run("child").summary["members"]
    assert child["team/a/episode_return"] > 2.4  # It samples its actions.
    assert child["team/b/episode_return"] > 24


@pytest.mark.slow
def test_an_agent_can_be_checked_on_teams():
    passed = rl.check_agent("ppo", SIDES["env"], teams=SIDES["teams"])
    assert "With the env, its weights move, and it takes only legal actions." in passed


def test_a_frozen_teams_nan_stops_the_member(run):
    class Blinding(games.Sides):
        def step_one(self, state, action, key):
            state, shown = super().step_one(state, action, key)
            return state, shown._replace(observation=shown.observation.at[0].set(np.nan))

    with pytest.raises(rl.RunError, match="observation"):
        rl.train(**LEARNING | dict(env=Blinding), frozen_teams={"a": run})


def test_a_frozen_team_keeps_another_runs_weights(run):
    frozen = rl.train(**LEARNING, frozen_teams={"a": run}, seed=5)
    assert frozen.config["team"] == "b"
    assert "team/a/loss" not in frozen.metrics
    assert np.nanmin(frozen.metrics["team/a/episode_return"]) > 2.5
    assert frozen.policy(team="a").value([0.3]) == run.policy(team="a").value([0.3])
    assert frozen.summary["members"][0]["episode_return"] > 28


@pytest.mark.slow
def test_teams_resume_exactly_and_are_the_same_on_any_mesh():
    flags = SIDES | dict(total_steps=128, log_every=32, policy_lag=1, optimizer="sgd", num_seeds=2)
    flags |= dict(memory="mingru", memory_size=4, frame_stack=2, agent_index=True, mesh="2x2")
    flags |= dict(central_critic=True, stagger_starts=True)
    rl.train(**flags, run_dir="resumed", callback=lambda rows: rows[0]["step"] > 50)
    run, _ = (rl.train(**flags, run_dir=name) for name in ("resumed", "whole"))
    assert hashes("whole") == hashes("resumed")
    assert rows("whole") == rows("resumed")
    single = rl.train(**flags | dict(mesh="1x1")).metrics
    for column in ("team/a/loss", "team/b/loss"):
        np.testing.assert_allclose(single[column], run.metrics[column], rtol=1e-3)
    assert run.policy(team="a").step([0.0], agent_index=1)[0] in (0, 1)


@pytest.mark.slow
def test_a_population_of_teams_with_a_users_network():
    class Torso(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(4)(x)

    flags = LEARNING | dict(
        learning_rate="choice(0,0.03)", network=Torso, team="b", merge="average"
    )
    run = rl.evolve(population=4, generations=2, **flags)
    best = max(run.summary["members"], key=lambda member: member["episode_return"])
    assert run.policy(best["member"], team="b", trust_code=False).act([50.0]) == 1


@pytest.mark.parametrize(
    "flags",
    [
        dict(central_critic=True, env_groups=2, policy_lag=1),
        pytest.param(
            dict(
                agent="sac",
                warmup_steps=32,
                gradient_steps=0.125,
                minibatch_size=8,
                replay_size=99,
                env_workers=1,
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_agents_with_different_spaces_train_as_they_are(flags):
    run = rl.train(**UNLIKE | flags, total_steps=96)
    (member,) = run.summary["members"]
    assert (member["team/pilot/episode_return"], member["team/radio/episode_return"]) == (4, 20)
    assert run.policy(team="pilot").act(np.zeros(2)).shape == (2, 2)
    assert run.policy(team="radio").act(1, action_mask=[0, 0, 1, 0]) == 9


def test_random_play_keeps_to_every_teams_mask():
    env = make_env(simulator("Unlike"))
    found = check.check(env, 2, 32, 0, "pilot")
    assert not found.faults
    assert set(found.returns) == {4}


def test_a_central_critic_sees_the_state_or_else_every_agent():
    flags = dict(policy_lag=1, central_critic=True, **TINY)
    seen = Compiled(env=games.Sides, **flags).rollouts(1).inputs.observation
    every = seen["observation"].reshape(8, 4, 3).repeat(3, 1)
    np.testing.assert_array_equal(seen["world_state"], every)
    pilot = make_env(simulator("Unlike"), central_critic=True).teams["pilot"]
    assert pilot.observation_space["world_state"].shape == (5,)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(teams={"left_*": "a"}), "matches the agent right_0"),
        (dict(teams={"*": "a", "up": "b"}), "No agent matches the team b"),
        (dict(teams={"*": "../a"}), "is not one"),
        (dict(team="c"), "Unknown team"),
        (dict(frozen_teams={"a": "x", "b": "x"}), "Every team is frozen"),
        (dict(frozen_teams={"a": "absent"}), "For the team a.*does not exist"),
        (dict(frozen_teams={"a": "x"}, team="a"), "is frozen"),
        (dict(teams=None, team="a"), "one team"),
        (dict(teams=None, team_settings={"a": {"gamma": 0.5}}), "one team"),
        (dict(team_settings={"c": {"gamma": 0.5}}), "Unknown team"),
        (dict(team_settings={"a": {"gama": 0.5}}), "For the team a.*Did you mean gamma"),
        (dict(team_settings={"a": {"gamma": 2}}), "For the team a.*gamma"),
        (dict(team_settings={"a": {"gamma": [0.5, 0.9]}}), "one number"),
        (dict(team_settings={"a": {"num_epochs": 2}}), "only in the float settings"),
        (dict(team_settings={"a": {"target_kl": 0.1}}), "Set it for the run"),
        (dict(team_settings={"a": {"obs_epsilon": 0.1}}), "all teams must have the same"),
        (dict(team_settings={"a": 0.5}), "takes a dict"),
        (dict(UNLIKE, teams={"*": "all"}), "different spaces"),
        (dict(UNLIKE, teams=None, team="radio", agent="pqn"), "For the team pilot.*Discrete"),
        (dict(central_critic=True, agent="pqn"), "agent with a critic"),
        (dict(env=probe("Drift"), teams=None, central_critic=True), "several agents"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(**SIDES | flags)
