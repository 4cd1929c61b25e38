"""Successive halving (Jamieson and Talwalkar 2016): which trials of a bracket train further.

All trials of a bracket pause at a rung, and only the best go on to the next. A full bracket costs
the steps of 12 * 0.2 + 3 * 0.3 + 0.5 = 3.8 runs, whatever its scores are.
"""

import math
from collections.abc import Mapping

from jaxrl_e2e.searching import curves as scoring
from jaxrl_e2e.searching.curves import END, Curves

BRACKET = 12  # Trials that compete with each other.
RUNGS = {2: 3, 5: 1}  # By the tenth of training at which they pause: how many of them go on.


def leaders(
    curves: Mapping[int, Curves], size: int, measure: str | None, minimize: bool
) -> tuple[list[int], int]:
    """The trials that must train next, and until which tenth. None must once a winner has ended.

    Args:
        curves: By number, those of a bracket's trials that have neither failed nor been pruned.
        size: How many trials the bracket began with.
        measure: What the search ranks by, if that is known yet.
        minimize: Whether lower is better.
    """
    for tenth, count in RUNGS.items():
        if behind := [number for number in curves if scoring.reached(curves[number]) < tenth]:
            return behind, tenth
        _, scores = scoring.compared(curves, tenth, measure)
        if scores:  # Of trials that tie, the earlier goes on.
            order = sorted(scores, key=scores.__getitem__, reverse=not minimize)
            curves = {n: curves[n] for n in order[: math.ceil(count * size / BRACKET)]}
    return [number for number in curves if scoring.reached(curves[number]) < END], END
