"""EnvPool's Atari for Stable-Baselines3."""

import envpool
import numpy as np
from stable_baselines3.common.vec_env import VecEnv


class Pool(VecEnv):
    """EnvPool as a VecEnv, which resets within the step that ends an episode."""

    def __init__(self, name, count):
        self.pool = envpool.make(name, "gymnasium", num_envs=count, reward_clip=True)
        super().__init__(count, self.pool.observation_space, self.pool.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.pool.send(actions)

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.pool.recv()
        done = terminated | truncated
        if done.any():
            observation[done] = self.pool.reset(np.flatnonzero(done))[0]
        return observation, reward, done, [{} for _ in done]

    def get_attr(self, *_):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = seed = get_attr
