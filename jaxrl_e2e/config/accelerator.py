"""How a run grows to fill a GPU or TPU, which steps thousands of envs as fast as a few."""

import math
from typing import NamedTuple

from jaxrl_e2e.config.auto import Choice
from jaxrl_e2e.config.task import SHAPE_FLAGS
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.settings import Values

_MOST_ENVS, _MOST_HOST_ENVS = 4096, 128  # Of all members together.
_MOST_ROLLOUT_BYTES = 2**30
_MOST_WITH_REPLAY = 8  # A replay's minibatches gain little from growing further.
_FEWEST_UPDATES = 1000  # That a run keeps, if it grows without taking more steps.
_IN_ENV_STEPS = "total_steps", "warmup_steps", "schedule_steps"


class Run(NamedTuple):
    """What decides how far a run may grow.

    Attributes:
        values: The settings that it would have on a CPU, but for the user's.
        given: The user's flags.
        env: Open.
        members: Seeds times the values of any sweeps.
        keeps_steps: Whether the number of its steps is part of a benchmark's protocol.
    """

    values: Values
    given: Values
    env: ProgramEnv
    members: int
    keeps_steps: bool


def grown(run: Run) -> list[Choice]:
    """The settings that fill the device. There are none if the user has shaped the batch."""
    if run.given.keys() & {*SHAPE_FLAGS, "gradient_steps"} or run.env.envs_per_simulator > 1:
        return []
    return (
        _in_as_many_steps(run) if run.env.is_hosted or run.keeps_steps else _in_as_many_updates(run)
    )


def _in_as_many_updates(run: Run) -> list[Choice]:
    """Every update has more data, and takes about as long. So the run learns at least as much."""
    values, has_replay = run.values, "gradient_steps" in run.values
    limits = [_room(run, _MOST_ENVS), _MOST_WITH_REPLAY if has_replay else math.inf]
    limits.append(run.given.get("total_steps", math.inf) / values["total_steps"])
    if (factor := _power_of_two(min(limits))) == 1:
        return []
    names = [name for name in ("num_envs", "minibatch_size", *_IN_ENV_STEPS) if name in values]
    larger = {name: factor * values[name] for name in names}
    larger |= {"gradient_steps": values["gradient_steps"] / factor} if has_replay else {}
    return [Choice(f"{factor} times the data in each update fills the accelerator", larger)]


def _in_as_many_steps(run: Run) -> list[Choice]:
    """More envs act at once, and minibatches keep their size, so the gradient steps stay."""
    values = run.values
    if "num_minibatches" not in values:
        return []
    updates = (values | run.given)["total_steps"] / (values["num_envs"] * values["rollout_length"])
    factor = _power_of_two(min(_room(run, _MOST_HOST_ENVS), updates / _FEWEST_UPDATES))
    larger = {name: factor * values[name] for name in ("num_envs", "num_minibatches")}
    reason = f"{factor} times the envs keep the accelerator busier"
    return [Choice(reason, larger)] if factor > 1 else []


def _room(run: Run, most_envs: int) -> float:
    """By what factor the envs may grow."""
    slots = run.members * run.values["num_envs"] * run.env.num_agents
    parts = spaces.leaves(run.env.observation_space)
    observation = sum(math.prod(part.shape) * part.stored_dtype.itemsize for part in parts)
    rollout = slots * run.values["rollout_length"] * observation
    return min(most_envs / slots, _MOST_ROLLOUT_BYTES / rollout)


def _power_of_two(most: float) -> int:
    return 2 ** int(math.log2(max(most, 1)))
