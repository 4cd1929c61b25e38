"""Attention, and stacked layers of memory."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from support import TINY, make_env

import jaxrl_e2e as rl

STEPS, SLOTS = 12, 3


class Cue(rl.DeviceEnv):
    """The first step shows a cue. Naming it 20 steps later pays 1."""

    observation_space, action_space, time_limit = rl.Box(-1, 1, (2,)), rl.Discrete(2), 21

    def reset_one(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), rl.TimeStep(jnp.array([2.0 * cue - 1, 0]))

    def step_one(self, state, action, key):
        cue, time = state
        seen, is_asked = jnp.array([0.0, time == 19]), time == 20
        return (cue, time + 1), rl.TimeStep(seen, is_asked & (action == cue), is_asked)


def network(**settings):
    """A model, weights that are all far from zero, and inputs in which episodes start."""
    env = make_env("CartPole-v1")
    agent = rl.PPO(memory_size=6, hidden_sizes=(5,), **settings).resolve(env)
    model, random = (
        agent.model(env.observation_space, env.action_space, "cpu"),
        np.random.default_rng(0),
    )
    first = np.zeros((STEPS, SLOTS), bool)
    first[0], first[5, 1], first[[7, 8], 2] = True, True, True
    seen = random.normal(size=(STEPS, SLOTS, 4)).astype(np.float32)
    inputs = rl.Inputs(seen, None, first, model.initial_memory((1, SLOTS)))
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    params = jax.tree.map(lambda x: np.float32(0.5 * random.normal(size=x.shape)), shapes)
    return jax.jit(lambda inputs: model(params, inputs)), inputs


@pytest.mark.parametrize(
    "settings",
    [
        dict(memory="transformer", memory_length=3),
        dict(memory="transformer", memory_length=20, memory_layers=2),
        dict(memory="mingru", memory_layers=3),
        dict(memory="lstm", memory_layers=2),
    ],
    ids=str,
)
def test_outputs_while_acting_equal_those_in_a_loss(settings):
    predict, inputs = network(**settings)
    whole = predict(inputs)
    for length in (1, 4):
        memory, values = inputs.memory, []
        for start in range(0, STEPS, length):
            rows = slice(start, start + length)
            step = predict(rl.Inputs(inputs.observation[rows], None, inputs.first[rows], memory))
            memory, values = step.memory, [*values, *step.value]
        np.testing.assert_allclose(values, whole.value, atol=1e-5)
        np.testing.assert_allclose(memory, whole.memory, atol=1e-5)


def test_attention_reaches_back_its_length_within_the_episode():
    predict, inputs = network(memory="transformer", memory_length=3)
    changed = inputs.observation.copy()
    changed[3] += 1
    differs = predict(inputs._replace(observation=changed)).value != predict(inputs).value
    assert [np.flatnonzero(x).tolist() for x in differs.T] == [[3, 4, 5, 6], [3, 4], [3, 4, 5, 6]]


@pytest.mark.slow
def test_it_recalls_a_cue_from_before_the_rollout_also_in_onnx():
    flags = dict(memory="transformer", memory_size=16, hidden_sizes="16", rollout_length=16)
    run = rl.train(Cue(), total_steps=60_000, quiet=True, **flags)
    assert run.config["memory_length"] == 21
    session = onnxruntime.InferenceSession(run.policy().export("policy.onnx"))
    memory = np.zeros((2, session.get_inputs()[1].shape[1]), np.float32)
    for seen in [[[-1, 0], [1, 0]], *[[[0, 0]] * 2] * 19, [[0, 1]] * 2]:
        action, memory = session.run(None, {"observation": np.float32(seen), "memory": memory})
    assert action.tolist() == [0, 1]


@pytest.mark.parametrize("flags", [dict(memory_length=4, memory="gru"), dict(memory_layers=2)])
def test_a_setting_without_effect_is_refused(flags):
    with pytest.raises(rl.UsageError, match="needs .*--memory"):
        rl.train("CartPole-v1", **TINY, **flags)
