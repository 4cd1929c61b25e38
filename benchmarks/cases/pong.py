"""Time how long presets take to learn Pong.

    python benchmarks/run.py pong [PRESET ...] [--seeds=5] [--max_minutes=M]

Each seed trains alone, with every core, until the mean of its last 20 games is +18. Its time
includes compiling. Presets take turns. Runs are kept in runs/pong, so an interrupted table goes on.
"""

import argparse
import math
import statistics
from pathlib import Path

import numpy as np

import jaxrl_e2e as rl

GAMES, GOAL, MOST_STEPS = 20, 18, 600_000


def has_learned(episodes, returns):
    """By the fewest latest log points that hold enough games."""
    rows = np.searchsorted(np.cumsum(episodes[::-1]), GAMES) + 1
    if rows > len(episodes):
        return False
    return np.average(np.nan_to_num(np.float64(returns[-rows:])), weights=episodes[-rows:]) >= GOAL


def minutes_to_learn(preset, seed, max_minutes):
    folder, episodes, returns = Path("runs/pong", f"{preset}_{seed}"), [], []

    def watch(rows):
        episodes.append(rows[0]["episodes"])
        returns.append(rows[0]["episode_return"])
        return has_learned(episodes, returns)

    if (folder / "summary.json").exists():
        run = rl.load_run(folder)
        episodes, returns = (list(run.metrics[x][0]) for x in ("episodes", "episode_return"))
    if not has_learned(episodes, returns):
        flags = dict(preset=preset, seed=seed, total_steps=MOST_STEPS, log_every=4096)
        flags |= dict(max_minutes=max_minutes) if max_minutes else {}
        run = rl.train(**flags, callback=watch, run_dir=folder, quiet=True)
    minutes = (run.summary["seconds"] + run.summary["compile_seconds"]) / 60
    is_learned = has_learned(episodes, returns)
    result = f"at +{GOAL}" if is_learned else f"still under +{GOAL}"
    print(
        f"{preset}, seed {seed}: {result} after {run.summary['steps']:,} steps, {minutes:.1f} min"
    )
    return minutes if is_learned else math.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["ppo_pong_small", "ppo_pong"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--max_minutes", type=float, help="Stop a seed after this long.")
    arguments = parser.parse_args()
    table = [
        [minutes_to_learn(x, seed, arguments.max_minutes) for x in arguments.presets]
        for seed in range(arguments.seeds)
    ]
    for preset, minutes in zip(arguments.presets, zip(*table, strict=True), strict=True):
        print(f"{preset}: a median of {statistics.median(minutes):.1f} min")
