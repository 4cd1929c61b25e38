"""An env of one's own in Gymnasium's API, with a dict observation and a mask: fill a knapsack.

jaxrl-e2e check_env --env=examples/gymnasium_env.py:Knapsack
jaxrl-e2e train --env=examples/gymnasium_env.py:Knapsack --env_kwargs='{"items": 6}'
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Knapsack(gym.Env):
    def __init__(self, items=5, env_index=0):
        self.port = 9000 + env_index  # Where a real simulator would listen; each env has its own.
        self.action_space = spaces.Discrete(items)
        self.observation_space = spaces.Dict(
            weights=spaces.Box(0, 1, (items,)),
            values=spaces.Box(0, 1, (items,)),
            room=spaces.Box(0, 1, (1,)),
            action_mask=spaces.MultiBinary(items),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.random((2, self.action_space.n), np.float32)
        self.left, self.room = np.ones(self.action_space.n, bool), np.ones(1, np.float32)
        return self._observe(), {}

    def step(self, action):
        if not self._legal()[action]:
            raise ValueError(f"item {action} is taken or does not fit")
        self.left[action] = False
        self.room -= self.weights[action]
        return self._observe(), float(self.values[action]), not self._legal().any(), False, {}

    def _legal(self):
        return self.left & (self.weights <= self.room)

    def _observe(self):
        mask = self._legal().astype(np.int8)
        return dict(weights=self.weights, values=self.values, room=self.room, action_mask=mask)
