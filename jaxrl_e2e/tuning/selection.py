"""Who goes on from whom, and with which hyperparameters (Jaderberg et al. 2017)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.tuning.ranges import Range

STEP = 0.15  # The standard deviation of a mutation, as a part of the range.


class Descent(NamedTuple):
    """[members]"""

    parent: np.ndarray  # Whose hyperparameters and, unless averaging, learner it takes.
    averaged: np.ndarray  # True for those whose mean every member goes on from.


def first_values(
    ranges: Mapping[str, Range], members: int, random: np.random.Generator
) -> dict[str, list[float]]:
    """A Latin hypercube, so that even a small population covers every range."""
    return {
        name: [own.at(x) for x in (random.permutation(members) + random.random(members)) / members]
        for name, own in ranges.items()
    }


def choose(scores: np.ndarray, average: bool, random: np.random.Generator) -> Descent:
    """A diverged member's score is NaN. At least one must be a number."""
    count, healthy = len(scores), int(np.isfinite(scores).sum())
    ranked, quarter = np.argsort(-scores, kind="stable"), max(count // 4, 1)
    best = ranked[: min(max(quarter, 2) if average else quarter, healthy)]
    replaced = ranked[len(best) :] if average else ranked[min(count - quarter, healthy) :]
    parent, averaged = np.arange(count), np.zeros(count, bool)
    parent[replaced], averaged[best] = random.choice(best, len(replaced)), average
    if not average:  # A tie is no reason to give up a member.
        parent = np.where(scores >= scores[parent], np.arange(count), parent)
    return Descent(parent, averaged)


def mutate(
    own: Range, values: Sequence[float], parent: np.ndarray, random: np.random.Generator
) -> list[float]:
    """Each member's next value: its own if it is its own parent, else near its parent's."""
    step = max(STEP, 0.5 / len(own.values)) if own.kind == "choice" else STEP
    places = np.array([own.place(values[p]) for p in parent]) + random.normal(0, step, len(parent))
    places = 1 - abs(1 - places % 2)  # Reflected at the bounds, where clipping would pile them up.
    return [values[i] if p == i else own.at(places[i]) for i, p in enumerate(parent)]
