"""Two real processes, on loopback only."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    TINY,
    arguments,
    finish,
    free_port,
    hashes,
    lines,
    own_disk,
    probe,
    rows,
    summary,
    wait_for,
)

import jaxrl_e2e as rl
from jaxrl_e2e.backend import devices, hardware, resources
from jaxrl_e2e.backend.placement import Placement
from jaxrl_e2e.experiments import evolve
from jaxrl_e2e.storage import checkpoints

ENDLESS = dict(env=probe("Drift"), total_steps="1B", log_every=320, mesh="1x2", run_dir="r", **TINY)


@pytest.mark.parametrize(
    ("agent", "env", "mesh"),
    [
        ("ppo", "envpool/CartPole-v1", "2x1"),
        ("impala", "envpool/CartPole-v1", "1x2"),
    ],
)
@pytest.mark.slow
def test_two_processes_match_one_on_the_same_mesh(start, agent, env, mesh):
    flags = dict(agent=agent, env=env, mesh=mesh, num_seeds=2, total_steps=128, **TINY)
    processes = start(*[flags | dict(run_dir="two")] * 2)
    one = rl.train(**flags)
    (status, output), (other, silence) = map(finish, processes)
    assert (status, other) == (0, 0), output + silence
    assert "2 processes" in output
    assert "Finished" not in silence
    for ours, theirs in zip(rows("two"), rows(one.run_dir), strict=True):
        np.testing.assert_allclose(
            *(np.array(list(r.values()), float) for r in (ours, theirs)), 1e-4, 1e-6
        )
    values = [run.policy(1).value(np.full(4, 0.01)) for run in (one, rl.load_run("two"))]
    assert values[0] == pytest.approx(values[1], abs=1e-4)


@pytest.mark.slow
def test_a_population_breeds_and_is_evaluated_across_two_processes(start):
    flags = dict(agent="impala", env="CartPole-v1", mesh="2x1", population=2, generations=2, **TINY)
    flags |= dict(total_steps=512, learning_rate="loguniform(1e-4,1e-1)", eval_every=256)
    processes = start(*[flags | dict(run_dir="two [2]")] * 2, command="evolve")
    assert evolve.main(arguments(flags | dict(run_dir="one"))) == 0
    for status, output in map(finish, processes):
        assert status == 0, output
    Path("two [2]").rename("two")
    lineage = lines("two/lineage.jsonl")
    assert lineage == lines("one/lineage.jsonl")
    assert lineage[2]["parent"] == lineage[3]["parent"]
    assert [row["eval_return"] for row in rows("two")] == [r["eval_return"] for r in rows("one")]
    values = [rl.load_policy(run, 1, "best").value(np.full(4, 0.01)) for run in ("one", "two")]
    assert values[0] == pytest.approx(values[1], abs=1e-4)


@pytest.mark.slow
def test_one_sigterm_stops_all_and_runs_pass_between_one_and_two_processes(start):
    rl.train(**ENDLESS, callback=lambda rows: True)
    processes = start(ENDLESS, ENDLESS)
    wait_for(lambda: len(rows("r")) > 2, processes[0])
    processes[1].send_signal(signal.SIGTERM)
    assert [finish(process)[0] for process in processes] == [75, 75]
    stopped = summary("r")["steps"]
    assert checkpoints.steps_in(Path("r")) == [stopped, 320]
    rl.train(**ENDLESS, callback=lambda rows: True)
    rl.train(**ENDLESS | dict(run_dir="alone"), callback=lambda rows: rows[0]["step"] > stopped)
    assert rows("r") == rows("alone")


@pytest.mark.slow
def test_hosts_with_no_common_disk_save_resume_and_start_from_weights(start):
    """The replay and the pending rollout lie on both, and each host has only its own cache."""
    flags = ENDLESS | dict(agent="sac", policy_lag=1, warmup_steps=0, replay_size=256, log_every=32)
    flags |= dict(gradient_steps=0.125, minibatch_size=8, total_steps=256, lr_schedule="constant")
    origin = rl.train(**flags | dict(run_dir="disk/origin", total_steps=32, seed=5))
    flags |= dict(init_from=origin.run_dir, run_dir="disk/r", eval_every=128, eval_episodes=2)
    other = dict(prefix=own_disk("disk", "other"))
    for steps in (128, 256):
        some = flags | dict(total_steps=steps)
        processes = start(some, some | other)
        rl.train(**some | dict(run_dir=f"whole_{steps}"))
        for status, output in map(finish, processes):
            assert status == 0, output
    assert hashes("disk/r") == hashes("whole_256")
    assert rows("disk/r") == rows("whole_256")
    assert not any(Path("other").iterdir())
    for status, output in map(finish, start(flags | other, flags)):
        assert status == 2, output
        assert "is on the host of process 1" in output, output


@pytest.mark.slow
def test_arrays_pass_in_pieces_and_no_process_uses_a_cache(loopback):
    code = """
import sys, jax, jax.numpy as jnp, numpy as np
from jaxrl_e2e.backend import cluster, devices, placement, transfer
flags = dict(coordinator=sys.argv[1], num_processes=2, process_id=int(sys.argv[2]), devices=2)
transfer.PIECE_BYTES, random = 64, np.random.default_rng(0)
arrays = {
    "both": (random.normal(size=(2, 3, 4, 5)).astype("f4"), jax.P("member", None, "data")),
    "odd": (random.random((2, 3)) > 0.5, jax.P("member")),
    "half": (random.normal(size=(2, 6)).astype(jnp.bfloat16), jax.P("member", "data")),
    "same": (np.array(np.nan, "f4"), jax.P()),
}
with devices.use(placement.Placement(**flags)) as chosen:
    mesh = jax.sharding.Mesh(np.reshape(chosen, (2, 2)).T, ("member", "data"))
    put = {n: cluster.put(x, jax.NamedSharding(mesh, spec)) for n, (x, spec) in arrays.items()}
    whole = transfer.to_leader(put)
    assert bool(whole) == cluster.is_leader()
    for name, x in transfer.from_leader(lambda: whole).items():
        expected = arrays.pop(name)[0]
        assert (x.shape, x.dtype) == (expected.shape, expected.dtype)
        assert x.tobytes() == expected.tobytes()
    assert not arrays
"""
    cache = dict(JAX_COMPILATION_CACHE_DIR="cache", JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    command = [sys.executable, "-c", code, f"127.0.0.1:{free_port()}"]
    processes = [subprocess.Popen([*command, n], env=os.environ | cache) for n in "01"]
    assert [finish(process)[0] for process in processes] == [0, 0]
    assert all("lambda" in path.name for path in Path("cache").glob("jit*"))  # From start-up.


@pytest.mark.slow
def test_when_one_dies_the_other_exits(start):
    processes = start(ENDLESS, ENDLESS)
    wait_for(lambda: rows("r"), processes[0])
    processes[1].kill()
    status, output = finish(processes[0], 30)
    assert status == 1, output
    assert "another process" in output, output


@pytest.mark.slow
def test_different_flags_are_refused_in_both(start):
    for process in start(ENDLESS, ENDLESS | dict(gamma=0.5)):
        status, output = finish(process)
        assert status == 2, output
        assert "--gamma: process 0 has 0.998, and process 1 has 0.5" in output, output


@pytest.mark.parametrize(("alone", "words"), [(1, "did not answer"), (0, "did not all connect")])
@pytest.mark.slow
def test_a_missing_peer_times_out_clearly(start, alone, words):
    (process,) = start(*[None] * alone, ENDLESS | dict(connect_timeout=1))
    status, output = finish(process)
    assert status == 1, output
    assert words in output, output
    assert output.count("\n") == 1, output


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (dict(visible="0,1,2,3", STEP_TASKS_PER_NODE="1(x2)", GPUS_ON_NODE="4"), (0, 1, 2, 3)),
        (dict(visible="2", STEP_TASKS_PER_NODE="4(x2)", GPUS_ON_NODE="4", LOCALID="2"), (0,)),
        (dict(visible="0,1,2,3", STEP_TASKS_PER_NODE="4(x2)", GPUS_ON_NODE="4", LOCALID="2"), (2,)),
        (dict(visible="0,1,2,3", STEP_TASKS_PER_NODE="4,2", NODEID="1", LOCALID="1"), (2, 3)),
        (dict(visible="2,3", STEP_TASKS_PER_NODE="2", GPUS_PER_TASK="2", LOCALID="1"), (0, 1)),
        (dict(visible=""), None),
    ],
)
def test_a_slurm_task_takes_the_gpus_it_was_given(variables, gpus):
    environment = {f"SLURM_{name}": value for name, value in variables.items()}
    environment |= {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": variables["visible"]}
    assert hardware.slurm_gpus(environment) == gpus


@pytest.mark.parametrize(("quota", "cores"), [("250000 100000", 3), ("max 100000", 6)])
def test_cores_respect_affinity_and_container_limits(quota, cores, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert resources.usable_cores() == cores


@pytest.mark.slow
def test_how_long_a_device_waits_for_another_is_ours_to_set():
    """XLA's own limit of a minute is too long for a test, so ours is lowered until it shows."""
    code = """
import resource, time, jax, numpy as np
from jaxrl_e2e.backend import cpu, devices, placement
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cpu.XLA_FLAGS |= {name: 1 for name in cpu.XLA_FLAGS if name.endswith("seconds")}
with devices.use(placement.Placement(devices=2, platform="cpu")) as chosen:
    mesh = jax.sharding.Mesh(chosen, "data")
def slow(x):
    time.sleep(10 * int(x[0]))
    return x
def step(x):
    return jax.lax.psum(jax.pure_callback(slow, x, x), "data")
step = jax.shard_map(step, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P(), check_vma=False)
print(jax.jit(step)(np.arange(2, dtype=np.int32)))
"""
    plain = os.environ | {"XLA_FLAGS": ""}
    result = subprocess.run([sys.executable, "-c", code], env=plain, capture_output=True, text=True)
    assert "of 1 seconds exceeded" in result.stderr, result.stderr


def test_device_ids_are_obeyed():
    with devices.use(Placement(device_ids=(1, 3))) as chosen:
        assert [device.id for device in chosen] == [1, 3]


def test_an_unused_nvidia_card_gets_a_warning(monkeypatch):
    monkeypatch.setattr(hardware, "is_nvidia_card_present", lambda: True)
    assert "jaxrl-e2e[cuda]" in devices.unused_hardware(Placement(), "cpu")[0]
    assert devices.unused_hardware(Placement(platform="cpu"), "cpu") == []
