"""Floats that change over training. NumPy only, since env workers import the settings.

In the program a member's floats are one dict. One with a schedule has three entries there: its
current value under its name, and its ends under NAME.start and NAME.end.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

_START, _END = ".start", ".end"


@dataclasses.dataclass(frozen=True)
class Linear:
    start: float
    end: float

    def __repr__(self) -> str:
        return f"linear({self.start!r},{self.end!r})"


Float: TypeAlias = float | Linear


def linear(start: float, end: float) -> Any:
    """A linear schedule for any float setting or env parameter.

    `entropy_coef=rl.linear(0.01, 0)` is the same as `--entropy_coef='linear(0.01,0)'`.

    Args:
        start: The value in the first update.
        end: The value from `schedule_steps` on, which by default is the end of the run.
    """
    return Linear(start, end)


def is_schedule(value: object) -> bool:
    """Whether a value is a schedule, or the text of one."""
    is_text = isinstance(value, str) and re.match(r"\s*linear\s*\(", value) is not None
    return is_text or isinstance(value, Linear)


def ends_of(schedule: object) -> Sequence[object]:
    """The ends of a schedule or of its text, unchecked. There are two if it is well formed."""
    if isinstance(schedule, Linear):
        return schedule.start, schedule.end
    match = re.fullmatch(r"\s*linear\s*\((.*)\)\s*", str(schedule))
    return match[1].split(",") if match else ()


def to_arrays(by_member: Mapping[str, Sequence[Float]]) -> dict[str, np.ndarray]:
    """The program's dict of floats at the start of training, as arrays [members]."""
    arrays = {}
    for name, values in by_member.items():
        ends = [(x.start, x.end) if isinstance(x, Linear) else (x, x) for x in values]
        start, end = np.array(ends, np.float32).T
        arrays[name] = start
        if any(isinstance(x, Linear) for x in values):
            arrays |= {name + _START: start, name + _END: end}
    return arrays


def from_floats(floats: Mapping[str, float]) -> dict[str, Float]:
    """The inverse of `to_arrays`, for one member."""
    plain: dict[str, Float] = {n: x for n, x in floats.items() if not n.endswith((_START, _END))}
    return plain | {n: Linear(floats[n + _START], floats[n + _END]) for n in scheduled(floats)}


def scheduled(floats: Mapping[str, object]) -> list[str]:
    """The names in the program's dict that have a schedule."""
    return sorted(name for name in floats if name + _START in floats)


def entries(name: str, floats: Mapping[str, object]) -> list[str]:
    """The keys that one float has in the program's dict."""
    return [entry for entry in (name, name + _START, name + _END) if entry in floats]


def is_rate(name: str) -> bool:
    return name.endswith("learning_rate")


def at(floats: Mapping[str, Any], progress: Any, decay: Any = None) -> dict[str, Any]:
    """The program's dict with the values at this point. Learning rates follow `decay`, if given."""

    def value(name: str) -> Any:
        position = decay if is_rate(name) and decay is not None else progress
        return floats[name + _START] + position * (floats[name + _END] - floats[name + _START])

    return dict(floats) | {name: value(name) for name in scheduled(floats)}


class Timeline(NamedTuple):
    """How far the schedules have come at each update, from 0 to 1. The fields are scalars.

    When a run is extended, its schedules go on from where they were, and stretch to the new end.

    Attributes:
        end: The update at which schedules end.
        decay_end: The update at which the learning rates' schedules end.
        start: The update at which the run was last extended.
        progress: How far the schedules had come by then.
        decay: How far the learning rates' schedules had come by then.
        recovery: If the rates had decayed to nothing: the share of the way that they rise in each
            update, toward those of a run that had its new length from the start.
    """

    end: Any
    decay_end: Any
    start: Any = 0
    progress: Any = 0
    decay: Any = 0
    recovery: Any = 0

    def as_arrays(self) -> "Timeline":
        return Timeline(*map(np.float32, self))

    def at(self, update: Any) -> tuple[Any, Any]:
        """The progress and the decay in an update, which is given as a float32."""

        def from_start(value: Any, end: Any) -> Any:
            return (value + (1 - value) * (update - self.start) / (end - self.start)).clip(0, 1)

        decay = from_start(self.decay, self.decay_end)
        recovered = ((update - self.start + 1) * self.recovery).clip(0, 1)
        decay += recovered * (update / self.decay_end - decay)
        return from_start(self.progress, self.end), decay
