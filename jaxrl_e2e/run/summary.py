"""The scores of a run so far."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrl_e2e.run.logs import Row, rounded


def iqm(values: Sequence[float]) -> float:
    """The interquartile mean: without the lowest and the highest quarter."""
    ordered, cut = np.sort(values), len(values) // 4
    return float(ordered[cut : len(ordered) - cut].mean())


def scores(rows: Iterable[Row], members: int, steps: int) -> list[dict[str, Any]]:
    """Each member's episodes in all, and its results over the last tenth of the steps."""
    episodes, sums = np.zeros(members, np.int64), np.zeros((members, 2, 2))
    previous = np.zeros(members, np.int64)
    for row in rows:
        member = row["member"]
        episodes[member] += row["episodes"]
        if row["step"] * 10 > steps * 9:
            weights = {
                "episode_return": row["episodes"],
                "reward_per_step": row["step"] - previous[member],
            }
            for pair, (name, weight) in zip(sums[member], weights.items(), strict=True):
                if row[name] is not None:
                    pair += row[name] * weight, weight
        previous[member] = row["step"]
    with np.errstate(invalid="ignore"):
        means = sums[..., 0] / sums[..., 1]
    return [
        {
            "episodes": int(count),
            "episode_return": rounded(mean[0]),
            "reward_per_step": rounded(mean[1]),
        }
        for count, mean in zip(episodes, means, strict=True)
    ]
