"""The rules of a verdict, on constructed histories."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from jaxrl_e2e.evaluation.baselines import Baseline
from jaxrl_e2e.storage import scores
from jaxrl_e2e.training.verdict.commands import Commands
from jaxrl_e2e.training.verdict.diagnosis import Evidence, diagnose
from jaxrl_e2e.training.verdict.headline import headline

COMMANDS = Commands({"env": "a b.py:Env", "total_steps": 1000}, Path("/runs/it's"))
TIME = np.linspace(0, 1, 100)
FLAT, LEARNS, RISES = 0 * TIME, 1 - np.exp(-8 * TIME), TIME
FALLS = np.where(TIME < 0.7, LEARNS, 0.1)
EPISODES = 20  # At each log point.


def evidence(*means, noise=0.3, seed=0, scale=1, shift=0, random=0, idle=-0.5, **changes):
    """Members with these true mean returns. `noise` is the deviation of one episode's."""
    draw = np.random.default_rng(seed).normal
    returns = draw(means, noise / EPISODES**0.5) * scale + shift
    ones = np.ones(returns.shape)
    columns = dict(step=ones.cumsum(1), episodes=EPISODES * ones, episode_length=50 * ones)
    columns |= dict(episode_return=returns, reward_per_step=returns / 50)
    played = {
        name: Baseline(draw(mean, noise, 128) * scale + shift, first_observations=name)
        for name, mean in dict(random=random, idle=idle).items()
        if mean is not None
    }
    hypers = changes.pop("hypers", [{}] * len(means))
    members = [
        dict(member=i, status="ok", hyper=dict(learning_rate=0.003) | hypers[i])
        | dict(episode_return=x[-10:].mean(), reward_per_step=x[-10:].mean() / 50)
        for i, x in enumerate(returns)
    ]
    columns |= {name: x * ones for name, x in changes.pop("columns", {}).items()}
    baselines = dict.fromkeys(range(len(means)), changes.pop("played", played))
    return Evidence(members=members, columns=columns, baselines=baselines, **changes)


def codes(*means, **arguments):
    return [finding["code"] for finding in diagnose(evidence(*means, **arguments), COMMANDS)]


def text(*means, **arguments):
    return diagnose(evidence(*means, **arguments), COMMANDS)[0]["text"]


def command_in(text):
    return shlex.split(text.partition("Try: ")[2])


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1000, 0), (1e-3, 0), (1, 500), (1, -500)])
@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ([LEARNS], []),
        ([LEARNS, 0.7 * LEARNS, LEARNS], []),
        ([1 - (1 - TIME) ** 2], []),  # As under a learning rate that anneals to zero.
        ([np.float64(TIME > 0.7)], []),
        ([np.where(TIME < 0.6, LEARNS, 1.5 * TIME - 0.6)], []),  # It only recovers from a dip.
        ([FLAT], ["no_better_than_baseline"]),
        ([RISES], ["still_improving"]),
        ([FALLS], ["collapsed"]),
        ([LEARNS, FLAT, LEARNS], ["seeds_disagree"]),
    ],
)
def test_each_shape_has_its_code_at_any_scale_and_shift(means, expected, scale, shift):
    assert codes(*means, scale=scale, shift=shift) == expected


def test_a_seed_that_has_only_learned_to_idle_is_left_behind():
    assert codes(LEARNS, 0.5 * LEARNS, LEARNS, idle=-0.5) == []
    assert codes(LEARNS, 0.5 * LEARNS, LEARNS, idle=0.5) == ["seeds_disagree"]


@pytest.mark.parametrize("seeds", [1, 4])
@pytest.mark.parametrize(("noise", "most"), [(0.3, 1), (2, 2), (3, 15)])
def test_noise_seldom_raises_an_alarm(noise, most, seeds):
    """At a noise of 3, one seed's lead over random play is only about three standard errors."""
    alarms = sum(bool(codes(*[LEARNS] * seeds, noise=noise, seed=i)) for i in range(100))
    assert alarms <= most


def test_noise_seldom_hides_a_run_that_learned_nothing():
    assert sum(codes(FLAT, seed=i) == ["no_better_than_baseline"] for i in range(100)) >= 95


def test_learning_only_to_idle_is_named():
    assert "better than idle play's" in text(LEARNS, idle=1)


def test_a_greedy_evaluation_overrules_the_cost_of_exploring():
    assert codes(LEARNS, idle=1.5, columns=dict(eval_return=3 * LEARNS)) == []


def test_a_rise_while_epsilon_falls_counts_only_if_greedy_returns_share_it():
    assert codes(RISES, columns=dict(epsilon=1 - TIME)) == []
    assert codes(RISES, columns=dict(epsilon=1 - TIME, eval_return=RISES)) == ["still_improving"]


def test_without_baselines_a_run_is_compared_with_its_start():
    assert codes(FLAT, played={}) == ["no_better_than_baseline"]
    assert codes(LEARNS, played={}) == []
    assert codes(FLAT, played={}, starts_trained=True) == []
    assert codes(FLAT, played={}, is_finished=False) == []


@pytest.mark.parametrize("reward", [0, -1])
def test_a_reward_that_never_changes_was_never_seen(reward):
    assert codes(FLAT, noise=0, idle=0, shift=reward) == ["no_reward_seen"]


def test_a_constant_reward_for_staying_alive_is_a_reward():
    assert codes(LEARNS, columns=dict(reward_per_step=1)) == []


def test_a_perfect_policy_that_trains_on_is_healthy():
    assert codes(FLAT + 1, noise=0, starts_trained=True) == []


def test_rewards_that_cancel_between_agents_are_not_judged():
    assert codes(FLAT, noise=0, idle=0, num_agents=2) == []


def test_a_return_against_a_learning_opponent_is_not_judged():
    assert codes(FALLS, is_contest=True) == []


def test_self_play_is_judged_by_its_rating():
    assert codes(FLAT, is_contest=True, columns=dict(rating=400 * LEARNS)) == []
    assert codes(LEARNS, is_contest=True, columns=dict(rating=20 * np.sin(200 * TIME))) == [
        "no_better_than_baseline"
    ]


def test_a_curriculum_may_lower_the_return():
    harder = [{"env.mass": "linear(1,9)"}]
    assert codes(np.where(TIME < 0.7, LEARNS, 0.3), hypers=harder) == []


def test_a_task_without_episodes_is_healthy_only_if_it_learns():
    endless = dict(episodes=0, episode_return=np.nan, episode_length=np.nan)
    assert codes(LEARNS, played={}, columns=endless) == []
    assert codes(FLAT, played={}, columns=endless) == ["no_episode_ended"]


def test_episodes_of_one_step_are_healthy_only_without_a_time_limit():
    assert codes(LEARNS, columns=dict(episode_length=1)) == []
    assert codes(LEARNS, columns=dict(episode_length=1), time_limit=50) == ["episodes_end_at_once"]


@pytest.mark.parametrize(
    ("varies", "idle_observations", "cause"),
    [
        (False, "a", "constant_observation"),
        (True, "a", "actions_have_no_effect"),
        (True, "b", "reward_ignores_actions"),
    ],
)
def test_a_fault_of_the_env_explains_only_a_failure(varies, idle_observations, cause):
    returns = np.tile([-0.3, 0.3], 64)
    played = dict(
        random=Baseline(returns, varies, "a"), idle=Baseline(returns, varies, idle_observations)
    )
    assert codes(FLAT, played=played) == [cause, "no_better_than_baseline"]
    assert codes(LEARNS, played=played) == []


def test_a_sweep_is_judged_by_its_best_setting():
    rates = [dict(learning_rate=1e-9), dict(learning_rate=0.003)]
    assert codes(FLAT, LEARNS, hypers=rates) == []


def test_each_value_of_an_env_parameter_is_judged_and_named():
    found = evidence(LEARNS, FLAT, hypers=[{"env.mass": 1.0}, {"env.mass": 9.0}])
    commands = Commands(COMMANDS.flags | {"env_params": {"mass": [1.0, 9.0]}}, COMMANDS.folder)
    (finding,) = diagnose(found, commands)
    assert finding["text"].startswith("With env.mass=9.0: ")
    assert f"--env_params={json.dumps({'mass': 9.0})}" in command_in(finding["text"])


def test_a_diverged_member_is_named_and_left_out_of_the_rest():
    found = evidence(LEARNS, FLAT)
    found.members[1].update(status="diverged", cause="gradient")
    (finding,) = diagnose(found, COMMANDS)
    assert finding["code"] == "diverged"
    assert finding["text"].startswith("Member 1 ")


def test_commands_keep_names_whole():
    longer = ["jaxrl-e2e", "train", "--run_dir=/runs/it's", "--total_steps=2000"]
    slower = ["--env=a b.py:Env", "--total_steps=1000", "--learning_rate=0.001"]
    assert command_in(text(RISES)) == longer
    assert command_in(text(FALLS))[2:] == slower


def test_a_run_on_an_object_gets_a_call_in_python():
    commands = Commands({"env": "<python> Maze", "total_steps": 5}, Path("/a"))
    assert commands.train_longer() == "rl.train(env=env, run_dir='/a', total_steps=10)"


def test_the_headline_has_the_best_setting_and_the_known_baselines():
    members = [
        dict(status="ok", hyper=dict(gamma=gamma), episode_return=score)
        for gamma, score in [(0.9, 1), (0.9, 3), (0.99, 4), (0.99, 8)]
    ]
    summary = dict(members=members, baselines=dict(random=0.5, idle=None))
    assert headline(summary) == "return 6 with the best setting, beside 0.5 for random play"


def test_a_return_that_has_just_reached_its_ceiling_is_not_still_improving():
    assert codes(RISES, noise=0) == ["still_improving"]
    assert codes(np.minimum(TIME / 0.9, 1), noise=0) == []


def test_a_seed_that_ends_no_episode_late_keeps_its_latest_return():
    rows = [
        dict(member=0, step=5, episodes=1, episode_return=7.0),
        dict(member=0, step=10, episodes=0),
    ]
    assert scores.of_members(rows, members=1, steps=10)[0]["episode_return"] == 7
