import gymnasium as gym
import numpy as np


class Puck(gym.Env):
    """Push a sliding puck to the origin."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))  # Position and velocity.
    action_space = gym.spaces.Box(-1, 1, (2,))  # A force.
    max_episode_steps = 50

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-1, 1, 4), 0
        return self.state, {}

    def step(self, action):
        velocity = 0.95 * self.state[2:] + 0.2 * action
        position = self.state[:2] + 0.1 * velocity
        self.state, self.time = np.concatenate([position, velocity]), self.time + 1
        return self.state, -np.hypot(*position), False, self.time == self.max_episode_steps, {}
