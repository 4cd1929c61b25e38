"""One update with several teams: a common rollout, and then each team's own learning."""

import dataclasses
from collections.abc import Collection, Mapping

import jax.numpy as jnp

from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.types import Array, Clock, ProgramEnv, Tree
from jaxrl_e2e.program.compensated import CompensatedSum
from jaxrl_e2e.program.faults import FAULTS
from jaxrl_e2e.program.initial import MemberSettings
from jaxrl_e2e.program.members import by_field, map_members, select
from jaxrl_e2e.program.metrics import episode_metrics, team_column
from jaxrl_e2e.program.rollout import Collected, Rollout
from jaxrl_e2e.program.state import Actors, Member, State
from jaxrl_e2e.program.team_rollout import TeamRollout, team_carry, team_member, team_seed
from jaxrl_e2e.program.update import Update

_Sums = dict[str, Array]  # [M, 2] for each metric: its total and weight in one update.


@dataclasses.dataclass(frozen=True)
class TeamUpdate(Update):
    """Its `agent`, `model` and `shapes` are the scored team's, but with the metrics of all.

    A member diverges if any of its teams does.

    Attributes:
        teams: For each, an update on that team as an env.
        frozen: The teams that only act.
    """

    teams: Mapping[str, Update] = dataclasses.field(default_factory=dict)
    frozen: Collection[str] = ()

    @classmethod
    def of(
        cls, env: ProgramEnv, teams: Mapping[str, Update], frozen: Collection[str], floats: Tree
    ) -> "TeamUpdate":
        """`floats` are those of a member, by name."""
        assert env.scored_team is not None
        scored, common = teams[env.scored_team], {"learning_rate", *schedules.scheduled(floats)}
        metrics = dict.fromkeys(scored.shapes.metrics)
        for name, team in teams.items():
            own = team.shapes.metrics
            own = own[: own.index("learning_rate")] if name in frozen else own
            metrics |= {
                x if x in FAULTS else team_column(name, x): None for x in own if x not in common
            }
        shapes = dataclasses.replace(scored.shapes, metrics=list(metrics))
        parts = scored.agent, scored.model, shapes, scored.perf
        return cls(env, *parts, env_groups=scored.env_groups, teams=teams, frozen=frozen)

    @property
    def by_team(self) -> Mapping[str | None, Update]:
        shared: Tree = dict(perf=self.perf, axes=self.axes)
        return {name: dataclasses.replace(team, **shared) for name, team in self.teams.items()}

    @property
    def policies(self) -> tuple[Tree, Tree]:
        teams = self.teams.items()
        return {name: x.agent for name, x in teams}, {name: x.model for name, x in teams}

    def _acting(self, members: Member) -> Rollout:
        rollout = super()._acting(members)
        assert isinstance(rollout, TeamRollout)
        return dataclasses.replace(rollout, frozen=self.frozen)

    def start(self, settings: MemberSettings, env_state: Tree, timestep: Tree) -> State:
        each = {}
        for name in self.teams:
            own = settings._replace(seed=team_seed(self.env, name, settings.seed))
            state = self.by_team[name].start(own, env_state, timestep[name])
            each[name] = state._replace(pending=None, replay=None) if name in self.frozen else state
        sums = CompensatedSum.zeros((len(settings.seed), len(self.shapes.metrics), 2))
        return _joined(each, sums)

    def learn(self, state: State, clock: Clock, collected: Collected) -> State:
        each, sums = {}, {}
        for name in self.teams:
            parts: Tree = collected
            own = Collected(
                team_carry(collected.carry, name), parts.trajectory[name], parts.outcomes[name]
            )
            step = self._only_count if name in self.frozen else self._learn_team
            each[name], sums[name] = step(name, self._of_team(state, name), clock, own)
        joined = _joined(each, state.members.sums.add(self._table(sums)))
        if not self.env.is_hosted:
            return joined
        is_halted = self.axes.anywhere(self.env.is_halted(collected.carry.env))
        return joined._replace(members=select(is_halted, state.members, joined.members))

    def _of_team(self, state: Tree, name: str) -> State:
        """With sums that start at zero."""
        shape = len(state.members.seed), len(self.teams[name].shapes.metrics), 2
        members = team_member(self.env, name, state.members)
        actors = Actors(state.actors.env, *(field and field[name] for field in state.actors[1:]))
        members = members._replace(sums=CompensatedSum.zeros(shape))
        return State(members, actors, state.pending[name], state.replay[name])

    def _learn_team(
        self, name: str, state: State, clock: Clock, collected: Collected
    ) -> tuple[State, _Sums]:
        team = self.by_team[name]
        state = team.learn(state, clock, collected)
        return state, {x: state.members.sums.high[:, i] for i, x in enumerate(team.shapes.metrics)}

    def _only_count(
        self, name: str, state: State, clock: Clock, collected: Collected
    ) -> tuple[State, _Sums]:
        actors = collected.carry.store_in(state.actors)
        stats, metrics = map_members(episode_metrics, actors.episode_stats, collected.outcomes)
        sums = {x: jnp.stack(mean, 1) for x, mean in self.axes.psum(metrics).items()}
        return state._replace(actors=actors._replace(episode_stats=stats)), sums

    def _table(self, sums: Mapping[str, _Sums]) -> Array:
        """[M, metrics, 2]"""
        assert self.env.scored_team is not None
        named = dict(sums[self.env.scored_team])
        named |= {team_column(name, x): y for name, own in sums.items() for x, y in own.items()}
        named |= {x: jnp.asarray(sum(own.get(x, 0) for own in sums.values())) for x in FAULTS}
        return jnp.stack([named[x] for x in self.shapes.metrics], 1)


def _joined(each: Mapping[str, State], sums: CompensatedSum) -> State:
    first, joined = next(iter(each.values())), by_field(each)
    members = by_field(joined.members)
    causes, updates = (jnp.stack(list(x.values())) for x in (members.cause, members.diverged_at))
    members = first.members._replace(
        learner=members.learner, cause=causes.max(0), diverged_at=updates.max(0), sums=sums
    )
    actors = by_field(joined.actors)._replace(env=first.actors.env, held=None)
    return joined._replace(members=members, actors=actors)
