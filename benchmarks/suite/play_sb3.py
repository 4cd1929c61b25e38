"""Train Stable-Baselines3's PPO with its defaults, and print its mean greedy return.

python benchmarks/suite/play_sb3.py ENVPOOL_NAME STEPS SEED EPISODES
"""

import sys

import envpool
import gymnasium
import stable_baselines3 as sb3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor


class Single(gymnasium.Env):
    """One env of EnvPool."""

    def __init__(self, name, seed):
        self.pool = envpool.make(name, "gymnasium", num_envs=1, seed=seed)
        self.observation_space = self.pool.observation_space
        self.action_space = self.pool.action_space

    def reset(self, *, seed=None, options=None):
        return self.pool.reset()[0][0], {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.pool.step(action[None])
        return observation[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


if __name__ == "__main__":
    name, (steps, seed, episodes) = sys.argv[1], map(int, sys.argv[2:])
    model = sb3.PPO("MlpPolicy", Single(name, seed), seed=seed).learn(steps)
    print(evaluate_policy(model, Monitor(Single(name, seed + 10_000)), episodes)[0])
