"""Actors: what chooses the actions of one team's slots, for all members of a device."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents import checks
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import index_tree, select_rows
from jaxrl_e2e.core.types import Array, Clock, Inputs, Noise, Observation, Record, TimeStep
from jaxrl_e2e.networks import seats
from jaxrl_e2e.networks.heads import Head, head_for
from jaxrl_e2e.program.acting.held_noise import held
from jaxrl_e2e.program.members import Stream, map_members, slot_keys
from jaxrl_e2e.program.state import ActorState, LastDecision
from jaxrl_e2e.program.team import Team, TeamMember, team_seed

_HOLD = 2**31 - 1  # Folded into a slot's key. An agent that splits that key gets smaller numbers.


class Decision(NamedTuple):
    """[M, N, ...] What an actor chose.

    Attributes:
        action: As the head sampled it, before it is scaled for the env.
        record: Whatever `Agent.act` kept for learning.
    """

    action: Array
    record: Record = None


class Actor(abc.ABC):
    """Turns a team's timesteps into actions. Its randomness is drawn ahead, for a whole rollout."""

    @property
    def plans(self) -> bool:
        """Whether it needs `ActorState.env`."""
        return False

    def by_seat(self) -> "Actor":
        """The same actor, with a memory for each side in a game of turns."""
        return BySeat(self)

    def start(self, timestep: TimeStep) -> ActorState:
        """The state at the envs' first timestep [M, N, ...]."""
        return ActorState(timestep)

    @abc.abstractmethod
    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> Noise:
        """[M, N, length, ...] `slot_index` numbers this device's slots within a member."""

    @abc.abstractmethod
    def act(self, state: ActorState, noise: Noise) -> tuple[Decision, ActorState]:
        """One step's decision, and the state with the next memory. `noise` is [M, N, ...]."""

    @abc.abstractmethod
    def to_env(self, action: Array) -> Array:
        """The actions [M * N, ...] of a decision, as the env takes them."""


class _PolicyNoise(NamedTuple):
    """The agent's own noise; and if it has a warm-up, whether to act at random, and with what."""

    agent: Noise
    is_warmup: Array | None = None
    uniform: Noise = None


@dataclasses.dataclass(frozen=True)
class PolicyActor(Actor):
    """Acts by `Agent.act`, with fixed weights.

    Attributes:
        team: Has the agent and its model.
        members: [M, ...]
        in_turn: Whether members act one after another, and not as one batch.
        greedy: Whether to take the likeliest action in place of a sample.
    """

    team: Team
    members: TeamMember
    in_turn: bool = False
    greedy: bool = False

    def start(self, timestep: TimeStep) -> ActorState:
        return ActorState(timestep, self.team.model.initial_memory(timestep.reward.shape))

    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> _PolicyNoise:
        head, learns = self.team.model.head, self.team.learns
        clock = clock if learns else Clock.finished(clock.update)

        def of_member(member: TeamMember) -> _PolicyNoise:
            agent = self.team.agent.with_floats(member.hyper)
            is_warmup = agent.is_warming_up(clock) if learns and not agent.starts_trained else None

            def of_slot(key: Array) -> _PolicyNoise:
                own = checks.noise(agent, agent.noise(head, key, length, clock), length)
                noise = _PolicyNoise(own)
                if is_warmup is not None:
                    noise = _PolicyNoise(own, jnp.full(length, is_warmup), head.noise(key, length))
                if agent.noise_hold is None:
                    return noise
                return held(noise, jax.random.fold_in(key, _HOLD), agent.noise_hold, clock)

            return jax.vmap(of_slot)(slot_keys(member.seed, Stream.ACT, clock.update, slot_index))

        noise = map_members(of_member, self.members)
        return jax.tree.map(jnp.zeros_like, noise) if self.greedy else noise

    def act(self, state: ActorState, noise: _PolicyNoise) -> tuple[Decision, ActorState]:
        def of_member(member: TeamMember, state: ActorState, noise: _PolicyNoise) -> tuple:
            agent, model = self.team.bind(member)
            inputs, noise = inputs_of(state), index_tree(noise, None)
            example = model.head.example_action((1, len(state.timestep.reward)))
            result = agent.act(model, member.learner.params, inputs, noise.agent)
            action, record, memory = checks.decision(agent, result, inputs, example)
            if noise.is_warmup is not None:
                uniform = model.head.random_action(inputs.action_mask, noise.uniform)
                action = select_rows(noise.is_warmup[0], uniform[0], action[0])[None]
            return index_tree((Decision(action, record), memory), 0)

        decision, memory = map_members(of_member, self.members, state, noise, in_turn=self.in_turn)
        return decision, state._replace(memory=memory)

    def to_env(self, action: Array) -> Array:
        return self.team.model.head.to_env(action)


@dataclasses.dataclass(frozen=True)
class RandomActor(Actor):
    """Takes any legal action, all equally likely.

    Attributes:
        head: For the team's action space.
        seed: [M]
    """

    head: Head
    seed: Array

    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> Noise:
        return draw_by_slot(lambda key: self.head.noise(key, length), self.seed, clock, slot_index)

    def act(self, state: ActorState, noise: Noise) -> tuple[Decision, ActorState]:
        return Decision(self.head.random_action(legal_actions(state.timestep), noise)), state

    def to_env(self, action: Array) -> Array:
        return self.head.to_env(action)


def random_actors(env: ProgramEnv, member_seed: Array) -> dict[str, RandomActor]:
    """One for each of the env's teams."""
    return {
        name: RandomActor(head_for(team.action_space), team_seed(member_seed, number))
        for number, (name, team) in enumerate(env.teams.items())
    }


@dataclasses.dataclass(frozen=True)
class Wrapper(Actor):
    """An actor that changes some of what another does."""

    inner: Actor

    @property
    def plans(self) -> bool:
        return self.inner.plans

    def start(self, timestep: TimeStep) -> ActorState:
        return self.inner.start(timestep)

    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> Noise:
        return self.inner.draw_noise(clock, slot_index, length)

    def to_env(self, action: Array) -> Array:
        return self.inner.to_env(action)


class BySeat(Wrapper):
    """In a game of turns one slot plays both sides. This gives each side a memory of its own."""

    def start(self, timestep: TimeStep) -> ActorState:
        state = self.inner.start(timestep)
        return state._replace(memory=jax.tree.map(jax.vmap(seats.for_both), state.memory))

    def act(self, state: ActorState, noise: Noise) -> tuple[Decision, ActorState]:
        timestep = state.timestep
        if not jax.tree.leaves(state.memory):
            return self.inner.act(state, noise)
        both = jax.vmap(select_rows)(timestep.first, self.start(timestep).memory, state.memory)
        movers = jax.vmap(seats.take)(both, timestep.player)
        decision, state = self.inner.act(state._replace(memory=movers), noise)
        both = jax.vmap(seats.put)(both, timestep.player, state.memory)
        return decision, state._replace(memory=both)


class HoldWhileWaiting(Wrapper):
    """For slots that decide at different steps, as Unity's agents do.

    A slot that waits shows the same observation again. It keeps its memory, and the decision that
    it made on that observation. So the step in which the result arrives is a whole transition,
    also if it began in an earlier rollout.
    """

    def start(self, timestep: TimeStep) -> ActorState:
        state, slot_index = self.inner.start(timestep), jnp.arange(timestep.reward.shape[1])

        def decide() -> Decision:
            noise = self.draw_noise(Clock.finished(), slot_index, length=1)
            return self.inner.act(state, jax.tree.map(lambda x: x[:, :, 0], noise))[0]

        action, record = jax.tree.map(jnp.zeros_like, jax.eval_shape(decide))
        return state._replace(last_decision=LastDecision(action, record, state.memory))

    def act(self, state: ActorState, noise: Noise) -> tuple[Decision, ActorState]:
        decision, after = self.inner.act(state, noise)
        last = LastDecision(decision.action, decision.record, state.memory)
        after = after._replace(last_decision=last, timestep=state.timestep)
        after = jax.vmap(select_rows)(state.timestep.waiting, state, after)
        assert after.last_decision is not None
        return Decision(after.last_decision.action, after.last_decision.record), after


def draw_by_slot(
    draw: Callable[[Array], Noise], seed: Array, clock: Clock, slot_index: Array
) -> Noise:
    """[M, N, ...] What `draw` makes of each slot's random key, for members with these seeds."""

    def of_member(seed: Array) -> Noise:
        return jax.vmap(draw)(slot_keys(seed, Stream.ACT, clock.update, slot_index))

    return map_members(of_member, seed)


def finite_observation(timestep: TimeStep) -> Observation:
    """A terminal observation may hold NaN. Its row has no weight, but 0 * NaN is NaN."""

    def finite(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        flag = timestep.terminated
        terminated = flag.reshape(*flag.shape, *[1] * (x.ndim - flag.ndim))
        return jnp.where(terminated & ~jnp.isfinite(x), 0.0, x)

    return jax.tree.map(finite, timestep.observation)


def legal_actions(timestep: TimeStep) -> Array | None:
    """The action mask. A final one that allows nothing would give NaN, so it allows all."""
    mask = timestep.action_mask
    return None if mask is None else mask | ~mask.any(-1, keepdims=True)


def inputs_of(state: ActorState) -> Inputs:
    """One member's state [N, ...] as the network sees it: a sequence of one step."""
    timestep = state.timestep
    inputs = Inputs(
        observation=finite_observation(timestep),
        action_mask=legal_actions(timestep),
        first=None if state.memory is None else timestep.first,
        memory=state.memory,
    )
    return index_tree(inputs, None)
