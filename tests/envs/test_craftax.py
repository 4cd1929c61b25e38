"""Craftax's achievements, and the Crafter score."""

import numpy as np
import pytest
from support import TINY

import jaxrl_e2e as rl
from jaxrl_e2e.storage import scores


def test_the_crafter_score_is_that_of_the_success_rates_and_not_a_mean_of_scores():
    columns = ["achievement/wood", "achievement/stone"]
    rows = [
        {"member": 0, "step": step, "episodes": episodes, **dict(zip(columns, rates, strict=True))}
        for step, episodes, rates in [(95, 1, (60, 0)), (100, 3, (0, 4))]
    ]
    (member,) = scores.of_members(rows, 1, 100, columns)
    assert [member[name] for name in columns] == [15, 3]
    assert member["crafter_score"] == pytest.approx(np.sqrt(16 * 4) - 1)


@pytest.mark.slow
def test_achievements_add_up_to_the_return_also_at_the_time_limit():
    flags = TINY | dict(num_envs=8, total_steps=2048, log_every=2048, mesh="1x1")
    run = rl.train("craftax/Craftax-Classic-Symbolic-v1", env_kwargs={"max_timesteps": 30}, **flags)
    (member,) = run.summary["members"]
    rates = [x for name, x in member.items() if name.startswith("achievement/")]
    assert len(rates) == 22
    assert member["achievement/collect_diamond"] == 0
    assert run.metrics["episode_length"][0, 0] == pytest.approx(30, abs=0.5)
    # Each achievement earns 1. A point of health is worth 0.1, and few are lost so early.
    assert sum(rates) / 100 == pytest.approx(member["episode_return"], abs=0.06)
    assert sum(rates) > 20
    assert run.metrics["crafter_score"][0, 0] == pytest.approx(member["crafter_score"])
