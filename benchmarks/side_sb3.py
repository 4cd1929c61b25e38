"""Stable-Baselines3. Building the envs and the model is outside the timing."""

import time

import stable_baselines3 as sb3
import torch
from sb3_pool import Pool
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from turns import FLAGS, serve


def measure():
    name, count = FLAGS["env"].removeprefix("gymnasium/"), FLAGS["num_envs"]
    torch.set_num_threads(FLAGS.get("threads", torch.get_num_threads()))
    if FLAGS.get("network") == "nature":
        env, policy, options = Pool(name, count), "CnnPolicy", {}
    else:
        kind, how = DummyVecEnv, {}
        if FLAGS.get("subprocesses"):
            kind, how = SubprocVecEnv, {"start_method": "fork"}
        env = make_vec_env(name, count, vec_env_cls=kind, vec_env_kwargs=how)
        policy, options = "MlpPolicy", {"net_arch": FLAGS["hidden_sizes"]}
    if FLAGS["agent"] == "ppo":
        length = FLAGS["rollout_length"]
        size = count * length // FLAGS["num_minibatches"]
        model = sb3.PPO(
            policy,
            env,
            n_steps=length,
            batch_size=size,
            n_epochs=FLAGS["num_epochs"],
            policy_kwargs=options,
        )
    else:
        model = sb3.SAC(
            policy,
            env,
            batch_size=FLAGS["minibatch_size"],
            learning_starts=0,
            gradient_steps=-1,
            policy_kwargs=options,
        )
    began = time.perf_counter()
    model.learn(FLAGS["total_steps"])
    seconds = time.perf_counter() - began
    env.close()
    return model.num_timesteps / seconds, 0.0


serve(measure)
