"""Which settings mattered in a search, and by how much.

A setting's effect comes from a least-squares fit of the score, which allows for the other settings.
A permutation test (Freedman and Lane 1983) says whether noise could explain it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.core import settings
from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching import curves as scoring
from jaxrl_e2e.searching.curves import Curves
from jaxrl_e2e.searching.study import DIVERGED, FINISHED, PRUNED

FALSE_ALARMS = 0.1  # The share of searches that may name a setting although none matters.
_SHUFFLES = 2000
_MOST_TESTED = 2000  # Trials. The shuffles of more would fill the memory.
_SPARE = 8  # Trials beyond the fit's terms, from which on the other settings may curve too.


class Effect(NamedTuple):
    """What one setting did to the score.

    Attributes:
        effect: The fitted score at its best value less that at its worst, as a positive number.
            None if the trials cannot tell it from the other settings.
        best: The value, among those tried, with the best fitted score.
        p_value: How often noise alone would fit as well. None with too few trials for a test.
        matters: Whether that is rare enough, given how many settings were tested.
    """

    effect: float | None = None
    best: object = None
    p_value: float | None = None
    matters: bool = False


def of_search(
    rows: Sequence[Json],
    curves: Mapping[int, Curves],
    ranges: Mapping[str, Range],
    measure: str | None,
    minimize: bool,
) -> Json:
    """The `importance` of a search's summary, from the last tenth that all its trials reached.

    A diverged trial counts with the worst score of the others. Other failures are left out.
    """
    scored = {r["trial"]: curves[r["trial"]] for r in rows if r["status"] in (FINISHED, PRUNED)}
    tenth = min(map(scoring.reached, scored.values()))
    measure, scores = scoring.compared(scored, tenth, measure)
    if scores:
        worst = (max if minimize else min)(scores.values())
        scores |= {row["trial"]: worst for row in rows if row["status"] == DIVERGED}
    used = [row for row in rows if row["trial"] in scores][:_MOST_TESTED]
    signed = np.array([scores[row["trial"]] for row in used]) * (-1 if minimize else 1)
    found = effects([row["flags"] for row in used], signed, ranges)
    return {
        "measure": measure,
        "progress": tenth / scoring.END,
        "trials": len(used),
        "settings": {name: effect._asdict() for name, effect in found.items()},
    }


def effects(
    flags: Sequence[Json], scores: np.ndarray, ranges: Mapping[str, Range]
) -> dict[str, Effect]:
    """Each setting's effect, with those that matter first and then by size. Higher is better."""
    if len(flags) < 2:
        return dict.fromkeys(ranges, Effect())
    values = {name: [drawn[name] for drawn in flags] for name in ranges}
    curved = {name: _terms(ranges[name], values[name], degree=2) for name in ranges}
    straight = {name: _terms(ranges[name], values[name], degree=1) for name in ranges}
    has_spare = len(flags) - sum(x.shape[1] for x in curved.values()) > _SPARE
    found = {}
    for name in ranges:
        others = [x for n, x in (curved if has_spare else straight).items() if n != name]
        baseline = np.hstack([np.ones((len(flags), 1)), *others])
        can_curve = len(flags) > baseline.shape[1] + curved[name].shape[1]
        terms = (curved if can_curve else straight)[name]
        fitted, p_value = _fit(scores, terms, baseline)
        matters = p_value is not None and p_value <= FALSE_ALARMS / len(ranges)
        found[name] = (
            Effect()
            if fitted is None
            else Effect(float(np.ptp(fitted)), values[name][fitted.argmax()], p_value, matters)
        )
    return dict(sorted(found.items(), key=lambda x: (not x[1].matters, -(x[1].effect or 0))))


def _terms(allowed: Range, values: Sequence[object], degree: int) -> np.ndarray:
    """[trials, terms] Powers of a number's place in its range, or else an indicator per value."""
    if not all(isinstance(value, int | float) for value in values):
        _, kinds = np.unique([settings.text_of(value) for value in values], return_inverse=True)
        return np.eye(kinds.max() + 1)[kinds, 1:]
    distinct, places = np.unique(np.array(values, float), return_inverse=True)
    if allowed.kind != "choice":
        places = np.array([allowed.position_of(x) for x in distinct])[places]
    return places[:, None] ** np.arange(1.0, min(degree + 1, len(distinct)))


def _fit(
    scores: np.ndarray, terms: np.ndarray, baseline: np.ndarray
) -> tuple[np.ndarray | None, float | None]:
    """The part of each score that the terms explain beyond the baseline's, and its p-value."""
    both = np.hstack([terms, baseline])
    rank = np.linalg.matrix_rank(both)
    if not terms.size or rank < terms.shape[1] + np.linalg.matrix_rank(baseline):
        return None, None
    scores = scores - np.median(scores)
    fitted = terms @ np.linalg.lstsq(both, scores)[0][: terms.shape[1]]
    if rank >= len(scores):
        return fitted, None

    def residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return y - x @ (np.linalg.pinv(x) @ y)

    left = residuals(baseline, scores)
    if left @ left <= 1e-18 * (scores @ scores):  # Only rounding is left to explain.
        return fitted, 1.0
    shuffled = np.random.default_rng(0).permuted(np.tile(left[:, None], _SHUFFLES), axis=0)
    samples = np.column_stack([left, shuffled])
    before, after = ((residuals(x, samples) ** 2).sum(0) for x in (baseline, both))
    unexplained = after / np.maximum(before, 1e-18 * (left @ left))
    return fitted, float(np.mean(unexplained <= unexplained[0] + 1e-9))
