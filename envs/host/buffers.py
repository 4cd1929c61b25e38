"""The arrays that carry a host env's actions and results. No JAX: workers import this."""

import dataclasses
import math
from collections.abc import Hashable
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.padding import Padding


class Column:
    """The columns of `Buffers.scalars`. From `INFO` on, they hold the values of `info_keys`."""

    REWARD, TERMINATED, TRUNCATED, FIRST, SCORE, GAME_OVER, INFO = range(7)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a host env's buffers hold."""

    name: str
    observation_space: spaces.Space  # Without the mask.
    action_space: spaces.ActionSpace
    info_keys: tuple[str, ...]
    masked: bool = False
    ignores_mask: bool = False  # The env may give one, but --nomask_actions turns it off.
    has_mask_method: bool = False  # The mask comes from the env's `action_masks()`.
    agents: tuple[Hashable, ...] | None = None  # Their ids, in a multi-agent env.
    action_repeat: int = 1
    padding: Padding | None = None  # If the agents differ in their spaces.
    shows_state: bool = False  # The observation has the env's `state()`, for a central critic.
    has_turns: bool = False  # The last of `info_keys` holds the player to move.
    has_waits: bool = False  # The last of `info_keys` holds `TimeStep.waiting`.
    vector_size: int | None = None  # The envs of one vector env; 0 if its factory takes `num_envs`.
    declares_autoreset: bool = True  # A vector env says in its metadata when it resets.
    can_save: bool = False  # The env has `get_state` and `set_state`.

    @property
    def num_agents(self) -> int:
        return len(self.agents) if self.agents else 1

    def column_of(self, info_key: str) -> int:
        return Column.INFO + self.info_keys.index(info_key)

    @property
    def sent_dtype(self) -> np.dtype:
        """The dtype of actions on their way from the device."""
        return np.dtype(np.int32 if isinstance(self.action_space, spaces.Discrete) else np.float32)


class Buffers:
    """One row per slot, all in one block of memory, which processes may share."""

    def __init__(self, layout: Layout, envs: int, memory: SharedMemory | None = None):
        self._memory = memory  # The arrays do not keep it mapped.
        slots, self.nbytes = envs * layout.num_agents, 0

        def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
            start, shape = self.nbytes, (slots, *shape)
            self.nbytes += math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / 64) * 64
            return np.ndarray(shape, dtype, memory.buf, start) if memory else np.zeros(shape, dtype)

        self.observation = spaces.map_leaves(
            lambda _, part: allocate(part.shape, part.stored_dtype), layout.observation_space
        )
        self.scalars = allocate((Column.INFO + len(layout.info_keys),), np.float32)
        self.mask = allocate((layout.action_space.size,), bool) if layout.masked else None
        self.action = allocate(layout.action_space.shape, layout.action_space.dtype)
        self.is_idle = allocate((), bool)[:: layout.num_agents]  # [envs] These skip the step.
        self.results = self.observation, self.scalars, self.mask


class Pool(Protocol):
    """The simulators of one device. The first `recv` gives the reset."""

    buffers: Buffers

    def kill(self) -> None:
        """End a `recv` that is waiting, if that can be done. It is called from another thread."""

    def reset(self, seeds: list[int]) -> None:
        """Start new episodes, in place of a step."""

    def send(self) -> None:
        """Start a step with `buffers.action`, in the envs that are not idle."""

    def recv(self) -> None:
        """Wait until the buffers show its result."""

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Between steps, a method of each `EnvBatch`. Only Python envs have that."""

    def render(self) -> np.ndarray:
        """The first env as RGB pixels, or an empty array."""

    def close(self) -> None: ...
