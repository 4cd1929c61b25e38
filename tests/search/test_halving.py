"""Successive halving, on a study whose trials are played by formulas."""

from pathlib import Path

import pytest

from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.searching import halving, space, study
from jaxrl_e2e.storage import directory


def open_study(folder="s", **flags):
    search = space.Search(**dict(pruner="halving", sampler="random", trials=12) | flags)
    wanted = space.SearchSpace(search, {}, {"gamma": Range("gamma", "uniform", (0.0, 1.0))})
    Path(folder, "trials").mkdir(parents=True, exist_ok=True)
    return study.Study(wanted, directory.RunDir(Path(folder)), folder_id=folder)


def play(own, trial, score):
    """`score` gives a trial's return by its number and the tenth, or None if it diverges."""
    curves = {"episode_return": [score(trial.number, x + 1) for x in range(trial.until)]}
    if (last := curves["episode_return"][-1]) is None:
        return own.finish(trial, {"status": "diverged", "score": None, "steps": trial.until})
    own.report(trial, curves)
    if trial.until < 10:
        return own.pause(trial, {"steps": trial.until}, curves)
    return own.finish(trial, {"status": "finished", "score": last, "steps": 10})


def tenths_trained(score, **flags):
    """The study is opened anew for each stretch, as after a kill."""
    while trial := (own := open_study(**flags)).next():
        play(own, trial, score)
    assert "running" not in [row["status"] for row in own.rows()]
    return [row["steps"] for row in own.rows()]


@pytest.mark.parametrize(
    ("score", "flags", "tenths"),
    [
        (lambda n, tenth: n if tenth < 5 else -n, {}, [2] * 9 + [10, 5, 5]),
        (lambda n, tenth: -n, dict(minimize=True), [2] * 9 + [5, 5, 10]),
        (lambda n, tenth: 0, {}, [10, 5, 5] + [2] * 9),
        (lambda n, tenth: n, dict(trials=14), [2] * 9 + [5, 5, 10, 2, 10]),
        (lambda n, tenth: 0 if n else -1, dict(trials=1), [10]),
    ],
    ids=["overtaken", "minimize", "ties", "two brackets", "alone"],
)
def test_three_of_twelve_go_on_and_one_finishes(score, flags, tenths):
    assert tenths_trained(score, **flags) == tenths


def test_the_next_best_takes_the_place_of_a_winner_that_diverges():
    tenths_trained(lambda n, tenth: None if (n, tenth) == (11, 10) else n)
    assert [row["status"] for row in open_study().rows()[-3:]] == ["pruned", "finished", "diverged"]


def test_no_trial_goes_on_while_another_of_its_bracket_is_short_of_the_rung():
    own = open_study(trials=2)
    first, slow = own.next(), own.next()
    play(own, first, lambda n, tenth: n)
    assert own.next() is None
    play(own, slow, lambda n, tenth: n)
    assert own.next().number == 1


def test_machines_that_share_only_a_database_each_finish_a_winner():
    machines = [open_study(name, trials=4, storage="sqlite:///shared.db") for name in "ab"]
    for own in machines * 5:
        if trial := own.next():
            play(own, trial, lambda n, tenth: n)
    assert [row["status"] for row in own.rows()] == ["pruned", "pruned", "finished", "finished"]


def test_reward_per_step_decides_while_some_trial_has_ended_no_episode():
    curves = {
        0: {"episode_return": [5, 5], "reward_per_step": [0.1, 0.1]},
        1: {"episode_return": [None, None], "reward_per_step": [0.1, 0.9]},
    }
    assert halving.leaders(curves, 2, "episode_return", minimize=False) == ([1], 5)
