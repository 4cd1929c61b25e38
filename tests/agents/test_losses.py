"""Each agent's loss, against values worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_e2e as rl
from jaxrl_e2e.agents import impala, ppo, sac
from jaxrl_e2e.core.types import Clock, Inputs, Prediction, Shard, Trajectory
from jaxrl_e2e.networks.heads import BoxHead, DiscreteHead

ENTROPY = 0.562335  # Of the probabilities 0.75 and 0.25.


class Given:
    """A model whose weights are its prediction."""

    head = DiscreteHead(rl.Discrete(2))

    def __call__(self, params, inputs):
        return params

    apply = __call__

    def scale_reward(self, reward):
        return reward


def test_ppo_loss_on_paper():
    prediction = Prediction(jnp.log(jnp.array([[0.75, 0.25]] * 3)), jnp.ones(3))
    action, advantage = jnp.array([0, 0, 1]), jnp.array([1.0, -1, -1])  # Ratios 1.5, 1.5 and 0.5.
    batch = ppo.Batch(None, action, jnp.log(jnp.full(3, 0.5)), advantage, jnp.full(3, 3.0), True)
    loss, diagnostics = rl.PPO(value_coef=0.5, entropy_coef=1.0).loss(Given(), prediction, batch)
    np.testing.assert_allclose(loss, np.array([-1.2, 1.5, 0.8]) + 1 - ENTROPY, rtol=1e-5)
    assert diagnostics["clip_fraction"].all()


def test_impala_loss_on_paper():
    """Two steps with ratios 1.5 and 0.5, so weights 1 and 0.5. The values are 1, 2 and 4.

    The weighted TD errors are 1 * (1 + 0.5 * 2 - 1) = 1 and 0.5 * (2 + 0.5 * 4 - 2) = 1. So the
    targets are 1 + 1 + 0.5 * 1 * 1 = 2.5 and 3, and the advantages 1 * (1 + 0.5 * 3 - 1) and 1.
    """
    half, agent = jnp.full((2, 1), 0.5), rl.IMPALA(value_coef=0.5, entropy_coef=1.0)
    logits, values = jnp.log(jnp.array([[[0.75, 0.25]]] * 3)), jnp.array([[1.0], [2], [4]])
    batch = impala.Batch(None, jnp.array([[0], [1]]), jnp.log(half), values[:2], half, half > 0)

    def loss(values):
        return agent.loss(Given(), Prediction(logits, values, None), batch)[0][:, 0]

    expected = -np.log([0.75, 0.25]) * [1.5, 1] + 0.25 * np.square([1.5, 1]) - ENTROPY
    np.testing.assert_allclose(loss(values), expected, rtol=1e-5)
    gradient = jax.grad(lambda values: loss(values).sum())(values)
    np.testing.assert_allclose(gradient[:, 0], [-0.75, -0.5, 0], atol=1e-6)  # None through targets.


def test_pqn_loss_on_paper():
    """Rewards 1 and 2, best values 1, 2 and 4, and gamma and lambda 0.5.

    The returns are 2 + 0.5 * 4 = 4, and before it 1 + 0.5 * (0.5 * 2 + 0.5 * 4) = 2.5.
    """
    agent = rl.PQN(gamma=0.5, q_lambda=0.5, num_epochs=1, num_minibatches=1)
    agent = agent.replace(has_memory=True)
    best, valid = jnp.array([[1.0], [2]]), jnp.ones((2, 1), bool)
    rollout = Trajectory(None, jnp.array([[0], [1]]), best, best, ~valid, valid, None)
    key = jax.random.key(0)
    shard = Shard(key[None], key, 0, 1, None, Clock.finished(), None)
    minibatches, _ = agent.prepare(
        Given(), Prediction(None, jnp.array([[4.0]]), None), rollout, shard
    )
    q = Prediction(jnp.array([[[0.5, 1.0]], [[2.0, 1.0]]]), None, None)
    loss, _ = agent.loss(Given(), q, minibatches.data)
    np.testing.assert_allclose(loss[:, 0], [0.5 * (0.5 - 2.5) ** 2, 0.5 * (1 - 4) ** 2])


class Twins:
    """A SAC model. Its Q is its critics' weights, plus any continuous action."""

    def __init__(self, head, target):
        self.head, self.target = head, target

    def apply(self, params, inputs, action=None, method=None):
        if method == "logits":
            return params["actor"][None, None]
        return params["critics"][:, None, None] + (0 if action is None else action)


def sac_loss(head, target, action, noise, discount=0.5, **params):
    """For a reward of 1 and a temperature of 2."""
    inputs, one = Inputs(None, None, None, None), jnp.ones((1, 1))
    batch = sac.Batch(
        inputs, jnp.array([[action]]), one, one * discount, inputs, jnp.array([[noise]]), one > 0
    )
    agent, model = rl.SAC(initial_temperature=2.0), Twins(head, jnp.array(target))
    params = {name: jnp.array(x) for name, x in params.items()} | {"log_temperature": 0.0}
    return jax.value_and_grad(lambda params: agent.loss(model, params, batch)[0].sum())(params)


@pytest.mark.parametrize("discount", [0.5, -0.5])
def test_discrete_sac_loss_on_paper(discount):
    """Where the move passes to the opponent, the opponent's entropy counts against the mover."""
    critics, targets = [[1.0, 4], [2, 0]], [[4.0, 8], [6, 4]]  # Their minima: (1, 0) and (4, 4).
    loss, gradient = sac_loss(
        Given.head, targets, 1, [[0.0]] * 2, discount, critics=critics, actor=np.log([0.75, 0.25])
    )
    errors = np.array([4, 0]) - (1 + discount * (4 + 2 * ENTROPY))
    value, excess = 0.75 + 2 * ENTROPY, ENTROPY - 0.5 * np.log(2)
    assert loss == pytest.approx(0.5 * (errors**2).sum() - value + np.log(2) * excess, rel=1e-5)
    # The actor's loss gives the critics no gradient, and nor does anything else the temperature.
    np.testing.assert_allclose(gradient["critics"], np.stack([[0, 0], errors], 1), atol=1e-5)
    assert gradient["log_temperature"] == pytest.approx(excess, rel=1e-5)


def test_continuous_sac_loss_on_paper():
    """A standard Gaussian, sampled at 0 now and at 1 in the following state."""
    head, critics = BoxHead(rl.Box(-1, 1, (1,))), [[1.0], [2.0]]
    loss, _ = sac_loss(
        head, [[4.0], [3.0]], [0.5], [[0.0], [1.0]], critics=critics, actor=[[0.0], [0.0]]
    )
    now = -0.5 * np.log(2 * np.pi)
    following = now - 0.5 - np.log(1 - np.tanh(1) ** 2)
    errors = np.array([1.5, 2.5]) - (1 + 0.5 * (3 + np.tanh(1) - 2 * following))
    expected = 0.5 * (errors**2).sum() - (1 - 2 * now) + np.log(2) * (1 - now)
    assert loss == pytest.approx(expected, rel=1e-5)
