"""Stable-Baselines3. Building the envs and the model is outside the timing."""

import time

import stable_baselines3 as sb3
import torch
from sb3_pool import Pool
from stable_baselines3.common.env_util import make_vec_env
from turns import FLAGS, serve


def measure():
    name, count = FLAGS["env"].removeprefix("gymnasium/"), FLAGS["num_envs"]
    torch.set_num_threads(FLAGS.get("threads", torch.get_num_threads()))
    if FLAGS.get("network") == "nature":
        env, policy, options = Pool(name, count), "CnnPolicy", {}
    else:
        env = make_vec_env(name, count)  # In this process, which is faster than its workers.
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
