"""One contract for every adapter, through the check that users run on their own envs."""

import contextlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import Drift
from support import EXAMPLES, make_env, probe, simulator

import jaxrl_e2e as rl
from jaxrl_e2e.envs import check, registry

ADAPTERS = [
    ("CartPole-v1", {}),
    ("Breakout-MinAtar", {}),
    ("FrozenLake-misc", {}),
    ("jumanji/Snake-v1", {"time_limit": 20}),
    ("navix/Navix-DoorKey-5x5-v0", {"max_steps": 20}),
    ("envpool/Pendulum-v1", {"max_episode_steps": 20}),
    ("envpool/Hopper-v4", {}),
    ("Breakout-v5", {"episodic_life": True, "max_episode_steps": 50}),
    ("gymnasium/Blackjack-v1", {}),
    ("mpe2.simple_spread_v4:parallel_env", {}),
    (simulator("Team"), {}),
    (simulator("RllibTeam"), {"high": 9}),
    (simulator("Strict"), {"actions": "masked"}),
    (simulator("Strict"), {"actions": "box"}),
    (simulator("Strict"), {"actions": "several"}),
    (simulator("Strict"), {"actions": "binary"}),
    (probe("Kitchen"), {"several": True}),
    (f"{EXAMPLES}/gymnax_env.py:Corridor", {"length": 4}),
    (f"{EXAMPLES}/gymnasium_env.py:Knapsack", {"items": 6}),
    (f"{EXAMPLES}/native_env.py:Recall", {}),
    (f"{EXAMPLES}/constellation/in_python.py:Constellation", {"seconds": 20}),
    (f"{EXAMPLES}/constellation/on_device.py:Constellation", {"seconds": 20}),
]


def checked(name, kwargs):
    with contextlib.closing(make_env(name, kwargs)) as env:
        return check.check(env, envs=2, steps=96, seed=0)


@pytest.mark.parametrize(("name", "kwargs"), ADAPTERS, ids=lambda x: str(x)[-28:])
def test_adapter_keeps_the_contract(name, kwargs):
    found = checked(name, kwargs)
    assert (found.faults, found.warnings) == ([], [])
    assert found.returns
    assert np.isfinite(found.returns).all()


@pytest.mark.parametrize("kind", ["Team", "RllibTeam"])
def test_a_return_is_the_mean_over_agents(kind):
    found = checked(simulator(kind), {"high": 9} if kind == "RllibTeam" else {})
    assert found.returns == pytest.approx([(1 * 2 + 2 * 3 + 3 * 4) / 3] * len(found.returns))


def test_a_trapped_jumanji_player_may_make_its_last_move():
    adapter = make_env("jumanji/Snake-v1", {}).inner
    timestep = jax.jit(adapter.env.reset)(jax.random.PRNGKey(0))[1]
    trapped = timestep.observation._replace(action_mask=jnp.zeros(4, bool))
    assert adapter._convert(timestep.replace(observation=trapped)).action_mask.all()


class Narrow(Drift):
    observation_space = rl.Box(-0.1, 0.1, (3,))


class NeverFirst(Drift):
    def recv(self, state):
        state, timestep = super().recv(state)
        return state, timestep._replace(first=jnp.zeros_like(timestep.first))


@pytest.mark.parametrize(
    ("env", "kwargs", "kind", "words"),
    [
        (Drift, {"poison": "observation"}, "faults", "observation holds NaN"),
        (Drift, {"poison": "reward"}, "faults", "reward is NaN or infinite"),
        (NeverFirst, {}, "faults", "`first` must be set"),
        (probe("Kitchen"), {"stuck": True}, "faults", "no legal action"),
        (Narrow, {}, "warnings", "outside Box"),
    ],
)
def test_the_check_can_fail(env, kwargs, kind, words):
    assert words in " ".join(getattr(checked(env, kwargs), kind))


def test_a_bare_name_prefers_the_device_then_envpool():
    gymnasium.register("Registered-v0", "simulators:Walk")
    names = [registry.full_name(name) for name in ("CartPole-v1", "Pong-v5", "Registered-v0")]
    assert names == ["gymnax/CartPole-v1", "envpool/Pong-v5", "gymnasium/Registered-v0"]
