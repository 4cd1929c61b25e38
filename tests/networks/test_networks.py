import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import make_env

import jaxrl_e2e as rl
from jaxrl_e2e.agents import sac
from jaxrl_e2e.core import conversion, spaces
from jaxrl_e2e.core.types import Inputs
from jaxrl_e2e.networks import heads, torsos


def model_of(space, **settings):
    env = make_env("CartPole-v1")
    env.observation_space = space
    model = rl.PPO(**settings).resolve(env).model(space, rl.Discrete(6), "cpu")
    inputs = Inputs(jnp.ones((1, 2, *space.shape), space.stored_dtype), None, None, None)
    return model, inputs, jax.eval_shape(model.init, jax.random.key(0), inputs)


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
@pytest.mark.parametrize(("network", "torso"), [("auto", 1_684_128), ("resnet", 1_089_232)])
def test_atari_networks_have_the_published_sizes(network, torso, shape):
    _, _, params = model_of(rl.Box(0, 255, shape, "uint8"), network=network)
    assert sum(x.size for x in jax.tree.leaves(params["torso"])) == torso


def test_the_resnet_starts_with_features_of_order_one():
    model, inputs, _ = model_of(rl.Box(0, 255, (4, 24, 24), "uint8"), network="resnet")
    pixels = jax.random.uniform(jax.random.key(0), inputs.observation.shape)
    torso, inputs = torsos.Torso(model.network.architecture), inputs._replace(observation=pixels)
    (features, _), _ = jax.jit(torso.init_with_output)(jax.random.key(0), inputs)
    assert 0.2 < np.sqrt(np.mean(features**2)) < 3


def test_bfloat16_is_for_the_torso_alone():
    model, inputs, params = model_of(rl.Box(0, 1, (10, 10, 4)), precision="bfloat16")
    assert {x.dtype.name for x in jax.tree.leaves(params)} == {"float32"}
    traced = jax.jit(model.__call__).trace(params, inputs)
    assert {x.dtype.name for x in jax.tree.leaves(traced.out_info)} == {"float32"}
    products = [e for e in traced.jaxpr.eqns if e.primitive.name == "dot_general"]
    assert [e.outvars[0].aval.dtype.name for e in products] == ["bfloat16", "float32", "float32"]


@pytest.mark.parametrize(("shape", "rows"), [((10, 10, 1), 64), ((1,), 30_000)])
def test_a_bias_gradient_counts_every_pixel_and_row_in_bfloat16(shape, rows):
    model, inputs, _ = model_of(rl.Box(0, 1, shape), precision="bfloat16", activation="tanh")
    torso = torsos.Torso(dataclasses.replace(model.network.architecture, hidden_sizes=(2,)))
    inputs = inputs._replace(observation=jnp.zeros((1, rows, *shape)))  # Where tanh' is one.
    params = jax.tree.map(
        lambda x: jnp.full_like(x, x.ndim > 1), torso.init(jax.random.key(0), inputs)
    )
    gradient = jax.jit(jax.grad(lambda p: torso.apply(p, inputs)[0].sum()))(params)["params"]
    # In bfloat16, 256 + 1 is 256.
    assert set(gradient["Dense_0"]["bias"].tolist()) == {rows}
    if len(shape) == 3:
        assert set(gradient["Conv_0"]["bias"].tolist()) == {rows * 8 * 8 * 2}


def test_several_masked_choices_sample_as_their_probabilities_say():
    head = heads.DiscreteHead(rl.Discrete([2, 3], start=[10, -1]))
    logits = head.arrange(jnp.log(jnp.array([1.0, 3, 1, 50, 4])), np.array([1, 1, 1, 0, 1], bool))
    actions = head.to_env(head.sample(logits, head.noise(jax.random.key(0), 20_000)))
    assert np.mean(actions[:, 0] == 11) == pytest.approx(0.75, abs=0.015)
    assert [np.mean(actions[:, 1] == a) for a in (-1, 0, 1)] == pytest.approx(
        [0.2, 0, 0.8], abs=0.015
    )
    policy = head.distribution(logits)
    assert policy.log_prob(jnp.array([1, 2])) == pytest.approx(np.log(0.75 * 0.8), rel=1e-5)
    assert policy.entropy() == pytest.approx(
        scipy.stats.entropy([1, 3]) + scipy.stats.entropy([1, 4])
    )


@pytest.mark.parametrize(
    "space",
    [
        rl.Discrete(3),
        rl.Discrete([2, 3]),
        rl.Box(-1, 1, (2,)),
        conversion.convert_action({"gear": rl.Discrete(3), "pedal": rl.Box(0, 1, (2,))}),
    ],
    ids=str,
)
def test_log_probabilities_and_entropies_are_those_of_distrax(space):
    head, features = heads.head_for(space), jax.random.normal(jax.random.key(0), (5, 4))
    mask = None if isinstance(space, rl.Box) else np.arange(spaces.choices_of(space).size) != 1

    class Output(nn.Module):
        @nn.compact
        def __call__(self):
            return head.logits(self, 100 * features, mask)

    logits = Output().apply(jax.tree.map(lambda x: x + 1e-3, Output().init(jax.random.key(1))))
    logits = jnp.where(logits > heads.ILLEGAL, logits + 0.3, logits)  # So no deviation is 1.
    action, policy = (
        head.sample(logits, head.noise(jax.random.key(2), 5)),
        head.distribution(logits),
    )
    np.testing.assert_allclose(head.log_prob(logits, action), policy.log_prob(action), 1e-5, 1e-6)
    np.testing.assert_allclose(head.entropy(logits), policy.entropy(), 1e-5)


def test_squashed_log_probability_is_right_and_finite_at_the_bounds():
    head, mean = heads.BoxHead(rl.Box(-1, 1, (1,))), np.array([0.3, 9.0, -40.0])
    logits = jnp.stack([mean, np.full(3, np.log(0.5))], 1)[..., None]
    action, _, log_prob = sac.expectation_terms(head, logits, jnp.ones((3, 1)))
    expected = scipy.stats.norm(mean, 0.5).logpdf(mean + 0.5) + 2 * np.log(np.cosh(mean + 0.5))
    np.testing.assert_allclose(log_prob[:, 0], expected, rtol=1e-5)
    assert action[2, 0] == -1
