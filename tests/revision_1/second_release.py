"""The user's code that the run directories here name. Like them, it must never change."""

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_e2e as rl


class Sides(rl.DeviceEnv):
    """Two agents are paid for action 0, and the third for action 1."""

    num_agents, agent_names, time_limit = 3, ("left_0", "right_0", "left_1"), 3
    observation_space, action_space = rl.Box(-9, 9, (2,)), rl.Discrete(2)

    def reset_one(self, key):
        return 0, rl.TimeStep(jax.random.normal(key, (3, 2)))

    def step_one(self, state, action, key):
        return state, rl.TimeStep(jax.random.normal(key, (3, 2)), action == jnp.array([0, 1, 0]))


class Nim(rl.DeviceEnv):
    """Take one or two of four stones. The last one wins."""

    observation_space, action_space = rl.Discrete(5), rl.Discrete(2, start=1)

    def reset_one(self, key):
        return (4, 0), rl.TimeStep(4, action_mask=jnp.ones(2, bool))

    def step_one(self, state, action, key):
        left, player = state[0] - action, 1 - state[1]
        mask = left >= jnp.array([1, 2])
        timestep = rl.TimeStep(left, left == 0, left == 0, action_mask=mask, player=player)
        return (left, player), timestep


class Irregular:
    """A vector env whose env i gets each result after i + 1 steps."""

    single_observation_space = gym.spaces.Box(0, 3, (1,))
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, seed=None):
        self.count, self.waited, self.action = np.zeros((3, self.num_envs))
        return self.count[:, None], {"jaxrl_e2e.waiting": self.waited > 0}

    def step(self, action):
        self.action, restarts = np.where(self.waited, self.action, action), self.count == 3
        self.waited = (self.waited + ~restarts) % np.arange(1, self.num_envs + 1)
        arrives = (self.waited == 0) & ~restarts
        reward = arrives * (self.count + self.action)
        self.count = (self.count + arrives) * ~restarts
        ends = self.count == 3, self.count > 3
        return self.count[:, None], reward, *ends, {"jaxrl_e2e.waiting": self.waited > 0}


class Switches(rl.DeviceEnv):
    """A boolean part, a dict of actions out of sorted order, and a password that it ignores."""

    observation_space = {"level": rl.Box(-9, 9, (2,)), "on": rl.Box(0, 1, (2,), bool)}
    action_space = {"verb": rl.Discrete(2), "noun": rl.Discrete(3)}
    time_limit = 5

    def __init__(self, db_password_2=""):
        pass

    def _show(self, key):
        level = 0.01 * jax.random.normal(key, (2,))
        mask = {"verb": jnp.ones(2, bool), "noun": jnp.array([True, False, True])}
        return rl.TimeStep({"level": level, "on": level > 0.005}, action_mask=mask)

    def reset_one(self, key):
        return 0, self._show(key)

    def step_one(self, state, action, key):
        return state, self._show(key)._replace(reward=action["verb"] - action["noun"] / 2)


class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(4)(x.reshape(len(x), -1)))
