"""Seconds from the command to its first metric row, with an empty and then a warm cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main():
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm", "warm", "warm"):
            with tempfile.TemporaryDirectory() as folder:
                flags = ["--env=CartPole-v1", "--log_every=1", "--quiet", f"--run_dir={folder}"]
                began, rows = time.perf_counter(), Path(folder, "metrics.jsonl")
                with subprocess.Popen(
                    [sys.executable, "-m", "jaxrl_e2e.experiments.main", "train", *flags],
                    env=os.environ | {"XDG_CACHE_HOME": cache},
                ) as process:
                    while process.poll() is None and not (rows.exists() and rows.stat().st_size):
                        time.sleep(0.02)
                    print(f"{state}: {time.perf_counter() - began:.1f} s", flush=True)
                    process.terminate()


if __name__ == "__main__":
    main()
