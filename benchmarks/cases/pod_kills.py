"""SIGKILL two processes that train together, and compare their end with an unbroken run's.

    make .s3/bin/minio
    sh tests/on_loopback.sh python benchmarks/run.py pod_kills [KILLS]

Each process has a disk and a cache of its own. The run is on the first one's disk, and then in a
bucket. A kill hits one process; the other is killed shortly after, as a scheduler would do.
"""

import collections
import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parents[2] / "tests"))

import s3_server  # noqa: E402
from support import TINY, finish, launch_together, own_disk, probe, wait_for  # noqa: E402

import jaxrl_e2e as rl  # noqa: E402

KILLS = int(sys.argv[1]) if sys.argv[1:] else 20
FLAGS = dict(env=probe("Drift"), agent="sac", policy_lag=1, mesh="1x2", warmup_steps=64, **TINY)
FLAGS |= dict(gradient_steps=0.125, minibatch_size=8, replay_size=256, log_every=64, quiet=True)
FLAGS |= dict(total_steps=640 * KILLS)


def start(run_dir, **flags):
    def host(name):
        caches = {"XDG_CACHE_HOME": os.path.abspath(f"{name}_cache"), "JAX_NUM_CPU_DEVICES": "1"}
        return dict(prefix=own_disk("disk", name), environment=os.environ | caches)

    return launch_together(*(FLAGS | flags | host(x) | dict(run_dir=run_dir) for x in "ab"))


def outcome(run_dir):
    run = rl.load_run(run_dir)
    metrics = {name: x.tobytes() for name, x in run.metrics.items() if "second" not in name}
    return run.summary["members"], metrics


def train_to_the_end(run_dir):
    for status, output in map(finish, start(run_dir, checkpoint_secs=60)):
        assert status == 0, output


def kill_repeatedly(run_dir, newest, is_saving):
    """Each kill comes at a random moment after the run has saved again."""
    moments, counts = random.Random(0), collections.Counter()
    for _ in range(KILLS):
        before, processes = newest(), start(run_dir, checkpoint_secs=0)
        wait_for(lambda before=before: newest() != before, processes[0])
        for process in moments.sample(processes, 2):
            time.sleep(moments.uniform(0, 0.2))
            process.kill()
        assert -9 in [finish(process)[0] for process in processes]
        counts["during a save" if is_saving() else "between saves"] += 1
    train_to_the_end(run_dir)
    return dict(counts)


def main():
    with tempfile.TemporaryDirectory() as home, s3_server.serving() as s3:
        os.chdir(home)
        train_to_the_end("disk/whole")
        whole, local, remote = outcome("a/whole"), Path("a/r/newest_checkpoint.json"), "s3://runs/r"

        def newest_uploaded():
            key = f"{remote}/{local.name}"
            return s3.exists(key) and s3.cat_file(key)

        def is_uploading():
            folders = s3.ls(f"{remote}/checkpoints")
            return len(folders) > 3 or not all(s3.exists(f"{x}/manifest.json") for x in folders)

        def newest_written():
            return local.exists() and local.read_bytes()

        cases = [
            ("disk/r", "a/r", newest_written, Path("a/r/.saving").exists),
            (remote, remote, newest_uploaded, is_uploading),
        ]
        for run_dir, seen_here, *checks in cases:
            counts = kill_repeatedly(run_dir, *checks)
            is_same = outcome(seen_here) == whole
            print(
                f"{run_dir}: {'identical' if is_same else 'DIFFERENT'} after {counts}", flush=True
            )
            assert is_same
            assert not any(Path("b").iterdir())


if __name__ == "__main__":
    main()
