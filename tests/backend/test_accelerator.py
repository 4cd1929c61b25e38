"""The program that an accelerator gets, run on the CPU; and the defaults that fit a card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, Compiled, config_of, probe, tune_as_accelerator

import jaxrl_e2e as rl
from jaxrl_e2e.backend import tuning
from jaxrl_e2e.backend.mesh import name_of
from jaxrl_e2e.training import build, memory

RAW = dict(optimizer="sgd", learning_rate=0.1, max_grad_norm=0, lr_schedule="constant")


@pytest.mark.parametrize(
    "flags",
    [
        dict(env="CartPole-v1", num_envs=20, rollout_length=24, layer_norm=True, num_seeds=2),
        dict(env=probe("Drift"), agent="impala", memory="lstm", memory_size=4),
        dict(env="Pendulum-v1", agent="sac", warmup_steps=0, gradient_steps=0.125),
    ],
    ids=["ppo", "impala", "sac"],
)
@pytest.mark.slow
def test_it_computes_what_the_cpus_program_does(flags, monkeypatch):
    def change():
        run = Compiled(**TINY | RAW | dict(hidden_sizes="12,12", mesh="1x2") | flags)
        return run, run.weights() - run.advance(2).weights(), run.known_metrics()

    _, gradient, metrics = change()
    tune_as_accelerator(monkeypatch)
    run, other, other_metrics = change()
    assert run.program.update.perf.unroll > 1
    assert np.abs(gradient).max() > 0.01
    np.testing.assert_allclose(other, gradient, atol=2e-5, rtol=1e-3)
    assert other_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("length", [1, 2, 5, 8, 9])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrence_without_a_loop(length, reverse):
    random = np.random.default_rng(length)
    x, start = random.normal(size=(length, 3)), random.normal(size=3)
    decay = random.random((length, 3)) * (random.random((length, 3)) > 0.2)
    expected, total = np.zeros_like(x), start
    for t in range(length)[:: -1 if reverse else 1]:
        expected[t] = total = x[t] + decay[t] * total
    found = tuning._by_doubling(*map(jnp.asarray, (x, decay, start)), reverse)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("agent", ["ppo", "pqn", "sac"])
def test_heads_alone_ask_for_full_precision(agent):
    update = build.update(config_of(dict(env="CartPole-v1", agent=agent, hidden_sizes="9")), "cpu")
    with jax.default_matmul_precision(None):
        traced = jax.make_jaxpr(update.scored.model)(
            update.shapes.scored.params, update.shapes.scored.trajectory.inputs
        )
    products = [e for e in traced.eqns if e.primitive.name == "dot_general"]
    assert {e.outvars[0].aval.shape[-1] == 9 for e in products} == {False, True}
    for product in products:
        is_head = product.outvars[0].aval.shape[-1] != 9
        assert ("HIGHEST" in str(product.params["precision"])) == is_head


@pytest.mark.parametrize(
    ("flags", "mesh"),
    [
        (dict(env="CartPole-v1", num_seeds=8), "1x1"),
        (dict(env="CartPole-v1", preset="ppo_many_seeds"), "4x1"),
        (dict(env="CartPole-v1", preset="ppo_accelerator", num_envs=2**15), "1x4"),
        (dict(env="Pong-v5"), "1x1"),
    ],
)
def test_only_a_large_run_is_spread(flags, mesh, monkeypatch):
    tune_as_accelerator(monkeypatch)
    assert name_of(build.program(config_of(flags), jax.devices()).mesh) == mesh


def test_slices_and_the_memory_check_count_members_and_activations(monkeypatch):
    tune_as_accelerator(monkeypatch)
    monkeypatch.setattr(memory, "available", lambda *_: 1e12)

    def program(members, width):
        flags = dict(env="CartPole-v1", num_envs=1024, num_seeds=members, hidden_sizes=width)
        return build.program(config_of(flags | dict(mesh="1x1")), jax.devices())

    samples = [program(*x).update.perf.slice_samples for x in [(1, 1024), (8, 1024), (1, 4096)]]
    assert samples[0] / samples[1] == pytest.approx(8, 0.01)
    assert samples[0] / samples[2] == pytest.approx(4, 0.05)
    monkeypatch.setattr(memory, "available", lambda *_: 1e9)
    program(1, 1024)
    with pytest.raises(rl.UsageError, match="activations in a gradient step is too large"):
        program(8, 1024)
