"""Optimisers, schedules and limits on an update, against optax and values worked out on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import TINY, Compiled, hashes, probe, rows

import jaxrl_e2e as rl
from jaxrl_e2e.agents import ppo
from jaxrl_e2e.core.types import Clock
from jaxrl_e2e.networks.heads import DiscreteHead
from jaxrl_e2e.program.learning import optimizers

ONE_EPOCH = dict(env=probe("Drift"), preset="none", num_epochs=1, **TINY)
REFERENCES = {
    "adamw": optax.adamw(0.01, eps=1e-5, weight_decay=0.1),
    "muon": optax.partition(
        {
            "hidden": optax.contrib.muon(0.01, eps=1e-5, weight_decay=0.1),
            "rest": optax.adam(0.001, eps=1e-5, nesterov=True),
        },
        {"actor": {"kernel": "hidden", "bias": "rest"}, "value": {"kernel": "rest"}},
    ),
    optax.lion: optax.lion(0.01),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_an_optimiser_takes_the_steps_of_optax(name):
    def draw(seed):
        normal = np.random.default_rng(seed).standard_normal
        return {
            "actor": {"kernel": normal((5, 3), "f4"), "bias": normal(3, "f4")},
            "value": {"kernel": normal((3, 4), "f4")},
        }

    expected, reference = draw(0), REFERENCES[name]
    agent = rl.PPO(optimizer=name, learning_rate=0.01, weight_decay=0.1)
    ours = optimizers.for_agent(agent, expected)
    weights, state, their_state = ours.pack(expected), ours.init(), reference.init(expected)
    for gradient in map(draw, range(1, 4)):
        weights, state = ours.step(weights, ours.pack(gradient), state, 1.0, {})
        updates, their_state = reference.update(gradient, their_state, expected)
        expected = optax.apply_updates(expected, updates)
    jax.tree.map(
        lambda *x: np.testing.assert_allclose(*x, atol=1e-6), ours.unpack(weights), expected
    )


@pytest.mark.slow
def test_a_run_resumes_whose_output_layers_were_under_muon(monkeypatch):
    flags = ONE_EPOCH | dict(optimizer="muon", lr_schedule="constant", run_dir="r")
    with monkeypatch.context() as earlier:
        earlier.setattr(optimizers, "_hidden_matrices", None)  # Then optax takes every matrix.
        before = rl.train(**flags, total_steps=64).policy().params["value"]["kernel"]
    run = rl.train(**flags, total_steps=96)
    moved = abs(run.policy().params["value"]["kernel"] - before)
    assert run.summary["steps"] == 96
    assert 0 < moved.max() < 1e-3  # Four steps of Adam at 3e-5, from moments that start afresh.


def test_a_frozen_group_keeps_its_weights_and_its_momentum():
    class Delayed(rl.PPO):
        def trainable(self, step):
            return {"actor": step % 2 == 0}

    params = {"actor": jnp.zeros(2), "critic": jnp.zeros(2)}
    ours = optimizers.for_agent(Delayed(learning_rate=0.1), params)
    gradient = jax.tree.map(jnp.ones_like, params)
    first = ours.step(params, gradient, ours.init(), 1.0, {"actor": True})
    weights, state = ours.step(first[0], gradient, first[1], 1.0, {"actor": False})
    np.testing.assert_allclose([weights["actor"][0], weights["critic"][0]], [-0.1, -0.2], 1e-3)
    jax.tree.map(np.testing.assert_array_equal, state["actor"], first[1]["actor"])


def test_rates_on_paper():
    def factor(schedule, steps, warmup=0):
        agent = rl.PPO(lr_schedule=schedule, lr_warmup_steps=warmup, batch_size=10)
        return optimizers.schedule(agent, Clock(steps // 10, steps, steps / 120, steps / 120), None)

    assert factor("cosine", 40) == pytest.approx(0.75)
    assert factor("constant", 10, warmup=80) == pytest.approx(0.25)
    assert factor("linear", 90, warmup=80) == pytest.approx(0.25)
    agent = rl.PPO(learning_rate=1e-3)
    changed = optimizers.adapt(agent, jnp.array([1, 1, 1, 9.0]), jnp.array([3, 1, 0.4, 0]), 1.0)
    np.testing.assert_allclose(changed, [1 / 1.5, 1, 1.5, 10], rtol=1e-5)  # At most 1e-2.


@pytest.mark.slow
def test_the_kl_target_ends_an_update_before_the_step_that_would_pass_it():
    flags = ONE_EPOCH | dict(learning_rate=0.05, num_minibatches=1)
    run = Compiled(**flags | dict(num_epochs=5), target_kl=[1e-6, 100.0]).advance(1)
    assert [run.metrics(member)["gradient_steps_taken"] for member in (0, 1)] == [1, 5]
    np.testing.assert_allclose(run.weights(0), Compiled(**flags).advance(1).weights(), atol=1e-4)


def test_value_clipping_on_paper():
    class Fixed:
        head = DiscreteHead(rl.Discrete(2))

        def apply(self, params, inputs):
            return rl.Prediction(jnp.zeros((3, 2)), jnp.array([2.0, 0.1, -1]))

    zeros, target = jnp.zeros(3), jnp.full(3, 3.0)
    batch = ppo.Batch(None, jnp.int32(zeros), zeros, zeros, target, True, zeros)
    loss = rl.PPO(value_clip=0.5).loss(Fixed(), None, batch)[1]["value_loss"]
    np.testing.assert_allclose(loss, 0.5 * np.square([2.5, 2.9, 4]), rtol=1e-6)


@pytest.mark.slow
def test_the_recipes_sweep_resume_and_are_stored_together():
    flags = ONE_EPOCH | dict(optimizer="muon", weight_decay=0.01, memory="mingru", memory_size=4)
    flags |= dict(lr_schedule="adaptive", target_kl=[1e-9, 10.0], value_clip=0.2, mesh="2x2")
    flags |= dict(
        entropy_coef=rl.linear(0.04, 0), total_steps=128, log_every=32, learning_rate=3e-3
    )
    rl.train(**flags, run_dir="resumed", callback=lambda rows: True)
    run, _ = (rl.train(**flags, run_dir=name) for name in ("resumed", "whole"))
    assert hashes("whole") == hashes("resumed")
    assert rows("whole") == rows("resumed")
    np.testing.assert_allclose(run.metrics["entropy_coef"][0], [0.04, 0.03, 0.02, 0.01], 1e-5)
    np.testing.assert_allclose(run.metrics["learning_rate"][:, 0], [3e-3 / 1.5**3, 1e-2], 1e-4)
    assert (run.config["entropy_coef"], run.config["optimizer"]) == ("linear(0.04,0.0)", "muon")


def test_a_loss_reads_the_schedule_the_progress_and_fresh_randomness():
    class Reading(rl.PPO):
        weight: float = 1.0

        def loss(self, model, params, batch):
            seen = dict(seen=self.weight, progress=model.clock.progress)
            seen["drawn"] = model.random(jax.random.uniform)
            return super().loss(model, params, batch)[0], seen

    flags = ONE_EPOCH | dict(total_steps=128, log_every=32, weight="linear(2,6)")
    metrics = rl.train(agent=Reading, **flags).metrics
    np.testing.assert_allclose(metrics["seen"][0], [2, 3, 4, 5])
    np.testing.assert_allclose(metrics["progress"][0], [0, 0.25, 0.5, 0.75])
    assert len(set(metrics["drawn"][0])) == 4
    assert abs(metrics["drawn"].mean() - 0.5) < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(optimizer="adamww"), "adamw"),
        (dict(optimizer=optax.adam(0.1)), "function of the learning rate"),
        (dict(optimizer=lambda rate: rate), "optax transformation"),
        (dict(weight_decay=0.1), "needs --optimizer=adamw"),
        (dict(lr_schedule="adaptive"), "--target_kl"),
        (dict(target_kl=0.1, num_minibatches=1), "no effect"),
        (dict(gamma="linear(0.9,2)"), "gamma"),
        (dict(entropy_coef="linear(1)"), r"linear\("),
        (dict(num_envs="linear(1,2)"), "num_envs"),
        (dict(learning_rate="linear(1e-3,0)", lr_schedule="cosine"), "leave out --lr_schedule"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(**ONE_EPOCH | flags)
