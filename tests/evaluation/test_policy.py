"""Loading runs and policies, and starting from their weights."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import EXAMPLES, TINY, probe

import jaxrl_e2e as rl
from jaxrl_e2e.storage import weights

FLAGS = dict(env=probe("Drift"), total_steps=64, num_seeds=2, **TINY)
OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 3))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    agent = shutil.copy(EXAMPLES / "anchored_ppo.py", folder)
    run = rl.train(agent=f"{agent}:AnchoredPPO", run_dir=folder / "run", checkpoint_secs=0, **FLAGS)
    Path(agent).unlink()
    return run


def arrays(run, member):
    return weights.of_member(weights.of_run(run.run_dir, "last"), member)


def test_a_policy_is_its_weights_on_normalised_observations(source):
    stored = arrays(source, 1)
    mean, variance = (stored[f"learner.moments.observation.{x}.high"] for x in ("mean", "variance"))

    def dense(x, name):
        return x @ stored[f"learner.params.{name}.kernel"] + stored[f"learner.params.{name}.bias"]

    logits = dense(np.tanh(dense((OBSERVATIONS - mean) / variance**0.5, "actor.Dense_0")), "policy")
    policy = source.policy(1)
    assert policy.act(OBSERVATIONS).tolist() == logits.argmax(1).tolist()
    assert policy.act(OBSERVATIONS[3]) == logits[3].argmax()
    assert np.ndim(policy.value(OBSERVATIONS[3])) == 0
    assert len(set(policy.act(np.zeros((50, 3)), greedy=False))) == 3
    assert (source.policy(1, 32).value(OBSERVATIONS) != policy.value(OBSERVATIONS)).all()


def test_it_loads_in_a_new_process_without_the_env_or_the_subclass(source):
    code = (
        "import sys, jaxrl_e2e as rl\n"
        "assert 'jax' not in sys.modules\n"
        f"print(rl.load_policy({str(source.run_dir)!r}, member=1).value([1, 2, 3]))\n"
        "assert 'gymnax' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(source.policy(1).value([1, 2, 3]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.policy(2), "members 0 to 1"),
        (lambda run: run.policy(0, 7), r"a step from \[64, 32\]"),
        (lambda run: run.policy().act(np.zeros(4)), r"expected \(3,\)"),
        (lambda run: rl.load_run(run.run_dir.parent), "not a run directory"),
    ],
)
def test_mistakes_are_named(source, call, words):
    with pytest.raises(rl.UsageError, match=words):
        call(source)


def test_init_from_takes_one_member_or_an_average(source):
    first, second = arrays(source, 0), arrays(source, 1)
    np.savez("second.npz", **second)
    one = rl.train(**FLAGS, init_from=f"{source.run_dir}@1", learning_rate=0)
    both = rl.train(**FLAGS, init_from=[source.run_dir, "second.npz"], learning_rate=0)
    one, both = arrays(one, 0), arrays(both, 1)
    for name in (name for name in first if name.startswith("learner.params")):
        np.testing.assert_array_equal(one[name], second[name])
        np.testing.assert_allclose(both[name], (first[name] + second[name]) / 2, atol=1e-7)
    seen = "learner.moments.observation.samples.high"
    assert one[seen] > 1.5 * second[seen]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(hidden_sizes="16"), r"\(3, 8\) there and \(3, 16\) here"),
        (dict(normalize_obs=False), "trained with --normalize_obs"),
    ],
)
def test_init_from_refuses_another_network(source, change, words):
    with pytest.raises(rl.UsageError, match=words):
        rl.train(**FLAGS | change, init_from=source.run_dir)
