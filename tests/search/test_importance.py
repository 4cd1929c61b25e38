"""Which settings mattered, on functions whose effects are known."""

import numpy as np
import pytest

from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.searching import importance, progress
from jaxrl_e2e.training.population import selection

RANGES = {
    "rate": Range("rate", "loguniform", (1e-4, 1e-2)),
    "gamma": Range("gamma", "choice", (0.8, 0.9, 0.95, 0.98, 0.99)),
    "activation": Range("activation", "choice", ("relu", "tanh")),
    "idle": Range("idle", "uniform", (0.0, 1.0)),
}
ONE = {"x": Range("x", "choice", (1, 2, 3))}


def drawn(count, random):
    columns = selection.first_values(RANGES, count, random)
    return [{name: x[trial] for name, x in columns.items()} for trial in range(count)]


def known(flags):
    """The rate spans 100 with its peak at 1e-3, gamma spans 40, and the activation 10."""
    peak = -100 * (np.log10(flags["rate"]) + 3) ** 2
    return (
        peak
        + 10 * RANGES["gamma"].values.index(flags["gamma"])
        + 10 * (flags["activation"] == "tanh")
    )


def test_the_effects_of_a_known_function_are_found_through_noise():
    random = np.random.default_rng(0)
    flags = drawn(200, random)
    found = importance.effects(flags, [known(x) for x in flags] + random.normal(0, 5, 200), RANGES)
    assert [name for name, x in found.items() if x.matters] == ["rate", "gamma", "activation"]
    assert [x.effect for x in found.values()] == pytest.approx([100, 40, 10, 0], abs=4)
    assert found["rate"].best == pytest.approx(1e-3, rel=0.1)
    assert (found["gamma"].best, found["activation"].best) == (0.99, "tanh")


def test_twelve_trials_of_pure_noise_name_a_setting_in_about_one_search_of_ten():
    random = np.random.default_rng(0)
    searches = (
        importance.effects(drawn(12, random), random.standard_cauchy(12), RANGES)
        for _ in range(200)
    )
    alarms = sum(any(x.matters for x in found.values()) for found in searches)
    assert 8 <= alarms <= 32  # Three standard deviations around 20.


def summary_of(trials, minimize=False):
    """Each trial is its value of x, its status and its returns by tenth."""
    rows = [{"trial": i, "flags": {"x": x}, "status": s} for i, (x, s, _) in enumerate(trials)]
    curves = {i: {"episode_return": curve} for i, (*_, curve) in enumerate(trials)}
    return importance.of_search(rows, curves, ONE, "episode_return", minimize)


def test_trials_that_ran_longer_get_no_credit_for_it():
    found = summary_of(
        [(1, "pruned", [0, 1]), (2, "pruned", [0, 1]), (3, "finished", list(range(10)))] * 4
    )
    assert found["progress"] == 0.2
    assert found["settings"]["x"]["effect"] == 0
    assert progress.importance_table(found).startswith("No setting stands out from the noise")


def test_a_diverged_trial_counts_as_the_worst_and_a_crashed_one_not_at_all():
    trials = [(1, "finished", [7] * 10), (2, "finished", [3] * 10), (3, "diverged", [])] * 4
    found = summary_of([*trials, (2, "crashed", [])], minimize=True)
    assert found["trials"] == 12
    assert found["settings"]["x"]["effect"] == pytest.approx(4)
    assert found["settings"]["x"]["best"] == 2


def test_two_trials_give_a_difference_but_no_verdict():
    found = summary_of([(1, "finished", [0] * 10), (3, "finished", [50] * 10)])
    assert found["settings"]["x"]["effect"] == pytest.approx(50)
    assert "too few trials" in progress.importance_table(found)
