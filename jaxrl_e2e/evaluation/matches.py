"""Two policies in one game: a game of turns, or an env with two teams.

The member has the first seat in episodes with an even number, and the second in the others. The
first seat moves first, or is the env's first team.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import select_rows
from jaxrl_e2e.core.types import Array, Clock, Noise, TimeStep
from jaxrl_e2e.evaluation.episodes import Episodes, Player, Rules
from jaxrl_e2e.program.acting.actors import Actor, Decision, RandomActor
from jaxrl_e2e.program.state import ActorState, Lineup
from jaxrl_e2e.program.team import Team
from jaxrl_e2e.system.errors import UsageError

RANDOM = "random"
_ELO_SCALE = 400  # A lead of this many points is odds of ten to one.


class Results(NamedTuple):
    """[members, episodes] An episode is won by the side with the higher return."""

    episodes: Episodes
    own: np.ndarray
    opponent: np.ndarray

    @property
    def counts(self) -> dict[str, np.ndarray]:
        """[members]"""
        lead = self.own - self.opponent
        return {"wins": (lead > 0).sum(1), "draws": (lead == 0).sum(1), "losses": (lead < 0).sum(1)}

    @property
    def points(self) -> np.ndarray:
        """[members] One for a win, and a half for a draw."""
        return self.counts["wins"] + self.counts["draws"] / 2


@dataclasses.dataclass(frozen=True)
class _Match(Actor):
    """Both sides decide for every slot, and the one in that seat acts. Each has its own memory.

    Attributes:
        ours: The member's actor.
        theirs: The opponent's.
        our_seat: [E] The member's seat in each env.
        team_number: With two teams, the seat of this one. In a game of turns, the mover's counts.
    """

    ours: Actor
    theirs: Actor
    our_seat: Array
    team_number: int

    @property
    def plans(self) -> bool:
        return self.ours.plans or self.theirs.plans

    def by_seat(self) -> Actor:
        return dataclasses.replace(self, ours=self.ours.by_seat(), theirs=self.theirs.by_seat())

    def start(self, timestep: TimeStep) -> ActorState:
        memory = self.ours.start(timestep).memory, self.theirs.start(timestep).memory
        return ActorState(timestep, memory)

    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> tuple[Noise, Noise]:
        ours, theirs = (x.draw_noise(clock, slot_index, length) for x in (self.ours, self.theirs))
        return ours, theirs

    def act(self, state: ActorState, noise: tuple[Noise, Noise]) -> tuple[Decision, ActorState]:
        ours, our_state = self.ours.act(state._replace(memory=state.memory[0]), noise[0])
        theirs, their_state = self.theirs.act(state._replace(memory=state.memory[1]), noise[1])
        seat = self.team_number if state.timestep.player is None else state.timestep.player
        is_ours = jnp.broadcast_to(seat == self.our_seat, (len(ours.action), len(self.our_seat)))
        action = jax.vmap(select_rows)(is_ours, ours.action, theirs.action)
        return Decision(action), state._replace(memory=(our_state.memory, their_state.memory))

    def to_env(self, action: Array) -> Array:
        return self.ours.to_env(action)


class MatchPlayer(Player):
    """A `Player` whose members each play their `Lineup.opponent`.

    Args:
        env: With two sides.
        teams: The run's.
        rules: How to play.
        opponents: The teams of the opponent's run, or None for a random player.
    """

    def __init__(
        self,
        env: ProgramEnv,
        teams: Mapping[str, Team],
        rules: Rules,
        opponents: Mapping[str, Team] | None,
    ):
        if not env.has_turns and len(env.teams) != 2:
            raise UsageError(
                "--against needs a game with two sides: one of turns, or an env with two teams."
            )
        super().__init__(env, teams, rules)
        self._opponents = opponents

    def match(self, lineup: Lineup, games: int, seed: int, device: jax.Device) -> Results:
        """So many games of each member. An odd number gains one."""
        played = self.play(lineup, games + games % 2, seed, device)
        sides = played.by_team * np.array([1, -1]) if self._env.has_turns else played.by_team
        game = np.arange(sides.shape[1])
        return Results(played, sides[:, game, game % 2], sides[:, game, 1 - game % 2])

    def _actors(self, lineup: Lineup, env_index: Array) -> dict[str, Actor]:
        ours = super()._actors(lineup, env_index)
        theirs: Mapping[str, Actor] = {
            name: RandomActor(team.model.head, team.seed(lineup.seed))
            for name, team in self._teams.items()
        }
        if self._opponents and lineup.opponent:
            opponent = lineup.opponent._replace(seed=lineup.seed)
            theirs = self._policies(self._opponents, opponent, len(env_index))
        return {
            name: _Match(ours[name], theirs[name], our_seat=env_index % 2, team_number=number)
            for number, name in enumerate(self._env.teams)
        }


def rating(points: np.ndarray, games: int, opponents: np.ndarray) -> np.ndarray:
    """[members] The Elo rating at which the points are those expected.

    One more game counts as drawn, so that winning all gives a finite rating.

    Args:
        points: [opponents, members]
        games: Against each opponent.
        opponents: [opponents, members] Their ratings.
    """
    share = (points.sum(0) + 0.5) / (games * len(points) + 1)
    low, high = opponents.min(0) - 10 * _ELO_SCALE, opponents.max(0) + 10 * _ELO_SCALE
    for _ in range(40):
        middle = (low + high) / 2
        expected = (1 / (1 + 10 ** ((opponents - middle) / _ELO_SCALE))).mean(0)
        low = np.where(expected < share, middle, low)
        high = np.where(expected < share, high, middle)
    return (low + high) / 2
