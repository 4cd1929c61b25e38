"""SIGKILL runs at random moments, and compare each one's end with an unbroken run's, to the bit.

    python benchmarks/run.py kills [KILLS_PER_RUN]

There is a run for every agent, with and without evaluation, alone and as a population.
"""

import collections
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxrl_e2e as rl

KILLS = int(sys.argv[1]) if sys.argv[1:] else 13
COMMON = "--env=CartPole-v1 --num_envs=4 --rollout_length=8 --hidden_sizes=8 --log_every=64 --quiet"
AGENTS = {
    "ppo": "--memory=gru --memory_size=4",
    "impala": "",
    "sac": "--gradient_steps=0.125 --minibatch_size=8 --replay_size=128 --warmup_steps=64",
    "pqn": "--policy_lag=1",
}
EVALUATION = "--eval_every=96 --eval_episodes=2 --eval_max_steps=64"
COMMANDS = {
    "train": "--num_seeds=2",
    "evolve": f"--population=4 --generations={2 * KILLS} --learning_rate=loguniform(1e-4,1e-2)",
}


def start(command, flags, folder, *more):
    words = [*f"{COMMON} {flags}".split(), f"--total_steps={384 * KILLS}", f"--run_dir={folder}"]
    module = f"jaxrl_e2e.experiments.{command}"
    return subprocess.Popen(
        [sys.executable, "-m", module, *words, *more], stderr=subprocess.DEVNULL
    )


def outcome(folder, has_best):
    run, lineage = rl.load_run(folder), folder / "lineage.jsonl"
    metrics = {name: x.tolist() for name, x in run.metrics.items() if "second" not in name}
    best = has_best and run.policy(1, "best").value(np.zeros(4)).item()
    return json.dumps(
        [run.summary["members"], metrics, best, lineage.exists() and lineage.read_text()]
    )


def kill_once(process, folder, moments):
    """Returns when the kill came. The run does not end before it, or this raises."""
    config, began = folder / "config.json", time.time()
    while not config.exists() or config.stat().st_mtime < began:  # It is written at each start.
        assert process.poll() is None
        time.sleep(0.005)
    time.sleep(moments.uniform(0, 0.6))
    process.kill()
    assert process.wait() == -9, "The run ended before its kill. Raise --total_steps."
    if not any(folder.glob("checkpoints/*")):
        return "before the first checkpoint"
    return "during a save" if any(folder.glob(".saving/*")) else "between saves"


if __name__ == "__main__":
    moments, counts, different = random.Random(0), collections.Counter(), 0
    for agent, evaluation, command in itertools.product(AGENTS, ("", EVALUATION), COMMANDS):
        flags = f"--agent={agent} {AGENTS[agent]} {evaluation} {COMMANDS[command]}"
        with tempfile.TemporaryDirectory() as home:
            whole, killed = Path(home, "whole"), Path(home, "killed")
            assert start(command, flags, whole).wait() == 0
            for _ in range(KILLS):
                process = start(command, flags, killed, "--checkpoint_secs=0")
                counts[kill_once(process, killed, moments)] += 1
            assert start(command, flags, killed, "--checkpoint_secs=60").wait() == 0
            is_same = outcome(whole, bool(evaluation)) == outcome(killed, bool(evaluation))
        different += not is_same
        print(
            command,
            agent,
            "evaluated" if evaluation else "plain",
            "identical" if is_same else "DIFFERENT",
            flush=True,
        )
    print(f"{counts.total()} kills: {dict(counts)}. {different} runs differed.")
    sys.exit(different > 0)
