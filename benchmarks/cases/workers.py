"""What a step of 16 Python envs costs, with the default number of workers and with others.

python benchmarks/run.py workers [WORKERS ...]
"""

import statistics
import sys
import tempfile
import time

import gymnasium
import numpy as np

import jaxrl_e2e as rl

ENVS, ROLLOUT, UPDATES, ROUNDS = 16, 128, 4, 3


class Costly(gymnasium.Env):
    """It does nothing but compute, and wait, for some microseconds in each step."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, computes=0, waits=0):
        self.computes, self.waits, self.zeros = computes / 1e6, waits / 1e6, np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.zeros, {}

    def step(self, action):
        if self.computes:
            until = time.thread_time() + self.computes
            while time.thread_time() < until:
                pass
        if self.waits:
            time.sleep(self.waits)
        return self.zeros, 0.0, False, False, {}


CASES = {
    "Free": dict(env=Costly),
    "CartPole": dict(env="gymnasium/CartPole-v1"),
    "Computes for 100 µs": dict(env=Costly, env_kwargs=dict(computes=100)),
    "Waits for 200 µs": dict(env=Costly, env_kwargs=dict(waits=200)),
}


def microseconds(flags, workers):
    """Of a step of all envs, with the policy's action, and the number of workers."""
    sizes = dict(num_envs=ENVS, rollout_length=ROLLOUT, total_steps=ENVS * ROLLOUT * UPDATES)
    with tempfile.TemporaryDirectory() as folder:
        run = rl.train(**flags, **sizes, env_workers=workers, run_dir=folder, quiet=True)
        seconds = run.metrics["env_seconds"][0, 1:] + run.metrics["act_seconds"][0, 1:]
        return 1e6 * seconds.mean() / ROLLOUT, run.config["env_workers"]


if __name__ == "__main__":
    choices = [None, *map(int, sys.argv[1:] or (0, 1, 2, 8, 16))]
    print(f"| µs | Default | {' | '.join(map(str, choices[1:]))} |\n|---{'|---' * len(choices)}|")
    for name, flags in CASES.items():
        rounds = [[microseconds(flags, workers) for workers in choices] for _ in range(ROUNDS)]
        cells = [
            f"{statistics.median(x for x, _ in same):,.0f}" for same in zip(*rounds, strict=True)
        ]
        cells[0] += f" with {rounds[-1][0][1]}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
