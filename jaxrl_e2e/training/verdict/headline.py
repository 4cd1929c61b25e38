"""A run's score beside its baselines, from its summary alone."""

import json
from collections.abc import Sequence

from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.program.metrics import EPISODE_COST
from jaxrl_e2e.storage import scores
from jaxrl_e2e.system.formatting import number

FEWEST_STEPS = 50_000  # For baselines. A shorter run would spend over a tenth on one more compile.
_MEASURES = {scores.RETURN: "return", scores.PER_STEP: "reward per step", scores.RATING: "rating"}


def by_setting(members: Sequence[Json], prefix: str = "") -> list[list[Json]]:
    """The members in groups that agree in all of their floats whose names have this prefix."""
    groups: dict[str, list[Json]] = {}
    for member in members:
        floats = {name: x for name, x in member["hyper"].items() if name.startswith(prefix)}
        groups.setdefault(json.dumps(floats), []).append(member)
    return list(groups.values())


def best_setting(members: Sequence[Json]) -> tuple[list[Json], float | None]:
    """The seeds that have not diverged of the setting with the highest IQM, and that IQM."""
    measure = scores.measure_of(members)
    groups = by_setting([member for member in members if member["status"] == "ok"])
    scored = [
        (group, scores.iqm(known))
        for group in groups
        if (known := [member[measure] for member in group if member[measure] is not None])
    ]
    return max(scored, key=lambda pair: pair[1], default=(groups[0] if groups else [], None))


def headline(summary: Json) -> str:
    """As "return 487.0, beside 22.1 for random play and 9.4 for idle play"."""
    members = summary["members"]
    measure, (seeds, score) = scores.measure_of(members), best_setting(members)
    text = "no score" if score is None else f"{_MEASURES[measure]} {number(score)}"
    if costs := [seed[EPISODE_COST] for seed in seeds if seed.get(EPISODE_COST) is not None]:
        text += f" at a cost of {number(scores.iqm(costs))}"
    if score is not None and len(by_setting(members)) > 1:
        text += " with the best setting"
    if measure == scores.RATING:
        return f"{text}, beside 0 for random play"
    known = [
        f"{'' if measure == scores.RETURN else 'a return of '}{number(x)} for {name} play"
        for name, x in summary["baselines"].items()
        if x is not None
    ]
    if known:
        return f"{text}, beside {' and '.join(known)}"
    is_short = summary.get("steps", FEWEST_STEPS) < FEWEST_STEPS
    return f"{text} (no baselines measured{f' under {FEWEST_STEPS:,} steps' * is_short})"
