"""What learning curves show beyond their noise.

Differences are compared only with standard errors and with other differences. So no answer
changes when all returns are scaled or shifted.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CLEAR = 3.0  # Standard errors by which a difference must exceed zero.
_CLEAR_AMONG_MANY = 5.0  # The same, where the largest of many differences is picked.
FEWEST_POINTS = 10  # For a curve to have a shape.
_START, _END = 0.03, 0.9  # The shares of a curve before and after which it starts and ends.
_ROUNDING = 2e-6  # Of a mean that was summed in float32, relative to its size.


class Estimate(NamedTuple):
    """A mean return, its standard error, and the number of episodes behind it."""

    mean: float
    error: float = 0.0
    episodes: float = math.inf

    @classmethod
    def of_returns(cls, returns: np.ndarray) -> "Estimate":
        deviation = returns.std(ddof=1) if len(returns) > 1 else 0.0
        return cls(returns.mean(), deviation / math.sqrt(len(returns)), len(returns))

    @classmethod
    def pooled(cls, parts: Sequence["Estimate"]) -> "Estimate":
        """The mean of independent estimates."""
        means, errors, episodes = np.transpose(parts)
        return cls(means.mean(), math.hypot(*errors) / len(parts), episodes.sum())

    def exceeds(self, other: "Estimate", errors: float = _CLEAR) -> bool:
        noise = errors * math.hypot(self.error, other.error)
        return self.mean - other.mean > noise + _ROUNDING * abs(other.mean)


@dataclasses.dataclass(frozen=True)
class Curve:
    """[points] One member's mean scores where it has any, and the episodes behind each."""

    values: np.ndarray
    episodes: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def between(self, begin: float, end: float) -> Estimate:
        """The mean over a part of the curve, given as shares from 0 to 1."""
        first = min(round(begin * len(self)), len(self) - 1)
        last = max(round(end * len(self)), first + 1)
        episodes = self.episodes[first:last]
        mean = np.average(self.values[first:last], weights=episodes)
        # The noise comes from the steps between neighbours, to which a trend adds little.
        earliest = max(min(first, last - FEWEST_POINTS), 0)
        near = slice(earliest, max(last, earliest + FEWEST_POINTS))
        inverse = 1 / self.episodes[near]
        variances = np.diff(self.values[near]) ** 2 / (inverse[1:] + inverse[:-1])
        variance = variances.mean() if len(variances) else 0.0
        return Estimate(mean, math.sqrt(variance / episodes.sum()), episodes.sum())

    @property
    def end(self) -> Estimate:
        return self.between(_END, 1)

    @property
    def peak(self) -> Estimate:
        """Its best tenth."""
        return max(self.between(x, x + 0.1) for x in np.linspace(0, 0.9, 19))


def mean_between(curves: Sequence[Curve], begin: float, end: float) -> Estimate:
    return Estimate.pooled([curve.between(begin, end) for curve in curves])


def is_constant(values: np.ndarray) -> bool:
    """Whether all values that are not NaN are the same, but for rounding."""
    known = values[~np.isnan(values)]
    return not known.size or np.ptp(known) <= _ROUNDING * np.abs(known).max()


def has_risen(curves: Sequence[Curve], errors: float = _CLEAR) -> bool:
    """Short parts of the curves show a quick or late rise, and long parts a slow one in noise."""
    return bool(curves) and any(
        mean_between(curves, late, 1).exceeds(mean_between(curves, 0, early), errors)
        for early, late in ((_START, _END), (0.25, 0.5))
    )


def beats(score: Estimate, baseline: Estimate, errors: float = _CLEAR) -> bool:
    """A score of few episodes is taken to be at least as noisy as the baseline's episodes are."""
    if baseline.error:
        least_error = baseline.error * math.sqrt(baseline.episodes / score.episodes)
        score = score._replace(error=max(score.error, least_error))
    return score.exceeds(baseline, errors)


def fails_to_beat(curves: Sequence[Curve], baseline: Estimate) -> bool:
    """Whether these seeds end no better than a baseline.

    A baseline has few episodes, so it may be too noisy to be beaten clearly. If the curves have
    risen, they fail only if their lead is clearly less than half of that rise.
    """
    start, end = mean_between(curves, 0, _START), mean_between(curves, _END, 1)
    errors = _CLEAR - 1 if has_risen(curves, errors=1) else _CLEAR  # Weak signs add up.
    if any(beats(late, baseline, errors) for late in (end, mean_between(curves, 0.5, 1))):
        return False
    greatest_lead = end.mean - baseline.mean + 2 * math.hypot(end.error, baseline.error)
    return not has_risen(curves) or greatest_lead < (end.mean - start.mean) / 2


def _untrained(curves: Sequence[Curve], random: Estimate | None) -> Estimate:
    """The level from which gains count. A curve may begin above it, if learning is quick."""
    start = mean_between(curves, 0, _START)
    return random if random and start.exceeds(random) else start


def has_collapsed(curve: Curve, random: Estimate | None) -> bool:
    """Whether it has lost over half of what it had gained at its peak."""
    peak, end, untrained = curve.peak, curve.end, _untrained([curve], random)
    is_clear = all(peak.exceeds(x, _CLEAR_AMONG_MANY) for x in (end, untrained))
    return is_clear and peak.mean - end.mean > (peak.mean - untrained.mean) / 2


def is_still_improving(curves: Sequence[Curve], random: Estimate | None) -> bool:
    """Whether these seeds rise to a new high at the end, at over half of the run's average pace."""
    before, last = mean_between(curves, 0.6, 0.8), mean_between(curves, 0.8, 1)
    gain = last.mean - _untrained(curves, random).mean
    last_rise = mean_between(curves, 0.9, 1).mean - mean_between(curves, 0.8, 0.9).mean
    is_steep = last.mean - before.mean > gain / 9 and last_rise > gain / 40
    is_recovering = any(
        mean_between(curves, x, x + 0.2).mean > last.mean for x in (0, 0.1, 0.2, 0.3, 0.4)
    )
    ends = np.concatenate([x.values[int(len(x) * _END) :] for x in curves])
    if len(ends) > 2 and is_constant(ends):  # As at the highest return that there is.
        return False
    return gain > 0 and is_steep and not is_recovering and last.exceeds(before)


def left_behind(
    curves: Sequence[Curve], random: Estimate | None, idle: Estimate | None
) -> list[int]:
    """The positions of the seeds that gained less than a third of what the best seeds did."""
    ends, untrained = [curve.end for curve in curves], _untrained(curves, random)
    untrained = max(untrained, idle or untrained)  # To have learned to do nothing is no gain.
    best = sorted(ends, reverse=True)[len(ends) // 10]
    if not best.exceeds(untrained, _CLEAR_AMONG_MANY):
        return []
    limit = untrained.mean + (best.mean - untrained.mean) / 3
    return [i for i, x in enumerate(ends) if x.mean < limit and best.exceeds(x, _CLEAR_AMONG_MANY)]
