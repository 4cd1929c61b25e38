"""Envs that need memory, or priorities."""

import jax.numpy as jnp
from gymnax.environments import spaces
from gymnax.environments.classic_control import CartPole, Pendulum

import jaxrl_e2e as rl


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
