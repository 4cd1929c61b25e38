"""Hooks: all work that the host does between chunks of updates, apart from logging and saving."""

import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.config.config import Config
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.program.state import State
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.storage.metric_log import Row
from jaxrl_e2e.training.output.console import Console


class Start(NamedTuple):
    """A run that is about to train. A hook is made from it, and may still refuse the run.

    Attributes:
        config: Its settings.
        program: Its compiled program.
        state: Only its shapes.
        run_dir: Nothing in it may change before `Hook.begin`.
        checkpoint: From which it resumes, if any.
        console: For messages.
    """

    config: Config
    program: ShardedProgram
    state: State
    run_dir: RunDir
    checkpoint: Checkpoint | None
    console: Console

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


class View(NamedTuple):
    """What a hook sees of the loop. The state is valid only until the hook returns."""

    update: int
    step: int
    state: State


class Hook:
    """Does nothing. A subclass acts at fixed updates, so that a resume stays exact.

    Every process calls its hooks alike, and in the same order.

    Attributes:
        arrays: Saved in every checkpoint, by stored name.
    """

    arrays: Mapping[str, np.ndarray] = {}

    def begin(self) -> None:
        """Called once the run is certain to go on."""

    def next_log_point(self, update: int) -> int:
        """The first later update that must be a log point."""
        return sys.maxsize

    def before_chunk(self, view: View) -> State | None:
        """It may return another state to go on from."""

    def at_log_point(self, view: View, rows: list[Row]) -> None:
        """Called before the rows are written. It may add columns."""

    def stop_reason(self, rows: list[Row]) -> str | None:
        """Called after they are written. Any reason, or any exception, saves and stops the run."""

    def close(self) -> None:
        """Called however the run ends."""


MakeHook = Callable[[Start], Hook]
CALLBACK = "the callback"


class Callback(Hook):
    """Gives a function the rows of each log point. If it returns True, the run stops."""

    def __init__(self, function: Callable[[list[Row]], object]):
        self._function = function

    def stop_reason(self, rows: list[Row]) -> str | None:
        return CALLBACK if self._function(rows) else None
