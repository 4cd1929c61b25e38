"""The state with which a run starts."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e import backend
from jaxrl_e2e.agents import checks, optimizers
from jaxrl_e2e.agents.base import PER_SLOT, Agent
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.types import Array, ProgramEnv, TimeStep, Tree
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import groups, normalizers, stagger
from jaxrl_e2e.program.compensated import CompensatedSum
from jaxrl_e2e.program.members import (
    Stream,
    env_params,
    map_members,
    member_key,
    reset_keys,
    unflatten,
)
from jaxrl_e2e.program.metrics import EpisodeStats
from jaxrl_e2e.program.rollout import inputs_of
from jaxrl_e2e.program.state import Actors, LearnerState, Member


class MemberSettings(NamedTuple):
    """[M] What tells members apart: each one's number in the run, its seed and its floats."""

    number: Tree
    seed: Tree
    hyper: dict[str, Tree]


def first_episodes(
    env: ProgramEnv,
    agent: Agent,
    axes: MeshAxes,
    members: MemberSettings,
    update: Array,
    env_groups: int = 1,
) -> tuple[Tree, Tree]:
    """The envs' state and `first_timestep`.

    Their seeds depend on `update`, so that a resumed host env gets new ones.
    """

    def reset(index: Array) -> tuple[Tree, Tree]:
        numbers = (members.number[:, None] * agent.num_envs + index).ravel()
        keys, params = (
            reset_keys(members.seed, update, index),
            env_params(env, members.hyper, len(index)),
        )
        state, timestep = env.reset(keys, numbers, axes.local_devices, params)
        if env.staggers_starts:  # On a resume, on-device envs come from the checkpoint.
            shares = numbers % agent.num_envs / agent.num_envs * (env.is_hosted | (update == 0))
            keys = reset_keys(members.seed, update, index, Stream.STAGGER)
            state, timestep = stagger.advance(env, (state, timestep), keys, shares)
        return unflatten((state, env.first_timestep(timestep)), len(members.seed))

    index = axes.local_indices(agent.num_envs)
    return groups.join(*map(reset, jnp.split(index, env_groups)))


def initial_actors(env: ProgramEnv, model: Model, env_state: Tree, timestep: TimeStep) -> Actors:
    """From the results of `first_episodes`."""
    shape = timestep.reward.shape
    stats, discounted_return = EpisodeStats.zeros(shape), jnp.zeros(shape, jnp.float32)
    if env.staggers_starts:
        is_new = timestep.first.reshape(shape[0], -1, env.num_agents).all(-1)
        stats = stats._replace(is_partial=~is_new.repeat(env.num_agents, 1))
        timestep = timestep._replace(first=~timestep.done)  # For a memory.
    return Actors(env_state, timestep, model.initial_memory(shape), stats, discounted_return)


def state_shapes(agent: Agent, model: Model, floats: Tree) -> tuple[Tree, Tree]:
    """The shapes of one member's weights, and of its `LearnerState.state`."""

    def make(floats: Tree) -> tuple[Tree, Tree]:
        bound, keyed = agent.with_floats(floats), dataclasses.replace(model, key=jax.random.key(0))
        params = bound.init_params(keyed, model.example_inputs())
        state = bound.init_state(keyed, params, model.example_inputs())
        return params, split_state(checks.strongly_typed(state))[0]

    return jax.eval_shape(make, floats)


def split_state(state: dict[str, Tree]) -> tuple[Tree, Tree]:
    """An agent's state as `LearnerState` and `Actors` hold it."""
    return {name: x for name, x in state.items() if name != PER_SLOT} or None, state.get(PER_SLOT)


def initial_members(
    agent: Agent,
    model: Model,
    axes: MeshAxes,
    members: MemberSettings,
    actors: Actors,
    num_metrics: int,
) -> tuple[Member, Actors]:
    """Fresh weights, normalisers that start near the first observations, and the agent's state."""

    def one(seed: Array, hyper: dict[str, Array], timestep: TimeStep, memory: Tree) -> Tree:
        bound, inputs = agent.with_floats(hyper), inputs_of(timestep, memory)
        key = jax.random.fold_in(jax.random.key(seed), int(Stream.WEIGHTS))
        params = bound.init_params(dataclasses.replace(model, key=key), inputs)
        params = bound.constrain(checks.params(bound, params))
        keyed = dataclasses.replace(model, key=member_key(seed, Stream.STATE, 0))
        state, per_slot = split_state(checks.state(bound, bound.init_state(keyed, params, inputs)))
        learner = LearnerState(
            params=params,
            optimizer=optimizers.for_agent(bound, params).init(),
            target=bound.init_target(params),
            moments=normalizers.init(
                bound, model.observation_space, timestep.observation, axes.psum
            ),
            state=state,
            rate_factor=jnp.float32(1) if agent.lr_schedule == "adaptive" else None,
        )
        sums, slots = CompensatedSum.zeros((num_metrics, 2)), len(timestep.reward)
        per_slot = jax.tree.map(lambda x: jnp.broadcast_to(x, (slots, *x.shape)), per_slot)
        return Member(
            seed, hyper, checks.strongly_typed(learner), jnp.int32(0), jnp.int32(0), sums
        ), per_slot

    in_turn = backend.tuning_for(model.architecture.platform).initializes_in_turn
    arguments = members.seed, members.hyper, actors.timestep, actors.memory
    started, per_slot = map_members(one, *arguments, in_turn=in_turn)
    return started, actors._replace(agent_state=per_slot)
