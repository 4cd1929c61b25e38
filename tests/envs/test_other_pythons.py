"""The real Unity client under Python 3.10, and gym 0.25 under 3.9. `make test-pythons` has both."""

import contextlib
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import GYM_PYTHON, TINY, UNITY_PYTHON, Compiled, make_env, unity_player

import jaxrl_e2e as rl
from jaxrl_e2e.envs.host import remote, unity_scene

pytestmark = [pytest.mark.slow, pytest.mark.pythons]
SMALL = dict(hidden_sizes="16", gamma=0.5, learning_rate=0.01, rollout_length=16, log_every="1M")


def test_gyms_cartpole_learns_and_its_time_limit_is_no_termination():
    flags = dict(env="CartPole-v1", env_python=str(GYM_PYTHON), env_workers=0)
    with Compiled(**flags, env_kwargs={"max_episode_steps": 3}, policy_lag=1, **TINY) as run:
        rollout = run.rollouts(1)
    assert rollout.valid[:, 0].tolist() == [1, 1, 1, 0] * 2
    assert not rollout.terminated.any()
    run = rl.train(**flags, preset="ppo_classic", total_steps="25k", learning_rate=3e-3)
    assert run.config["env"] == "gym/CartPole-v1"
    assert run.summary["members"][0]["episode_return"] > 100


def test_ppo_learns_a_masked_hybrid_action_from_pictures(loopback, monkeypatch):
    monkeypatch.setenv("STAND_IN", "visual continuous discrete")
    run = rl.train(
        **unity_player("."),
        preset="ppo_grid",
        total_steps=20_000,
        entropy_coef=0,
        **SMALL | dict(learning_rate=3e-3),
    )
    assert run.config["num_envs"] == 8
    assert run.metrics["episode_length"][0, -1] == pytest.approx(5, abs=0.02)
    seen = {"vector": np.zeros((2, 2)), "camera": np.arange(2).repeat(25).reshape(2, 1, 5, 5)}
    action = run.policy().act(seen, action_mask=np.tile([1, 1, 0], (2, 1)))
    np.testing.assert_allclose(action["continuous"], [[-0.5], [0.5]], atol=0.2)
    assert action["discrete"].tolist() == [0, 1]
    (played,) = rl.evaluate(run, episodes=12, greedy=True)["members"]
    assert min(played["returns"]) > 4.3
    assert set(played["lengths"]) == {5}


def test_sac_learns_at_lag_1_and_bootstraps_only_interrupted_episodes(loopback):
    flags = dict(gradient_steps=0.25, minibatch_size=64, initial_temperature=0.01, tau=0.05)
    flags |= dict(temperature_learning_rate=0, critic_learning_rate=0.01, policy_lag=1)
    policy = rl.train(
        **unity_player("."), preset="sac_continuous", total_steps=8000, **SMALL, **flags
    ).policy()
    np.testing.assert_allclose(policy.act([[-1, 0], [1, 0]]), [[-0.5], [0.5]], atol=0.2)
    with Compiled(**unity_player("."), policy_lag=1, rollout_length=40, hidden_sizes="4") as run:
        rollout = run.rollouts(1)
    is_last = rollout.valid & (rollout.inputs.observation[..., 1] > 0.7)
    assert 0.25 < rollout.terminated[is_last].mean() < 0.75
    assert not rollout.terminated[rollout.valid & ~is_last].any()


def test_an_unknown_behaviour_is_refused_with_those_of_the_scene(loopback):
    with pytest.raises(rl.UsageError, match="behaviours Cue"):
        rl.train(**unity_player("."), env_kwargs={"behavior": "Other"})


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@contextlib.contextmanager
def simulator_in(file):
    """Says whether the process whose id is in this file has ended, and leaves none behind."""
    assert eventually(lambda: Path(file).exists() and Path(file).read_text().strip())
    process = psutil.Process(int(Path(file).read_text()))

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    try:
        yield has_ended
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def start_trainer(script, *arguments):
    """A process whose script can `build` envs, given their interpreter and their factory."""
    start = "import signal, sys; from jaxrl_e2e.envs.host import remote\n"
    # A shell's background job inherits an ignored SIGINT.
    start += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    start += "build = remote.Builder(*sys.argv[1:3])"
    command = [sys.executable, "-c", f"{start}\n{script}", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_hung_player_ends_with_the_trainer(loopback, monkeypatch, number):
    monkeypatch.setenv("STAND_IN", "continuous hanging")
    path = unity_player(".")["env"].removeprefix("unity/")
    scene = f"{unity_scene.__file__}:Scene"
    trainer = start_trainer("build(path=sys.argv[3])", UNITY_PYTHON, scene, path)
    with trainer, simulator_in("hung") as has_ended:
        trainer.send_signal(number)
        assert eventually(has_ended, 5)


DETACHED = """
import os, subprocess

class Env:
    def __init__(self):
        with open("detached", "w") as file:
            print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, file=file)

    def crash(self):
        os._exit(1)
"""


@pytest.mark.parametrize("ending", ["env.close()", "env.crash()", "import os; os._exit(1)"])
def test_a_simulator_in_a_session_of_its_own_ends_however_its_env_does(ending):
    Path("detached.py").write_text(DETACHED)
    script = f"env = build(); sys.stdin.read(); {ending}"
    trainer = start_trainer(script, GYM_PYTHON, "detached.py:Env")
    with trainer, simulator_in("detached") as has_ended:
        trainer.stdin.close()
        assert eventually(has_ended, 5)


def test_a_player_gets_the_fixed_frame_rate_that_mlagents_learn_sets(loopback, monkeypatch):
    monkeypatch.setenv("STAND_IN_ENGINE", "engine")
    make_env(unity_player(".")["env"], python=str(UNITY_PYTHON)).close()
    # A message's length, the protocol's number for the capture frame rate, and the rate.
    assert struct.pack("<3i", 8, 4, 60) in Path("engine").read_bytes()


EDITOR = """
import runpy

class Scene(runpy.run_path({!r})["Scene"]):
    def patience(self):
        return self._unity._communicator.timeout_wait
"""


def test_the_editor_is_asked_for_and_awaited(loopback, capfd):
    player, said = unity_player(".")["env"].removeprefix("unity/"), []
    Path("editor.py").write_text(EDITOR.format(unity_scene.__file__))
    builder = remote.Builder(str(UNITY_PYTHON), "editor.py:Scene")
    with ThreadPoolExecutor() as thread:
        building = thread.submit(builder, path=None)
        eventually(lambda: said.append(capfd.readouterr().err) or "press Play" in "".join(said), 8)
        with subprocess.Popen([player, "--mlagents-port", "5004"]):
            scene = building.result()
            patience = scene.patience()
            scene.close()
    assert "press Play" in "".join(said)
    assert patience >= 3600
