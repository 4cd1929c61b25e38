"""`--eval_every`: greedy episodes during training, and each member's best weights."""

import dataclasses
import sys
from typing import Any

import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import compiler_options, env_options
from jaxrl_e2e.core.types import ProgramEnv
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.program.state import Member
from jaxrl_e2e.storage.array_names import BEST, named
from jaxrl_e2e.storage.metric_log import Row, rounded
from jaxrl_e2e.system.errors import Stopped
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training.hooks.base import Hook, Start, View

EARLIER = "earlier"  # The first word of the stored names of self-play's opponents.


def player_arguments(config: Config, program: ShardedProgram, greedy: bool) -> tuple[Any, ...]:
    """Those of a `Player`, after its env."""
    options, platform = config.options, program.device.platform
    how = greedy, options.eval_max_steps, platform, compiler_options(options, platform)
    return *program.update.policies, *how


def greedy_player(env: ProgramEnv, config: Config, program: ShardedProgram) -> episodes.Player:
    return episodes.Player(env, *player_arguments(config, program, greedy=True))


class BestWeights(Hook):
    """Keeps each member's best weights in every checkpoint, even once evaluation is turned off."""

    def __init__(self, start: Start):
        self.arrays = (
            start.checkpoint.on_host((f"{BEST}.", f"{EARLIER}.")) if start.checkpoint else {}
        )


class Evaluator(BestWeights):
    """Plays with separate envs and keys, and only reads the state, so training stays as it was.

    Attributes:
        columns: Those that it adds to the rows. The last decides which weights are best.
    """

    columns: tuple[str, ...] = ("eval_return",)

    def __init__(self, start: Start):
        super().__init__(start)
        config, options = start.config, start.config.options
        self._config, self._has_warned = config, False
        training = env_options(options)
        first = config.num_members * config.agent.num_envs
        self._env = envs.make(
            options.env, dataclasses.replace(training, info_keys=(), first_index=first)
        )
        self._player = greedy_player(self._env, config, start.program)
        self._device = start.program.mesh.local_devices[0]

    def next_log_point(self, update: int) -> int:
        return self._config.next_multiple(update, self._config.options.eval_every or sys.maxsize)

    def _is_due(self, update: int) -> bool:
        return not self._config.options.eval_every or self.next_log_point(update - 1) == update

    def at_log_point(self, view: View, rows: list[Row]) -> None:
        for row in rows:
            row |= dict.fromkeys(self.columns)
        if not self._is_due(view.update):
            return
        members = cluster.fetch(view.state.members.for_acting())
        results = np.array(
            cluster.by_leader(lambda: self._unless_stopped(members, view.update)), np.float32
        )
        if not len(results):
            return
        for row, values in zip(rows, results.T.tolist(), strict=True):
            row |= dict(zip(self.columns, map(rounded, values), strict=True))
        self._keep(members, results[-1], view.step)

    def _keep(self, members: Member, scores: np.ndarray, step: int) -> None:
        now = named(members.learner, "learner") | named(members.hyper, "hyper")
        now |= {"score": np.nan_to_num(scores, nan=-np.inf), "step": np.full(len(scores), step)}
        now = {f"{BEST}.{name}": np.asarray(x) for name, x in now.items() if x.size}
        key = f"{BEST}.score"
        better = now[key] >= self.arrays.get(key, -np.inf)  # Of equals, the later has learned more.
        self.arrays = dict(self.arrays) | {
            name: np.where(better.reshape(-1, *[1] * (x.ndim - 1)), x, self.arrays.get(name, x))
            for name, x in now.items()
        }

    def _unless_stopped(self, members: Member, update: int) -> list[list[float]]:
        """Empty if a stop could not wait for a host env."""
        try:
            return np.array(self._play(members, update)).tolist()
        except Stopped:
            return []

    def _play(self, members: Member, update: int) -> list[np.ndarray]:
        """[members] For each column."""
        played = self._player.play(members, *self._play_arguments(episodes.DURING_TRAINING))
        self._warn_if_cut(played)
        return [played.returns.mean(1)]

    def _play_arguments(self, seed: int) -> tuple[Any, ...]:
        """The arguments of `Player.play` after the members."""
        count, width = self._config.options.eval_episodes, episodes.default_width(self._env)
        return count, seed, width, lambda _: None, self._device

    def _warn_if_cut(self, played: episodes.Episodes) -> None:
        if played.cut.any() and not self._has_warned:
            limit = self._config.options.eval_max_steps
            warn(f"Some evaluation episodes were cut at --eval_max_steps={limit}.")
            self._has_warned = True

    def close(self) -> None:
        self._env.close()
