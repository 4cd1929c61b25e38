"""The contract of every agent, and what is particular to some."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from support import EXAMPLES, TINY, Compiled, probe

import jaxrl_e2e as rl

PLAIN = dict(preset="none", gamma=0.75, hidden_sizes="16", num_envs=16, rollout_length=8)
LEARNING = {
    "ppo": dict(learning_rate=0.01, entropy_coef=0, total_steps=20_000, num_minibatches=2),
    "impala": dict(learning_rate=0.02, entropy_coef=0, total_steps=40_000, num_minibatches=2),
    "pqn": dict(learning_rate=0.01, total_steps=20_000),
    "dqn": dict(
        learning_rate=0.01,
        gradient_steps=0.0625,
        target_period=10,
        n_step=2,
        epsilon_end=0.01,
        replay_size=2000,
        total_steps=20_000,
    ),
    "sac": dict(
        learning_rate=0.01,
        critic_learning_rate=0.01,
        lr_schedule="linear",
        initial_temperature=0.003,
        temperature_learning_rate=0,
        tau=0.1,
        gradient_steps=0.125,
        minibatch_size=64,
        replay_size=4000,
        total_steps=12_000,
    ),
}
EAGER = {"sac": dict(warmup_steps=0, minibatch_size=16, gradient_steps=0.125, replay_size=64)}
EAGER["dqn"] = EAGER["sac"]
CASES = [(agent, False, {}) for agent in LEARNING]
CASES += [(agent, True, {}) for agent in ("ppo", "impala", "sac")]
MODERN = dict(num_atoms=51, network="residual", project_weights=True, actor_period=2, n_step=2)
CASES += [
    pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.long])
    for case in [
        ("dqn", False, dict(num_atoms=21, value_min=0, value_max=5)),
        ("sac", True, MODERN),
    ]
]


@pytest.mark.parametrize(("agent", "continuous", "flags"), CASES)
def test_finds_the_known_values_and_policy(agent, continuous, flags):
    flags = PLAIN | LEARNING[agent] | flags | dict(env_kwargs={"continuous": continuous})
    run = rl.train(probe("Scenes"), agent, log_every="1M", **flags)
    policy, scenes = run.policy(), np.arange(5)
    values = [1, 1, 0.75, 1, 4]
    if "critics" in policy.params and "num_atoms" in flags:  # Its last atom is below 4.
        values[4] = 5 / policy._acting.model.reward_scaler.scale
    np.testing.assert_allclose(policy.value(scenes), values, atol=0.15)
    np.testing.assert_allclose(
        policy.act(scenes[:2]).ravel(), [1, 3] if continuous else [5, 6], atol=0.2
    )


@pytest.mark.slow
def test_values_are_in_the_envs_units_under_reward_normalisation():
    flags = (
        PLAIN | LEARNING["ppo"] | dict(normalize_reward=True, precision="bfloat16", log_every="1M")
    )
    values = rl.train(probe("Scenes"), **flags).policy().value(np.arange(5))
    np.testing.assert_allclose(values, [1, 1, 0.75, 1, 4], atol=0.15)


@pytest.mark.parametrize(
    ("agent", "memory", "several"),
    [
        ("ppo", "lstm", True),
        ("impala", "gru", True),
        ("pqn", "gru", False),
        ("sac", "none", False),
        ("dqn", "none", False),
    ],
)
@pytest.mark.slow
def test_masks_memory_dicts_and_leaving_agents_on_a_mesh(agent, memory, several):
    flags = dict(env_kwargs={"several": several}, agent_index=True, memory=memory, memory_size=4)
    flags |= dict(num_seeds=2, mesh="2x2", **TINY, **EAGER.get(agent, {}))
    run = Compiled(env=probe("Kitchen"), agent=agent, **flags)
    before, metrics = run.weights(), run.advance(3).metrics()
    assert not np.asarray(run.state.members.cause).any()  # An illegal action would pay NaN.
    assert np.abs(run.weights() - before).max() > 0
    assert metrics["episode_return"] == pytest.approx((2 + 3 + 5) / 3)
    assert (metrics["episodes"], metrics["episode_length"]) == (4 * 24 // 6, 5)


@dataclasses.dataclass(frozen=True)
class Ratios(rl.PPO):
    def loss(self, model, params, batch):
        policy, _ = model.policy_and_value(params, batch.inputs)
        gap = jnp.abs(policy.log_prob(batch.action) - batch.log_prob)
        return super().loss(model, params, batch)[0], {"ratio_is_off": gap > 1e-5}


@pytest.mark.parametrize("memory", ["gru", "lstm", "mingru"])
@pytest.mark.slow
def test_at_lag_zero_every_ratio_starts_at_one(memory):
    flags = dict(num_epochs=1, num_minibatches=1, learning_rate=0.1, memory=memory, memory_size=4)
    run = Compiled(env=probe("Kitchen"), agent=Ratios, network="mlp", **flags, **TINY)
    assert run.advance(5).metrics()["ratio_is_off"] == 0


@pytest.mark.slow
def test_impala_really_lags_and_learns_from_every_step():
    class Counting(rl.IMPALA):
        def loss(self, model, params, batch):
            assert batch.valid.shape[0] == TINY["rollout_length"]
            return super().loss(model, params, batch)

    flags = dict(env=probe("Drift"), agent=Counting, num_minibatches=1, learning_rate=0.05, **TINY)
    assert Compiled(**flags, policy_lag=0).advance(4).metrics()["approx_kl"] < 1e-6
    lagging = Compiled(**flags)
    np.testing.assert_array_equal(lagging.weights(), lagging.advance(1).weights())  # No data yet.
    assert lagging.advance(3).metrics()["approx_kl"] > 1e-3


@pytest.mark.parametrize(
    ("memory", "low", "high"), [("gru", 0.95, 1), ("mingru", 0.95, 1), ("none", 0.4, 0.6)]
)
@pytest.mark.slow
def test_only_memory_recalls_a_cue(memory, low, high):
    flags = dict(
        num_envs=16, rollout_length=20, hidden_sizes="16", memory_size=16, learning_rate=0.01
    )
    run = rl.train(f"{EXAMPLES}/native_env.py:Recall", memory=memory, total_steps=40_000, **flags)
    assert low <= run.summary["members"][0]["episode_return"] <= high
    if memory != "none":
        policy, carry = run.policy(), None
        with pytest.raises(rl.UsageError, match="policy.step"):
            policy.act(np.zeros(2))
        for observation in [[[-1, 0], [1, 0]], *[np.zeros((2, 2))] * 7, [[0, 1], [0, 1]]]:
            action, carry = policy.step(observation, carry)
        assert action.tolist() == [0, 1]


def test_gradient_clipping_bounds_the_step():
    flags = dict(
        optimizer="sgd", learning_rate=1.0, max_grad_norm=0.01, num_epochs=1, num_minibatches=1
    )
    run = Compiled(env=probe("Drift"), **flags, **TINY)
    assert np.linalg.norm(run.weights() - run.advance(1).weights()) == pytest.approx(0.01, rel=1e-3)
    assert run.metrics()["grad_norm"] > 0.1


def test_sac_waits_for_its_warm_up_and_then_tunes_its_temperature():
    flags = EAGER["sac"] | dict(warmup_steps=64, temperature_learning_rate=0.05, **TINY)
    run = Compiled(env=probe("Drift"), agent="sac", entropy_fraction="0.0,1.0", **flags)
    np.testing.assert_array_equal(run.weights(), run.advance(2).weights())
    falling, rising = np.asarray(run.advance(10).team.learner.params["log_temperature"])
    assert falling < 0 < rising


@pytest.mark.slow
def test_a_delayed_actor_waits_and_projected_weights_have_unit_length():
    flags = EAGER["sac"] | MODERN | TINY | dict(gradient_steps=1 / 32, actor_period=3, num_atoms=5)
    run = Compiled(env=probe("Drift"), agent="sac", **flags)
    each = [jax.tree.map(np.array, run.advance(1).team.learner.params) for _ in range(4)]
    for group, moves in {"actor": [False, False, True], "critics": [True] * 3}.items():
        weights = np.stack([ravel_pytree(params[group])[0] for params in each])
        assert (np.abs(np.diff(weights, axis=0)).max(1) > 1e-5).tolist() == moves
    kernel = each[-1]["critics"]["torso_0"]["Dense_1"]["kernel"][0]
    np.testing.assert_allclose(np.linalg.norm(kernel, axis=0), 1, rtol=1e-5)
