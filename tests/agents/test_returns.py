import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from jaxrl_e2e.agents.parts import returns

# Row 1 is truncated and row 4 terminated. Rows 2 and 5 hold their final observations.
VALUES = jnp.array([1.0, 2, 4, 3, 5, 9, 6, 8])
REWARD = jnp.array([1.0, 1, 77, 2, 3, 77, 1])
DISCOUNT = jnp.array([0.5, 0.5, 0.5, 0.5, 0, 0.5, 0.5])
VALID = jnp.array([True, True, False, True, True, False, True])


def test_gae_on_paper():
    # The errors are 1, 1, -, 1.5, -2, -, -1, and each passes a quarter back within its episode.
    advantage = returns.gae(VALUES, REWARD, DISCOUNT, VALID, 0.5)
    np.testing.assert_allclose(advantage, [1.25, 1, 0, 1, -2, 0, -1])


def test_vtrace_on_paper():
    ratio = jnp.array([0.5, 2, 9, 2, 0.5, 9, 1])
    target, advantage = returns.vtrace(VALUES, REWARD, DISCOUNT, VALID, ratio)
    np.testing.assert_allclose(target - VALUES[:-1], [0.75, 1, 0, 1, -1, 0, -1])
    np.testing.assert_allclose(advantage, [0.75, 1, 0, 1, -1, 0, -1])


@pytest.mark.parametrize("seed", range(3))
def test_each_episode_equals_rlax(seed):
    random, length = np.random.default_rng(seed), 5
    episodes = []
    for terminated in random.permutation([True, False, False, True]):
        values, reward = random.normal(size=(2, length + 1)).astype("f4")
        discount = np.full(length + 1, 0.9, "f4")
        discount[length - 1] *= not terminated
        ratio = np.exp(random.normal(size=length + 1)).astype("f4")
        episodes.append((values, reward, discount, np.arange(length + 1) < length, ratio))
    values, *rest, ratio = map(np.concatenate, zip(*episodes, strict=True))
    joined = jnp.append(values, 100.0), *rest
    gae = returns.gae(*joined, 0.8).reshape(4, -1)
    target, advantage = (x.reshape(4, -1) for x in returns.vtrace(*joined, ratio, 0.8, 1.5))

    for i, (v, r, d, _, rho) in enumerate(episodes):
        r, d, rho = r[:-1], d[:-1], rho[:-1]
        expected = rlax.truncated_generalized_advantage_estimation(r, d, 0.8, v)
        np.testing.assert_allclose(gae[i, :-1], expected, atol=1e-5)
        expected = rlax.q_lambda(v[:-1, None], np.zeros(length, int), r, d, v[1:, None], 0.8)
        np.testing.assert_allclose(gae[i, :-1], expected, atol=1e-5)
        expected = rlax.vtrace_td_error_and_advantage(v[:-1], v[1:], r, d, rho, 0.8, 1.5, 1.5)
        np.testing.assert_allclose(target[i, :-1] - v[:-1], expected.errors, atol=1e-5)
        np.testing.assert_allclose(advantage[i, :-1], expected.pg_advantage, atol=1e-5)
