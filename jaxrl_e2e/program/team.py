"""A team: the agents of an env that share one policy. Every run has teams, and most have one."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.agents.parts.replay import ReplayReader
from jaxrl_e2e.core.types import Array, Floats
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program.state import LearnerState, Lineup
from jaxrl_e2e.program.statistics import normalizers

_SEED_STEP = 0x3C6EF35F  # Between the seeds of a member's teams: far more than between members.


class TeamMember(NamedTuple):
    """One member's policy for one team, or with a leading axis M, every member's.

    Attributes:
        seed: The team's, from which its weights, actions and minibatches are drawn.
        hyper: The member's floats, with the team's own in place of the common ones.
        learner: The team's weights, and what goes with them.
    """

    seed: Array
    hyper: Floats
    learner: LearnerState


@dataclasses.dataclass(frozen=True)
class Team:
    """What is fixed about a team. Its slots are `env.teams[name]`, and the rest a `TeamState`.

    Attributes:
        name: `SOLE_TEAM` if there is no other.
        number: Its place among the env's teams.
        agent: Before any member's floats are bound.
        model: Before any member's normalisers are bound.
        own_floats: From `--team_settings`: those in which it differs from the other teams.
        learns: False for a frozen team, which acts as at the end of training.
        logs: Its `--demonstrations`, if it has any. Their arrays may be NumPy's.
    """

    name: str
    number: int
    agent: Agent
    model: Model
    own_floats: Mapping[str, float] = dataclasses.field(default_factory=dict)
    learns: bool = True
    logs: ReplayReader | None = None

    def read_logs(self) -> ReplayReader | None:
        """The logs as arrays that traced ages can index."""
        if self.logs is None:
            return None
        return dataclasses.replace(self.logs, replay=jax.tree.map(jnp.asarray, self.logs.replay))

    def seed(self, member_seed: Array) -> Array:
        return team_seed(member_seed, self.number)

    def floats(self, hyper: Floats) -> Floats:
        """A member's floats, with this team's in place of the common ones."""
        own = self.own_floats.items()
        return hyper | {name: jnp.full_like(hyper[name], x) for name, x in own if name in hyper}

    def members(self, lineup: Lineup) -> TeamMember:
        """This team's part of a lineup."""
        learner = lineup.learners[self.name]
        return TeamMember(self.seed(lineup.seed), self.floats(lineup.hyper), learner)

    def bind(self, member: TeamMember) -> tuple[Agent, Model]:
        """The agent with one member's floats, and the model with its normalisers and state."""
        agent, learner = self.agent.with_floats(member.hyper), member.learner
        model = normalizers.with_scalers(agent, self.model, learner.moments)
        return agent, dataclasses.replace(model, target=learner.target, state=learner.state or {})


def team_seed(member_seed: Array, number: int) -> Array:
    """The first team has the member's own seed, from which the envs' keys come too."""
    return member_seed + jnp.int32(_SEED_STEP) * number if number else member_seed
