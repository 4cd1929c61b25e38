"""What pipelining gains on an env that waits about as long as the learner computes.

XLA is held to one thread, which leaves the host as free as an accelerator would.
"""

import os
import time

import gymnasium
import numpy as np

import jaxrl_e2e as rl

FLAGS = dict(preset="none", num_envs=32, rollout_length=64, hidden_sizes="512,512", devices=1)


class Remote(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (16,))
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, wait, env_index):
        self.wait = wait if env_index == 0 else 0  # One wait for the batch, as for a remote server.

    def reset(self, seed=None, options=None):
        return np.zeros(16, np.float32), {}

    def step(self, action):
        if self.wait:
            time.sleep(self.wait)
        return np.full(16, action / 4, np.float32), float(action), False, False, {}


def train(wait, lag, updates):
    folder = f"runs/overlap_{time.time_ns()}"
    steps, kwargs = 32 * 64 * updates, {"wait": wait}
    return rl.train(
        Remote,
        env_kwargs=kwargs,
        policy_lag=lag,
        total_steps=steps,
        env_workers=1,
        run_dir=folder,
        quiet=True,
        **FLAGS,
    )


def main():
    os.environ["NPROC"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    wait = float(np.median(train(0, 0, 3).metrics["learn_seconds"])) / 64
    runs = [train(wait, lag, 8) for lag in (0, 1)]
    rates = [float(np.median(run.metrics["steps_per_second"])) for run in runs]
    split = {part: runs[0].metrics[f"{part}_seconds"].sum() for part in ("env", "act", "learn")}
    print("At lag 0:", ", ".join(f"{part} {seconds:.1f} s" for part, seconds in split.items()))
    print(
        f"Lag 0: {rates[0]:.0f} steps/s. Lag 1: {rates[1]:.0f} steps/s, {rates[1] / rates[0]:.2f}x."
    )


if __name__ == "__main__":
    main()
