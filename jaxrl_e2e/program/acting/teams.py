"""One actor for each team of an env, acting together."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import flatten, select_rows, unflatten
from jaxrl_e2e.core.types import Array, Clock, EnvState, Noise, Observation, TimeStep
from jaxrl_e2e.program.acting.actors import (
    Actor,
    Decision,
    HoldWhileWaiting,
    finite_observation,
)
from jaxrl_e2e.program.members import Stream, map_members, slot_keys
from jaxrl_e2e.program.state import ActorState, OtherPlayer

ActorStates = dict[str, ActorState]  # By team.


class Randomness(NamedTuple):
    """The randomness of one env step, or with a leading axis T, of a whole rollout.

    Attributes:
        env_keys: [M, E]
        noise: [M, N, ...] By team, from its actor's `draw_noise`.
    """

    env_keys: Array
    noise: dict[str, Noise]


class Move(NamedTuple):
    """A team's half of an env step: its decision, and its state with the next memory."""

    decision: Decision
    state: ActorState


class Step(NamedTuple):
    """[M, N, ...] One env step of a team, as a rollout records it.

    Attributes:
        observation: From before the step.
        decision: Made on that observation.
        result: The timestep that followed, without its observation.
    """

    observation: Observation
    decision: Decision
    result: TimeStep


@dataclasses.dataclass(frozen=True)
class ByTeam:
    """Gives each team its slots of the env's timesteps, and joins their actions.

    Attributes:
        env: The envs of all members of a device, as one batch.
        seed: [M] The members', from which the envs' keys come.
        actors: By team.
    """

    env: ProgramEnv
    seed: Array
    actors: Mapping[str, Actor]

    @classmethod
    def of(cls, env: ProgramEnv, seed: Array, actors: Mapping[str, Actor]) -> "ByTeam":
        """With each actor in the wrappers that this env needs."""

        def fitted(actor: Actor) -> Actor:
            actor = actor.by_seat() if env.has_turns else actor
            return HoldWhileWaiting(actor) if env.has_waits else actor

        return cls(env, seed, {name: fitted(actors[name]) for name in env.teams})

    def start(self, timestep: TimeStep) -> ActorStates:
        """The states at the env's first timestep."""
        states = {}
        for name, first in first_timesteps(self.env, timestep, len(self.seed)).items():
            states[name] = self.actors[name].start(first)
            if self.env.has_turns and self.env.teams[name].frame_stack > 1:
                other = OtherPlayer(first.observation, jnp.zeros_like(first.first))
                states[name] = states[name]._replace(other_player=other)
        return states

    def draw_randomness(self, clock: Clock, env_index: Array, length: int) -> Randomness:
        """For `length` steps at once. `env_index` numbers this device's envs within a member."""

        def env_keys(seed: Array) -> Array:
            keys = slot_keys(seed, Stream.ENV, clock.update, env_index)
            return jax.vmap(lambda key: jax.random.split(key, length))(keys)

        def noise(name: str) -> Noise:
            agents = self.env.teams[name].num_agents
            slot_index = env_index[:, None] * agents + jnp.arange(agents, dtype=jnp.int32)
            return self.actors[name].draw_noise(clock, slot_index.ravel(), length)

        drawn = Randomness(map_members(env_keys, self.seed), {x: noise(x) for x in self.actors})
        return jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), drawn)

    def act(
        self, states: ActorStates, noise: dict[str, Noise], env_state: EnvState = None
    ) -> tuple[Array, dict[str, Move]]:
        """The actions of all slots as the env takes them, and each team's move."""
        moves, actions = {}, []
        for name, actor in self.actors.items():
            lent = self.env.without_starts(env_state) if actor.plans else None
            state = states[name]._replace(env=unflatten(lent, len(self.seed)))
            decision, state = actor.act(state, noise[name])
            moves[name] = Move(decision, state._replace(env=None))
            action = actor.to_env(flatten(decision.action))
            actions.append(self.env.teams[name].place(action))
        return functools.reduce(jnp.add, actions), moves

    def observe(
        self, moves: dict[str, Move], timestep: TimeStep
    ) -> tuple[ActorStates, dict[str, Step]]:
        """The next states and the record of the step, given what the env made of these moves."""
        states, steps = {}, {}
        for name, (decision, state) in moves.items():
            team, seen = self.env.teams[name], finite_observation(state.timestep)
            before = flatten(state._replace(timestep=state.timestep._replace(observation=seen)))
            after = with_timestep(team, before, team.take(timestep))
            states[name] = unflatten(after, len(self.seed))
            steps[name] = Step(seen, decision, states[name].timestep._replace(observation=None))
        return states, steps


def first_timesteps(env: ProgramEnv, timestep: TimeStep, members: int) -> dict[str, TimeStep]:
    """[M, N, ...] Each team's part of the env's first timestep, with its frames stacked."""
    each = {name: team.stack_frames(team.take(timestep)) for name, team in env.teams.items()}
    return unflatten(each, members)


def with_timestep(team: ProgramEnv, state: ActorState, timestep: TimeStep) -> ActorState:
    """[M * N, ...] The new frame joins the stack of the player who sees it."""
    mover, other = state.timestep, state.other_player
    if timestep.waiting is not None:  # It shows the same observation, which may be a first one.
        timestep = timestep._replace(first=timestep.first | (timestep.waiting & mover.first))
    if other is None:
        return state._replace(timestep=team.stack_frames(timestep, mover.observation))
    moved = OtherPlayer(mover.observation, jnp.ones_like(other.has_moved))
    passes = timestep.player != mover.player
    next_mover, other = select_rows(passes, (other, moved), (moved, other))
    begins = timestep._replace(first=timestep.first | ~next_mover.has_moved)
    stacked = team.stack_frames(begins, next_mover.observation).observation
    return state._replace(
        timestep=timestep._replace(observation=stacked),
        other_player=other._replace(has_moved=other.has_moved & ~timestep.first),
    )
