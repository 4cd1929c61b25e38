"""Envs that need memory or priorities, and one with two choices."""

import runpy
from pathlib import Path

import jax.numpy as jnp
from gymnax.environments import spaces
from gymnax.environments.classic_control import CartPole, Pendulum

import jaxrl_e2e as rl

BitFlip = runpy.run_path(str(Path(__file__).parents[1] / "examples/bit_flip.py"))["BitFlip"]


class TwoFlips(BitFlip):
    """Each step flips one bit of each half. Its network has as many outputs."""

    def __init__(self):
        super().__init__()
        self.action_space = rl.Discrete([10, 10], start=[0, 10])

    def step_one(self, state, action, key):
        return super().step_one(super().step_one(state, action[0], key)[0], action[1], key)


class PendulumAngle(Pendulum):
    """Without the velocity."""

    def get_obs(self, state, params=None, key=None):
        return super().get_obs(state, params)[:2]

    def observation_space(self, params):
        return spaces.Box(-1, 1, (2,), jnp.float32)


class CartPolePositions(CartPole):
    """Without the velocities."""

    def get_obs(self, state, params=None, key=None):
        return super().get_obs(state, params)[::2]

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,), jnp.float32)


class Chain(rl.DeviceEnv):
    """The blind cliffwalk of Schaul et al. 2016. A wrong step ends it, and only its end pays."""

    action_space = rl.Discrete(2)

    def __init__(self, length=12):
        self.observation_space, self.time_limit = rl.Discrete(length + 1), length

    def reset_one(self, key):
        return 0, rl.TimeStep(0)

    def step_one(self, place, action, key):
        is_right = action == place % 2
        is_through = is_right & (place + 1 == self.time_limit)
        return place + 1, rl.TimeStep(place + 1, is_through, is_through | ~is_right)
