"""From a team's rollout to its minibatches, by way of its replay, normalisers and state."""

import dataclasses
import functools
from typing import NamedTuple

import jax

from jaxrl_e2e.agents import checks
from jaxrl_e2e.agents.base import PER_SLOT, Diagnostics
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.types import Clock, Floats, Minibatches, ReplayBuffer, Shard, Trajectory
from jaxrl_e2e.program.initial import split_state
from jaxrl_e2e.program.members import Stream, map_members, member_key, slot_keys
from jaxrl_e2e.program.state import Slots
from jaxrl_e2e.program.statistics import rewards
from jaxrl_e2e.program.team import Team, TeamMember


class Prepared(NamedTuple):
    """[M, ...] A rollout that is ready to be learned from.

    Attributes:
        trajectory: The rollout, with its rewards less the normaliser's offset.
        members: With the rewards in their normalisers, the agent's next state, and the floats
            from `Agent.adapt`.
        slots: With the rollout in their discounted returns and their agent's state.
        minibatches: The data for the gradient steps, from `Agent.prepare`.
        diagnostics: The scalars to log, from `Agent.prepare`.
    """

    trajectory: Trajectory
    members: TeamMember
    slots: Slots
    minibatches: Minibatches
    diagnostics: Diagnostics


def add_to_replay(
    team: Team, members: TeamMember, replay: ReplayBuffer, trajectory: Trajectory, clock: Clock
) -> ReplayBuffer:
    def add(floats: Floats, replay: ReplayBuffer, trajectory: Trajectory) -> ReplayBuffer:
        return team.agent.with_floats(floats).update_replay(replay, trajectory, clock)

    # Even for one member: XLA writes in place only if the array keeps its shape throughout.
    return jax.vmap(add)(members.hyper, replay, trajectory)


def prepare(
    team: Team,
    members: TeamMember,
    slots: Slots,
    trajectory: Trajectory,
    replay: ReplayBuffer,
    *,
    clock: Clock,
    axes: MeshAxes,
) -> Prepared:
    """Rewards are scaled by moments that include them, and observations as when acting.

    `replay` already holds the rollout.
    """
    of_member = functools.partial(_prepare_member, team, clock, axes)
    return map_members(of_member, members, slots, trajectory, replay)


def _prepare_member(
    team: Team,
    clock: Clock,
    axes: MeshAxes,
    member: TeamMember,
    slots: Slots,
    trajectory: Trajectory,
    replay: ReplayBuffer,
) -> Prepared:
    learner, agent = member.learner, team.agent.with_floats(member.hyper)
    moments, discounted_return = rewards.merge(
        agent, learner.moments, slots.discounted_return, trajectory, axes
    )
    learner = learner._replace(moments=moments)
    agent, model = team.bind(member._replace(learner=learner))
    if model.reward_scaler is not None:
        trajectory = rewards.centered(agent, model.reward_scaler, trajectory)
    total_slots = trajectory.valid.shape[1] * axes.data
    index = axes.local_indices(total_slots)
    shard = Shard(
        keys=slot_keys(member.seed, Stream.LEARN, clock.update, index),
        member_key=member_key(member.seed, Stream.SHUFFLE, clock.update),
        first_slot=index[0],
        total_slots=total_slots,
        psum=axes.psum,
        clock=clock,
        replay=replay,
        logs=team.read_logs(),
    )

    state = model.state | ({} if slots.agent_state is None else {PER_SLOT: slots.agent_state})
    key = member_key(member.seed, Stream.STATE, clock.update + 1)
    model = dataclasses.replace(model, state=dict(state), clock=clock, key=key)
    adapted = agent.adapt(model, trajectory, shard)
    agent = agent.with_floats(adapted)
    changed = agent.update_state(model, learner.params, trajectory, shard)
    state = checks.like(agent, "update_state", changed, state, "the state")
    model = dataclasses.replace(model, state=state)
    minibatches, diagnostics = checks.prepared(
        agent, agent.prepare(model, learner.params, trajectory, shard)
    )
    common, per_slot = split_state(state)
    return Prepared(
        trajectory=trajectory,
        members=member._replace(
            hyper=member.hyper | adapted, learner=learner._replace(state=common)
        ),
        slots=slots._replace(discounted_return=discounted_return, agent_state=per_slot),
        minibatches=minibatches,
        diagnostics=diagnostics | {f"adapted_{name}": x for name, x in adapted.items()},
    )
