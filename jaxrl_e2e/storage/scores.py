"""The scores of a run so far."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_e2e.agents.parts.cost_limit import EXCESS
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.program.metrics import ACHIEVEMENT
from jaxrl_e2e.storage.metric_log import CRAFTER_SCORE, Row, rounded, with_crafter_score

RETURN, PER_STEP = "episode_return", "reward_per_step"
# In self-play: against a random player, against the member's earlier weights, and from both.
WIN_RATE, _, RATING = MATCH_COLUMNS = "win_rate", "win_rate_earlier", "rating"
COST_TOLERANCE = 0.1  # The share by which a measured cost may exceed its limit, as noise.
_OVER_LIMIT = -1e12  # Times the share by which it is over, this is a member's score.


def iqm(values: ArrayLike) -> Any:
    """The interquartile mean along the last axis: without the lowest and the highest quarter."""
    ordered = np.sort(values)
    count = ordered.shape[-1]
    mean = ordered[..., count // 4 : count - count // 4].mean(-1)
    return mean if mean.ndim else float(mean)


def is_by_episode(column: str) -> bool:
    starts = f"episode_|final_info/|{ACHIEVEMENT}|{CRAFTER_SCORE}"
    return re.match(f"(team/[^/]+/)?({starts})", column) is not None


def measure_of(members: Sequence[Json]) -> str:
    """What to rank a summary's members by."""
    if any(member.get(RATING) is not None for member in members):
        return RATING
    return RETURN if any(member[RETURN] is not None for member in members) else PER_STEP


def late_start(steps: int) -> int:
    """Rows after this step make up the last tenth."""
    return steps * 9 // 10


class WeightedMeans:
    """Each member's mean of some columns over the rows after a step, weighted as they were made."""

    def __init__(
        self, rows: Iterable[Row], members: int, columns: Sequence[str], since: int, start: int = 0
    ):
        """`start` is the step at which the span of the first row begins."""
        columns = list(dict.fromkeys([*columns, EXCESS]))
        self.episodes = [0] * members  # In all rows.
        previous = [start] * members
        self._sums = {name: [[0.0, 0.0] for _ in previous] for name in columns}
        self._latest = {name: [np.nan] * members for name in columns}
        by_episode = set(filter(is_by_episode, columns))
        for row in rows:
            member = row["member"]
            self.episodes[member] += row["episodes"]
            for name in columns:
                if row.get(name) is None:
                    continue
                self._latest[name][member] = row[name]
                if row["step"] > since:
                    weight = (
                        row["episodes"] if name in by_episode else row["step"] - previous[member]
                    )
                    pair = self._sums[name][member]
                    pair[:] = pair[0] + row[name] * weight, pair[1] + weight
            previous[member] = row["step"]

    def mean(self, column: str) -> np.ndarray:
        """NaN for a member with no value there."""
        with np.errstate(invalid="ignore"):
            return np.divide(*np.transpose(self._sums[column]))

    def mean_or_latest(self, column: str) -> np.ndarray:
        """A good policy's episodes may be so long that none ends late."""
        mean = self.mean(column)
        return np.where(np.isnan(mean), self._latest[column], mean)

    def for_ranking(self, column: str) -> np.ndarray:
        """`mean_or_latest`. Over a cost limit, a return gives way to a score below all others."""
        values, excess = self.mean_or_latest(column), self.mean_or_latest(EXCESS)
        if column not in (RETURN, PER_STEP, "eval_return"):
            return values
        return np.where((excess > COST_TOLERANCE) & ~np.isnan(values), _OVER_LIMIT * excess, values)


def of_members(
    rows: Iterable[Row], members: int, steps: int, others: Sequence[str] = ()
) -> list[Json]:
    """Each member's episodes in all, and its results and `others` over the last tenth of steps."""
    late = WeightedMeans(rows, members, (RETURN, PER_STEP, *others), late_start(steps))
    means = {name: late.mean_or_latest(name) for name in (RETURN, PER_STEP, *others)}
    return [
        {"episodes": count} | with_crafter_score({n: rounded(x[member]) for n, x in means.items()})
        for member, count in enumerate(late.episodes)
    ]
