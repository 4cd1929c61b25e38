"""Time this package beside its peers, on the same work, in turns.

    python benchmarks/run.py speed [WORKLOAD ...] [--rounds=3]

Each side is a process that stays alive and trains once per round, so a slow spell of the machine
falls on all of them. A peer is installed into a venv of its own on first use.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile

import table
from peers import HERE, python_for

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
BITS = dict(env=f"{HERE.parent}/examples/bit_flip.py:BitFlip", agent="dqn", num_envs=8)
BITS |= dict(rollout_length=32, minibatch_size=128, gradient_steps=1 / 16, warmup_steps=0)
BITS |= dict(hidden_sizes=[128, 128], total_steps=51_200, log_every=5120)
CRAFTAX = dict(env="craftax/Craftax-Classic-Symbolic-v1", num_envs=64, rollout_length=64)
CRAFTAX |= dict(total_steps=32_768, log_every=32_768)

# Each workload's flags, and its sides: a program, and what is particular to that side.
WORKLOADS = {
    "cartpole": (CARTPOLE | dict(total_steps=409_600), [("ours", {}), ("rejax", {})]),
    "cartpole_32_seeds": (
        CARTPOLE | dict(total_steps=30_720, num_seeds=32),
        [("ours", {}), ("rejax", {}), ("rejax", {"spread": True})],
    ),
    "breakout": (CARTPOLE | BREAKOUT | dict(total_steps=327_680), [("ours", {}), ("rejax", {})]),
    "seeds": (
        CARTPOLE | dict(num_seeds=320, total_steps=5120),
        [("ours", {}), ("ours", {"num_seeds": 32, "total_steps": 51_200})],
    ),
    "envs": (
        CARTPOLE | BREAKOUT | dict(num_envs=640, total_steps=327_680),
        [("ours", {}), ("ours", {"num_envs": 64})],
    ),
    "pong": (PONG, [("ours", {}), ("ours", {"precision": "bfloat16"}), ("sb3", {})]),
    "own_torso": (
        PONG | dict(shared_torso=True),
        [("ours", {}), ("ours", {"network": f"{HERE}/own_torso.py:Nature"})],
    ),
    "craftax": (CARTPOLE | CRAFTAX, [("ours", {}), ("ours", {"reset_stock": False})]),
    "gymnasium": (
        GYM,
        [
            ("ours", {"env_workers": 0}),
            ("ours", {}),
            ("sbx", {}),
            ("sb3", {"threads": 1}),
            ("sb3", {"threads": 1, "subprocesses": True}),
        ],
    ),
    "sac": (SAC, [("ours", {}), ("ours", {"cores": 1}), ("rejax", {}), ("sb3", {})]),
    "gymnasium_sac": (GYM_SAC, [("ours", {"env_workers": 0}), ("ours", {}), ("sbx", {})]),
    "replay": (
        BITS,
        [
            ("ours", {}),
            ("ours", {"priority_exponent": 0.6}),
            ("ours", {"hindsight": "future"}),
            ("ours", {"memory": "gru"}),
            ("ours", {"logged_steps": 10_000}),
            ("ours", {"env": f"{HERE}/replay_envs.py:TwoFlips"}),
        ],
    ),
    "bfloat16": (
        SAC | dict(precision="bfloat16"),
        [("ours", {}), ("ours", {"precision": "float32"})],
    ),
    "small_sac": (SMALL_SAC, [("ours", {}), ("rltools", {})]),
    "sac_2_seeds": (SAC | dict(num_seeds=2), [("ours", {}), ("ours", {"cores": 1})]),
}


def compare(name, rounds=3):
    flags, sides = WORKLOADS[name]
    sides = [*sides, ("matmul", {})]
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
        for _ in range(rounds):
            for process, own in zip(processes, results, strict=True):
                print(file=process.stdin, flush=True)
                own.append(json.loads(process.stdout.readline()))
        for process in processes:
            process.communicate()
    peak = statistics.median(result["rate"] for result in results.pop())
    ours = statistics.median(result["rate"] for result in results[0])
    for (side, own), runs in zip(sides, results, strict=False):
        rates = [run["rate"] for run in runs]
        median, first = statistics.median(rates), runs[0]
        notes = [f"compiles in {first['compile']:.1f} s", f"{first['peak_gb']:.2f} GB"]
        if first["flops"]:
            notes += [f"{median * first['flops'] / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"]
        table.row(
            work=name,
            side=" ".join([side, *(f"{flag}={x}" for flag, x in own.items())]),
            median=f"{median:,.0f} steps/s",
            each=[f"{rate:,.0f}" for rate in rates],
            ratio=None if runs is results[0] else ours / median,
            notes=notes,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(WORKLOADS)}")
    table.header()
    for workload in arguments.workloads or WORKLOADS:
        compare(workload, arguments.rounds)
