"""Baselines with known values, and the verdict of whole runs."""

import html
import shlex
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import pytest
import support
from support import TESTS

import jaxrl_e2e as rl
from jaxrl_e2e.config import resolve
from jaxrl_e2e.evaluation import baselines, episodes
from jaxrl_e2e.experiments import report, train
from jaxrl_e2e.training.verdict import judge
from jaxrl_e2e.training.verdict.commands import Commands

BROKEN = TESTS.parent / "benchmarks" / "broken_envs.py"
SMALL = dict(preset="none", num_envs=8, rollout_length=64, hidden_sizes="8", num_epochs=1)
# Of `Counted`. Every fourth of 2,560 is a reset, and opening the env takes one.
TRAINING_STEPS = 1921


class Paid(rl.DeviceEnv):
    """Four steps, each of which pays the sum of the action. The first choice is illegal."""

    observation_space = rl.Discrete(2)
    action_space = {"choice": rl.Discrete(4), "force": rl.Box(-1, 3, (1,))}
    time_limit = 4
    default_params = {"bonus": 0.0}

    def reset_one(self, key):
        return (), rl.TimeStep(0, action_mask=jnp.arange(4) > 0)

    def step_one(self, state, action, key):
        reward = action["choice"] + action["force"][0] + self.params["bonus"]
        return (), rl.TimeStep(1, reward, action_mask=jnp.arange(4) > 0)


class Counted(gym.Env):
    """Three steps, each of which pays the action. It notes what is done to each simulator."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2, start=1)
    steps, broken_from = {}, None

    def __init__(self, env_index=0):
        self.index = env_index

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        if self.broken_from is not None and self.index >= self.broken_from:
            raise ConnectionError("no such simulator")
        self.steps[self.index] = self.steps.get(self.index, 0) + 1
        self.time += 1
        return 0, float(action), self.time == 3, False, {}


@pytest.fixture
def measures_short_runs(monkeypatch):
    monkeypatch.setattr(judge, "FEWEST_STEPS", 1)
    monkeypatch.setattr(Counted, "steps", {})


def train_on_host(env=Counted, **flags):
    flags = SMALL | dict(num_envs=2, total_steps=2560, env_workers=0) | flags
    return rl.train(env, quiet=True, **flags)


def test_random_and_idle_play_have_their_known_returns():
    rules = episodes.Rules(greedy=False, max_steps=1, width=256)
    player = baselines.BaselinePlayer(support.make_env(Paid), rules)

    def measure(name, budget):
        return player.measure(name, {}, 1024, budget, jax.devices()[0])

    assert measure("random", 10**6).returns.mean() == pytest.approx(4 * (2 + 1), abs=0.3)
    assert set(measure("idle", 10**6).returns) == {4 * (1 + 0)}
    assert len(measure("idle", 2 * 256 * 32).returns) == 2 * 256
    assert measure("idle", 256) is None


def test_each_env_parameter_has_its_baselines_and_training_is_untouched(monkeypatch):
    flags = SMALL | dict(env_params={"bonus": [0.0, 10.0]}, total_steps=10_240, quiet=True)
    short = rl.train(Paid, run_dir="short", **flags)
    monkeypatch.setattr(judge, "FEWEST_STEPS", 1)
    measured = rl.train(Paid, run_dir="measured", **flags)
    assert short.baselines == {"random": None, "idle": None}
    assert measured.baselines["idle"] == (4 + 44) / 2
    assert support.hashes("measured") == support.hashes("short")
    assert support.rows("measured") == support.rows("short")


def test_a_broken_env_is_named_everywhere_with_a_command(capsys):
    flags = SMALL | dict(env=f"{BROKEN}:ActionNotApplied", total_steps=50_000, run_dir="<a> b")
    assert train.main(support.arguments(flags)) == 0
    run, printed = rl.load_run("<a> b"), capsys.readouterr().out
    cause, symptom = run.diagnosis
    assert (cause["code"], symptom["code"]) == ("actions_have_no_effect", "no_better_than_baseline")
    # Two uniform points in a square of side 2 are 1.043 apart on average.
    assert run.baselines["random"] == pytest.approx(-50 * 1.043, rel=0.25)
    assert cause["text"] in printed
    assert report.main(["<a> b", "--out=r.html"]) == 0
    assert html.escape(cause["text"]) in Path("r.html").read_text("utf-8")
    assert train.main(["--run_dir=<a> b"]) == 0
    assert cause["text"] in capsys.readouterr().out
    command = shlex.split(cause["text"].partition("Try: ")[2])
    assert command == ["jaxrl-e2e", "check_env", f"--env={flags['env']}"]


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_suggested_training_command_has_the_settings_of_the_run(is_resumed):
    flags = dict(env="CartPole-v1", preset="ppo_classic", gamma=[0.5, 0.9], normalize_obs=False)
    config = support.config_of(flags | dict(env_params={"length": 0.7}, hidden_sizes="8,4"))
    if is_resumed:
        config = resolve.resolve(
            resolve.read(resolve.Request({}), config.as_stored), config.as_stored
        )
    arguments = shlex.split(Commands.of(config, Path()).train())[2:]
    again = support.config_of(dict(x.removeprefix("--").split("=", 1) for x in arguments))
    assert again.flags | {"preset": None} == config.flags | {"preset": None}


def test_a_command_holds_no_secret():
    config = support.config_of(dict(env="CartPole-v1"))
    config.flags["env_kwargs"] = {"password": "correct-horse-9"}
    assert "correct-horse-9" not in Commands.of(config, Path()).check_env()


def test_baselines_play_on_new_simulators_for_a_tenth_of_the_steps(measures_short_runs):
    run = train_on_host()
    ours = sum(Counted.steps.pop(index) for index in (0, 1))
    assert run.baselines["idle"] == 3
    assert ours == TRAINING_STEPS
    assert sum(Counted.steps.values()) <= 256


def test_a_live_instance_is_stepped_only_by_training(measures_short_runs):
    run = train_on_host(Counted(), num_envs=1)
    assert run.baselines == {"random": None, "idle": None}
    assert Counted.steps == {0: TRAINING_STEPS}


def test_a_failure_of_the_baselines_loses_no_run(measures_short_runs, monkeypatch, capsys):
    monkeypatch.setattr(Counted, "broken_from", 2)
    run = train_on_host()
    assert run.summary["status"] == "finished"
    assert run.baselines == {"random": None, "idle": None}
    assert "baselines could not be measured" in capsys.readouterr().err


def test_a_run_of_an_earlier_release_has_no_verdict():
    run = rl.load_run(TESTS / "format_1" / "train")
    assert run.diagnosis is None
    assert run.baselines == {"random": None, "idle": None}
