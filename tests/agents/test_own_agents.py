"""Agents that users write: the contract tests, and the messages for their mistakes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import EXAMPLES, TINY, probe, simulator

import jaxrl_e2e as rl

RND, TD3 = f"{EXAMPLES}/rnd.py:RND", f"{EXAMPLES}/td3.py:TD3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "flags"),
    [
        (RND, dict(env=probe("Drift"))),
        (TD3, {}),
        pytest.param(
            "sac",
            dict(env="Pendulum-v1", num_atoms=5, actor_period=2, network="residual", n_step=2),
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_examples_and_our_own_agents_keep_the_contract(agent, flags):
    passed = "\n".join(rl.check_agent(agent, **flags))
    assert "with several devices" in passed
    assert "resumes exactly" in passed
    assert "ONNX" in passed


@pytest.mark.slow
def test_an_agent_with_state_learns_the_same_from_a_pipelined_host_env_on_any_mesh():
    flags = dict(env_workers=0, policy_lag=1, optimizer="sgd", total_steps=96, **TINY)
    one, two = (rl.train(simulator("Walk"), RND, mesh=x, **flags) for x in ("1x1", "1x2"))
    assert np.nanmax(one.metrics["bonus"]) > 0
    np.testing.assert_allclose(one.metrics["novelty"], two.metrics["novelty"], rtol=1e-3)


class Centered(rl.PPO):
    def loss(self, model, params, batch):
        centered = batch._replace(advantage=batch.advantage - batch.advantage.mean())
        return super().loss(model, params, centered)


class LocalMean(rl.PPO):
    def prepare(self, model, params, trajectory, shard):
        centered = trajectory._replace(reward=trajectory.reward - trajectory.reward.mean())
        return super().prepare(model, params, centered, shard)


class Unmasked(rl.PPO):
    def act(self, model, params, inputs, noise):
        return super().act(model, params, inputs._replace(action_mask=None), noise)


class ExploresAtZero(rl.PQN):
    def act(self, model, params, inputs, noise):
        return super().act(model, params, inputs, (noise[0], ~noise[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (ExploresAtZero, "largest logit"),
        (Centered, "several slices"),
        (LocalMean, "several devices"),
        (Unmasked, "illegal action"),
    ],
)
def test_the_contract_finds_a_fault(agent, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.check_agent(agent)


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("act", lambda *_: (jnp.zeros(4, int), None, None), r"act must .* shape \(1, 4\)"),
        ("act", lambda *_: jnp.zeros((1, 4), int), r"\(actions, record, memory\)"),
        ("prepare", lambda *_: None, "prepare must return.*make_minibatches"),
        ("update_state", lambda *_: {"new": 1}, "update_state must return"),
        ("noise", lambda *_: jnp.zeros(3), r"noise must .*\(8, ...\)"),
        ("build_network", lambda *_: nn.Dense, "build_network must return an instance"),
        ("trainable", lambda *_: {"actr": True}, "Did you mean.*actor"),
        ("prepare", lambda *_: 1 / 0, r"in Mine.*ZeroDivisionError"),
    ],
)
def test_a_mistake_is_reported_with_its_method(method, body, message):
    agent = type("Mine", (rl.PPO,), {method: lambda self, *args: body(*args)})
    with pytest.raises(rl.UsageError, match=message):
        rl.train(probe("Drift"), agent, **TINY)


class Counting(nn.Module):
    """Its memory is a tree, with the steps since the episode began. That is also its value."""

    head: object

    def initial_memory(self, n):
        return {"steps": jnp.zeros(n, jnp.int32), "rest": (jnp.ones((n, 2, 2)),)}

    @nn.compact
    def __call__(self, inputs):
        def step(steps, first):
            return (jnp.where(first, 0, steps + 1),) * 2

        last, steps = jax.lax.scan(step, inputs.memory["steps"][0], inputs.first)
        logits = self.head.logits(self, inputs.observation, None)
        return rl.Prediction(logits, jnp.float32(steps), inputs.memory | {"steps": last[None]})


def test_a_memory_may_be_any_pytree():
    class Counter(rl.PPO):
        def build_network(self, architecture, head):
            return Counting(head)

        def loss(self, model, params, batch):
            error = model(params, batch.inputs).value - batch.inputs.observation[..., 0]
            return super().loss(model, params, batch)[0], {"error": jnp.abs(error)}

    run = rl.train(
        probe("Counter"), Counter, total_steps=96, preset="none", num_seeds=2, mesh="2x2", **TINY
    )
    assert run.metrics["error"].max() == 0
    policy, carry = run.policy(), None
    for _ in range(3):
        carry = policy.step([0.0, 4.0], carry)[1]
    assert policy.value([0.0, 4.0], carry) == 3
