"""Multi-discrete actions for the agents that learn action values."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import config_of, probe

import jaxrl_e2e as rl
from jaxrl_e2e.networks.heads import head_for


def test_terms_on_paper():
    head = head_for(rl.Discrete([2, 3]))
    terms = head.as_terms(jnp.array([1.0, 3.0, 0.0, 6.0, 6.0]))  # The means are 2 and 4.
    np.testing.assert_allclose(terms, [1, 2, -0.5, 2.5, 2.5])
    assert head.one_hot(jnp.array([1, 2])).tolist() == [0, 1, 0, 0, 1]
    mask = jnp.array([1, 1, 1, 0, 0], bool)
    assert head.best_value(head.arrange(terms, mask)) == 1.5


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["sac", "dqn", "pqn"])
def test_it_learns_the_best_legal_action_and_its_value(agent):
    flags = dict(gamma=0.5, total_steps=60_000 if agent == "pqn" else 20_000, hidden_sizes="32,32")
    flags |= dict(entropy_fraction=0.05) if agent == "sac" else {}
    policy = rl.train(probe("Switches"), agent, quiet=True, mesh="1x1", **flags).policy()
    seen, mask = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]), np.tile(np.arange(6) < 5, (4, 1))
    assert policy.act(seen, action_mask=mask).tolist() == [[5, 2], [6, 2]] * 2
    values = policy.value(seen, action_mask=mask)
    np.testing.assert_allclose(values, [1.8, 1.8, 1.2, 1.2], atol=0.1)
    assert policy.export("policy.onnx").exists()  # It is kept only if it acts alike.


def test_atoms_yield_unless_they_are_asked_for():
    assert config_of(dict(env=probe("Switches"), preset="sac_modern")).agent.num_atoms == 1
    with pytest.raises(rl.UsageError, match="sum over its choices"):
        config_of(dict(env=probe("Switches"), agent="dqn", num_atoms=51))
