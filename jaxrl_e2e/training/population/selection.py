"""Which members are copied, and how their hyperparameters mutate (Jaderberg et al. 2017)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.core.ranges import Range

STEP = 0.15  # The standard deviation of a mutation, as a part of the range.


class Parents(NamedTuple):
    """[members]"""

    parent: np.ndarray  # Whose hyperparameters and, unless averaging, learner it takes.
    averaged: np.ndarray  # True for those whose mean every member goes on from.


def first_values(
    ranges: Mapping[str, Range], members: int, random: np.random.Generator
) -> dict[str, list[float]]:
    """A Latin hypercube, so that even a small population covers every range."""
    return {
        name: [
            allowed.at(x) for x in (random.permutation(members) + random.random(members)) / members
        ]
        for name, allowed in ranges.items()
    }


def choose(scores: np.ndarray, average: bool, random: np.random.Generator) -> Parents:
    """A diverged member's score is NaN. At least one must be a number."""
    count, healthy = len(scores), int(np.isfinite(scores).sum())
    ranked, quarter = np.argsort(-scores, kind="stable"), max(count // 4, 1)
    best = ranked[: min(max(quarter, 2) if average else quarter, healthy)]
    replaced = ranked[len(best) :] if average else ranked[min(count - quarter, healthy) :]
    parent, averaged = np.arange(count), np.zeros(count, bool)
    parent[replaced], averaged[best] = random.choice(best, len(replaced)), average
    if not average:  # A tie is no reason to give up a member.
        parent = np.where(scores >= scores[parent], np.arange(count), parent)
    return Parents(parent, averaged)


def mutate(
    allowed: Range, values: Sequence[float], parent: np.ndarray, random: np.random.Generator
) -> list[float]:
    """Each member's next value: unchanged if it is its own parent, else near its parent's."""
    step = max(STEP, 0.5 / len(allowed.values)) if allowed.kind == "choice" else STEP
    positions = np.array([allowed.position_of(values[p]) for p in parent]) + random.normal(
        0, step, len(parent)
    )
    positions = 1 - abs(1 - positions % 2)  # Reflected: clipping would pile them up at the bounds.
    return [values[i] if p == i else allowed.at(positions[i]) for i, p in enumerate(parent)]
