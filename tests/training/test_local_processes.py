"""`--local_processes`."""

import os
import signal
import time

import jax.numpy as jnp
import psutil
import pytest
from support import TINY, finish, hashes, launch, probe, rows, summary, wait_for

import jaxrl_e2e as rl
from jaxrl_e2e.backend import resources
from jaxrl_e2e.backend.placement import Placement
from jaxrl_e2e.training.local_processes import divide

FLAGS = dict(env=probe("Drift"), total_steps="1B", log_every=320, mesh="1x2", **TINY)
TWO = dict(local_processes=2, devices=2, run_dir="r")


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_from_python_it_equals_one_process_and_the_callback_runs_in_the_caller(loopback):
    seen, before = [], set(psutil.Process().children())
    flags = FLAGS | dict(env="CartPole-v1", env_params={"gravity": jnp.float32(5)})

    def fail(rows):
        raise KeyError("ours")

    with pytest.raises(KeyError, match="ours"):
        rl.train(**flags, **TWO, callback=fail)
    assert summary("r")["steps"] == 320
    two = rl.train(**flags, **TWO, callback=lambda rows: seen.extend(rows) or len(seen) == 2)
    one = rl.train(**flags, callback=lambda rows: rows[0]["step"] == 960)
    assert [row["step"] for row in seen] == [640, 960]
    assert two.config["hardware"]["processes"] == 2
    assert hashes("r") == hashes(one.run_dir)
    assert set(psutil.Process().children()) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status", "words"),
    [
        (None, signal.SIGINT, 75, "Stopped by SIGINT and saved"),
        (None, signal.SIGKILL, -9, "2 processes"),
        (1, signal.SIGKILL, 1, "Error: Process 1 was killed by SIGKILL"),
    ],
)
def test_signals_and_deaths_leave_no_process_behind(loopback, victim, number, status, words):
    process = launch(**FLAGS | TWO | dict(env="gymnasium/CartPole-v1", env_workers=2))
    wait_for(lambda: rows("r"), process)
    parent = psutil.Process(process.pid)
    children, everyone = parent.children(), parent.children(recursive=True)
    assert len(everyone) == 6  # Each has an env worker, and Python's tracker of shared memory.
    assert not set.intersection(*(set(x.cpu_affinity()) for x in children))
    (parent if victim is None else children[victim]).send_signal(number)
    found, output = finish(process, 20)
    assert found == status, output
    assert output.count(words) == 1, output
    assert "Traceback" not in output, output
    assert_all_end(everyone)


@pytest.mark.slow
def test_a_stop_during_start_up_and_bad_input_end_as_for_one(loopback):
    process = launch(**FLAGS, **TWO)
    wait_for(psutil.Process(process.pid).children, process)
    process.terminate()
    assert finish(process)[0] == 75
    assert summary("r")["reason"] == "SIGTERM"
    status, output = finish(launch("evolve", **FLAGS, **TWO))
    assert status == 2, output
    assert output.count("Error") == 1, output
    assert "was made by `train`" in output, output


def test_each_process_gets_its_cards_cores_and_number(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    hosts = dict(coordinator="first:1234", num_processes=3, process_id=2)
    second = divide(Placement(local_processes=2, device_ids=(4, 5, 6, 7), **hosts), "gpu", 8)[1]
    assert second.cores == [4, 5, 6, 7]
    assert second.flags == dict(
        platform="gpu", devices=2, device_ids=(6, 7), env_workers=4, coordinator="first:1234"
    ) | dict(num_processes=6, process_id=5)
    chip = divide(Placement(local_processes=4), "tpu", 4)[2].environment
    assert (chip["TPU_VISIBLE_CHIPS"], chip["TPU_PROCESS_BOUNDS"]) == ("2", "2,2,1")
    assert chip["TPU_PROCESS_ADDRESSES"].split(",")[2].endswith(f":{chip['TPU_PROCESS_PORT']}")


@pytest.mark.parametrize(
    ("flags", "platform", "words"),
    [
        (dict(local_processes=5), "gpu", "there are 4 gpu devices"),
        (dict(local_processes=2), "tpu", "all 4 or 8 chips"),
        (dict(local_processes=2, distributed=True), "gpu", "one task per GPU"),
        (dict(local_processes=2, process_id=1), "gpu", "together"),
    ],
)
def test_refusals(flags, platform, words):
    with pytest.raises(rl.UsageError, match=words):
        divide(Placement(**flags), platform, 4)
