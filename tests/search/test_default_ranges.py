"""Searches and populations that are given no range."""

import json
from pathlib import Path

import pytest
from support import TINY, config_of, hashes, lines, probe

import jaxrl_e2e as rl
from jaxrl_e2e.training.population import default_ranges

DRIFT = dict(env=probe("Drift"), **TINY)


def ranges_of(agent, **values):
    """For a run that got these values from elsewhere than the user, as from a preset."""
    config = config_of(DRIFT | dict(agent=agent) | values)
    vars(config.agent)["given"] -= values.keys()
    return {name: allowed.values for name, allowed in default_ranges.around(config).items()}


def test_factors_apply_to_rates_and_horizons_and_stay_within_a_settings_bounds(monkeypatch):
    factors = dict(learning_rate=4, gamma=25, gae_lambda=4, entropy_coef=10, value_clip=2)
    monkeypatch.setattr(default_ranges, "FACTORS", factors)
    assert ranges_of(
        "ppo", learning_rate=2e-3, gamma=0.9, gae_lambda=1, entropy_coef=0, value_clip="none"
    ) == {
        "gamma": (0.5, 0.9, 0.98, 0.996),
        "learning_rate": (5e-4, 1e-3, 2e-3, 4e-3, 8e-3),
    }


class Mine(rl.SAC):
    pass


def test_a_subclass_varies_its_bases_settings_but_not_the_one_for_other_actions():
    assert ranges_of(
        Mine, gamma=0.9, entropy_fraction=0.5, entropy_per_dim=-1, learning_rate="linear(1e-3,0)"
    ).keys() == {"gamma", "critic_learning_rate", "entropy_fraction"}


@pytest.mark.slow
@pytest.mark.parametrize("trials_per_worker", [1, 12])
def test_a_search_tries_the_defaults_and_costs_under_five_runs(
    trials_per_worker, monkeypatch, capsys
):
    flags = DRIFT | dict(total_steps=640, entropy_coef=0.01)
    found = rl.search(run_dir="s", workers=1, trials_per_worker=trials_per_worker, **flags)
    stored, printed = json.loads(Path("s/config.json").read_text()), capsys.readouterr().out
    usual = config_of(flags).flags
    assert "learning_rate" in stored["ranges"]
    assert "entropy_coef" not in stored["ranges"]
    assert stored["ranges"]["learning_rate"] in printed
    assert found.trials[0]["flags"] == {name: usual[name] for name in stored["ranges"]}
    assert sorted(trial["steps"] for trial in found.trials) == [128] * 9 + [320, 320, 640]
    assert found.importance["settings"].keys() == stored["ranges"].keys()
    assert "12 trials, compared at 20% of training" in printed
    if trials_per_worker == 1:
        straight = rl.train(**flags | found.best["flags"], devices=1)
        assert hashes(straight.run_dir) == hashes(found.best["run_dir"])

    monkeypatch.setattr(default_ranges, "FACTORS", {"learning_rate": 100})
    assert rl.search(run_dir="s", workers=1, **flags).trials == found.trials
    assert json.loads(Path("s/config.json").read_text())["ranges"] == stored["ranges"]


def test_a_population_mutates_around_the_defaults_and_resumes_with_those_ranges(
    monkeypatch, capsys
):
    flags = DRIFT | dict(population=4, generations=2, gamma=0.9, run_dir="p")
    ranges = rl.evolve(total_steps=64, **flags).config["evolution"]["ranges"]
    first = [row["hyper"] for row in lines("p/lineage.jsonl")[:4]]
    assert len({hyper["learning_rate"] for hyper in first}) > 2
    assert {hyper["gamma"] for hyper in first} == {0.9}
    assert ranges["learning_rate"] in capsys.readouterr().out
    monkeypatch.setattr(default_ranges, "FACTORS", {"learning_rate": 100})
    assert rl.evolve(total_steps=64, **flags).config["evolution"]["ranges"] == ranges
