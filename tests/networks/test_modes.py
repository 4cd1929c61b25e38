"""Dropout and batch norm in a user's torso."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from combined import Regularized
from support import TINY, Compiled, make_env

import jaxrl_e2e as rl


class Dropped(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.Dropout(0.25)(jnp.ones((len(observation), 400)), deterministic=False)


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, observation, training=False):
        return nn.BatchNorm(use_running_average=not training, momentum=0.5)(observation)


class Features(nn.Module):
    architecture: object

    @nn.compact
    def __call__(self, inputs):
        return rl.Torso(self.architecture, name="torso")(inputs)[0]


def torso(network, observation):
    env = make_env("CartPole-v1")
    model = (
        rl.PPO(network=network).resolve(env).model(env.observation_space, env.action_space, "cpu")
    )
    model = dataclasses.replace(model, network=Features(model.architecture))
    return model, rl.Inputs(observation, None, None, None)


def test_dropout_acts_only_in_a_loss_with_a_mask_for_each_sample():
    model, inputs = torso(Dropped, jnp.zeros((2, 3, 4)))
    assert (model({}, inputs) == 1).all()

    def in_loss(ids, key=0):
        bound = dataclasses.replace(model, key=jax.random.key(key), sample_ids=jnp.array(ids))
        return bound({}, inputs._replace(observation=inputs.observation[:, : len(ids)]))

    features = in_loss([5, 6, 7])
    assert np.unique(features) == pytest.approx([0, 4 / 3])
    assert np.mean(features == 0) == pytest.approx(0.25, abs=0.03)
    assert len(np.unique(features.reshape(6, -1), axis=0)) == 6
    np.testing.assert_array_equal(in_loss([7, 5]), features[:, [2, 0]])
    assert (in_loss([5, 6, 7], key=1) != features).any()


def test_batch_norm_keeps_the_moments_of_valid_rows_and_acts_as_flax_does_with_them():
    x = np.random.default_rng(0).normal(3, 2, (2, 6, 5, 4)).astype(np.float32)
    model, inputs = torso(Normalized, x[0])
    params, valid = model.init(jax.random.key(0), inputs), np.arange(30).reshape(6, 5) % 3 > 0
    for part in x:
        seen = inputs._replace(observation=np.where(valid[..., None], part, np.nan))
        params = model.with_batch_statistics(params, seen, valid, lambda x: x)
    rows, weights = x[:, valid].reshape(-1, 4), np.repeat([1, 2], valid.sum())  # By the momentum.
    mean = np.average(rows, 0, weights)
    statistics = dict(mean=mean, var=np.average((rows - mean) ** 2, 0, weights))
    variables = dict(params=dict(scale=np.ones(4), bias=np.zeros(4)), batch_stats=statistics)
    expected = nn.BatchNorm(use_running_average=True).apply(variables, x[0])
    np.testing.assert_allclose(model(params, inputs), expected, atol=1e-5)


def test_batch_norm_leaves_out_what_is_masked():
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm()(x[..., None], mask=x[..., None] > 0)[..., 0]

    model, inputs = torso(Masked, jnp.array([[[10.0, 0, 0, 0], [0, 12, 0, 0]]]))
    params, valid = model.init(jax.random.key(0), inputs), np.ones((1, 2), bool)
    params = model.with_batch_statistics(params, inputs, valid, lambda x: x)
    (statistics,) = (x for x in jax.tree.leaves(params) if x.shape == (3, 1))
    assert statistics[:2, 0].tolist() == pytest.approx([11, 1])


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_the_mesh_changes_nothing(agent):
    flags = dict(env="CartPole-v1", agent=agent, network=Regularized, **TINY)
    flags |= dict(warmup_steps=0, replay_size=256, minibatch_size=8) if agent == "dqn" else {}
    one, two = (Compiled(**flags, mesh=mesh).advance(3).weights() for mesh in ("1x1", "1x2"))
    np.testing.assert_allclose(one, two, atol=1e-4)


def test_acting_and_onnx_use_the_running_statistics_which_no_weight_decay_shrinks():
    flags = dict(network=Normalized, normalize_obs=False, optimizer="adamw", weight_decay=100.0)
    policy = rl.train("CartPole-v1", total_steps=640, quiet=True, **TINY, **flags).policy()
    _, variance, weight = policy.params["actor"]["custom"]["BatchNorm_0"]["running_statistics"]
    assert weight == pytest.approx([1 - 0.5**20] * 4)
    assert 1e-4 < variance[2] < 0.05  # The pole falls at an angle of 0.21.
    seen = np.random.default_rng(0).normal(size=(8, 4))
    np.testing.assert_allclose(policy.value(seen)[0], policy.value(seen[0]), rtol=1e-5)
    assert policy.export("policy.onnx").exists()  # It is kept only if it acts as the policy does.


@pytest.mark.slow
def test_a_policy_with_batch_norm_learns():
    class Torso(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.relu(nn.BatchNorm()(nn.Dense(64)(x)))

    run = rl.train("CartPole-v1", network=Torso, num_seeds=2, total_steps="200k", quiet=True)
    assert min(member["episode_return"] for member in run.summary["members"]) > 300


def test_noise_while_acting_is_refused_in_words():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + jax.random.normal(self.make_rng("dropout"), x.shape)

    with pytest.raises(rl.UsageError, match="an argument `train`"):
        rl.train("CartPole-v1", network=Noisy, **TINY)
