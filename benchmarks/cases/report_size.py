"""The time and the size of a report on 1,000 members, as one setting and as 200."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxrl_e2e as rl

TINY = dict(num_envs=2, rollout_length=16, num_epochs=1, hidden_sizes="4", total_steps=3200)


def main():
    for seeds in (1000, 5):
        with tempfile.TemporaryDirectory() as folder:
            rates = np.geomspace(1e-4, 1e-2, 1000 // seeds).tolist()
            run = rl.train(
                "CartPole-v1",
                num_seeds=seeds,
                learning_rate=rates,
                run_dir=folder,
                quiet=True,
                **TINY,
            )
            page, began = Path(folder, "report.html"), time.perf_counter()
            command = [
                sys.executable,
                "-m",
                "jaxrl_e2e.experiments.report",
                folder,
                f"--out={page}",
            ]
            subprocess.run(command, check=True)
            seconds, points = time.perf_counter() - began, run.metrics["step"].shape[1]
            print(f"{len(rates)} x {seeds} seeds, {points} rows each: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
