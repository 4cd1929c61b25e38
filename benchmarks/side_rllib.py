"""RLlib's PPO on one core: a configuration for each line on stdin."""

import json
import os
import sys
import time

os.sched_setaffinity(0, [int(sys.argv[1])])
os.environ.update(OMP_NUM_THREADS="1", RAY_USAGE_STATS_ENABLED="0", PYTHONWARNINGS="ignore")
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

from ray.rllib.algorithms.ppo import PPOConfig  # noqa: E402
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig  # noqa: E402

STEPS = 40_000

for line in sys.stdin:
    flags, began = json.loads(line), time.perf_counter()
    sizes = [int(size) for size in flags["hidden_sizes"].split("x")]
    algorithm = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=sizes, vf_share_layers=False))
        .training(
            lr=flags["learning_rate"],
            gamma=flags["gamma"],
            lambda_=flags["gae_lambda"],
            num_epochs=flags["num_epochs"],
            train_batch_size_per_learner=flags["batch_size"],
            minibatch_size=flags["minibatch_size"],
            use_kl_loss=False,
            grad_clip=0.5,
        )
        .debugging(seed=0, log_level="ERROR")
        .build_algo()
    )
    for _ in range(-(-STEPS // flags["batch_size"])):
        score = algorithm.train()["env_runners"].get("episode_return_mean", 0)
    algorithm.stop()
    print(json.dumps([time.perf_counter() - began, float(score)]), file=answers, flush=True)
