"""A critic that sees more than the actor."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from support import TINY, probe
from test_agents import LEARNING, PLAIN

import jaxrl_e2e as rl

CUES = {"state": np.ones((2, 1)), "privileged_state": np.array([[0.0], [1.0]])}


class Joined(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.Dense(8)(jnp.concatenate(list(observation.values()), -1))


@pytest.mark.parametrize(
    ("agent", "flags"),
    [
        ("ppo", dict(network=Joined)),
        pytest.param("impala", dict(memory="gru", memory_size=4), marks=pytest.mark.slow),
        pytest.param("sac", {}, marks=pytest.mark.slow),
    ],
)
def test_the_actor_stays_at_chance_and_the_critic_knows_the_cue(agent, flags, capsys):
    run = rl.train(probe("Hidden"), agent, log_every="1M", **PLAIN, **LEARNING[agent], **flags)
    assert "privileged_state" in capsys.readouterr().out
    assert run.summary["members"][0]["episode_return"] == pytest.approx(1.5, abs=0.1)
    policy = run.policy()
    actions = policy.step(CUES)[0]
    assert actions[0] == actions[1] == policy.step({"state": [1.0]})[0]
    values = policy.value(CUES)  # With a chance p of guessing 0, they are p and 3 - p.
    assert values.sum() == pytest.approx(3, abs=0.15)
    assert -0.1 < values[0] < 1.1
    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    assert {x.name for x in session.get_inputs()} - {"memory"} == {"observation.state"}


def test_an_actor_that_is_shown_the_cue_uses_it():
    run = rl.train(probe("Hidden"), critic_obs="", log_every="1M", **PLAIN, **LEARNING["ppo"])
    assert run.policy().act(CUES).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(critic_obs="privileged"), "Did you mean.*privileged_state"),
        (dict(critic_obs="state,privileged_state"), "critic_obs"),
        (dict(shared_torso=True), "cannot share"),
        (dict(agent="pqn", critic_obs="privileged_state"), "--drop_obs"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(probe("Hidden"), **flags, **TINY)
