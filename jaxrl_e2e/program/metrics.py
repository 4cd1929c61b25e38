"""The episode metrics of a rollout. Each metric is a sum and a weight, so spans add up exactly."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.core.types import SOLE_TEAM, Array
from jaxrl_e2e.program.faults import FAULTS
from jaxrl_e2e.program.statistics.compensated import CompensatedSum

LEARNING_RATE, EPISODE_COST = "learning_rate", "episode_cost"
ACHIEVEMENT = "achievement/"  # Starts a column: the percentage of episodes that reached one.


def team_column(team: str, metric: str) -> str:
    """The name under which a team's metric is logged. All teams' faults are counted together."""
    return metric if team == SOLE_TEAM or metric in FAULTS else f"team/{team}/{metric}"


class Mean(NamedTuple):
    """A metric: `total / weight`, both scalars."""

    total: Array
    weight: Array


Metrics = dict[str, Mean]


def of_all_teams(by_team: Mapping[str, Metrics], scored_team: str) -> Metrics:
    """Each team's metrics under its columns, and the scored team's also under their plain names."""
    columns: Metrics = {}
    for team, metrics in by_team.items():
        for name, x in metrics.items():
            column = team_column(team, name)
            columns[column] = jax.tree.map(jnp.add, columns[column], x) if column in columns else x
    return by_team[scored_team] | columns


class Outcomes(NamedTuple):
    """One member's rollout as the logs see it. Every array is [T, N].

    Attributes:
        score: The reward to report.
        in_episode: The step belongs to a reported episode, and is not the reset after it.
        stepped: Its env took an action, unlike in the reset after a lost life.
        game_over: The reported episode ended.
        faults: Where the env has made each kind of mistake. They are counted, but not logged.
        info: The values of the env's `info_keys`.
        cost: That of each step, if the agent asks for it.
    """

    score: Array
    in_episode: Array
    stepped: Array
    game_over: Array
    faults: dict[str, Array]
    info: dict[str, Array]
    cost: Array | None = None


class EpisodeStats(NamedTuple):
    """[N] The score, the length and any cost so far of each slot's current episode.

    With staggered starts, `is_partial` marks one that began before training, and does not count.
    """

    score: CompensatedSum
    length: CompensatedSum
    is_partial: Array | None = None
    cost: CompensatedSum | None = None

    @classmethod
    def zeros(cls, shape: tuple[int, ...], counts_cost: bool = False) -> "EpisodeStats":
        cost = CompensatedSum.zeros(shape) if counts_cost else None
        return cls(CompensatedSum.zeros(shape), CompensatedSum.zeros(shape), cost=cost)


def episode_metrics(stats: EpisodeStats, outcomes: Outcomes) -> tuple[EpisodeStats, Metrics]:
    """The statistics after a rollout, and its metrics.

    It needs no scan: every step up to a slot's last game over belongs to an episode that has ended.
    """
    in_episode = outcomes.in_episode
    ends, stepped = outcomes.game_over & in_episode, outcomes.stepped & in_episode
    time = jnp.arange(len(ends))[:, None]
    is_whole, is_partial = jnp.bool_(True), None
    if stats.is_partial is not None:
        is_whole = ~stats.is_partial | (time > jnp.where(ends, time, len(ends)).min(0))
        is_partial, ends = stats.is_partial & ~ends.any(0), ends & is_whole
    last_end = jnp.where(ends, time, -1).max(0)
    any_ended, is_ended = last_end >= 0, time <= last_end

    def split(running: CompensatedSum, x: Array) -> tuple[CompensatedSum, Array]:
        """The running sum of the current episodes, and the total of those that have ended."""
        x = jnp.where(is_whole, x, 0.0)
        ended = jnp.where(any_ended, running.high + jnp.where(is_ended, x, 0.0).sum(0), 0.0).sum()
        kept = CompensatedSum(*(jnp.where(any_ended, 0.0, part) for part in running))
        return kept.add(jnp.where(is_ended, 0.0, x).sum(0)), ended

    def count(where: Array) -> Array:
        return where.sum(dtype=jnp.float32)

    def mean(x: Array, where: Array) -> Mean:
        return Mean(jnp.where(where, x, 0.0).sum(), count(where))

    scores = jnp.where(in_episode, outcomes.score, 0.0)
    score, ended_score = split(stats.score, scores)
    length, ended_length = split(stats.length, stepped.astype(jnp.float32))
    metrics = {
        "episode_return": Mean(ended_score, count(ends)),
        "episode_length": Mean(ended_length, count(ends)),
        "reward_per_step": Mean(scores.sum(), count(stepped)),
    }
    cost = stats.cost
    if cost is not None and outcomes.cost is not None:
        cost, ended_cost = split(cost, outcomes.cost)
        metrics[EPISODE_COST] = Mean(ended_cost, count(ends))
    metrics |= {name: Mean(count(x), jnp.float32(1)) for name, x in outcomes.faults.items()}
    for key, x in outcomes.info.items():
        final = mean(x, ends & ~jnp.isnan(x))
        if key.startswith(ACHIEVEMENT):
            metrics[key] = final
        else:
            metrics |= {f"info/{key}": mean(x, stepped & ~jnp.isnan(x)), f"final_info/{key}": final}
    return EpisodeStats(score, length, is_partial, cost), metrics
