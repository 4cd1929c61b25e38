"""Seconds from a command to a good policy: our defaults, beside each peer's tuned settings.

    python benchmarks/run.py wait [TASK ...] [--seeds=5] [--peers=sb3,sbx] [--max_minutes=2]

The clock starts with the process, and stops when its last 20 training episodes reach the goal.
Each side that compiles runs with an empty cache, and then again with the cache that this left.
Sides take turns. Results are kept in runs/wait, so an interrupted table goes on where it stopped.
"""

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import results
import table
from peers import HERE, python_for

ON_DEVICE, IN_PYTHON = ("ours", "rejax"), ("ours", "sb3", "sbx")
# The env, the agent, the goal and the sides.
TASKS = {
    "cartpole": ("CartPole-v1", "ppo", 475, ON_DEVICE),
    "acrobot": ("Acrobot-v1", "ppo", -100, ON_DEVICE),
    "pendulum": ("Pendulum-v1", "ppo", -200, ON_DEVICE),
    "pendulum_sac": ("Pendulum-v1", "sac", -200, ON_DEVICE),
    "python_cartpole": ("gymnasium/CartPole-v1", "ppo", 475, IN_PYTHON),
    "python_acrobot": ("gymnasium/Acrobot-v1", "ppo", -100, IN_PYTHON),
    "python_pendulum": ("gymnasium/Pendulum-v1", "ppo", -200, IN_PYTHON),
    "python_pendulum_sac": ("gymnasium/Pendulum-v1", "sac", -200, (*IN_PYTHON, "rltools")),
    "pong": ("Pong-v5", "ppo", -15, ("ours", "sb3")),
}
SHORT_TASKS = [name for name in TASKS if name != "pong"]


def seconds_to_goal(side, task, folder, limit):
    """Infinite if the run ends short of the goal, or is stopped at the limit."""
    caches = dict.fromkeys(("XDG_CACHE_HOME", "TMPDIR", "HOME"), folder)
    if side != "ours":  # The peers in JAX keep no cache unless they are told to.
        caches |= dict(JAX_COMPILATION_CACHE_DIR=folder)
        caches |= dict(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    command = [python_for(side), HERE / "wait" / f"with_{side}.py", json.dumps(task)]
    environment = os.environ | caches | dict(PYTHONPATH=str(HERE), PYTHONWARNINGS="ignore")
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=folder, env=environment
    ) as process:
        timer = threading.Timer(limit, process.kill)
        timer.start()
        is_reached = "The goal is reached.\n" in process.stdout
        seconds = time.perf_counter() - began
        timer.cancel()
        if is_reached:
            process.terminate()
        process.stdout.read()
    if not is_reached and process.returncode not in (0, -signal.SIGKILL):
        raise SystemExit(f"The side {side} failed on {task}.")
    return seconds if is_reached else math.inf


def cold_and_warm(side, name, seed, limit):
    task = dict(zip(("env", "agent", "goal"), TASKS[name], strict=False), seed=seed)
    has_warm_start = side != "sb3" and name != "pong"  # There, compiling is lost in the noise.

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            cold = seconds_to_goal(side, task, folder, limit)
            return cold, seconds_to_goal(side, task, folder, limit) if has_warm_start else None

    return results.kept(Path("runs/wait", f"{name}_{side}_{seed}.json"), measure)


def compare(name, seeds=range(5), peers=None, max_minutes=None):
    sides = [side for side in TASKS[name][-1] if side == "ours" or peers is None or side in peers]
    limit = 60 * (max_minutes or (60 if name == "pong" else 2))
    by_seed = [[cold_and_warm(side, name, seed, limit) for side in sides] for seed in seeds]
    ours = statistics.median(cold for (cold, _), *_ in by_seed)
    for side, pairs in zip(sides, zip(*by_seed, strict=True), strict=True):
        cold, warm = zip(*pairs, strict=True)
        median = statistics.median(cold)
        table.row(
            work=f"{name} to {TASKS[name][2]}",
            side=side,
            median=f"{median:.1f} s",
            each=[f"{x:.1f}" if x < math.inf else "never" for x in cold],
            ratio=None if side == "ours" else median / ours,
            notes=[] if None in warm else [f"warm {statistics.median(warm):.1f} s"],
        )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--peers", type=lambda text: text.split(","), help="Default: all.")
    parser.add_argument("--max_minutes", type=float, help="Default: 2, and 60 for Pong.")
    given = parser.parse_args()
    if unknown := set(given.tasks) - TASKS.keys():
        raise SystemExit(f"Unknown tasks {sorted(unknown)}. Choose from {', '.join(TASKS)}.")
    table.header()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    for name in given.tasks or TASKS:
        compare(name, seeds, given.peers, given.max_minutes)


if __name__ == "__main__":
    main()
