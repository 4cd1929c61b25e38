"""Logged arrays as the env's spaces have them. What does not fit is refused, with its row."""

from collections.abc import Callable

import numpy as np

from jaxrl_e2e.config.demonstrations import Logs
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.spaces import Box, Discrete, Leaf, Nest
from jaxrl_e2e.system.errors import UsageError

_ROUNDING = 1e-3  # By which an action may pass a bound, as a share of its range.


class Fields:
    """Reads fields as arrays [rows, ...]. With several agents, each one's steps follow the last's.

    Attributes:
        steps: The rows of the logs, as they were given.
        is_real: [rows] False for an agent that was not in the episode. Such rows are not checked.
    """

    def __init__(self, logs: Logs, num_agents: int):
        self._logs, self._agents = logs, (num_agents,) if num_agents > 1 else ()
        self.require("observation", "action")
        self.steps = len(next(x for name, x in logs.items() if name.startswith("observation")))
        if not self.steps:
            raise UsageError("They hold no step.")
        self.is_real = np.ones(self.steps * num_agents, bool)
        self.is_real = self.flag("valid", default=True)

    def has(self, field: str) -> bool:
        return any(name.partition(".")[0] == field for name in self._logs)

    def require(self, *fields: str) -> None:
        if missing := [field for field in fields if not self.has(field)]:
            raise UsageError(
                f"They have no array {missing[0]}. This agent needs {', '.join(fields)}, as "
                "rl.rollout gives them."
            )

    def refuse(self, is_wrong: np.ndarray, cause: Callable[[int], str]) -> None:
        """Raise for the first real row in which any element of `is_wrong` [rows, ...] is true."""
        rows = np.flatnonzero(is_wrong.reshape(len(is_wrong), -1).any(1) & self.is_real)
        if rows.size:
            agent = f" of agent {rows[0] // self.steps}" if self._agents else ""
            raise UsageError(f"In row {rows[0] % self.steps}{agent}, {cause(rows[0])}")

    def flag(self, name: str, default: bool = False) -> np.ndarray:
        if not self.has(name):
            return np.full(len(self.is_real), default)
        x = self._shaped(name, ())
        self.refuse((x != 0) & (x != 1), lambda row: f"{name} is {x[row]}. It must be 0 or 1.")
        return x == 1

    def reward(self) -> np.ndarray:
        return self._finite("reward", self._shaped("reward", ())).astype(np.float32)

    def mask(self, size: int) -> np.ndarray:
        in_observation = f"observation.{spaces.MASK_KEY}"
        if in_observation in self._logs:
            return self._shaped(in_observation, (size,)) != 0
        self.require(spaces.MASK_KEY)
        return self._shaped(spaces.MASK_KEY, (size,)) != 0

    def observation(self, field: str, space: spaces.Space, is_unused: np.ndarray) -> Nest:
        """In the stored dtypes. A row that `is_unused`, as a terminal one is, may hold anything."""

        def part(path: str, leaf: Leaf) -> np.ndarray:
            name = spaces.dotted(path)
            x = self._shaped(name, leaf.shape)
            is_ignored = is_unused.reshape(-1, *[1] * len(leaf.shape))
            x = self._finite(name, np.where(is_ignored & ~np.isfinite(x), 0, x))
            if leaf.stored_dtype.kind == "f":  # Many envs pass their own bounds a little.
                slack = np.where(leaf.high > leaf.low, leaf.high - leaf.low, np.inf)
                is_outside = (x < leaf.low - slack) | (x > leaf.high + slack)
            elif isinstance(leaf, Discrete):
                is_outside = spaces.out_of_range(leaf, x) | (x != np.rint(x))
            else:
                is_outside = (x < 0) | (x > 255) | (x != np.rint(x))
            self._refuse_outside(name, x, leaf, is_outside & ~is_ignored)
            return x.astype(leaf.stored_dtype)

        return spaces.map_leaves(part, space, path=field)

    def action(self, space: spaces.ActionSpace) -> np.ndarray:
        """As a head samples it: choices count from 0, and the bounds of a box lie at -1 and 1."""
        found: dict[type, list[np.ndarray]] = {Discrete: [], Box: []}

        def part(path: str, leaf: Leaf) -> None:
            name = spaces.dotted(path)
            x = self._finite(name, self._shaped(name, leaf.shape)).astype(np.float64)
            if isinstance(leaf, Discrete):
                is_outside, x_for_head = (
                    (x < leaf.low) | (x > leaf.high) | (x % 1 != 0),
                    x - leaf.low,
                )
            else:
                low, high = (
                    np.where(leaf.bounded, leaf.low, -1),
                    np.where(leaf.bounded, leaf.high, 1),
                )
                slack = _ROUNDING * (high - low)
                is_outside = (x < leaf.low - slack) | (x > leaf.high + slack)
                within = np.clip(x, leaf.low, leaf.high)
                x_for_head = (2 * within - high - low) / np.where(high > low, high - low, 1)
            self._refuse_outside(name, x, leaf, is_outside)
            found[type(leaf)].append(x_for_head.reshape(len(x), -1))

        nest = space.parts if isinstance(space, spaces.Composite) else space
        spaces.map_leaves(part, nest, path="action")
        action = np.concatenate([*found[Discrete], *found[Box]], 1).astype(space.stored_dtype)
        return action if space.shape or isinstance(space, Box) else action[:, 0]

    def _refuse_outside(self, name: str, x: np.ndarray, leaf: Leaf, is_outside: np.ndarray) -> None:
        self.refuse(
            is_outside,
            lambda row: (
                f"{name} holds {np.ravel(x[row])[np.ravel(is_outside[row])][0]:g}, outside the "
                f"env's {leaf}. Give it in the env's units, or correct the env's space."
            ),
        )

    def _finite(self, name: str, x: np.ndarray) -> np.ndarray:
        is_bad = ~(abs(x) <= np.finfo(np.float32).max) if x.dtype.kind == "f" else x != x
        self.refuse(is_bad, lambda row: f"{name} is not a finite number. Correct or remove it.")
        return np.where(is_bad, 0, x)

    def _shaped(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Axes of length 1 may be missing or extra."""
        if name not in self._logs:
            raise UsageError(f"They have no array {name}, but only {', '.join(self._logs)}.")
        x, wanted = self._logs[name], (self.steps, *self._agents, *shape)
        if len(x) != self.steps or [n for n in x.shape if n != 1] != [n for n in wanted if n != 1]:
            raise UsageError(
                f"Their {name} has shape {x.shape}, but {self.steps} rows of this env have "
                f"{wanted}. Give every array one row per step, from the env that is trained on."
            )
        x = x.reshape(wanted).astype(np.uint8 if x.dtype == bool else x.dtype, copy=False)
        return x.swapaxes(0, 1).reshape(-1, *shape) if self._agents else x
