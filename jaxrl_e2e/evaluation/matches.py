"""Two policies in one game: a game of turns, or an env with two teams.

The member has the first seat in episodes with an even number, and the second in the others. The
first seat moves first, or is the env's first team.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.core.types import Array, Inputs, ProgramEnv, Tree
from jaxrl_e2e.evaluation.episodes import Episodes, Player, first_memory
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program.members import flatten, select_envs, unflatten
from jaxrl_e2e.program.rollout import Collected, Decision, Randomness, Rollout, RolloutCarry, Step
from jaxrl_e2e.program.state import Member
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


class RandomAgent(Agent):
    """Any legal action, all equally likely."""

    def act(self, model: Model, params: Tree, inputs: Inputs, noise: Tree) -> Tree:
        return model.head.random_action(inputs.action_mask, noise), None, inputs.memory


@dataclasses.dataclass(frozen=True)
class _Match(Rollout):
    """Both sides decide for every slot, and the one in that seat acts. Each has its own memory."""

    sides: tuple[Rollout, Rollout]
    seat: Array  # [E] The member's.

    def decide(self, carry: RolloutCarry, randomness: Randomness) -> tuple[Decision, Tree]:
        (ours, first), (theirs, second) = (
            side.decide(carry._replace(memory=memory), randomness._replace(action_noise=noise))
            for side, memory, noise in zip(
                self.sides, carry.memory, randomness.action_noise, strict=True
            )
        )
        members = len(self.members.seed)

        def choose(player: Tree, a: Array, b: Array) -> Array:
            is_ours = jnp.broadcast_to(player == self.seat, (members, len(self.seat))).ravel()
            return unflatten(select_envs(is_ours, flatten(a), flatten(b)), members)

        seats = {name: seat for seat, name in enumerate(self.env.teams)} or carry.timestep.player
        action = jax.tree.map(choose, seats, ours.action, theirs.action)
        return ours._replace(action=action), (first, second)

    def env_action(self, decision: Decision) -> Array:
        return self.sides[0].env_action(decision)

    def advance(
        self, decision: Decision, memory: Tree, env_state: Tree, timestep: Tree
    ) -> tuple[RolloutCarry, Step]:
        carry, step = self.sides[0].advance(decision, memory[0], env_state, timestep)
        return carry._replace(memory=memory), step

    def assemble(self, start: RolloutCarry, end: RolloutCarry, steps: Step) -> Collected:
        start, end = (carry._replace(memory=carry.memory[0]) for carry in (start, end))
        return self.sides[0].assemble(start, end, steps)


class MatchPlayer(Player):
    """A `Player` with an opponent.

    Args:
        env: With two sides.
        opponent: Its agent and model, or None for a random player.
        *args: The rest of those of `Player`.
    """

    def __init__(self, env: ProgramEnv, opponent: tuple[Tree, Tree] | None, *args: Any):
        if not env.has_turns and len(env.teams) != 2:
            raise UsageError(
                "--against needs a game with two sides: one of turns, or an env with two teams."
            )
        super().__init__(env, *args)
        self._is_random = opponent is None
        random = jax.tree.map(lambda x: RandomAgent(), self._agent)
        self._opponent = opponent or (random, self._model)

    def against(self, members: Member, others: Member | None, games: int, *args: Any) -> Results:
        """Each member plays the one of `others` with its number. An odd number of games gains one.

        The other arguments are those of `play`.
        """
        played = self.play(paired(members, others or members), games + games % 2, *args)
        sides = played.by_team if self._env.teams else played.by_team * np.array([1, -1])
        game = np.arange(sides.shape[1])
        return Results(played, sides[:, game, game % 2], sides[:, game, 1 - game % 2])

    def _first_memory(self, timestep: Tree) -> Tree:
        return first_memory(self._model, timestep), first_memory(self._opponent[1], timestep)

    def _acting(self, members: Tree, index: Array, block: Array) -> tuple[Rollout, Randomness]:
        learner, others = members.learner
        ours, drawn = super()._acting(members._replace(learner=learner), index, block)
        others, is_greedy = others._replace(seed=members.seed), self._greedy and not self._is_random
        theirs, their_drawn = self._policy(*self._opponent, others, index, block, is_greedy)
        fields = self._env, ours.agent, ours.model, ours.members, ours.in_turn
        noise = drawn.action_noise, their_drawn.action_noise
        return _Match(*fields, (ours, theirs), index % 2), drawn._replace(action_noise=noise)


def paired(members: Member, others: Member) -> Member:
    """The members of a `MatchPlayer`, which carry their opponents."""
    pair: Tree = members.learner, others
    return members._replace(learner=pair)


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
