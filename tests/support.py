"""Ways to drive the product from tests."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrl_e2e import backend
from jaxrl_e2e.backend.accelerator import AcceleratorTuning
from jaxrl_e2e.backend.cpu import CpuTuning
from jaxrl_e2e.config import resolve
from jaxrl_e2e.envs import registry
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.program.sharded import Chunk
from jaxrl_e2e.storage import files, metric_log
from jaxrl_e2e.training import build

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"
BINARY = str(Path(sys.executable).with_name("jaxrl-e2e"))
# What the binary does, also where the package is not installed.
COMMAND = sys.executable, "-P", "-m", "jaxrl_e2e.experiments.main"
UNITY_PYTHON, GYM_PYTHON = (TESTS.parent / f".venv-{x}/bin/python" for x in ("unity", "gym"))
TINY = dict(num_envs=4, rollout_length=8, hidden_sizes="8")


def probe(name):
    return f"{TESTS / 'probes.py'}:{name}"


def simulator(name):
    return f"{TESTS / 'simulators.py'}:{name}"


def unity_player(folder):
    """The flags of an env that is `unity_stand_in.py`, as a built player in this folder."""
    player = Path(folder, "scene.x86_64").absolute()
    player.write_text(f'#!/bin/sh\nexec "{UNITY_PYTHON}" "{TESTS}/unity_stand_in.py" "$@"\n')
    player.chmod(0o755)
    return dict(env=f"unity/{player}", env_python=str(UNITY_PYTHON))


def make_env(env, kwargs=None, **options):
    return registry.make(env, EnvOptions(kwargs or {}, workers=0, **options))


def config_of(flags):
    return resolve.resolve(resolve.read(resolve.Request(flags)))


def trace_chunk(config):
    return build.program(config, jax.devices()).trace_chunk()


def override_perf(monkeypatch, **values):
    configure = CpuTuning.configure
    monkeypatch.setattr(CpuTuning, "configure", lambda *a: configure(*a)._replace(**values))


def tune_as_accelerator(monkeypatch):
    """The CPU then runs the program that a GPU would get."""
    monkeypatch.setattr(backend, "tuning_for", lambda _: AcceleratorTuning())


def arguments(flags):
    return [f"--{k}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in flags.items()]


def launch(command="train", prefix=(), environment=None, **flags):
    return subprocess.Popen(
        [*prefix, *COMMAND, command, *arguments(flags)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def launch_together(*each, command="train"):
    """A process for each set of flags that is not None, with one device."""
    place = dict(coordinator=f"127.0.0.1:{free_port()}", num_processes=len(each) if each[1:] else 2)
    place["environment"] = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return [
        launch(command, **place | dict(process_id=number) | flags)
        for number, flags in enumerate(each)
        if flags is not None
    ]


def own_disk(folder, stored_in):
    """A prefix for a command that sees `stored_in` at `folder`, as another host would."""
    for path in (folder, stored_in):
        Path(path).mkdir(exist_ok=True)
    return ["unshare", "--mount", "sh", "-ec", f'mount --bind {stored_in} {folder}; exec "$@"', "-"]


def finish(process, seconds=180):
    """The exit status and the output."""
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return process.returncode, output


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, finish(process, 0)
        time.sleep(0.002)


def rows(run_dir):
    """The metric rows, without timings."""
    every = metric_log.read_rows(Path(run_dir))
    return [{k: v for k, v in row.items() if "second" not in k} for row in every]


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def hashes(run_dir):
    return [member["params_sha256"] for member in summary(run_dir)["members"]]


class Compiled:
    """A sharded program with its state, and no run directory."""

    def __init__(self, **flags):
        self.config = config_of(flags)
        self.program = build.program(self.config, jax.devices())
        self.restart()

    def restart(self, update=0):
        self.state, self.update = self.program.init(self.config.member_settings), update
        return self

    def advance(self, updates):
        chunk = Chunk.of(self.update, self.update + updates, self.config.timeline)
        host = self.config.env.host
        self.state = jax.block_until_ready(
            host.run(lambda: self.program.run_chunk(self.state, chunk))
        )
        self.update += updates
        assert not host.fault, host.fault
        return self

    @property
    def team(self):
        """The state of the scored team."""
        return self.state.teams[self.config.env.scored_team]

    def weights(self, member=0):
        params = jax.device_get([x.params for x in self.state.learners.values()])
        return np.asarray(ravel_pytree(jax.tree.map(lambda x: x[member], params))[0])

    def metrics(self, member=0):
        sums = jax.device_get(self.state.members.sums)
        sums, names = sums.high.astype(float) + sums.low, self.program.update.shapes.metrics
        return metric_log.rows_from(sums, names, self.config.env.num_agents, {})[member]

    def known_metrics(self):
        return {name: x for name, x in self.metrics().items() if x is not None}

    def rollouts(self, count, member=0):
        """At lag 1, each rollout waits in the state."""
        each = [jax.tree.map(np.array, self.advance(1).team.pending) for _ in range(count)]
        return jax.tree.map(lambda *parts: np.concatenate([x[member] for x in parts]), *each)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.config.env.close()


def contents(folder):
    """The bytes of every file but the locks."""
    paths = (path for path in Path(folder).rglob("*") if not path.name.endswith(".lock"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def edit_config(run_dir, /, **values):
    path = Path(run_dir, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_run(folder, returns, diverged=(), finished=True, **flags):
    """A run directory whose returns are [member, log point], with 100 steps between points."""
    count, steps = len(returns), 100 * returns.shape[1]
    config = json.loads((TESTS / "format_1" / "train" / "config.json").read_text())
    config |= dict(num_seeds=count, seed=0, total_steps=steps, gamma=0.99) | flags
    Path(folder).mkdir(parents=True)
    files.write_json(Path(folder, "config.json"), config)
    files.write_lines(
        Path(folder, "metrics.jsonl"),
        (
            dict(member=member, step=100 * point, seconds=point / 10, episodes=int(x == x))
            | dict(episode_return=metric_log.rounded(x), reward_per_step=1.0)
            for point, column in enumerate(returns.T.tolist(), 1)
            for member, x in enumerate(column)
        ),
    )
    members = [
        dict(seed=config["seed"] + m, hyper={}, status="diverged" if m in diverged else "ok")
        for m in range(count)
    ]
    if finished:
        result = dict(status="finished", steps=steps, members=members)
        files.write_json(Path(folder, "summary.json"), result)
