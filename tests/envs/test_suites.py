"""Every agent trains on an env of each suite, or refuses its actions."""

import numpy as np
import pytest
from support import TINY

import jaxrl_e2e as rl

CONTINUOUS = ["playground/CartpoleBalance", "brax/inverted_pendulum", "envpool/Hopper-v4"]
DISCRETE = [
    "gymnax/CartPole-v1",
    "jumanji/Snake-v1",
    "navix/Navix-Empty-5x5-v0",
    "craftax/Craftax-Classic-Symbolic-v1",
    "pgx/minatar-breakout",
    "pgx/tic_tac_toe",
    "jaxmarl/MPE_simple_spread_v3",
    "pettingzoo/simple_tag_v4",
    "pettingzoo/tictactoe_v3",
    "envpool/Pong-v5",
    "gymnasium/CartPole-v1",
]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "impala", "sac", "pqn", "dqn"])
@pytest.mark.parametrize("env", [*DISCRETE, *CONTINUOUS])
def test_it_trains_or_is_refused(env, agent):
    flags = TINY | dict(agent=agent, preset="none", total_steps=128, log_every=64)
    flags |= dict(mesh="1x1", env_workers=0)
    if agent in ("sac", "dqn"):
        flags |= dict(warmup_steps=32, replay_size=256, minibatch_size=8, gradient_steps=0.125)
    if env in CONTINUOUS and agent in ("pqn", "dqn"):
        with pytest.raises(rl.UsageError, match="action"):
            rl.train(env, **flags)
    else:
        run = rl.train(env, **flags)
        norms = [x[0, -1] for name, x in run.metrics.items() if name.endswith("grad_norm")]
        assert run.summary["members"][0]["status"] == "ok"
        assert norms
        assert np.all(np.array(norms) > 0)
