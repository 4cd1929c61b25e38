"""An on-device env's parameters: fixed, swept over members, drawn per episode, or on a schedule."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import ranges, schedules
from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.core.settings import Setting
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

Values: TypeAlias = dict[str, Array]  # Of the parameters that vary, by name.
ONE_RUN_EACH = (
    "Give it one value. To compare several, use `jaxrl-e2e search --grid` with "
    """--env_params='choice({{"{0}": A}},{{"{0}": B}})'."""
)


@dataclasses.dataclass(frozen=True)
class Variation:
    """The parameters that are data, and so part of each env's state.

    Attributes:
        defaults: Each one's default, for its shape and dtype.
        by_member: The values of those that are swept or have a schedule.
        by_episode: The ranges of the others.
    """

    defaults: Mapping[str, np.ndarray]
    by_member: Mapping[str, tuple[schedules.Float, ...]]
    by_episode: Mapping[str, Range]

    def first_values(self, envs: int) -> Values:
        arrays = schedules.to_arrays(self.by_member)
        return {name: jnp.full(envs, arrays[name][0]) for name in self.by_member}

    def draw(self, key: Array) -> Values:
        """The values for one episode. The elements of an array are drawn independently."""
        drawn = {}
        for number, (name, allowed) in enumerate(self.by_episode.items()):
            subkey, shape = jax.random.fold_in(key, number), self.defaults[name].shape
            values = np.array(allowed.values, np.float32)
            if allowed.kind == "choice":
                drawn[name] = jax.random.choice(subkey, values, shape)
                continue
            margin = 0.0 if self._is_float(name) else 0.499  # Whole numbers are rounded later.
            low, high = values + np.array([-margin, margin], np.float32)
            position = jax.random.uniform(subkey, shape, jnp.float32)
            is_log = allowed.kind == "loguniform"
            drawn[name] = (
                low * (high / low) ** position if is_log else low + (high - low) * position
            )
        return drawn

    def typed(self, values: Mapping[str, Array]) -> Values:
        """Floats in the shape and the kind of their parameters."""

        def cast(name: str, x: Array) -> Array:
            kind = bool if self.defaults[name].dtype == bool else jnp.int32
            x = x if self._is_float(name) else jnp.round(x).astype(kind)
            return jnp.broadcast_to(x, self.defaults[name].shape)

        return {name: cast(name, x) for name, x in values.items()}

    def ends(self, name: str) -> list[float]:
        """The values that a parameter is swept over, and the ends of its schedules or its range."""
        if name in self.by_episode:
            return list(self.by_episode[name].values)
        arrays = schedules.to_arrays({name: self.by_member[name]})
        return np.concatenate(list(arrays.values())).tolist()

    def as_given(self) -> dict[str, object]:
        """The sweeps, schedules and ranges in the form that `--env_params` takes."""
        members = {name: list(x) if len(x) > 1 else x[0] for name, x in self.by_member.items()}
        return members | {name: str(allowed) for name, allowed in self.by_episode.items()}

    def _is_float(self, name: str) -> bool:
        return self.defaults[name].dtype.kind == "f"


def is_varied(value: object, default: Any) -> bool:
    """Whether a given value is a sweep, a range or a schedule. An array takes a list."""
    if np.asarray(default).dtype.kind not in "biuf":
        return False
    if isinstance(value, list | tuple | np.ndarray | jax.Array) and not np.ndim(default):
        return np.ndim(np.asarray(value, object)) == 1
    return schedules.is_schedule(value) or (isinstance(value, str) and "(" in value)


def split(
    given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[dict[str, object], Variation | None]:
    """The fixed values, checked, and the others if there are any."""
    refuse_unknown("env parameter", given, defaults)
    fixed, by_member, by_episode = {}, {}, {}
    for name, value in sorted(given.items()):
        flag, default = Setting(f"env_params {name}", float, False, None), defaults[name]
        if not is_varied(value, default):
            fixed[name] = checked(name, value, default)
        elif isinstance(value, str) and not schedules.is_schedule(value):
            by_episode[name] = ranges.parse(flag, value.strip())
        else:
            values = flag.read(value)
            by_member[name] = values if isinstance(values, tuple) else (values,)
    varied = {name: np.asarray(defaults[name]) for name in (*by_member, *by_episode)}
    variation = Variation(varied, by_member, by_episode)
    for name, default in varied.items():
        for end in variation.ends(name):
            checked(name, end, default.flat[0])
    return fixed, variation if varied else None


def checked(name: str, value: Any, default: object) -> Any:
    """A fixed value, of its default's kind."""
    old, new = np.asarray(default), np.asarray(value)
    if old.dtype.kind not in "biuf":
        return value
    if new.dtype.kind not in "biuf" or (old.dtype.kind != "f" and (new % 1).any()):
        kind = "number" if old.dtype.kind == "f" else "whole number"
        raise UsageError(f"The env argument {name}={value!r} must be a {kind}, as {old} is.")
    return jnp.asarray(new.astype(old.dtype)) if new.ndim else new.astype(old.dtype).item()
