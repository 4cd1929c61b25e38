"""Prioritised replay: what is drawn, with what weight, and what the errors change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Compiled, config_of, override_perf, probe, trace_chunk

import jaxrl_e2e as rl
from jaxrl_e2e.agents.parts import priorities

SMALL = dict(num_envs=4, rollout_length=4, replay_size=64, warmup_steps=0, hidden_sizes="4")
SMALL |= dict(preset="none", priority_exponent=0.5, minibatch_size=16)


def shard_of(slots):
    keys = jax.random.split(jax.random.key(0), slots)
    return rl.Shard(**dict.fromkeys(rl.Shard._fields) | dict(keys=keys, psum=lambda x: x))


def test_frequencies_match_the_priorities_and_the_weights_undo_them():
    random, rows, draws = np.random.default_rng(0), 304, 200_000  # Three levels, all padded.
    priority = np.float32(random.uniform(0.1, 3, (rows, 2)) ** 2 * (random.random((rows, 2)) < 0.7))
    row, chance = jax.jit(lambda x: priorities.draw(x, shard_of(2), draws))(priority)
    weight = priorities.importance(chance, 1.0, shard_of(2))
    for slot in range(2):
        expected = draws * priority[:, slot] / priority[:, slot].sum()
        counts = np.bincount(row[:, slot], minlength=rows)
        assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()
        weighted_mean = np.average(row[:, slot], weights=weight[:, slot])
        assert weighted_mean == pytest.approx(np.flatnonzero(expected).mean(), rel=0.03)


def test_revising_on_paper():
    before = jnp.array([[1.0], [1.0], [0.0], [7.0], [1.0]])
    rows = jnp.array([[0], [1], [1], [2], [3]]), jnp.zeros(1, int)
    error = jnp.array([[-4.0, 9.0, 16.0, 5.0, np.nan]])[..., None]
    after = priorities.revised(before, rows, error, 0.5)
    np.testing.assert_allclose(after[:, 0], [2, 4, 0, 7, 1], rtol=1e-4)
    of_sequence = jnp.array([np.nan, 10.0, 0.0])[:, None, None]  # 0.9 * 10 + 0.1 * 5
    after = priorities.revised(before, (rows[0][:1], rows[1]), of_sequence, 1.0)
    assert after[0, 0] == pytest.approx(9.5, rel=1e-4)


class Scripted(rl.DQN):
    """Its error is the square of the reward, which `Counter` makes the time."""

    def loss(self, model, params, batch):
        loss, _ = super().loss(model, params, batch)
        return loss, {"td_error": batch.reward**2, "time": batch.reward}


@pytest.mark.parametrize(("lag", "sliced"), [(0, 512), (1, 3)])
def test_each_error_reaches_its_own_step_of_a_ring_that_wraps(lag, sliced, monkeypatch):
    override_perf(monkeypatch, slice_samples=sliced)
    flags = SMALL | dict(n_step=1, gradient_steps=4, policy_lag=lag, mesh="1x2", num_seeds=2)
    replay = Compiled(env=probe("Counter"), agent=Scripted, **flags).advance(9).team.replay
    priority = np.array(replay.priority[:, : replay.reward.shape[1]])
    assert (priority > 0).sum() > 90
    np.testing.assert_allclose(priority[priority > 0], replay.reward[priority > 0], rtol=1e-4)


class MeanReward(rl.DQN):
    """One weight, pulled toward each reward, while large rewards are drawn far more often."""

    def init_params(self, model, inputs):
        return super().init_params(model, inputs) | {"mean": 0.0}

    def loss(self, model, params, batch):
        return (params["mean"] - batch.reward) ** 2, {"td_error": batch.reward**4}


def test_importance_weights_remove_the_bias():
    flags = SMALL | dict(n_step=1, replay_size=1024, gradient_steps=1, minibatch_size=64)
    flags |= dict(optimizer="sgd", learning_rate=0.01, lr_schedule="constant", mesh="1x1")
    run = Compiled(env=probe("Counter"), agent=MeanReward, importance_exponent="0.0,1.0", **flags)
    biased, corrected = run.advance(60).team.learner.params["mean"]
    assert corrected == pytest.approx(25 / 9, abs=0.2)  # Episodes pay 1 to 4, or 1 to 5.
    assert biased == pytest.approx(325 / 85, abs=0.2)  # Each in proportion to its square.


@pytest.mark.slow
@pytest.mark.parametrize("flags", [dict(agent="dqn", memory="gru", burn_in=2), dict(agent="sac")])
def test_the_mesh_does_not_matter(flags):
    flags = SMALL | flags | dict(env=probe("Drift"), replay_size=128, optimizer="sgd")
    one, two = (Compiled(mesh=mesh, **flags).advance(10) for mesh in ("1x1", "1x2"))
    np.testing.assert_allclose(one.team.replay.priority, two.team.replay.priority, atol=1e-3)
    np.testing.assert_allclose(one.weights(), two.weights(), atol=1e-5)


def test_an_update_makes_no_copy_of_the_replay():
    flags = dict(env=probe("Drift"), agent="dqn", hidden_sizes="4", priority_exponent=0.6)
    compiled = trace_chunk(config_of(flags | dict(replay_size="4M", mesh="1x1"))).lower().compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 0.05 * memory.argument_size_in_bytes


def test_a_loss_without_errors_is_refused():
    class Silent(rl.DQN):
        def loss(self, model, params, batch):
            return super().loss(model, params, batch)[0], {}

    with pytest.raises(rl.UsageError, match="must return the diagnostic 'td_error'"):
        rl.Program(probe("Drift"), Silent, **SMALL)
