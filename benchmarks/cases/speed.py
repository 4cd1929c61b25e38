"""Time this package beside its peers, on the same work, in turns.

Each side is a process that stays alive and trains once per round, so a slow spell of the machine
falls on all of them.
"""

import json
import os
import statistics
import subprocess
import tempfile

from peers import HERE, NAMES, python_for
from results import each

ROUNDS = 3
MLP = dict(network="mlp", hidden_sizes=[64, 64], activation="tanh")
PPO = dict(agent="ppo", rollout_length=128, num_epochs=4, num_minibatches=4, learning_rate=2.5e-4)
CARTPOLE = dict(env="CartPole-v1", num_envs=4, log_every=5000, **PPO, **MLP)
PONG = dict(env="Pong-v5", num_envs=8, network="nature", total_steps=3072, log_every=3072, **PPO)
GYM = CARTPOLE | dict(env="gymnasium/CartPole-v1", num_envs=8, total_steps=30_720)
SAC = dict(agent="sac", env="Pendulum-v1", hidden_sizes=[256, 256], minibatch_size=256)
SAC |= dict(num_envs=4, warmup_steps=0, replay_size=100_000, total_steps=640, log_every=320)
BREAKOUT = dict(env="Breakout-MinAtar", num_envs=64, num_minibatches=8, log_every=100_000)
GYM_SAC = SAC | dict(env="gymnasium/Pendulum-v1", rollout_length=8)
SMALL_SAC = GYM_SAC | dict(hidden_sizes=[64, 64], minibatch_size=100, num_envs=1)
SMALL_SAC |= dict(total_steps=6400, log_every=640)

# Each workload's title, its flags, and its peers, each with what is particular to it.
ROWS = {
    "cartpole": ("CartPole, 4 envs", CARTPOLE | dict(total_steps=409_600), [("rejax", {})]),
    "cartpole_32_seeds": (
        "CartPole, 32 seeds",
        CARTPOLE | dict(total_steps=30_720, num_seeds=32),
        [("rejax", {}), ("rejax", {"spread": True})],
    ),
    "breakout": (
        "Breakout-MinAtar, 64 envs",
        CARTPOLE | BREAKOUT | dict(total_steps=327_680),
        [("rejax", {})],
    ),
    "gymnasium": ("Gymnasium's CartPole, 8 envs", GYM, [("sbx", {}), ("sb3", {"threads": 1})]),
    "pong": ("EnvPool's Pong, 8 envs", PONG, [("sb3", {})]),
    "sac": ("SAC on gymnax's Pendulum", SAC, [("rejax", {})]),
    "gymnasium_sac": ("SAC on Gymnasium's Pendulum", GYM_SAC, [("sbx", {}), ("sb3", {})]),
    "small_sac": ("SAC with one env, 64-64 networks, 100 samples", SMALL_SAC, [("rltools", {})]),
}


def measure(row):
    """The rounds of our side, of each peer, and last of a large matrix product."""
    _, flags, peers = ROWS[row]
    sides = [("ours", {}), *peers, ("matmul", {})]
    processes, results = [], [[] for _ in sides]
    with tempfile.TemporaryDirectory() as folder:  # With an empty compilation cache.
        for side, own in sides:
            command = [python_for(side), HERE / f"side_{side}.py", json.dumps(flags | own)]
            processes.append(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    cwd=folder,
                    env=os.environ | {"XDG_CACHE_HOME": folder, "PYTHONWARNINGS": "ignore"},
                )
            )
        for process in processes:
            process.stdout.readline()  # Its imports are done.
        for _ in range(ROUNDS):
            for process, own in zip(processes, results, strict=True):
                print(file=process.stdin, flush=True)
                own.append(json.loads(process.stdout.readline()))
        for process in processes:
            process.communicate()
    return results


def rate(rounds):
    return statistics.median(x["rate"] for x in rounds)


def table(measured):
    yield "Work", "Side", "Steps/s in each round", "Compiling", "Matmul", "Our speed ÷ its"
    for row, (ours, *theirs, matmul) in measured.items():
        title, _, peers = ROWS[row]
        for (side, own), rounds in zip([("ours", {}), *peers], [ours, *theirs], strict=True):
            is_ours, compiling = rounds is ours, rounds[0]["compile"]
            yield (
                title * is_ours,
                NAMES[side] + ", spread" * ("spread" in own),
                each((x["rate"] for x in rounds), "_.0f").replace("_", "\u202f"),
                f"{compiling:.1f} s" if compiling else "",
                f"{rate(ours) * ours[0]['flops'] / rate(matmul):.0%}" * is_ours,
                f"{rate(ours) / rate(rounds):.2f}" * (not is_ours),
            )
