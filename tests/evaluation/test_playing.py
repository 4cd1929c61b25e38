"""Policies as JAX values, and evaluating, searching and evolving from Python."""

import gc
import json
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from support import EXAMPLES, TINY, arguments, probe, simulator

import jaxrl_e2e as rl
from jaxrl_e2e.experiments import evaluate

SHORT = dict(preset="none", total_steps=64, quiet=True, **TINY)
OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return rl.train("Pendulum-v1", normalize_obs=True, num_seeds=2, run_dir=folder, **SHORT)


def test_apply_is_pure_and_acts_as_act_does(run):
    policy = run.policy(1)
    mapped = jax.jit(jax.vmap(policy.apply, (None, 0)))(policy.params, OBSERVATIONS)
    np.testing.assert_allclose(mapped, policy.act(OBSERVATIONS), atol=1e-6)
    gradient = jax.grad(lambda params: policy.apply(params, OBSERVATIONS).sum())(policy.params)
    np.testing.assert_allclose(gradient["policy"]["bias"], 2 * 6)  # The torque's bound, per row.


@pytest.mark.slow
def test_changed_weights_act_export_evaluate_and_start_a_run(run):
    policy = run.policy()
    policy.params = jax.tree.map(jnp.zeros_like, policy.params)
    policy.params["policy"]["bias"] += 0.25
    assert (policy.act(OBSERVATIONS) == 0.5).all()
    assert (rl.rollout(policy).action == 0.5).all()
    assert np.load(policy.export("w.npz"))["learner.params.policy.bias"].ravel() == [0.25]
    assert rl.evaluate(policy, episodes=2)["iqm"] != rl.evaluate(run, episodes=2, member=0)["iqm"]
    started = rl.train(
        "Pendulum-v1", init_from=policy, learning_rate=0, normalize_obs=True, **SHORT
    )
    assert (started.policy().act(OBSERVATIONS) == 0.5).all()
    with pytest.raises(rl.UsageError, match="structure and shapes"):
        policy.params = {}


def test_evaluate_returns_what_the_command_writes(run):
    assert evaluate.main(arguments(dict(run_dir=run.run_dir, episodes=3, out="e.json"))) == 0
    with open("e.json") as file:
        assert rl.evaluate(run, episodes=3) == json.load(file)


@pytest.mark.parametrize("env", [probe("Day"), simulator("Day")])
def test_a_rollout_holds_only_real_transitions(env):
    policy = rl.train(probe("Day"), **SHORT).policy()
    steps, time = rl.rollout(policy, env, steps=45), np.arange(45) % 20
    np.testing.assert_array_equal(steps["observation"][:, 0], time)
    np.testing.assert_array_equal([steps.reward, steps.next_observation[:, 0]], [time + 1] * 2)
    assert np.flatnonzero(steps.truncated).tolist() == [19, 39]
    assert not steps.terminated.any()


def test_a_programs_policy_is_that_of_the_same_run(run):
    flags = {name: x for name, x in SHORT.items() if name != "quiet"}
    program = rl.Program("Pendulum-v1", normalize_obs=True, **flags)
    policy = program.policy(program.update(program.update(program.init(1))[0])[0])
    np.testing.assert_allclose(policy.act(OBSERVATIONS), run.policy(1).act(OBSERVATIONS), atol=1e-5)


@pytest.mark.slow
def test_search_and_evolve_from_python():
    flags = dict(env=probe("Drift"), learning_rate="loguniform(1e-4,1e-2)", **SHORT)
    found = rl.search(trials=2, workers=1, **flags)
    assert found.best["score"] == max(trial["score"] for trial in found.trials)
    assert rl.load_runs(found.run_dir).to_pandas().learning_rate.nunique() == 2
    bred = rl.evolve(population=4, generations=2, **flags)
    assert len({m["hyper"]["learning_rate"] for m in bred.summary["members"]}) > 1


@pytest.mark.slow
@pytest.mark.long
def test_the_example_clones_behaviour():
    command = [sys.executable, EXAMPLES / "behaviour_cloning.py"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    scores = {name: float(x) for name, x in (line.split(": ") for line in lines)}
    assert scores["Untrained"] < 100
    assert scores["Cloned"] > 0.9 * scores["Expert"] > 400


@pytest.mark.slow
def test_loading_a_policy_leaves_a_later_run_its_cores(run):
    code = f"""
import os, jax, jaxrl_e2e as rl
del os.environ["JAX_NUM_CPU_DEVICES"]
jax.config.update("jax_num_cpu_devices", -1)
policy = rl.load_policy({str(run.run_dir)!r})
policy.apply(policy.params, [0.0, 1.0, 0.0])
assert len(jax.devices("cpu")) == len(os.sched_getaffinity(0))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.long
def test_repeated_calls_leave_nothing_behind():
    def held(calls):
        for _ in range(calls):
            trained = rl.train(simulator("Day"), env_workers=1, **SHORT)
            rl.evaluate(trained.policy(), episodes=1, env_workers=0)
        gc.collect()
        own = psutil.Process()
        return own.num_fds(), threading.active_count(), len(own.children()), len(jax.live_arrays())

    assert held(2) == held(3)
