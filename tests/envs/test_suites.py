"""The manual's table of suites by agents: every cell trains, or is refused."""

import re

import numpy as np
import pytest
from support import TESTS, TINY

import jaxrl_e2e as rl

PAGE = (TESTS.parent / "docs/envs.md").read_text("utf-8")
TABLE = PAGE.split("## What is tested\n")[1].split("\n## ")[0]
(_, *AGENTS), *ROWS = [
    [cell.strip(" `") for cell in line.split("|")]
    for line in re.findall(r"(?m)^\| (.*) \|$", TABLE)
]
CELLS = [(env, *cell) for env, *cells in ROWS for cell in zip(AGENTS, cells, strict=True)]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("env", "agent", "cell"), CELLS)
def test_a_cell_of_the_table(env, agent, cell):
    flags = TINY | dict(agent=agent.lower(), preset="none", total_steps=128, log_every=64)
    flags |= dict(mesh="1x1", env_workers=0)
    if agent in ("SAC", "DQN"):
        flags |= dict(warmup_steps=32, replay_size=256, minibatch_size=8, gradient_steps=0.125)
    if cell == "Refused":
        with pytest.raises(rl.UsageError, match="action"):
            rl.train(env, **flags)
    else:
        run = rl.train(env, **flags)
        norms = [x[0, -1] for name, x in run.metrics.items() if name.endswith("grad_norm")]
        assert run.summary["members"][0]["status"] == "ok"
        assert norms
        assert np.all(np.array(norms) > 0)
