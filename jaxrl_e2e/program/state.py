"""The state of a run. M counts members; E envs, N slots and T steps are those of one member."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxrl_e2e.core.types import (
    AgentState,
    Array,
    EnvState,
    Floats,
    Memory,
    Observation,
    OptimizerState,
    Params,
    Record,
    ReplayBuffer,
    Target,
    TimeStep,
    Trajectory,
)
from jaxrl_e2e.program.metrics import EpisodeStats
from jaxrl_e2e.program.statistics.compensated import CompensatedSum
from jaxrl_e2e.program.statistics.moments import Moments

CAUSES = (None, "observation", "reward", "gradient")  # Of divergence: what was not finite.


class Members(NamedTuple):
    """[M, ...] What all teams of a member share. A member is one seed with one set of floats.

    Attributes:
        seed: From which all its random keys are made.
        hyper: The agent's floats, and env parameters as `env.NAME`. As data, they change without
            compiling.
        cause: Why it diverged, as an index into `CAUSES`. 0 while it is healthy.
        diverged_at: The number of updates done by then.
        sums: [metrics, 2] Each metric's total and weight since the last log point.
    """

    seed: Array
    hyper: Floats
    cause: Array
    diverged_at: Array
    sums: CompensatedSum


class LearnerState(NamedTuple):
    """What learning changes. A member that diverges keeps the one from before that update.

    Attributes:
        params: The network's weights.
        optimizer: The optimiser's state.
        target: The agent's target weights, if it has any.
        moments: The normalisers, by the path of an observation's part, and those of `rewards`.
        state: From `Agent.update_state`, without the part that each slot has.
        rate_factor: Multiplies the learning rate, under the adaptive schedule.
    """

    params: Params
    optimizer: OptimizerState
    target: Target
    moments: dict[str, Moments]
    state: AgentState = None
    rate_factor: Array | None = None

    @classmethod
    def for_acting(
        cls, params: Params, moments: dict[str, Moments], state: AgentState
    ) -> "LearnerState":
        """A learner with only what a policy needs."""
        return cls(params, optimizer=None, target=None, moments=moments, state=state)


class LastDecision(NamedTuple):
    """[M, N, ...] The decision whose result a slot may still be waiting for.

    Attributes:
        action: As the head sampled it.
        record: What `Agent.act` kept for learning.
        memory: From before the decision.
    """

    action: Array
    record: Record
    memory: Memory


class OtherPlayer(NamedTuple):
    """[M, N, ...] In a game of turns with `--frame_stack`, the player who is not to move.

    Attributes:
        observation: That player's stack of frames.
        has_moved: Whether the stack is from this episode.
    """

    observation: Observation
    has_moved: Array


class ActorState(NamedTuple):
    """[M, N, ...] What a team's slots carry from one env step to the next.

    Attributes:
        timestep: The latest, with its frames stacked.
        memory: None without memory. In a game of turns, [M, N, 2, ...]: one for each player.
        last_decision: None unless slots can wait.
        other_player: None unless frames are stacked in a game of turns.
        env: The envs' state, lent to an actor that plans while it acts. Otherwise None.
    """

    timestep: TimeStep
    memory: Memory = None
    last_decision: LastDecision | None = None
    other_player: OtherPlayer | None = None
    env: EnvState = None


class Slots(NamedTuple):
    """[M, N, ...] What a team's slots carry from one update to the next.

    Attributes:
        actor: For acting.
        episode_stats: For the logs.
        discounted_return: The running sum whose variance normalises rewards.
        agent_state: The entry "per_slot" of the agent's state, if it has one.
    """

    actor: ActorState
    episode_stats: EpisodeStats
    discounted_return: Array
    agent_state: AgentState


class TeamState(NamedTuple):
    """One team of every member.

    Attributes:
        learner: [M, ...]
        slots: [M, N, ...]
        pending: [M, T, N, ...] At lag 1, the rollout that has yet to be learned from.
        replay: [M, rows, N, ...] The agent's replay buffer, if it has one.
    """

    learner: LearnerState
    slots: Slots
    pending: Trajectory | None
    replay: ReplayBuffer


class Lineup(NamedTuple):
    """[M, ...] All that members need to act.

    Attributes:
        seed: From which each member's random keys are made.
        hyper: Each member's floats and env parameters.
        learners: By team.
        opponent: In a match, whom each member plays. None for a random player.
    """

    seed: Array
    hyper: Floats
    learners: dict[str, LearnerState]
    opponent: "Lineup | None" = None


class State(NamedTuple):
    """All that one update passes to the next.

    Attributes:
        members: [M, ...]
        env: [M, E or N, ...] The envs' state.
        teams: By name. Most runs have only `SOLE_TEAM`.
    """

    members: Members
    env: EnvState
    teams: dict[str, TeamState]

    @property
    def learners(self) -> dict[str, LearnerState]:
        return {name: team.learner for name, team in self.teams.items()}

    def with_learners(self, learners: dict[str, LearnerState]) -> "State":
        teams = {name: team._replace(learner=learners[name]) for name, team in self.teams.items()}
        return self._replace(teams=teams)

    @property
    def lineup(self) -> Lineup:
        learners = {
            name: LearnerState.for_acting(x.params, x.moments, x.state)
            for name, x in self.learners.items()
        }
        return Lineup(self.members.seed, self.members.hyper, learners)

    def clear_sums(self, condition: ArrayLike = True) -> "State":
        sums = jax.tree.map(lambda x: jnp.where(condition, 0.0, x), self.members.sums)
        return self._replace(members=self.members._replace(sums=sums))


REPLICATED, BY_MEMBER = PartitionSpec(), PartitionSpec("member")
_BY_SLOT, _TIME_MAJOR = PartitionSpec("member", "data"), PartitionSpec("member", None, "data")


def partition(teams: Iterable[str]) -> State:
    """How a state lies on the mesh: a `PartitionSpec` in place of each part."""
    team = TeamState._make([BY_MEMBER, _BY_SLOT, _TIME_MAJOR, _TIME_MAJOR])
    return State._make([BY_MEMBER, _BY_SLOT, dict.fromkeys(teams, team)])
