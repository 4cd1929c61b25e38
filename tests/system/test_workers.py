"""Env workers and their shared memory, without a compiled program."""

import contextlib
import errno
import os
import subprocess
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import psutil
import pytest

import jaxrl_e2e as rl
from jaxrl_e2e.envs.host.buffers import Layout
from jaxrl_e2e.envs.host.handle import PoolRequest
from jaxrl_e2e.envs.host.pool import ProcessPool
from jaxrl_e2e.envs.host.simulators import Factory
from jaxrl_e2e.system import subprocesses

ENV = """
import os, subprocess, sys, time

class Env:
    def __init__(self, fault):
        self.fault = fault
        assert "jax" not in sys.modules

    def reset(self, seed=None):
        return [0.0], {}

    def step(self, action):
        if self.fault == "fork":
            if not os.fork():
                time.sleep(60)
            os._exit(3)
        simulator = subprocess.Popen(["sleep", "60"], start_new_session=True)
        print(os.getpid(), simulator.pid, flush=True)
        time.sleep(60)
"""


def open_pool(fault=None, timeout=30):
    Path("env.py").write_text(ENV)
    layout = Layout("Env", rl.Box(0, 1, (1,)), rl.Discrete(2), ())
    request = PoolRequest(numbers=[0], seeds=[0], workers=1, timeout=timeout, caller=None)
    return ProcessPool(Factory("env.py:Env", {"fault": fault}), layout, request)


def has_ended(pid):
    deadline = time.monotonic() + 10
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


def test_the_shared_memory_loses_its_name_once_the_workers_have_it():
    with contextlib.closing(open_pool()) as pool:
        name = pool.buffers._memory.name
        pool.recv()
        with pytest.raises(FileNotFoundError):
            SharedMemory(name)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_too_little_shared_memory_is_one_message(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(rl.RunError, match="need 256 B of shared memory.*--shm-size"):
        open_pool()


def test_a_worker_that_dies_is_noticed_while_its_fork_keeps_the_pipe_open():
    with contextlib.closing(open_pool("fork")) as pool:
        pool.recv()
        pool.send()
        with pytest.raises(rl.RunError, match="exited with status 3"):
            pool.recv()


@pytest.mark.slow
def test_a_killed_trainer_leaves_no_worker_no_simulator_and_no_warning():
    script = "import test_workers as x; pool = x.open_pool(); pool.recv(); pool.send(); pool.recv()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as trainer:
        worker, simulator = map(int, trainer.stderr.readline().split())
        trainer.kill()
        assert has_ended(worker)
        assert has_ended(simulator)
        assert trainer.stderr.read() == ""


def test_a_signal_without_a_name_is_described_by_its_number():
    assert str(subprocesses.Exited(-35)) == "was killed by signal 35"
