"""The state with which a run starts."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents import checks
from jaxrl_e2e.agents.base import PER_SLOT, Agent
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.spaces import AnyArray
from jaxrl_e2e.core.trees import flatten, join_groups, unflatten
from jaxrl_e2e.core.types import AgentState, Array, EnvState, Floats, Params, TimeStep
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program.acting import stagger
from jaxrl_e2e.program.acting.actors import PolicyActor, inputs_of
from jaxrl_e2e.program.acting.teams import ByTeam, first_timesteps
from jaxrl_e2e.program.learning import optimizers
from jaxrl_e2e.program.members import Stream, env_params, map_members, member_key, reset_keys
from jaxrl_e2e.program.metrics import EpisodeStats
from jaxrl_e2e.program.state import (
    ActorState,
    LearnerState,
    Lineup,
    Members,
    Slots,
    State,
    TeamState,
)
from jaxrl_e2e.program.statistics import normalizers
from jaxrl_e2e.program.statistics.compensated import CompensatedSum
from jaxrl_e2e.program.team import Team


class MemberSettings(NamedTuple):
    """[M] What tells members apart: each one's number in the run, its seed and its floats."""

    number: AnyArray
    seed: AnyArray
    hyper: dict[str, AnyArray]


def initial_state(
    env: ProgramEnv,
    teams: Mapping[str, Team],
    settings: MemberSettings,
    update: Array,
    *,
    axes: MeshAxes,
    env_groups: int,
    num_metrics: int,
) -> State:
    """One device's first state, still without replay buffers or pending rollouts.

    The envs' seeds depend on `update`, so that a resumed host env gets new ones.
    """
    numbers, seed, hyper = jax.tree.map(jnp.asarray, tuple(settings))
    num_envs, healthy = teams[env.scored_team].agent.num_envs, jnp.zeros(len(seed), jnp.int32)
    sums = CompensatedSum.zeros((len(seed), num_metrics, 2))
    members = Members(seed, hyper, cause=healthy, diverged_at=healthy, sums=sums)

    def reset(index: Array) -> tuple[EnvState, TimeStep]:
        in_run = (numbers[:, None] * num_envs + index).ravel()
        keys, params = reset_keys(seed, update, index), env_params(env, hyper, len(index))
        started = env.reset(keys, in_run, axes.local_devices, params)
        if env.staggers_starts:  # On a resume, on-device envs come from the checkpoint.
            shares = in_run % num_envs / num_envs * (env.is_hosted | (update == 0))
            keys = reset_keys(seed, update, index, Stream.STAGGER)
            started = stagger.advance(env, started, keys, shares)
        return unflatten(started, len(seed))

    groups = jnp.split(axes.local_indices(num_envs), env_groups)
    env_state, timestep = join_groups(*map(reset, groups))
    firsts = first_timesteps(env, flatten(timestep), len(seed))
    fresh = {name: _fresh_learner(x, members, firsts[name], axes) for name, x in teams.items()}
    lineup = Lineup(seed, hyper, {name: learner for name, (learner, _) in fresh.items()})
    actors = {name: PolicyActor(team, team.members(lineup)) for name, team in teams.items()}
    states = {}
    for name, actor in ByTeam.of(env, seed, actors).start(flatten(timestep)).items():
        learner, per_slot = fresh[name]
        slots = _first_slots(env.teams[name], actor, per_slot)
        states[name] = TeamState(learner, slots, pending=None, replay=None)
    return State(members, env_state, states)


def _first_slots(team: ProgramEnv, actor: ActorState, agent_state: AgentState) -> Slots:
    timestep, shape = actor.timestep, actor.timestep.reward.shape
    stats = EpisodeStats.zeros(shape, team.counts_cost)
    if team.staggers_starts:
        is_new = timestep.first.reshape(shape[0], -1, team.num_agents).all(-1)
        stats = stats._replace(is_partial=~is_new.repeat(team.num_agents, 1))
        actor = actor._replace(timestep=timestep._replace(first=~timestep.done))  # For a memory.
    return Slots(actor, stats, jnp.zeros(shape, jnp.float32), agent_state)


def _fresh_learner(
    team: Team, members: Members, timestep: TimeStep, axes: MeshAxes
) -> tuple[LearnerState, AgentState]:
    """New weights, with normalisers that start near the first observations; and slots' state."""
    model = team.model

    def one(seed: Array, hyper: Floats, timestep: TimeStep) -> tuple[LearnerState, AgentState]:
        agent, slots = team.agent.with_floats(hyper), len(timestep.reward)
        inputs = inputs_of(ActorState(timestep, model.initial_memory((slots,))))
        key = jax.random.fold_in(jax.random.key(seed), int(Stream.WEIGHTS))
        params = agent.init_params(dataclasses.replace(model, key=key), inputs)
        params = agent.constrain(checks.params(agent, params))
        keyed = dataclasses.replace(model, key=member_key(seed, Stream.STATE, 0))
        state, per_slot = split_state(checks.state(agent, agent.init_state(keyed, params, inputs)))
        space, logs = model.observation_space, team.read_logs()
        if logs is None:
            moments = normalizers.init(agent, space, timestep.observation, axes.psum)
        else:
            moments = normalizers.of_logs(agent, space, logs)
        learner = LearnerState(
            params=params,
            optimizer=optimizers.for_agent(agent, params).init(),
            target=agent.init_target(params),
            moments=moments,
            state=state,
            rate_factor=jnp.float32(1) if agent.lr_schedule == "adaptive" else None,
        )
        per_slot = jax.tree.map(lambda x: jnp.broadcast_to(x, (slots, *x.shape)), per_slot)
        return checks.strongly_typed(learner), per_slot

    in_turn = backend.tuning_for(model.architecture.platform).initializes_in_turn
    seed, hyper = team.seed(members.seed), team.floats(members.hyper)
    return map_members(one, seed, hyper, timestep, in_turn=in_turn)


def state_shapes(
    agent: Agent, model: Model, floats: Mapping[str, object]
) -> tuple[Params, AgentState]:
    """The shapes of one member's weights, and of its `LearnerState.state`."""

    def make(floats: Floats) -> tuple[Params, AgentState]:
        bound, keyed = agent.with_floats(floats), dataclasses.replace(model, key=jax.random.key(0))
        params = bound.init_params(keyed, model.example_inputs())
        state = bound.init_state(keyed, params, model.example_inputs())
        return params, split_state(checks.strongly_typed(state))[0]

    return jax.eval_shape(make, floats)


def split_state(state: dict[str, AgentState]) -> tuple[AgentState, AgentState]:
    """An agent's state in two parts: that of `LearnerState`, and that of `Slots`."""
    return {name: x for name, x in state.items() if name != PER_SLOT} or None, state.get(PER_SLOT)
