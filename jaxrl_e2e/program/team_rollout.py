"""Several teams acting in the same envs. All but the envs' own state is a dict by team."""

import dataclasses
from collections.abc import Collection, Mapping

import jax.numpy as jnp

from jaxrl_e2e.core.types import Array, Clock, ProgramEnv, Tree
from jaxrl_e2e.program.members import by_field
from jaxrl_e2e.program.rollout import Collected, Decision, Randomness, Rollout, RolloutCarry, Step
from jaxrl_e2e.program.state import Member

_SEED_STEP = 0x3C6EF35F  # Between the seeds of a member's teams: far more than between members.


def team_seed(env: ProgramEnv, name: str, seed: Array) -> Array:
    """The first team has the member's own, from which the envs' keys come too."""
    return seed + jnp.int32(_SEED_STEP) * list(env.teams).index(name)


def team_member(env: ProgramEnv, name: str, members: Tree) -> Member:
    return members._replace(seed=team_seed(env, name, members.seed), learner=members.learner[name])


def team_carry(carry: Tree, name: str) -> RolloutCarry:
    return RolloutCarry(carry.env, carry.timestep[name], carry.memory[name])


def rollout_of(
    env: ProgramEnv, agent: Tree, model: Tree, members: Member, in_turn: bool
) -> Rollout:
    """For any env. If it has teams, `agent` and `model` are dicts."""
    if not env.teams:
        return Rollout(env, agent, model, members, in_turn)
    teams = {
        name: Rollout(team, agent[name], model[name], team_member(env, name, members), in_turn)
        for name, team in env.teams.items()
    }
    return TeamRollout(env, agent, model, members, in_turn, teams)


@dataclasses.dataclass(frozen=True)
class TeamRollout(Rollout):
    """One `Rollout` for each team, around the steps of their common envs.

    Attributes:
        teams: By name, in the env's order.
        frozen: Those that act as at the end of training: with no warm-up, and their last epsilon.
    """

    teams: Mapping[str, Rollout]
    frozen: Collection[str] = ()

    def draw_randomness(self, clock: Clock, env_index: Array) -> Randomness:
        finished = Clock.finished(clock.update)
        each = {
            name: team.draw_randomness(finished if name in self.frozen else clock, env_index)
            for name, team in self.teams.items()
        }
        return by_field(each)._replace(env_keys=next(iter(each.values())).env_keys)

    def collect(self, start: RolloutCarry, randomness: Randomness, unroll: int = 1) -> Collected:
        return super().collect(start, randomness)

    def decide(self, carry: RolloutCarry, randomness: Randomness) -> tuple[Decision, Tree]:
        (keys, noise, warmup), decisions, memory = randomness, {}, {}
        for name, team in self.teams.items():
            own = Randomness(keys, noise[name], warmup and warmup[name])
            decisions[name], memory[name] = team.decide(team_carry(carry, name), own)
        return by_field(decisions), memory

    def env_action(self, decision: Decision) -> Array:
        teams = self.teams.items()
        return self.env.join({name: x.env_action(_of_team(decision, name)) for name, x in teams})

    def advance(
        self, decision: Decision, memory: Tree, env_state: Tree, timestep: Tree
    ) -> tuple[RolloutCarry, Step]:
        carries, steps = {}, {}
        for name, team in self.teams.items():
            own = _of_team(decision, name), memory[name], None, team.env.take(timestep)
            carries[name], steps[name] = team.advance(*own)
        return by_field(carries)._replace(env=env_state, held=None), by_field(steps)

    def assemble(self, start: RolloutCarry, end: RolloutCarry, steps: Step) -> Collected:
        each = {
            name: x.assemble(team_carry(start, name), team_carry(end, name), _of_team(steps, name))
            for name, x in self.teams.items()
        }
        return by_field(each)._replace(carry=end)


def _of_team(fields: Tree, name: str) -> Tree:
    return fields._make(field[name] for field in fields)
