import contextlib

import gymnasium
import numpy as np
import pytest

from jaxrl_e2e.envs import registry
from jaxrl_e2e.envs.host import rehearsal
from jaxrl_e2e.envs.options import EnvOptions

CORES = 8


class Clock:
    """Time as the rehearsal sees it. Only the env moves it."""

    wall = computing = 0.0

    def perf_counter(self):
        return self.wall

    def process_time(self):
        return self.computing


class Timed(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, computes, waits=0.0, warms_up=0.0, draws=False):
        self.computes, self.waits, self.warms_up, self.draws = computes, waits, warms_up, draws

    def reset(self, *, seed=None, options=None):
        return np.float32([np.random.rand() if self.draws else 0]), {}

    def step(self, action):
        Clock.computing += self.computes + self.warms_up
        Clock.wall += self.computes + self.warms_up + self.waits
        self.warms_up = 0.0
        return np.float32([0]), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("env", "num_envs", "is_given", "workers"),
    [
        (dict(computes=4e-6), 16, False, 1),
        (dict(computes=4e-6, warms_up=0.005), 16, False, 1),
        (dict(computes=4e-6), 400, False, 4),  # 1,600 us in all: 400 each, and 400 for the workers.
        (dict(computes=1e-3), 16, False, CORES),
        (dict(computes=1e-5, waits=0.005), 2, False, 10),
        (dict(computes=4e-6, draws=True), 16, False, CORES),
        (dict(computes=4e-6), 16, True, CORES),
    ],
    ids=["cheap", "slow at first", "many", "costly", "waits", "global generator", "given"],
)
def test_workers_follow_from_the_cost_of_a_step(env, num_envs, is_given, workers, monkeypatch):
    monkeypatch.setattr(rehearsal, "time", Clock())
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 2**50}))
    options = EnvOptions(kwargs=env, workers=CORES, are_workers_given=is_given)
    with contextlib.closing(registry.make(Timed, options)) as made:
        assert made.host.num_workers(1, num_envs) == workers
