"""On a machine with a card: the device tests and the benchmark, as tables in gpu.md.

    python benchmarks/gpu.py [--rehearsal] [--only=tests|speed]

It installs nothing, prints each row as it comes, and ends within ten minutes. A command that hangs
or crashes loses only its own cell. The tests run at once. Each workload is then compiled and timed
alone, since XLA chooses kernels by timing them. A rehearsal does the same on the CPU, at tiny
sizes, and may take longer.
"""

import argparse
import concurrent.futures
import importlib.metadata
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxrl_e2e.backend import hardware, resources, xla_options
from jaxrl_e2e.config import presets
from jaxrl_e2e.system.errors import UsageError

ROOT = Path(__file__).absolute().parent.parent
SECONDS = 570
SECONDS_PER_COMMAND = 170
# The flags of each workload, and the env steps of one seed that Rejax is timed on.
WORKLOADS = {
    "CartPole, 1 seed": (dict(env="CartPole-v1", preset="ppo_classic"), 512_000),
    "CartPole, 1,024 seeds": (dict(env="CartPole-v1", preset="ppo_many_seeds"), 102_400),
    "`ppo_accelerator`": (dict(env="CartPole-v1", preset="ppo_accelerator"), 2**25),
    "Breakout-MinAtar, 256 seeds": (
        dict(env="Breakout-MinAtar", preset="ppo_minatar", num_seeds=256),
        327_680,
    ),
    "SAC, Pendulum": (
        dict(
            env="Pendulum-v1", agent="sac", preset="none", hidden_sizes=[256, 256], warmup_steps=0
        ),
        6_400,
    ),
    "Gymnasium's CartPole, on the host": (
        dict(env="gymnasium/CartPole-v1", preset="ppo_classic", num_envs=256),
        None,
    ),
}
# What Rejax must be told of the defaults that these flags leave out.
DEFAULTS = dict(activation="tanh", hidden_sizes=[64, 64], num_envs=4, minibatch_size=256)
DEFAULTS |= dict(replay_size=10**6)
TINY = dict(num_envs=4, rollout_length=4, hidden_sizes=[4])


class Failed(Exception):
    pass


class Runner:
    """Runs commands until a deadline, in a scratch folder."""

    def __init__(self, folder, is_rehearsal):
        self.folder, self.is_rehearsal = Path(folder), is_rehearsal
        self.patience = 3 if is_rehearsal else 1
        self.deadline = time.monotonic() + SECONDS * self.patience

    def output_of(self, *command, cache, given=""):
        """`cache` names the compilation cache that the command uses."""
        environment = os.environ | {
            "XDG_CACHE_HOME": str(self.folder / f"cache_of_{cache}"),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAX_PLATFORMS": "cpu" if self.is_rehearsal else "cuda,cpu",
            "PYTHONPATH": os.pathsep.join(sys.path[1:]),
        }
        seconds = min(self.deadline - time.monotonic(), SECONDS_PER_COMMAND * self.patience)
        if seconds <= 0:
            raise Failed("out of time")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            command, cwd=self.folder, env=environment, text=True, start_new_session=True, **pipes
        )
        outcome = "failed"
        try:
            output, errors = process.communicate(given, seconds)
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            os.killpg(process.pid, signal.SIGKILL)
            output, errors = process.communicate()
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            print(output[-3000:], errors[-3000:], sep="\n", file=sys.stderr)
            raise Failed(outcome)
        return output

    def test(self, name):
        options = "-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short"
        path = f"{ROOT}/tests/on_device.py::{name}"
        output = self.output_of(sys.executable, "-m", "pytest", *options, path, cache="tests")
        return "passed" if " passed" in output else "skipped"

    def test_names(self):
        options = "-q", "--noconftest", "-p", "no:cacheprovider", "--collect-only"
        path = ROOT / "tests/on_device.py"
        listing = self.output_of(sys.executable, "-m", "pytest", *options, path, cache="tests")
        return re.findall(r"on_device.py::(test\S+)", listing)

    def flags_of(self, workload):
        flags = WORKLOADS[workload][0]
        seeds = (presets.load(flags["preset"]) | flags).get("num_seeds", 1)
        return flags | TINY | dict(num_seeds=min(seeds, 2)) if self.is_rehearsal else flags

    def benchmark(self, workload, candidates):
        out = self.folder / f"{list(WORKLOADS).index(workload)}.json"
        flags = self.flags_of(workload) | dict(devices=1, candidates=candidates, out=out)
        flags["seconds"] = 0.01 if self.is_rehearsal else 1
        words = [
            f"--{name}={'x'.join(map(str, x)) if isinstance(x, list) else x}"
            for name, x in flags.items()
        ]
        module = "jaxrl_e2e.experiments.benchmark"
        self.output_of(sys.executable, "-m", module, *words, cache="speed")
        return json.loads(out.read_text())[0]

    def rejax(self, workload):
        """Its steps per second with the same networks, batches and epochs."""
        own, steps = ROOT / ".venv-rejax/bin/python", WORKLOADS[workload][1]
        if steps is None:
            raise Failed("cannot run it")
        if not own.exists() and importlib.util.find_spec("rejax") is None:
            raise Failed("not installed")
        flags = self.flags_of(workload)
        flags = DEFAULTS | presets.load(flags["preset"]) | flags
        flags["total_steps"] = 64 if self.is_rehearsal else steps
        command = own if own.exists() else sys.executable, ROOT / "benchmarks/side_rejax.py"
        rounds = self.output_of(*command, json.dumps(flags), cache="rejax", given="\n\n")
        return json.loads(rounds.splitlines()[-1])


class Page:
    """Markdown that is printed, and written to a file if there is one, line by line."""

    def __init__(self, path):
        self.path, self.lines, self.has_failure = path, [], False

    def add(self, line):
        print(line, flush=True)
        self.lines.append(line)
        if self.path:
            self.path.write_text("\n".join([*self.lines, ""]), "utf-8")

    def start_table(self, *header):
        self.add("")
        self.add_row(*header)
        self.add_row(*["---"] * len(header))

    def add_row(self, *cells):
        self.has_failure |= any(cell in ("failed", "out of time") for cell in cells)
        texts = (f"{cell:,.0f}" if isinstance(cell, float) else cell for cell in cells)
        self.add(f"| {' | '.join(texts)} |")


def attempt(function, *arguments):
    """The result, or a text that says why there is none."""
    try:
        return function(*arguments)
    except Failed as failure:
        return str(failure)


def run_tests(runner, page):
    page.start_table("Test", "Outcome")
    with concurrent.futures.ThreadPoolExecutor(resources.usable_cores()) as threads:
        names = {threads.submit(attempt, runner.test, x): x for x in runner.test_names()}
        for test in concurrent.futures.as_completed(names):
            page.add_row(f"`{names[test]}`", test.result())


def time_workloads(runner, page, candidates):
    page.start_table("Steps/s", "Default", *candidates, "Seconds of compiling")
    ours = {}
    for name in WORKLOADS:
        result = attempt(runner.benchmark, name, True)
        if isinstance(result, str):  # A candidate may have been the cause.
            result = attempt(runner.benchmark, name, False)
        if isinstance(result, str):
            page.add_row(name, result, *[""] * (len(candidates) + 1))
            continue
        ours[name] = result["steps_per_second"]
        others = (result["candidates"].get(x) or "failed" for x in candidates)
        page.add_row(name, ours[name], *others, result["compile_seconds"])
    page.start_table("Rejax", "Steps/s", "Seconds of compiling", "Default ÷ Rejax")
    for name, speed in ours.items():
        result = attempt(runner.rejax, name)
        if isinstance(result, str):
            page.add_row(name, result, "", "")
        else:
            page.add_row(name, result["rate"], result["compile"], f"{speed / result['rate']:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--only", choices=("tests", "speed"))
    arguments, began = parser.parse_args(), time.monotonic()
    try:
        platform, _ = hardware.find_devices("cpu" if arguments.rehearsal else "gpu")
    except UsageError as error:
        sys.exit(f"Error: {str(error).partition(' To do without')[0]}")
    page = Page(None if arguments.rehearsal else ROOT / "gpu.md")
    if arguments.rehearsal:
        page.add("# A rehearsal on the CPU, at tiny sizes")
    else:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
        page.add(f"# {subprocess.check_output(query, text=True).strip()}")
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(folder, arguments.rehearsal)
        if arguments.only != "speed":
            run_tests(runner, page)
        if arguments.only != "tests":
            time_workloads(runner, page, list(xla_options.CANDIDATES[platform]))
    seconds = time.monotonic() - began
    page.add(f"\nJAX {importlib.metadata.version('jax')}, {seconds:.0f} s in all.")
    sys.exit(page.has_failure)


if __name__ == "__main__":
    main()
