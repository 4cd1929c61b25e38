"""The suite's tasks, and the returns that count as 0 and as 1 on each."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.envs import registry
from jaxrl_e2e.evaluation import baselines, episodes
from jaxrl_e2e.system import usercode

APPLIED = Path(__file__).absolute().with_name("applied.py")


class Task(NamedTuple):
    """`best` is the best tuned return that we know of. Without one, the env's `rule` is played."""

    env: str
    best: float | None = None
    is_set_aside: bool = False  # No setting was chosen by its results on this task.


def applied(name, is_set_aside=False):
    return Task(f"{APPLIED}:{name}", is_set_aside=is_set_aside)


def pooled(name, best, is_set_aside=False):
    return Task(f"envpool/{name}", best, is_set_aside)


# The best returns are RL Zoo's, but for Hopper's, which is that of FlashSAC's PPO; Pendulum's and
# MinAtar's, which are those of our tuned presets; and Navix's, where an episode pays at most 1.
TASKS = {
    "CartPole": Task("CartPole-v1", 500),
    "MountainCar": Task("MountainCar-v0", -100.8),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 95),
    "Pendulum": Task("Pendulum-v1", -145),
    "LunarLander": pooled("LunarLander-v3", 242),
    "Swimmer": pooled("Swimmer-v4", 282),
    "Breakout": Task("Breakout-MinAtar", 81.4),
    "DoorKey": Task("navix/Navix-DoorKey-Random-5x5-v0", 1),
    "Battery": applied("Battery"),
    "Dock": applied("Dock"),
    "Inventory": applied("Inventory"),
    "Thermostat": applied("Thermostat"),
    "Knapsack": applied("Knapsack"),
    "Courier": applied("Courier"),
    "Acrobot": Task("Acrobot-v1", -69.1, True),
    "LunarLanderContinuous": pooled("LunarLanderContinuous-v3", 271, True),
    "Hopper": pooled("Hopper-v4", 3392, True),
    "LavaGap": Task("navix/Navix-LavaGapS6-v0", 1, True),
    "Maintenance": applied("Maintenance", True),
    "Reservoir": applied("Reservoir", True),
    "Irrigation": applied("Irrigation", True),
}


def references(task):
    """The mean returns of random and idle play, and the best."""
    with contextlib.closing(registry.make(task.env)) as env:
        width = 16 if env.is_hosted else 256
        player = baselines.BaselinePlayer(
            env, episodes.Rules(greedy=False, max_steps=0, width=width)
        )
        played = {
            name: player.measure(name, {}, width, width * 10_000, jax.devices()[0])
            for name in baselines.NAMES
        }
    means = {name: float(x.returns.mean()) for name, x in played.items()}
    return means | {"best": task.best or return_of_rule(usercode.load(task.env)())}


def return_of_rule(env, count=1024):
    def episode(key):
        def step(carry, key):
            state, shown, is_over = carry
            state, shown_next = env.step_one(state, env.rule(*shown), key)
            reward = jnp.where(is_over, 0.0, shown_next.reward)
            shown = shown_next.observation, shown_next.action_mask
            return (state, shown, is_over | shown_next.terminated), reward

        keys = jax.random.split(key, env.time_limit + 1)
        state, first = env.reset_one(keys[0])
        start = state, (first.observation, first.action_mask), False
        return jax.lax.scan(step, start, keys[1:])[1].sum()

    return float(jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), count)).mean())
