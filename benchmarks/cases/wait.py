"""Seconds from a command to a good policy: our defaults, beside each peer's settings.

The clock starts with the process, and stops when its last 20 training episodes reach the goal.
Sides take turns, each with an empty compilation cache. With an on-device env, they then run again
with the cache that this left.
"""

import json
import math
import os
import signal
import statistics
import subprocess
import tempfile
import threading
import time

import results
from peers import HERE, NAMES, python_for

SEEDS, LIMIT = {"ppo": 5, "sac": 3}, 90
ON_DEVICE, IN_PYTHON = ("ours", "rejax"), ("ours", "sb3", "sbx")
# The env, the agent, the goal, the sides and the title.
ROWS = {
    "puck": (f"{HERE.parent}/examples/puck.py:Puck", "ppo", -7, IN_PYTHON, "The README's puck"),
    "python_cartpole": ("gymnasium/CartPole-v1", "ppo", 475, IN_PYTHON, "Gymnasium's CartPole"),
    "python_acrobot": ("gymnasium/Acrobot-v1", "ppo", -100, IN_PYTHON, "Gymnasium's Acrobot"),
    "python_pendulum": ("gymnasium/Pendulum-v1", "ppo", -200, IN_PYTHON, "Gymnasium's Pendulum"),
    "python_pendulum_sac": (
        "gymnasium/Pendulum-v1",
        "sac",
        -200,
        (*IN_PYTHON, "rltools"),
        "Gymnasium's Pendulum, SAC",
    ),
    "cartpole": ("CartPole-v1", "ppo", 475, ON_DEVICE, "gymnax's CartPole"),
    "acrobot": ("Acrobot-v1", "ppo", -100, ON_DEVICE, "gymnax's Acrobot"),
    "pendulum": ("Pendulum-v1", "ppo", -200, ON_DEVICE, "gymnax's Pendulum"),
    "pendulum_sac": ("Pendulum-v1", "sac", -200, ON_DEVICE, "gymnax's Pendulum, SAC"),
}


def seconds_to_goal(side, task, folder):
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
        timer = threading.Timer(LIMIT, process.kill)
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


def cold_and_warm(side, row, seed):
    task = dict(zip(("env", "agent", "goal"), ROWS[row], strict=False), seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        return [seconds_to_goal(side, task, folder) for _ in range(1 + (ROWS[row][3] == ON_DEVICE))]


def measure(row):
    _, agent, _, sides, _ = ROWS[row]
    by_seed = [
        [results.kept(f"{side}_{seed}.json", cold_and_warm, side, row, seed) for side in sides]
        for seed in range(SEEDS[agent])
    ]
    return dict(zip(sides, zip(*by_seed, strict=True), strict=True))


def median(pairs, start=0):
    return statistics.median(pair[start] for pair in pairs)


def shown(seconds):
    return f"{seconds:.1f}" if seconds < math.inf else f"over {LIMIT}"


def table(measured):
    yield "Task and goal", "Side", "Median", "Each seed", "Warm", "Its time ÷ ours"
    for row, sides in measured.items():
        for side, pairs in sides.items():
            ratio = median(pairs) / median(sides["ours"])
            yield (
                f"{ROWS[row][4]}, to {results.each([ROWS[row][2]], 'd')}" * (side == "ours"),
                NAMES[side],
                shown(median(pairs)),
                ", ".join(shown(pair[0]) for pair in pairs),
                shown(median(pairs, 1)) if pairs[0][1:] else "",
                f"{ratio:.2f}" if side != "ours" and ratio < math.inf else "",
            )


def draw(measured, axes):
    colours = {side: f"C{number}" for number, side in enumerate(NAMES)}
    labels = dict(NAMES)
    for place, sides in enumerate(measured.values()):
        for number, (side, pairs) in enumerate(sides.items()):
            y, seconds = place + (number - (len(sides) - 1) / 2) * 0.24, median(pairs)
            style = dict(color=colours[side], label=labels.pop(side, None))
            bar = axes.barh(y, min(seconds, LIMIT), 0.22, **style)
            axes.bar_label(bar, [shown(seconds)], padding=2, fontsize=7)
    axes.figure.set_figheight(5)
    axes.set_yticks(range(len(measured)), [ROWS[row][4] for row in measured])
    axes.set_xlabel("Seconds from the command to a good policy")
    axes.legend(loc="lower right", frameon=False)
