"""Trials' scores along the way, and comparing them at the same step."""

from collections.abc import Mapping

from jaxrl_e2e.storage.scores import PER_STEP, RETURN

Curves = Mapping[str, list[float | None]]  # By measure: the score at each tenth of a trial.
END = 10  # The last tenth.


def reached(curves: Curves) -> int:
    """How many tenths of its steps a trial has trained for."""
    return max(map(len, curves.values()), default=0)


def compared(
    trials: Mapping[int, Curves], tenth: int, measure: str | None
) -> tuple[str, dict[int, float]]:
    """A measure, and its value at a tenth for the trials that have one, by their numbers.

    While some trial has ended no episode, reward per step stands in for the return.
    """

    def scores(name: str) -> dict[int, float]:
        known = {number: dict(enumerate(x.get(name, ()), 1)) for number, x in trials.items()}
        return {number: y for number, x in known.items() if (y := x.get(tenth)) is not None}

    measure = measure or RETURN
    if measure == RETURN and len(scores(RETURN)) < len(scores(PER_STEP)):
        measure = PER_STEP
    return measure, scores(measure)
