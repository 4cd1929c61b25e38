"""Train PPO with no settings on each task of the suite.

A score is the mean greedy return, scaled from 0 for the better of random and idle play to 1 for the
best policy known. Settings are tuned on seeds from 100, and never on a task that is set aside.
"""

import contextlib

import numpy as np
from results import each
from suite import tasks

import jaxrl_e2e as rl
from jaxrl_e2e.config import presets
from jaxrl_e2e.envs import registry
from jaxrl_e2e.evaluation.statistics import iqm_band
from jaxrl_e2e.system.formatting import number

ROWS = tasks.TASKS
FIRST_SEED, SEEDS, SOLVED = 8, 4, 0.9


def episodes_for(task):
    with contextlib.closing(registry.make(task.env)) as env:
        is_brief = (env.time_limit or 100) < 50  # So luck has little time to even out.
        return 10 if env.is_hosted else 2000 if is_brief else 100


def measure(row):
    task = ROWS[row]
    run = rl.train(task.env, seed=FIRST_SEED, num_seeds=SEEDS, run_dir="run", quiet=True)
    assert run.config["preset"] == presets.AUTO, "The name chose a preset."
    played = rl.evaluate(run, episodes=episodes_for(task), greedy=True, seed=10_000)
    returns, known = [member["mean"] for member in played["members"]], tasks.references(task)
    floor = max(known["random"], known["idle"])
    scores = [(x - floor) / (known["best"] - floor) for x in returns]
    return dict(returns=returns, scores=scores, steps=run.summary["steps"])


def iqm(values):
    return iqm_band([np.array(values)[:, None]], bounds=False)[0, 0]


def title(row):
    return row + " (set aside)" * ROWS[row].is_set_aside


def table(measured):
    yield "Task", "Steps", "IQM of returns", "IQM of scores", "Each seed's score"
    for row, result in measured.items():
        returns, scores = number(iqm(result["returns"])).replace("-", "−"), result["scores"]
        steps = f"{result['steps'] / 1e6:.1f}M"
        yield title(row), steps, returns, f"{iqm(scores):.2f}", each(scores, ".2f")


def draw(measured, axes):
    for place, result in enumerate(measured.values()):
        axes.barh(place, iqm(result["scores"]), color="C0", alpha=0.35)
        axes.plot(result["scores"], [place] * SEEDS, ".", color="C0")
    axes.axvline(SOLVED, color="grey", linestyle=":")
    axes.set_yticks(range(len(measured)), map(title, measured))
    axes.set_xlabel("Score with no settings: each seed, and their IQM")
