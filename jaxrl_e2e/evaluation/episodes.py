"""Playing whole episodes with frozen policies.

Episodes are played in waves. A wave resets every env with a seed of its own, and counts only the
first episode of each. So short episodes are not favoured, and the number of envs changes nothing.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_e2e import backend
from jaxrl_e2e.backend import resources
from jaxrl_e2e.backend.tuning import CompilerOptions
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import Array, EnvState, Observation
from jaxrl_e2e.program import faults
from jaxrl_e2e.program.acting.actors import Actor, PolicyActor
from jaxrl_e2e.program.acting.blocks import BLOCK, Blocks
from jaxrl_e2e.program.acting.planner import Planner
from jaxrl_e2e.program.acting.rollout import Rollout
from jaxrl_e2e.program.metrics import Outcomes
from jaxrl_e2e.program.state import Lineup
from jaxrl_e2e.program.team import Team
from jaxrl_e2e.storage.stored_policy import StoredAgent

DURING_TRAINING = -1  # A seed that `evaluate` cannot take: best weights are chosen on its episodes.


class Episodes(NamedTuple):
    """[members, episodes]. A return is the scored team's mean, or the first player's."""

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray  # It had not ended at the limit.
    by_team: np.ndarray  # [members, episodes, teams] In the env's order.
    costs: np.ndarray  # The scored team's mean, or 0 if the env does not count them.


def most_host_envs() -> int:
    return max(4 * resources.usable_cores(), 16)


def default_width(env: ProgramEnv, simulations: int = 0) -> int:
    """How many envs play at once. A search keeps a copy of each for every simulation."""
    if env.is_hosted:
        return env.envs_per_simulator if env.envs_per_simulator > 1 else most_host_envs()
    inputs = spaces.size(env.observation_space) * env.num_agents
    return max(min(2**21 // inputs, 4096) // max(simulations // 2, 1), 16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """How episodes are played.

    Attributes:
        greedy: Whether to take the likeliest action in place of a sample.
        max_steps: The step at which an episode is cut.
        width: The most envs that play at once.
        simulations: Of a tree search for each of the members' moves. An opponent has none.
        platform: On which they play.
        compiler_options: For XLA.
        on_progress: Is told how many more episodes are over.
        watch: Gets each block's env states [BLOCK, M * E, ...] and observations [BLOCK, M, N, ...].
    """

    greedy: bool
    max_steps: int
    width: int
    simulations: int = 0
    platform: str = "cpu"
    compiler_options: CompilerOptions | None = None
    on_progress: Callable[[int], object] = lambda count: None
    watch: Callable[[EnvState, Observation], None] | None = None


class Block(NamedTuple):
    """What comes back of a block: each team's outcomes, and what `Rules.watch` needs, if any."""

    outcomes: list[Outcomes]
    env_states: EnvState = None
    observations: Observation = None


class Player:
    """Plays episodes with any members of one run.

    Args:
        env: One that nothing else is stepping.
        teams: The run's.
        rules: How to play.
    """

    def __init__(self, env: ProgramEnv, teams: Mapping[str, Team], rules: Rules):
        self._env, self._teams, self._rules = env, teams, rules
        if rules.simulations:
            env.as_model()
        self._blocks = Blocks(
            env, self._actors, self._summarize, rules.compiler_options, bool(rules.watch)
        )

    def play(
        self, lineup: Lineup, episodes: int, seed: int, device: jax.Device | None = None
    ) -> Episodes:
        """So many episodes of each member. The lineup is on the host."""
        lineup, count = with_unused_seeds(lineup, seed), len(lineup.seed)
        group, envs = _wave_shape(count, episodes, self._rules.width)
        shape = math.ceil(count / group) * group, math.ceil(episodes / envs) * envs
        results = Episodes(
            returns=np.zeros(shape),
            lengths=np.zeros(shape, np.int64),
            cut=np.zeros(shape, bool),
            by_team=np.zeros((*shape, len(self._env.teams))),
            costs=np.zeros(shape),
        )
        for first in range(0, count, group):
            chosen = np.minimum(np.arange(first, first + group), count - 1)
            some = jax.device_put(index_tree(lineup, chosen), device)
            for begun in range(0, episodes, envs):
                wave = self._wave(some, np.arange(begun, begun + envs, dtype=np.int32))
                for whole, part in zip(results, wave, strict=True):
                    whole[first : first + group, begun : begun + envs] = part
                self._rules.on_progress(min(group, count - first) * min(envs, episodes - begun))
        return Episodes(*(x[:count, :episodes] for x in results))

    def compile(self, lineup: Lineup, episodes: int, device: jax.Device) -> jax.stages.Compiled:
        """Compile what `play` would run with these shapes. Returns the part that steps."""
        group, envs = _wave_shape(len(lineup.seed), episodes, self._rules.width)
        some = jax.tree.map(lambda x: jax.ShapeDtypeStruct((group, *x.shape[1:]), x.dtype), lineup)
        return self._blocks.compile(some, envs, device)

    def _wave(self, lineup: Lineup, env_index: np.ndarray) -> Episodes:
        shape, limit = (len(lineup.seed), len(env_index)), self._rules.max_steps
        returns, lengths = np.zeros((*shape, len(self._env.teams))), np.zeros(shape, np.int64)
        running, costs = np.ones(shape, bool), np.zeros(shape)
        scored = list(self._env.teams).index(self._env.scored_team)
        blocks = itertools.islice(self._blocks.play(lineup, env_index), math.ceil(limit / BLOCK))
        for number, block in enumerate(blocks):
            if self._rules.watch:
                self._rules.watch(block.env_states, block.observations)
            teams = jax.tree.map(lambda x: x.reshape(shape[0], BLOCK, shape[1], -1), block.outcomes)
            score = np.stack([team.score.mean(-1, np.float64) for team in teams], -1)
            cost = teams[scored].cost
            stepped = np.any([team.stepped.any(-1) for team in teams], 0)
            ended = np.all([team.game_over.all(-1) for team in teams], 0)
            found = [
                (name, x.any(-1)) for team in teams for name, x in team.faults.items() if x.any()
            ]
            for step in range(min(BLOCK, limit - number * BLOCK)):
                if fault := next((name for name, x in found if x[:, step][running].any()), None):
                    raise faults.error(fault, self._env)
                returns += np.where(running[..., None], score[:, step], 0)
                costs += 0 if cost is None else np.where(running, cost[:, step].mean(-1), 0)
                lengths += running & stepped[:, step]
                running &= ~ended[:, step]
            if not running.any():
                break
        return Episodes(returns[..., scored], lengths, running, returns, costs)

    def _actors(self, lineup: Lineup, env_index: Array) -> Mapping[str, Actor]:
        policies = self._policies(self._teams, lineup, len(env_index))
        if not (simulations := self._rules.simulations):
            return policies
        return {name: Planner(x, self._env, simulations) for name, x in policies.items()}

    def _policies(
        self, teams: Mapping[str, Team], lineup: Lineup, envs: int
    ) -> dict[str, PolicyActor]:
        in_turn = backend.tuning_for(self._rules.platform).evaluates_in_turn(envs)
        return {
            name: PolicyActor(
                team=dataclasses.replace(team, learns=False),
                members=team.members(lineup),
                in_turn=in_turn or isinstance(team.agent, StoredAgent),
                greedy=self._rules.greedy,
            )
            for name, team in teams.items()
        }

    def _summarize(self, played: Rollout[None]) -> Block:
        block = Block([played.outcomes(name)._replace(info={}) for name in self._env.teams])
        if not self._rules.watch:
            return block
        seen = played.steps.teams[self._env.scored_team].observation
        return block._replace(env_states=played.steps.env, observations=seen)


def with_unused_seeds(lineup: Lineup, seed: int) -> Lineup:
    """Training's seeds are never negative, so it has used none of these members' keys."""
    seeds = (lineup.seed.astype(np.int64) + 1_000_003 * seed) % 2**31
    return lineup._replace(seed=(~seeds).astype(np.int32))


def _wave_shape(members: int, episodes: int, width: int) -> tuple[int, int]:
    """The members that play at once, and the envs of each."""
    envs = _even_share(episodes, width)
    return _even_share(members, max(width // envs, 1)), envs


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts that cover `total`."""
    return math.ceil(total / math.ceil(total / most))
