"""Time whole searches, from the command to its end, with an empty compilation cache.

    python benchmarks/run.py search [constellation] [cartpole] [rllib] [workers]

All but `constellation` run the example's ranges on Gymnasium's CartPole, drawn at random and not
pruned, so that every side trains the same configurations. `rllib` adds that peer to `cartpole`.
"""

import concurrent.futures
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import HERE, python_for

EXAMPLE = HERE.parent / "examples" / "constellation" / "search.flags"
CARTPOLE = ["--env=gymnasium/CartPole-v1", "--preset=none", "--num_envs=8", "--fresh_seeds=0"]
CARTPOLE += ["--sampler=random", "--pruner=none", "--noshared_torso"]
# Ray looks for a cloud to report to, so it gets a network with only loopback.
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up; exec "$0" "$@"']


def ours(*flags):
    """The seconds, and the trials."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxrl_e2e.experiments.search", f"--flagfile={EXAMPLE}"]
        began = time.perf_counter()
        subprocess.run(
            [*command, *flags, f"--run_dir={folder}/run"],
            cwd=HERE.parent,
            env=os.environ | {"XDG_CACHE_HOME": folder},
            check=True,
        )
        seconds, lines = time.perf_counter() - began, Path(folder, "run/trials.jsonl").read_text()
    trials = [json.loads(line) for line in lines.splitlines()]
    compiling, training = (sum(t[name] for t in trials) for name in ("compile_seconds", "seconds"))
    print(
        f"{seconds:.0f} s. The workers compiled for {compiling:.0f} s, trained for "
        f"{training:.0f} s."
    )
    return seconds, trials


def rllib(trials):
    """One long-lived process per core, with no Tune around it: its fastest arrangement here."""
    python, waiting = python_for("rllib"), queue.SimpleQueue()
    cores = sorted(os.sched_getaffinity(0))
    for trial in [*trials, *[None] * len(cores)]:
        waiting.put(trial)

    def work(core):
        command = [*OFFLINE, python, HERE / "side_rllib.py", str(core)]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with subprocess.Popen(command, **pipes) as process:
            for trial in iter(waiting.get, None):
                print(json.dumps(trial["flags"]), file=process.stdin, flush=True)
                seconds, score = json.loads(process.stdout.readline())
                print(f"Trial {trial['trial']}: {seconds:.0f} s, return {score:.0f}", flush=True)

    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(work, cores))
    return time.perf_counter() - began


def main():
    names = sys.argv[1:] or ["constellation", "rllib", "workers"]
    if "constellation" in names:
        ours()
    if "cartpole" in names or "rllib" in names:
        seconds, trials = ours(*CARTPOLE)
    if "rllib" in names:
        theirs = rllib(trials)
        print(f"RLlib took {theirs:.0f} s, which is {theirs / seconds:.2f}x as long.")
    if "workers" in names:
        one, two = (ours(*CARTPOLE, "--trials=10", f"--workers={n}")[0] for n in (1, 2))
        print(f"Two workers are {one / two:.2f}x as fast as one.")


if __name__ == "__main__":
    main()
