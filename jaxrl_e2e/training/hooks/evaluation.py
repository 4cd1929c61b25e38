"""`--eval_every`: greedy episodes during training, and each member's best weights."""

import dataclasses
import sys

import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import compiler_options, env_options
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.program.state import Lineup
from jaxrl_e2e.storage.array_names import BEST, Arrays, named
from jaxrl_e2e.storage.metric_log import Row, rounded
from jaxrl_e2e.storage.scores import COST_TOLERANCE
from jaxrl_e2e.system.errors import Stopped
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training.hooks.base import Hook, Start, View

EARLIER = "earlier"  # The first word of the stored names of self-play's opponents.


def rules_of(config: Config, program: ShardedProgram, greedy: bool) -> episodes.Rules:
    """How episodes are played during training."""
    options, platform = config.options, program.device.platform
    return episodes.Rules(
        greedy=greedy,
        max_steps=options.eval_max_steps,
        width=episodes.default_width(config.env),
        platform=platform,
        compiler_options=compiler_options(options, platform),
    )


def weights_of(lineup: Lineup) -> Arrays:
    """Its weights and floats, by stored name. Seeds come from the config."""
    return {name: x for name, x in named(lineup).items() if name != "seed"}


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
        self._scored = start.program.update.scored
        training = env_options(options, agent_info=config.env.agent_info)
        first = config.num_members * config.agent.num_envs
        self._env = envs.make(
            options.env, dataclasses.replace(training, logged_info=(), first_index=first)
        )
        self._player = episodes.Player(
            self._env, start.program.update.teams, rules_of(config, start.program, greedy=True)
        )
        if config.has_cost_limit:
            self.columns = ("eval_cost", *self.columns)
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
        lineup = cluster.fetch(view.state.lineup)
        results = np.array(
            cluster.by_leader(lambda: self._unless_stopped(lineup, view.update)), np.float32
        )
        if not len(results):
            return
        for row, values in zip(rows, results.T.tolist(), strict=True):
            row |= dict(zip(self.columns, map(rounded, values), strict=True))
        scores = results[-1]
        if self._config.has_cost_limit:  # Weights that break it are best only until others keep it.
            limit = self._scored.floats(lineup.hyper)["cost_limit"]
            scores = np.where(results[0] > limit * (1 + COST_TOLERANCE), -np.inf, scores)
        self._keep(lineup, scores, view.step)

    def _keep(self, lineup: Lineup, scores: np.ndarray, step: int) -> None:
        now = weights_of(lineup)
        now |= {"score": np.nan_to_num(scores, nan=-np.inf), "step": np.full(len(scores), step)}
        now = {f"{BEST}.{name}": np.asarray(x) for name, x in now.items() if x.size}
        key = f"{BEST}.score"
        better = now[key] >= self.arrays.get(key, -np.inf)  # Of equals, the later has learned more.
        self.arrays = dict(self.arrays) | {
            name: np.where(better.reshape(-1, *[1] * (x.ndim - 1)), x, self.arrays.get(name, x))
            for name, x in now.items()
        }

    def _unless_stopped(self, lineup: Lineup, update: int) -> list[list[float]]:
        """Empty if a stop could not wait for a host env."""
        try:
            return np.array(self._play(lineup, update)).tolist()
        except Stopped:
            return []

    def _play(self, lineup: Lineup, update: int) -> list[np.ndarray]:
        """[members] For each column."""
        count, seed = self._config.options.eval_episodes, episodes.DURING_TRAINING
        played = self._player.play(lineup, count, seed, self._device)
        self._warn_if_cut(played)
        return [played.costs.mean(1), played.returns.mean(1)][-len(self.columns) :]

    def _warn_if_cut(self, played: episodes.Episodes) -> None:
        if played.cut.any() and not self._has_warned:
            limit = self._config.options.eval_max_steps
            warn(f"Some evaluation episodes were cut at --eval_max_steps={limit}.")
            self._has_warned = True

    def close(self) -> None:
        self._env.close()
