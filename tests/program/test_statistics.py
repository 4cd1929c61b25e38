import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, Compiled, probe

from jaxrl_e2e.program.metrics import EpisodeStats, Outcomes, episode_metrics
from jaxrl_e2e.program.statistics.compensated import CompensatedSum
from jaxrl_e2e.program.statistics.moments import Moments
from jaxrl_e2e.storage import scores


@jax.jit
def merged(moments, batches, valid):
    return jax.lax.scan(lambda m, x: (m.merge(x, valid, lambda x: x), None), moments, batches)[0]


def test_totals_count_exactly_past_two_to_the_31():
    total = jax.lax.fori_loop(
        0, 300_000, lambda _, t: t.add(jnp.float32(8191)), CompensatedSum.zeros(())
    )
    assert int(total.high) + int(total.low) == 300_000 * 8191 > 2**31


@pytest.mark.parametrize("features", [3, 300])
def test_moments_far_from_zero_ignore_invalid_rows(features):
    random = np.random.default_rng(0)
    x = (1e5 + random.normal(size=(20, 8, 4, features))).astype("f4")
    valid = random.random((8, 4)) < 0.7
    moments = merged(Moments.near(x[0, 0, 0]), np.where(valid[..., None], x, np.nan), valid)
    kept = x[:, valid].reshape(-1, features).astype(float)
    np.testing.assert_allclose(
        np.float64(moments.mean.high) + moments.mean.low, kept.mean(0), atol=0.01
    )
    np.testing.assert_allclose(moments.variance.high, kept.var(0), rtol=1e-4)


def test_moments_still_move_after_billions_of_samples():
    """Each batch moves the mean by far less than float32's spacing at 1000."""
    before, added = 4e9, 20_000 * 512
    start = Moments(*(CompensatedSum(jnp.float32(x), jnp.float32(0)) for x in (before, 1000, 1)))
    moments = merged(start, jnp.full((20_000, 512, 1), 1010.0), jnp.ones((512, 1), bool))
    share = added / (before + added)
    assert float(moments.samples.high) + float(moments.samples.low) == before + added
    assert float(moments.mean.high) == pytest.approx(1000 + 10 * share, abs=1e-4)
    assert float(moments.variance.high) == pytest.approx((1 - share) * (1 + 100 * share), rel=1e-4)


def test_the_programs_moments_are_those_of_its_rollouts():
    run = Compiled(env=probe("Drift"), policy_lag=1, mesh="1x2", gamma=0.9, **TINY)
    seen = run.rollouts(3)
    moments = jax.device_get(run.advance(1).team.learner.moments)
    observations, running, sums = seen.inputs.observation[seen.valid], 0, []
    for reward, valid in zip(seen.reward, seen.valid, strict=True):
        running = (0.9 * running + reward) * valid
        sums += running[valid].tolist()
    np.testing.assert_allclose(moments["observation"].mean.high[0], observations.mean(0), atol=1e-5)
    np.testing.assert_allclose(
        moments["observation"].variance.high[0], observations.var(0), rtol=1e-4
    )
    np.testing.assert_allclose(moments["reward"].variance.high[0], np.var(sums), rtol=1e-4)


def play(score, over, length):
    """Tally [steps, slots] in rollouts of this length."""
    playing = ~np.concatenate([np.zeros_like(over[:1]), over[:-1]])
    outcomes = Outcomes(score, playing, playing, over, {}, {})
    rollouts = jax.tree.map(lambda x: x.reshape(-1, length, x.shape[1]), outcomes)
    _, metrics = jax.lax.scan(episode_metrics, EpisodeStats.zeros(score.shape[1:]), rollouts)
    return {name: np.asarray(pair, float).sum(1) for name, pair in metrics.items()}


def test_episodes_across_and_within_rollouts():
    score = np.array([1, 2, 99, 3, 99, 4, 5, 6, 99, 7, 8, 9], "f4")[:, None]
    metrics = play(score, np.isin(score, [2, 3, 6]), 4)
    assert metrics["episode_return"].tolist() == [3 + 3 + 15, 3]
    assert metrics["episode_length"].tolist() == [2 + 1 + 3, 3]
    assert metrics["reward_per_step"].tolist() == [45, 9]


def test_a_very_long_episode_keeps_an_accurate_return():
    steps = 10 * 86_400
    metrics = play(np.full((steps, 1), 0.1, "f4"), np.arange(steps)[:, None] == steps - 1, 4)
    assert metrics["episode_return"][0] == pytest.approx(steps * 0.1, rel=2e-7)
    assert metrics["episode_length"].tolist() == [steps, 1]


def test_summary_pools_the_last_tenth():
    rows = [(900, 5, 1.0), (930, 1, 10.0), (960, 0, None), (1000, 3, 20.0)]
    rows = [
        dict(member=0, step=s, episodes=n, episode_return=r, reward_per_step=1) for s, n, r in rows
    ]
    assert scores.of_members(rows, 1, 1000) == [
        dict(episodes=9, episode_return=17.5, reward_per_step=1)
    ]
    assert scores.iqm([100, 1, 2, 3, 4, 5, 6, -100]) == 3.5
