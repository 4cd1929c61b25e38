"""Train with no settings on each task of the suite, and print the table of scores.

    python benchmarks/run.py suite [TASK ...] [--sides ppo,fixed,sb3,sac,dqn] [--seeds 8]

A score is the mean greedy return, scaled from 0 for the better of random and idle play to 1 for the
best policy known. A side is an agent; `fixed`, for PPO with one named preset for each kind of
space; `sb3`, for Stable-Baselines3's PPO with its defaults; or `search`, for one without ranges.
Results are kept in runs/suite, so an interrupted table goes on where it stopped.

To tune, give --flags as JSON and a --first_seed of 100 or more. Tasks that are set aside are then
refused.
"""

import argparse
import contextlib
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peers
import results
from suite import tasks

import jaxrl_e2e as rl
from jaxrl_e2e.config import auto, presets
from jaxrl_e2e.config.task import Task
from jaxrl_e2e.envs import registry
from jaxrl_e2e.evaluation.statistics import iqm_band
from jaxrl_e2e.training.population import default_ranges

FOLDER = Path("runs/suite")
FIRST_TUNING_SEED, SOLVED, FAILED = 100, 0.9, 0.5


def kept(name, measure):
    return results.kept(FOLDER / f"{name}.json", measure)


def cpu_seconds():
    """Of this process and its children. Unlike wall time, it bears other jobs on the machine."""
    return sum(os.times()[:4])


def described(task):
    """What `--preset=auto` knows of it. That does not include its name."""
    with contextlib.closing(registry.make(task.env)) as env:
        return Task.of(env, {})


def takes(side, task):
    if side == "sb3":
        return task.gymnasium is not None
    is_continuous = described(task).controls > 0
    return {"sac": is_continuous, "dqn": not is_continuous, "pqn": not is_continuous}.get(
        side, True
    )


def episodes_for(task):
    facts = described(task)
    is_brief = (facts.time_limit or 100) < 50  # So luck has little time to even out.
    return 10 if facts.is_hosted else 2000 if is_brief else 100


def flags_of(side, task):
    if side != "fixed":
        return {"agent": side}
    facts = described(task)
    kind = "grid" if facts.sees != "vector" else "continuous" if facts.controls else "classic"
    return {"preset": f"ppo_{kind}"}


def greedy_returns(run, task):
    played = rl.evaluate(run, episodes=episodes_for(task), greedy=True, seed=10_000)
    return [member["mean"] for member in played["members"]]


def train(side, task, seeds, flags, folder):
    began = cpu_seconds()
    flags = flags_of(side, task) | flags | dict(seed=seeds[0], num_seeds=len(seeds))
    run = rl.train(task.env, **flags, run_dir=folder, quiet=True)
    seconds = cpu_seconds() - began
    assert "preset" in flags or run.config["preset"] == presets.AUTO, "The name chose a preset."
    codes = [finding["code"] for finding in run.diagnosis]
    return dict(returns=greedy_returns(run, task), seconds=seconds, diagnosis=codes)


def search(task, seeds, flags, folder):
    """One search. Its best settings are then trained on all the seeds."""
    began = cpu_seconds()
    flags |= dict(seed=FIRST_TUNING_SEED, fresh_seeds=0, run_dir=f"{folder}_search", quiet=True)
    winner = rl.search(task.env, **flags).best["flags"]
    best = {name: x for name, x in winner.items() if name in default_ranges.FACTORS}
    seconds = cpu_seconds() - began
    return train("ppo", task, seeds, best, folder) | dict(seconds=seconds, best=best)


def train_sb3(task, seeds):
    """For as many steps as our PPO takes."""
    steps = auto.merged(auto.choices(rl.PPO, described(task)))["total_steps"]
    script, began = tasks.APPLIED.with_name("play_sb3.py"), cpu_seconds()
    command = [peers.python_for("sb3"), script, task.gymnasium, str(steps)]
    returns = [
        float(subprocess.check_output([*command, str(seed), str(episodes_for(task))]))
        for seed in seeds
    ]
    return dict(returns=returns, seconds=cpu_seconds() - began)


def measure(side, name, task, seeds, flags):
    digest = hashlib.sha256(json.dumps(flags, sort_keys=True).encode()).hexdigest()[:8]
    key = f"{side}_{name}_{seeds[0]}_{len(seeds)}" + (f"_{digest}" if flags else "")
    if side == "sb3":
        result = kept(key, lambda: train_sb3(task, seeds))
    elif side == "search":
        result = kept(key, lambda: search(task, seeds, flags, FOLDER / key))
    else:
        result = kept(key, lambda: train(side, task, seeds, flags, FOLDER / key))
    known = kept(f"references_{name}", lambda: tasks.references(task))
    floor = max(known["random"], known["idle"])
    return result | {"scores": (np.array(result["returns"]) - floor) / (known["best"] - floor)}


def iqm(values):
    return iqm_band([np.array(values)[:, None]], bounds=False)[0, 0]


def show_side(side, chosen, seeds, flags):
    print(
        f"\n| {side} | IQM | Return | Each seed | CPU seconds a seed | Verdict |\n"
        + "|---" * 6
        + "|"
    )
    every = []
    for name, task in chosen.items():
        if takes(side, task):
            result = measure(side, name, task, seeds, flags)
            every.append(scores := result["scores"])
            cells = [name + " *" * task.is_set_aside, f"{iqm(scores):.2f}"]
            cells += [f"{iqm(result['returns']):.4g}", " ".join(f"{x:.2f}" for x in scores)]
            cells += [
                f"{result['seconds'] / len(seeds):.0f}",
                " ".join(result.get("diagnosis", ())),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    solved, failed = sum(iqm(x) >= SOLVED for x in every), (np.array(every) < FAILED).sum()
    print(
        f"\n{solved} of {len(every)} tasks have an IQM of at least {SOLVED}, and {failed} of "
        f"{len(every) * len(seeds)} runs are under {FAILED}."
    )


if __name__ == "__main__":
    known = tasks.TASKS | tasks.OTHERS
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--sides", default="ppo,fixed,sb3,sac,dqn")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first_seed", type=int, default=8)
    parser.add_argument("--flags", type=json.loads, default={})
    given = parser.parse_args()
    if unknown := set(given.tasks) - known.keys():
        sys.exit(f"Unknown tasks {sorted(unknown)}. Choose from {', '.join(known)}.")
    chosen = {name: known[name] for name in given.tasks} or tasks.TASKS
    if given.first_seed >= FIRST_TUNING_SEED and any(x.is_set_aside for x in chosen.values()):
        sys.exit("Tasks that are set aside are only for reporting. Name the others.")
    for side in given.sides.split(","):
        show_side(
            side, chosen, range(given.first_seed, given.first_seed + given.seeds), given.flags
        )
