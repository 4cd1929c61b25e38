"""Intervals and comparisons that hold with few seeds (Agarwal et al. 2021)."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from jaxrl_e2e.run.summary import iqm

FEWEST_SEEDS = 5  # With fewer, a bootstrap's interval is far too narrow to be called 95%.
RESAMPLES = 2000
_CELLS = 10**8  # Bounds the time of one band. Large samples need fewer resamples.


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval; NaN for one value."""
    if len(values) < 2:
        return np.nan, np.nan
    half = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
    return values.mean() - half, values.mean() + half


def _resampled(strata: Sequence[np.ndarray], count: int) -> np.ndarray:
    """[count, all seeds] Each stratum's seeds are drawn from its own."""
    random, ends = np.random.default_rng(0), np.cumsum([len(x) for x in strata])
    draws = [
        random.integers(len(x), size=(count, len(x))) + end - len(x)
        for x, end in zip(strata, ends, strict=True)
    ]
    return np.concatenate(draws, 1)


def _tails(strata: Sequence[np.ndarray]) -> tuple[float, float]:
    """The percentiles 2.5 and 97.5, widened for small samples (Hesterberg 2015)."""
    seeds, freedom = sum(map(len, strata)), sum(len(x) - 1 for x in strata)
    tail = special.ndtr(-((seeds / freedom) ** 0.5) * special.stdtrit(freedom, 0.975))
    return tail, 1 - tail


def has_interval(strata: Sequence[np.ndarray]) -> bool:
    """Several envs make up for each having fewer seeds."""
    return min(map(len, strata)) >= 3 and sum(map(len, strata)) >= FEWEST_SEEDS


def iqm_band(strata: Sequence[np.ndarray], bounds: bool = True) -> np.ndarray:
    """[3, points]: the IQM and its 95% bounds, from one [seeds, points] per env.

    The bounds are NaN with too few seeds, and all three wherever some seed has no value yet.
    """
    values = np.concatenate(strata).T
    band = np.full((3, len(values)), np.nan)
    known = np.flatnonzero(np.isfinite(values).all(1))
    band[0, known] = iqm(values[known])
    if bounds and has_interval(strata):
        draws = _resampled(strata, min(max(_CELLS // values.size, 500), RESAMPLES))
        tails = _tails(strata)
        for point in known:
            band[1:, point] = np.quantile(iqm(values[point][draws]), tails)
    return band


def chance_of_beating(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> np.ndarray:
    """[3]: that one of our seeds beats one of theirs on a random env, with 95% bounds.

    Each has one array of scores per env. A tie counts half.
    """
    random, chances = np.random.default_rng(0), []
    for a, b in zip(ours, theirs, strict=True):
        wins = (np.sign(a[:, None] - b) + 1) / 2
        # How often each seed is drawn. The first row is the sample itself.
        left, right = (
            np.vstack([np.ones(n), random.multinomial(n, np.ones(n) / n, RESAMPLES)]) / n
            for n in wins.shape
        )
        chances.append((left @ wins * right).sum(1))
    chance = np.mean(chances, 0)
    if not (has_interval(ours) and has_interval(theirs)):
        return np.array([chance[0], np.nan, np.nan])
    return np.array([chance[0], *np.quantile(chance[1:], _tails([*ours, *theirs]))])
