"""What two groups of envs gain where acting takes as long as the simulators do.

The simulators compute, in one worker per group, and XLA has one thread: two cores in all. An update
has a single gradient step, so that nearly all of it is the rollout.
"""

import os
import tempfile
import time

import gymnasium
import numpy as np

import jaxrl_e2e as rl

ENVS, STEPS = 256, 32
FLAGS = dict(preset="none", num_envs=ENVS, rollout_length=STEPS, hidden_sizes="512,512,512")
FLAGS |= dict(agent="sac", gradient_steps=1 / (ENVS * STEPS), minibatch_size=1, warmup_steps=0)
FLAGS |= dict(devices=1, env_workers=1, replay_size=ENVS * STEPS, quiet=True)


class Busy(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (16,))
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, seconds):
        self.seconds, self.observation = seconds, np.zeros(16, np.float32)

    def reset(self, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        until = time.perf_counter() + self.seconds
        while time.perf_counter() < until:
            pass
        return self.observation, 0.0, False, False, {}


def train(seconds, groups, lag=0):
    """The median seconds of an update: in each part, and in all."""
    with tempfile.TemporaryDirectory() as folder:
        flags = FLAGS | dict(env_groups=groups, policy_lag=lag, total_steps=9 * ENVS * STEPS)
        metrics = rl.train(Busy, env_kwargs={"seconds": seconds}, run_dir=folder, **flags).metrics
    parts = {part: np.median(metrics[f"{part}_seconds"]) for part in ("env", "act", "learn")}
    return parts | {"all": ENVS * STEPS / np.median(metrics["steps_per_second"])}


def main():
    os.environ["NPROC"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    idle = train(0, 1)
    seconds = (idle["act"] - idle["env"]) / (ENVS * STEPS)
    for _ in range(3):
        one, two = train(seconds, 1), train(seconds, 2)
        print(
            f"One group acts for {one['act']:.3f} s and simulates for {one['env']:.3f} s. "
            f"With two, training is {one['all'] / two['all']:.2f}x as fast; at lag 1, "
            f"{train(seconds, 1, 1)['all'] / train(seconds, 2, 1)['all']:.2f}x."
        )


if __name__ == "__main__":
    main()
