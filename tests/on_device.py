"""Checks of the default device against the CPU. `make gpu` runs each in a process of its own."""

import os
import signal
import subprocess
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from support import TINY, config_of, finish, hashes, launch, probe, rows, summary, wait_for

import jaxrl_e2e as rl
from jaxrl_e2e.networks.heads import linear
from jaxrl_e2e.program.sharded import Chunk
from jaxrl_e2e.training import build

RAW = dict(optimizer="sgd", learning_rate=0.03, max_grad_norm=0, lr_schedule="constant")
CASES = {
    "ppo": dict(env="CartPole-v1", num_seeds=2, hidden_sizes="16,16"),
    "impala": dict(env="gymnasium/CartPole-v1", agent="impala", memory="gru", memory_size=4),
    "sac": dict(env="Pendulum-v1", agent="sac", warmup_steps=0, gradient_steps=0.125),
    "pqn": dict(env=probe("Maze"), agent="pqn"),
}
needs_card = pytest.mark.skipif(
    os.environ.get("JAX_PLATFORMS") == "cpu", reason="A CPU's memory cannot be capped."
)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("agent", CASES)
def test_two_updates_match_the_cpus(agent):
    def change(device):
        config = config_of(TINY | RAW | CASES[agent] | dict(platform=device.platform))
        program, host = build.program(config, [device]), config.env.host
        state = program.init(config.member_settings)
        before = jax.tree.map(np.array, state.learners[""].params)
        state = host.run_checked(program.run_chunk, state, Chunk.of(0, 2, config.timeline))
        after = jax.device_get(state.learners[""].params)
        config.env.close()
        return ravel_pytree(jax.tree.map(np.subtract, after, before))[0]

    jax.config.update("jax_default_matmul_precision", "highest")
    expected = change(jax.devices("cpu")[0])
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(change(jax.devices()[0]), expected, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("outputs", [2, 18])
def test_a_head_has_the_precision_of_float32(outputs):
    class Head(nn.Module):
        @nn.compact
        def __call__(self, x):
            return linear(jax.default_backend(), x, outputs, 1.0, "head")

    x = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)
    params = Head().init(jax.random.key(0), x)
    exact = x.astype(float) @ np.asarray(params["params"]["head"]["kernel"], float)
    with jax.default_matmul_precision(None):
        np.testing.assert_allclose(jax.jit(Head().apply)(params, x), exact, atol=2e-5)


def test_ppo_learns_cartpole():
    run = rl.train("CartPole-v1", preset="ppo_classic", total_steps=150_000, num_seeds=4, devices=1)
    assert np.median([member["episode_return"] for member in run.summary["members"]]) > 400


def test_a_killed_run_resumes_exactly_and_can_be_evaluated_while_it_lives():
    flags = dict(env=probe("Drift"), deterministic=True, total_steps="1B", log_every=32_000, **TINY)
    # With over half of the card taken, a second process fails unless it asks only for its needs.
    greedy = os.environ | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.55"}
    del greedy["XLA_PYTHON_CLIENT_PREALLOCATE"]
    process = launch(**flags, environment=greedy, run_dir="killed", checkpoint_secs=0.5)
    try:
        wait_for(Path("killed/newest_checkpoint.json").exists, process, 300)
        guest = launch("evaluate", environment=greedy, run_dir="killed", episodes=4)
        status, output = finish(guest, 300)
        assert status == 0, output
        assert "CPU" not in output
        assert "MEMORY" not in output
        assert process.poll() is None
    finally:
        process.send_signal(signal.SIGKILL)
        finish(process)
    end = rows("killed")[-1]["step"] + 32_000
    for name in ("killed", "whole"):
        rl.train(**flags, run_dir=name, callback=lambda rows: rows[0]["step"] >= end)
    assert hashes("killed") == hashes("whole")
    assert rows("killed") == rows("whole")


def test_a_host_env_may_compute_with_jax():
    flags = dict(env_workers=0, total_steps=640, devices=1, **TINY)
    assert rl.train(probe("PythonWithJax"), **flags).summary["status"] == "finished"


def on_small_card(gigabytes):
    """The environment of a process that takes this much of the card at once, and no more."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits", "--id=0"]
    total = float(subprocess.check_output(query)) * 2**20
    return os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": str(gigabytes * 1e9 / total),
    }


@needs_card
def test_a_state_of_over_half_the_memory_resumes():
    flags = dict(env="CartPole-v1", agent="dqn", replay_size="30M", run_dir="run", **TINY)
    for steps in (640, 1280):
        status, output = finish(launch(environment=on_small_card(1.5), **flags, total_steps=steps))
        assert status == 0, output
    assert summary("run")["steps"] == 1280


@needs_card
def test_running_out_of_memory_is_explained():
    status, output = finish(launch(environment=on_small_card(1.5), env=probe("Hungry"), **TINY))
    assert status == 2, output
    assert "too little free memory" in output
    assert "Traceback" not in output
