"""Simulators on the host, and a population of separate jobs.

    sh tests/on_loopback.sh python benchmarks/run.py simulators [vector] [pauses] [kills] [breed]

`pauses` needs `make .venv-unity/.installed`.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxrl_e2e as rl
from jaxrl_e2e.storage import weights

ROOT = Path(__file__).absolute().parents[2]
sys.path.insert(0, str(ROOT / "tests"))


def start(command, *words):
    module = [sys.executable, "-m", f"jaxrl_e2e.experiments.{command}"]
    return subprocess.Popen([*module, *words], stdout=subprocess.DEVNULL)


def vector():
    flags = dict(env="gymnasium/CartPole-v1", total_steps="200k", num_envs=64, quiet=True)
    flags["preset"] = "ppo_classic"
    for name, kwargs in {
        "vector env": {"vectorization_mode": "vector_entry_point"},
        "workers": {},
    }.items():
        summary = rl.train(**flags, rollout_length=16, env_kwargs=kwargs).summary
        score = summary["members"][0]["episode_return"]
        print(f"{name}: {summary['steps_per_second']:,.0f} steps/s, return {score:.0f}")


def pauses():
    """Of SAC's default network, with 128 gradient steps in an update of 16 steps."""
    from support import unity_player

    os.environ["STAND_IN_PAUSES"] = "pauses"
    for lag in (0, 1):
        flags = dict(
            agent="sac", rollout_length=16, total_steps=6000, warmup_steps=0, policy_lag=lag
        )
        rl.train(**unity_player("."), **flags, quiet=True)
        waits = np.loadtxt("pauses")[100:-1] * 1000  # Without the start and the end.
        print(f"Lag {lag}: longest pause {waits.max():.0f} ms, median {np.median(waits):.1f} ms")


def kills(count=10):
    env = f"--env={ROOT}/examples/constellation/in_python.py:Constellation"
    words = [env, '--env_kwargs={"seconds":50}', "--num_envs=2", "--rollout_length=16"]
    words += ["--total_steps=12k", "--hidden_sizes=8", "--checkpoint_secs=0.2", "--env_workers=1"]
    start("train", *words, "--run_dir=whole").wait()
    for _ in range(count):
        before, process = (
            set(Path("killed").glob("checkpoints/*")),
            start("train", *words, "--run_dir=killed"),
        )
        while set(Path("killed").glob("checkpoints/*")) <= before:
            assert process.poll() is None, "it has ended before the last kill"
            time.sleep(0.01)
        time.sleep(random.uniform(0, 0.1))
        process.kill()
        process.wait()
    start("train", *words, "--run_dir=killed").wait()
    whole, killed = (rl.load_run(name).summary["members"] for name in ("whole", "killed"))
    print(f"After {count} kills: {'identical' if whole == killed else 'DIFFERENT'}")


def breed(generations=5, steps=20_000):
    rates, span = np.geomspace(1e-6, 1e-1, 6), "--learning_rate=loguniform(1e-6,1e-1)"
    common = dict(env="Acrobot-v1", lr_schedule="constant", total_steps=steps)
    jobs = [
        [f"--{name}={x}" for name, x in (common | dict(learning_rate=rate, seed=seed)).items()]
        for seed, rate in enumerate(rates)
    ]

    def train(name, jobs):
        for job, words in enumerate(jobs):
            start("train", *words, f"--run_dir={name}/{job}", "--quiet").wait()
        return [rl.load_run(f"{name}/{job}") for job in range(len(jobs))]

    def show(name, runs):
        scores = [round(run.summary["members"][0]["episode_return"]) for run in runs]
        print(f"{name}: median {np.median(scores)} of {scores}")

    show("Left alone", train("alone", [[*x, f"--total_steps={generations * steps}"] for x in jobs]))
    for generation in range(generations):
        runs = train(f"runs{generation}", jobs)
        good = [run.policy().export(f"runs{generation}/{i}.npz") for i, run in enumerate(runs)]
        arrays, notes = weights.read_npz(str(good[0]))
        for name, factor in {"nan.npz": np.nan, "liar.npz": 0.0}.items():
            spoilt = {n: x * np.float32(factor) if "params" in n else x for n, x in arrays.items()}
            weights.write_npz(Path(name), spoilt, notes | {"score": -1.0})
        Path("cut.npz").write_bytes(good[1].read_bytes()[:5000])
        bad, out = ["nan.npz", "liar.npz", "cut.npz"], f"bred{generation}"
        start(
            "breed", *bad, *map(str, good), f"--out={out}", "--population=6", "--episodes=20", span
        ).wait()
        rows = map(json.loads, Path(out, "lineage.jsonl").read_text().splitlines())
        print(
            f"Bad parents in generation {generation}:",
            [x["file"] for x in rows if x["jobs"] and x["file"] in bad],
        )
        jobs = [[f"--flagfile={out}/{job}.flags"] for job in range(6)]
    show("Bred", runs)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["vector", "pauses", "kills", "breed"]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            globals()[name]()
