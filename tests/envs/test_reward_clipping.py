"""A vector env that clips its rewards unless told not to, as ALE's does."""

import gymnasium
import numpy as np
import pytest
from support import make_env

import jaxrl_e2e as rl
from jaxrl_e2e.envs import check


class AtariVectorEnv(gymnasium.vector.VectorEnv):
    """Each step scores 25 points."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
    single_observation_space = gymnasium.spaces.Box(0, 1, (1,))
    single_action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, num_envs, reward_clipping=True):
        self.num_envs, self._points = num_envs, np.full(num_envs, 1 if reward_clipping else 25)

    def reset(self, seed=None):
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, action):
        never = np.zeros(self.num_envs, bool)
        return self.reset()[0], self._points, never, never, {}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Toy/Arcade-v5", vector_entry_point=AtariVectorEnv)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)


def points(env):
    (_, steps), *_ = check.RandomPlayer(env, 2).play(0, 4)
    env.close()
    return steps.reward.max()


@pytest.mark.parametrize(
    ("name", "kwargs", "options", "expected"),
    [
        ("Toy/Arcade-v5", {}, {}, 25),
        ("gymnasium:Toy/Arcade", {}, {}, 25),
        ("Toy/Arcade-v5", {"reward_clipping": True}, {}, 1),
    ],
)
def test_a_new_run_gets_the_games_own_points_unless_it_asks(name, kwargs, options, expected):
    kwargs = {"vectorization_mode": "vector_entry_point", **kwargs}
    assert points(make_env(f"gymnasium/{name}", kwargs, **options)) == expected


def test_the_class_itself_gives_the_games_own_points():
    assert points(make_env(AtariVectorEnv)) == 25


def test_a_factory_must_say_whether_it_clips():
    def build(num_envs, **kwargs):
        return gymnasium.make_vec("Toy/Arcade-v5", num_envs, **kwargs)

    with pytest.raises(rl.UsageError, match="reward_clipping=False"):
        make_env(build)
    assert points(make_env(build, {"reward_clipping": False})) == 25
