"""Stable-Baselines3 or SBX, with the settings of RL Zoo 2.9.2, or their own for a new env."""

import runpy

import torch
from finish_line import AGENT, ENV, SEED, record
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize


def falling(start):
    return LinearSchedule(start, 0.0, 1.0)


# The envs, the steps, and the algorithm's arguments.
SETTINGS = {
    ("ppo", "CartPole-v1"): (
        8,
        100_000,
        dict(n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8)
        | dict(learning_rate=falling(1e-3), clip_range=falling(0.2)),
    ),
    ("ppo", "Acrobot-v1"): (16, 1_000_000, dict(n_steps=256, n_epochs=4, gae_lambda=0.94)),
    ("ppo", "Pendulum-v1"): (
        4,
        100_000,
        dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4),
    ),
    ("sac", "Pendulum-v1"): (1, 20_000, dict(learning_rate=1e-3)),
}


def watch(variables, _):
    for info in variables["infos"]:
        if "episode" in info:
            record(1, info["episode"]["r"])
    return True


def train(library, without=()):
    """`without` names the arguments that the library lacks."""
    count, steps, options = SETTINGS.get((AGENT, ENV), (1, 1_000_000, {}))
    file, _, name = ENV.rpartition(":")
    torch.set_num_threads(1)  # For small networks, more are slower.
    env = make_vec_env(runpy.run_path(file)[name] if file else ENV, count, SEED)
    env = VecNormalize(env) if ENV == "Acrobot-v1" else env
    options = {name: x for name, x in options.items() if name not in without}
    getattr(library, AGENT.upper())("MlpPolicy", env, seed=SEED, **options).learn(steps, watch)
