"""Envs with goals, in the convention of Gymnasium-Robotics."""

from collections.abc import Callable
from typing import NamedTuple

from jaxrl_e2e.core.types import Array

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # Parts of an observation.
# From achieved and desired goals [..., size] to [...].
Comparison = Callable[[Array, Array], Array]


class Goals(NamedTuple):
    """What a step would have given, had its goal been another. Goals are flat and as stored.

    Attributes:
        reward: From the env's `compute_reward`.
        is_ending: From its `compute_terminated`, or None if it has none.
    """

    reward: Comparison
    is_ending: Comparison | None
