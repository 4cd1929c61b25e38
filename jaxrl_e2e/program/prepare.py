"""From one member's rollout to its minibatches, by way of its normalisers and state."""

import dataclasses
from typing import NamedTuple

from jaxrl_e2e.agents import checks
from jaxrl_e2e.agents.base import PER_SLOT, Agent, Diagnostics
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.types import Array, Clock, Minibatches, Shard, Trajectory, Tree
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import rewards
from jaxrl_e2e.program.initial import split_state
from jaxrl_e2e.program.members import Stream, bind, member_key, slot_keys
from jaxrl_e2e.program.state import Member


class Kept(NamedTuple):
    """What a member's slots keep from one update's learning to the next.

    Attributes:
        discounted_return: As in `Actors`.
        agent_state: Likewise.
    """

    discounted_return: Array
    agent_state: Tree


class Prepared(NamedTuple):
    """A rollout that is ready to be learned from.

    Attributes:
        trajectory: The rollout.
        member: With the rewards in its normalisers, and the agent's next state.
        kept: With the rollout added.
        minibatches: From `Agent.prepare`.
        diagnostics: From `Agent.prepare`.
    """

    trajectory: Trajectory
    member: Member
    kept: Kept
    minibatches: Minibatches
    diagnostics: Diagnostics


def prepare(
    agent: Agent,
    model: Model,
    axes: MeshAxes,
    clock: Clock,
    member: Member,
    trajectory: Trajectory,
    kept: Kept,
    replay: Tree,
) -> Prepared:
    """Rewards are scaled by moments that include them, and observations as when acting.

    `replay` already holds the rollout.
    """
    learner, total = member.learner, trajectory.valid.shape[1] * axes.data
    moments, running = rewards.merge(
        agent.with_floats(member.hyper), learner.moments, kept.discounted_return, trajectory, axes
    )
    learner = learner._replace(moments=moments)
    agent, model = bind(agent, model, member._replace(learner=learner))
    if model.reward_scaler is not None:
        trajectory = rewards.centered(agent, model.reward_scaler, trajectory)
    index = axes.local_indices(total)
    keys = slot_keys(member.seed, Stream.LEARN, clock.update, index)
    key = member_key(member.seed, Stream.SHUFFLE, clock.update)
    shard = Shard(keys, key, index[0], total, axes.psum, clock, replay)

    state = model.state | ({} if kept.agent_state is None else {PER_SLOT: kept.agent_state})
    key = member_key(member.seed, Stream.STATE, clock.update + 1)
    model = dataclasses.replace(model, state=dict(state), clock=clock, key=key)
    changed = agent.update_state(model, learner.params, trajectory, shard)
    state = checks.like(agent, "update_state", changed, state, "the state")
    result = agent.prepare(
        dataclasses.replace(model, state=state), learner.params, trajectory, shard
    )
    shared, per_slot = split_state(state)
    member = member._replace(learner=learner._replace(state=shared))
    return Prepared(trajectory, member, Kept(running, per_slot), *checks.prepared(agent, result))
