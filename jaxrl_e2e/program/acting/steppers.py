"""Steppers: the order in which a rollout's steps run, on the device or on the host.

XLA orders work only by data flow. So other work is placed beside host simulators by making it
depend on the callback before it, and the callback after it on the work. There are no threads.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.core.program_env import HostedEnv, ProgramEnv
from jaxrl_e2e.core.trees import (
    count_of,
    flatten,
    index_tree,
    join_groups,
    split_groups,
    unflatten,
)
from jaxrl_e2e.core.types import Array, EnvState
from jaxrl_e2e.program.acting.teams import ActorStates, ByTeam, Move, Randomness, Step
from jaxrl_e2e.program.state import State

_Carry = TypeVar("_Carry")
_Result = TypeVar("_Result", covariant=True)
# Work for one turn. It is given a zero that is ready once the simulators have started.
Task = Callable[[Array], Any]


class Carry(NamedTuple):
    """What passes from one env step to the next.

    Attributes:
        env: [M * E, ...] The envs' state.
        teams: Each team's.
    """

    env: EnvState
    teams: ActorStates

    @classmethod
    def of(cls, state: State) -> "Carry":
        return cls(flatten(state.env), {name: x.slots.actor for name, x in state.teams.items()})

    def store_in(self, state: State) -> State:
        teams = {
            name: team._replace(slots=team.slots._replace(actor=self.teams[name]))
            for name, team in state.teams.items()
        }
        return State(state.members, unflatten(self.env, len(state.members.seed)), teams)


class Steps(NamedTuple):
    """What is recorded of one env step, or with a leading axis T, of a rollout.

    Attributes:
        teams: Each team's step.
        env: The envs' state from before the step, if the stepper keeps that.
    """

    teams: dict[str, Step]
    env: EnvState = None


class Turn(Protocol[_Carry]):
    """One turn of a rollout's loop. It returns the next carry, the step, and the task's result."""

    def __call__(
        self, carry: _Carry, randomness: Randomness, task: Task | None = None
    ) -> tuple[_Carry, Steps, Any]: ...


class Work(Protocol[_Result]):
    """Work that does not depend on a rollout, and so can run beside it."""

    def alone(self) -> _Result:
        """Do all of it, with no rollout."""

    def beside(
        self, turn: Turn[_Carry], carry: _Carry, randomness: Randomness
    ) -> tuple[_Carry, Steps, _Result]:
        """Run a turn for each row of `randomness`, with a piece of the work as its task."""


class NoWork:
    def alone(self) -> None:
        return None

    def beside(
        self, turn: Turn[_Carry], carry: _Carry, randomness: Randomness
    ) -> tuple[_Carry, Steps, None]:
        carry, steps = lax.scan(lambda *step: turn(*step)[:2], carry, randomness)
        return carry, steps, None


class Stepper(abc.ABC):
    @abc.abstractmethod
    def run(
        self, actor: ByTeam, start: Carry, randomness: Randomness, work: Work[_Result]
    ) -> tuple[Carry, Steps, _Result]:
        """The carry after all steps, the steps as [T, M, N, ...], and the result of the work."""


def stepper_for(env: ProgramEnv, unroll: int = 1, groups: int = 1) -> Stepper:
    if isinstance(env, HostedEnv):
        return InTwoGroups(env) if groups == 2 else OnHost(env)
    return OnDevice(env, unroll)


def _step(actor: ByTeam, carry: Carry, randomness: Randomness) -> tuple[Carry, Steps]:
    """One step of all envs: act, step, observe."""
    action, moves = actor.act(carry.teams, randomness.noise, carry.env)
    env_state, timestep = actor.env.step(carry.env, action, flatten(randomness.env_keys))
    teams, steps = actor.observe(moves, timestep)
    return Carry(env_state, teams), Steps(steps)


@dataclasses.dataclass(frozen=True)
class OnDevice(Stepper):
    """Steps envs that are part of the program.

    Attributes:
        env: The same as the actor's.
        unroll: The most steps that share one turn of the loop.
        keeps_states: Whether the steps hold the envs' states, as a video needs.
    """

    env: ProgramEnv
    unroll: int = 1
    keeps_states: bool = False

    def run(
        self, actor: ByTeam, start: Carry, randomness: Randomness, work: Work[_Result]
    ) -> tuple[Carry, Steps, _Result]:
        length = len(randomness.env_keys)
        size = max(count for count in range(1, self.unroll + 1) if length % count == 0)
        if size == 1 or self.env.has_costly_reset:
            end, steps = self._block(actor, start, randomness, unroll=False)
            return end, steps, work.alone()
        # A block copies the carry, draws resets and writes the trajectory once for all its steps.
        block = functools.partial(self._block, actor, unroll=True)
        end, steps = lax.scan(block, start, unflatten(randomness, length // size))
        steps, teams = flatten(steps), {}
        for name, state in end.teams.items():
            # Taken from the steps, most of the last timestep drops out of the loop's carry.
            last = index_tree(steps.teams[name].result, -1)
            last = last._replace(observation=state.timestep.observation)
            teams[name] = state._replace(timestep=last)
        return end._replace(teams=teams), steps, work.alone()

    def _block(
        self, actor: ByTeam, start: Carry, randomness: Randomness, unroll: bool
    ) -> tuple[Carry, Steps]:
        def step(carry: Carry, randomness: Randomness) -> tuple[Carry, Steps]:
            kept = self.env.without_starts(carry.env) if self.keeps_states else None
            carry, steps = _step(actor, carry, randomness)
            return carry, steps._replace(env=kept)

        if unroll or self.env.has_costly_reset:
            keys = jax.vmap(flatten)(randomness.env_keys)
            start = start._replace(env=self.env.with_starts(start.env, keys))
        end, steps = lax.scan(step, start, randomness, unroll=unroll)
        return end._replace(env=self.env.without_starts(end.env)), steps


@dataclasses.dataclass(frozen=True)
class OnHost(Stepper):
    """Steps all simulators together. A turn is one step."""

    env: HostedEnv

    def run(
        self, actor: ByTeam, start: Carry, randomness: Randomness, work: Work[_Result]
    ) -> tuple[Carry, Steps, _Result]:
        env = self.env

        def turn(
            carry: Carry, randomness: Randomness, task: Task | None = None
        ) -> tuple[Carry, Steps, Any]:
            if task is None:  # Then one callback both sends and receives.
                return *_step(actor, carry, randomness), None
            action, moves = actor.act(carry.teams, randomness.noise)
            sent = env.send(carry.env, action, flatten(randomness.env_keys))
            result = task(env.zero_after(sent))
            env_state, timestep = env.recv(env.order_after(sent, _dependency(result)))
            teams, steps = actor.observe(moves, timestep)
            return Carry(env_state, teams), Steps(steps), result

        return work.beside(turn, start, randomness)


class _Groups(NamedTuple):
    """Between two turns, one group is ready to act, and the other's simulators are stepping."""

    ready: Carry
    stepping: EnvState
    moves: dict[str, Move]  # Of the group that is stepping.


@dataclasses.dataclass(frozen=True)
class InTwoGroups(Stepper):
    """Each member's envs are two fixed halves. The actor acts for one while the other simulates.

    A turn has one callback, which starts a step of the first and waits for the second's. Then they
    change places. The first send and the last wait of a rollout lie outside its 2T - 1 turns.
    """

    env: HostedEnv

    def run(
        self, actor: ByTeam, start: Carry, randomness: Randomness, work: Work[_Result]
    ) -> tuple[Carry, Steps, _Result]:
        env, members = self.env, len(actor.seed)
        halves = split_groups(start._replace(env=unflatten(start.env, members)))
        first, second = (index_tree(halves, group) for group in range(2))
        by_turn = flatten(jax.vmap(split_groups)(randomness))

        drawn = index_tree(by_turn, 0)
        action, moves = actor.act(first.teams, drawn.noise)
        sent = env.send(flatten(first.env), action, flatten(drawn.env_keys))
        groups = _Groups(second._replace(env=flatten(second.env)), sent, moves)
        turn = functools.partial(self._turn, actor)
        groups, steps, result = work.beside(turn, groups, index_tree(by_turn, slice(1, None)))
        env_state, timestep = env.recv(groups.stepping)
        teams, last = actor.observe(groups.moves, timestep)

        steps = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), steps, Steps(last))
        pairs = unflatten(steps, count_of(steps) // 2)
        steps = jax.vmap(lambda pair: join_groups(index_tree(pair, 0), index_tree(pair, 1)))(pairs)
        ends = groups.ready, Carry(env_state, teams)
        end = join_groups(*(half._replace(env=unflatten(half.env, members)) for half in ends))
        return end._replace(env=flatten(end.env)), steps, result

    def _turn(
        self, actor: ByTeam, carry: _Groups, randomness: Randomness, task: Task | None = None
    ) -> tuple[_Groups, Steps, Any]:
        env, ready, result = self.env, carry.ready.env, None
        if task is not None:
            result = task(env.zero_after(carry.stepping))
            ready = env.order_after(ready, _dependency(result))
        action, moves = actor.act(carry.ready.teams, randomness.noise)
        keys = flatten(randomness.env_keys)
        sent, received, timestep = env.exchange(ready, action, keys, carry.stepping)
        teams, steps = actor.observe(carry.moves, timestep)
        return _Groups(Carry(received, teams), sent, moves), Steps(steps), result


def _dependency(result: object) -> Array:
    """A float that is not ready until all of a task's result is."""
    return jnp.stack([x.ravel()[-1] for x in jax.tree.leaves(result)]).sum()
