"""Starting JAX beside an accelerator, for which a plugin that fails stands in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BINARY, TESTS, finish, launch

from jaxrl_e2e.backend import hardware

PLUGIN = """
from jax.extend import backend
import os, pathlib

def start():
    pathlib.Path("touched").write_text(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", ""))
    raise RuntimeError("ABORTED: The device is already in use by process with pid 7")

def initialize():
    backend.register_backend_factory("card", start, priority=500, fail_quietly=False)
"""


@pytest.fixture
def beside_a_card():
    """The environment for a process, in a folder with a run."""
    Path("site/jax_plugins").mkdir(parents=True)
    Path("site/jax_plugins/card.py").write_text(PLUGIN)
    shutil.copytree(TESTS / "format_1" / "train", "r")
    kept = {
        name: x
        for name, x in os.environ.items()
        if name not in ("JAX_NUM_CPU_DEVICES", "JAX_PLATFORMS")
    }
    return kept | {"PYTHONPATH": os.pathsep.join([os.path.abspath("site"), *sys.path])}


@pytest.mark.slow
def test_export_report_and_policies_leave_it_alone(beside_a_card):
    Path("r/summary.json").unlink()  # So that the report reads a checkpoint.
    for command in (["export", "--run_dir=r"], ["report", "r"]):
        subprocess.run([BINARY, *command], env=beside_a_card, check=True)
    code = """
import os, jax, numpy as np, jaxrl_e2e as rl
policy = rl.load_policy("r")
space = policy._acting.frame_space
def use(rows):
    obs = np.zeros((rows, *space.shape))
    return policy.step(obs, greedy=False), policy.value(obs), policy.export("p.onnx")
use(1)
assert not os.path.exists("touched")
rl.train("CartPole-v1", total_steps=64, num_envs=6, rollout_length=2, platform="cpu", devices=3)
assert jax.device_count() == 3
use(2)
"""
    subprocess.run([sys.executable, "-c", code], env=beside_a_card, check=True)
    assert not Path("touched").exists()


@pytest.mark.slow
def test_train_quotes_the_reason_and_evaluate_turns_to_the_cpu(beside_a_card):
    status, output = finish(launch(environment=beside_a_card, env="CartPole-v1"))
    assert status == 2, output
    assert output.count("\n") == 1, output
    assert Path("touched").read_text() == "", output
    assert "pid 7" in output
    assert "Another process holds it" in output
    status, output = finish(launch("evaluate", environment=beside_a_card, run_dir="r", episodes=2))
    assert status == 0, output
    assert "This runs on the CPU" in output, output
    assert Path("touched").read_text() == "false"


@pytest.mark.parametrize(
    ("platform", "reason", "words"),
    [
        (
            "gpu",
            "CUDA driver version is insufficient for CUDA runtime version",
            "jaxrl-e2e[cuda12]",
        ),
        ("gpu", "CUDA_ERROR_OUT_OF_MEMORY: out of memory", "Another process"),
        ("gpu", "cuInit: CUDA_ERROR_NO_DEVICE", "CUDA_VISIBLE_DEVICES"),
        ("gpu", "Unable to load cuSPARSE. Is it installed?", "LD_LIBRARY_PATH"),
        ("gpu", "Unknown backend cuda", "jaxrl-e2e[cuda]"),
        (None, "Unable to initialize backend 'tpu': no runtime", "jaxrl-e2e[tpu]"),
    ],
)
def test_each_failure_gets_its_remedy(platform, reason, words, monkeypatch):
    monkeypatch.setattr(hardware, "_has_plugin", lambda _: False)
    message = hardware.explain_failure(platform, reason)
    assert reason in message
    assert words in message
