"""The tree search, on envs whose values are known."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from games import Nim, Script, Sides
from support import TINY

import jaxrl_e2e as rl

UNTRAINED = dict(total_steps=32, learning_rate=1e-9, quiet=True, **TINY)


class Lock(rl.DeviceEnv):
    """Three choices, of which only the sequence 1, 0, 1 pays, at its end."""

    observation_space, action_space, time_limit = rl.Discrete(4), rl.Discrete(2), 3

    def reset_one(self, key):
        return (0, True), rl.TimeStep(0)

    def step_one(self, state, action, key):
        time, is_right = state[0] + 1, state[1] & jnp.all(action == (state[0] + 1) % 2)
        return (time, is_right), rl.TimeStep(time, is_right & (time == 3), time == 3)


class TwoDials(Lock):
    """One step, which pays only if both choices are 1."""

    action_space, time_limit = rl.Discrete([2, 3]), 1

    def step_one(self, state, action, key):
        return state, rl.TimeStep(1, jnp.all(action == 1), True)


class Coin(rl.DeviceEnv):
    """Naming a coin pays 1. Its `source` is the step's key, a key in the state, or the reset."""

    observation_space, action_space = rl.Discrete(1), rl.Discrete(2)

    def __init__(self, source="step"):
        self.source = source

    def reset_one(self, key):
        drawn = jax.random.bernoulli(key)
        state = {"old key": jax.random.key_data(key), "reset": drawn}.get(self.source, key)
        return state, rl.TimeStep(0)

    def step_one(self, state, action, key):
        key = key if self.source == "step" else state
        coin = state if self.source == "reset" else jax.random.bernoulli(key)
        return state, rl.TimeStep(0, action == coin, True)


def mean_return(env, agent="ppo", **flags):
    run = rl.train(env, agent, **UNTRAINED)
    return rl.evaluate(run, env, **flags)["members"][0]["mean"]


@pytest.mark.parametrize("agent", ["ppo", "pqn", "sac"])
def test_a_search_finds_what_an_untrained_policy_does_not(agent):
    assert mean_return(Lock(), agent, simulations=64, episodes=20) == 1


def test_a_search_combines_choices():
    assert mean_return(TwoDials(), simulations=16, episodes=20, greedy=True) == 1


def test_a_search_takes_the_opponents_view():
    """Whoever starts at Nim wins with perfect play, so the search wins in that seat."""
    run = rl.train(Nim(), **UNTRAINED)
    (member,) = rl.evaluate(run, Nim(), simulations=32, episodes=40)["members"]
    assert set(member["returns"][::2]) == {1}


@pytest.mark.parametrize("source", ["step", "key", "old key"])
def test_a_search_does_not_see_the_real_future(source):
    assert mean_return(Coin(source), simulations=8, episodes=400) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Coin("reset"), "drawn at its reset"),
        ("gymnasium/CartPole-v1", "runs on the host"),
        (Script(hidden=True), "hidden information"),
        (Sides(), "one agent moves at each step"),
        ("Pendulum-v1", "discrete actions"),
    ],
)
def test_what_cannot_be_searched_is_refused(env, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(env, "alphazero", env_workers=0, **UNTRAINED)


def test_alphazero_learns_the_values_of_nim_with_every_seed():
    flags = dict(num_seeds=2, total_steps=6000, num_envs=8, rollout_length=8, hidden_sizes="16")
    run = rl.train(Nim(), "alphazero", learning_rate=1e-2, quiet=True, **flags)
    stones, mask = np.array([2, 3, 4]), np.ones((3, 2), bool)
    for policy in map(run.policy, range(2)):
        assert policy.act(stones, action_mask=mask)[[0, 2]].tolist() == [2, 1]
        assert policy.value(stones, action_mask=mask) == pytest.approx([1, -1, 1], abs=0.25)


def test_alphazero_bootstraps_at_a_time_limit():
    class Paid(Coin):
        time_limit = 5

        def step_one(self, state, action, key):
            return state, rl.TimeStep(0, 1.0)

    flags = dict(total_steps=6000, learning_rate=0.05, gamma=0.9, simulations=2, **TINY)
    run = rl.train(Paid(), "alphazero", preset="none", quiet=True, **flags)
    assert run.policy().value(0) == pytest.approx(1 / (1 - 0.9), abs=0.3)


@pytest.mark.slow
def test_a_run_without_a_search_does_not_import_one():
    code = "import sys, jaxrl_e2e as rl; rl.train('CartPole-v1', total_steps=512, quiet=True)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'mctx' not in sys.modules"], check=True)
