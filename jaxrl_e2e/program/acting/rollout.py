"""The one rollout, which serves training, evaluation, `rl.rollout` and `check_env`."""

import dataclasses
import functools
from typing import Generic, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxrl_e2e.backend.analysis import launches
from jaxrl_e2e.core.info import COST
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import index_tree, select_rows
from jaxrl_e2e.core.types import Inputs, Memory, TimeStep, Trajectory
from jaxrl_e2e.networks import seats
from jaxrl_e2e.program import faults
from jaxrl_e2e.program.acting.actors import inputs_of, legal_actions
from jaxrl_e2e.program.acting.steppers import Carry, NoWork, Stepper, Steps, Work
from jaxrl_e2e.program.acting.teams import ByTeam, Randomness, Step
from jaxrl_e2e.program.members import map_members
from jaxrl_e2e.program.metrics import Outcomes
from jaxrl_e2e.program.state import ActorState

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Rollout(Generic[_Result]):
    """T steps of all members of a device. Its methods give one team's part as [M, T, N, ...].

    Attributes:
        env: The one that was stepped.
        start: The carry before the first step.
        end: The carry after the last.
        steps: [T, M, N, ...]
        work: The result of the work that ran beside it.
    """

    env: ProgramEnv
    start: Carry
    end: Carry
    steps: Steps
    work: _Result

    def trajectory(self, team: str) -> Trajectory:
        """What an agent learns from."""
        return map_members(functools.partial(_trajectory, self.env), *self._parts(team))

    def outcomes(self, team: str) -> Outcomes:
        """What the logs and evaluations count."""
        return map_members(functools.partial(_outcomes, self.env.teams[team]), *self._parts(team))

    def timesteps(self, team: str) -> TimeStep:
        """[M, T + 1, N, ...] The timestep before the first step, and the one after each."""
        return map_members(_timesteps, *self._parts(team))

    def _parts(self, team: str) -> tuple[ActorState, Step, ActorState]:
        steps = jax.tree.map(lambda x: x.swapaxes(0, 1), self.steps.teams[team])
        return self.start.teams[team], steps, self.end.teams[team]


def rollout(
    stepper: Stepper,
    actor: ByTeam,
    start: Carry,
    randomness: Randomness,
    work: Work[_Result] | None = None,
) -> Rollout[_Result]:
    """Take one step for each row of `randomness`. With a host env, `work` runs meanwhile."""
    with jax.named_scope(launches.ENV_STEPS):
        work = work or cast(Work[_Result], NoWork())
        end, steps, result = stepper.run(actor, start, randomness, work)
    return Rollout(actor.env, start, end, steps, result)


# ---- One member's part: states [N, ...] and steps [T, N, ...]


def _before_each(start: ActorState, steps: Step) -> TimeStep:
    """[T, N, ...] The timesteps on which the actor decided."""
    shifted = jax.tree.map(
        lambda first, results: jnp.concatenate([first[None], results[:-1]]),
        start.timestep._replace(observation=None),
        steps.result,
    )
    return shifted._replace(observation=steps.observation)


def _timesteps(start: ActorState, steps: Step, end: ActorState) -> TimeStep:
    before = _before_each(start, steps)
    return jax.tree.map(lambda x, last: jnp.concatenate([x, last[None]]), before, end.timestep)


def _trajectory(env: ProgramEnv, start: ActorState, steps: Step, end: ActorState) -> Trajectory:
    before, result = _before_each(start, steps), steps.result
    inputs = Inputs(steps.observation, legal_actions(before), first=None, memory=None)
    final = inputs_of(end._replace(memory=_memory_before(end)))
    if start.memory is not None:
        memory = index_tree(_memory_before(start), None)
        inputs = inputs._replace(first=before.first, memory=memory, seat=before.player)
        final = final._replace(seat=index_tree(end.timestep.player, None))
    sign = None
    if before.player is not None:
        sign = jnp.where(result.player == before.player, jnp.float32(1), jnp.float32(-1))
    trajectory = Trajectory(
        inputs=inputs,
        action=steps.decision.action,
        record=steps.decision.record,
        reward=jnp.where(~before.done, result.reward, 0.0),
        terminated=result.terminated,
        valid=~before.done,
        final=final,
        sign=sign,
        truncated=result.truncated,
        info={key: jnp.where(~before.done, result.info[key], 0.0) for key in env.agent_info},
    )
    return trajectory if result.waiting is None else _close_gaps(trajectory, result)


def _memory_before(state: ActorState) -> Memory:
    """The memory with which the state's observation is decided on, or while a slot waits, was."""
    if state.last_decision is None:
        return state.memory
    return select_rows(state.timestep.waiting, state.last_decision.memory, state.memory)


def _close_gaps(trajectory: Trajectory, result: TimeStep) -> Trajectory:
    """Move each slot's transitions to its last rows, past the steps whose result was to wait.

    The rows before them are not valid. They show the first row's inputs, which a replay expects,
    and they have a seat of their own, so that they leave the slot's memory alone.
    """
    order = jnp.argsort(~result.waiting, 0, stable=True)
    slots, inputs, final = jnp.arange(order.shape[1]), trajectory.inputs, trajectory.final
    is_kept = ~result.waiting[order, slots]
    moved = jax.tree.map(
        lambda x: x[order * is_kept, slots],
        trajectory._replace(
            inputs=inputs._replace(memory=None), final=inputs._replace(memory=None)
        ),
    )
    if inputs.memory is not None:
        inputs = moved.inputs._replace(
            first=moved.inputs.first & is_kept,
            memory=jax.vmap(seats.for_both)(inputs.memory),
            seat=jnp.int32(~is_kept),
        )
        seat = jnp.zeros((1, len(slots)), jnp.int32)
        final = final._replace(memory=jax.vmap(seats.for_both)(final.memory), seat=seat)
        moved = moved._replace(inputs=inputs)
    return moved._replace(
        valid=moved.valid & is_kept,
        reward=jnp.where(is_kept, moved.reward, 0.0),
        terminated=moved.terminated & is_kept,
        truncated=moved.truncated & is_kept,
        final=final,
        info={key: jnp.where(is_kept, x, 0.0) for key, x in moved.info.items()},
    )


def _outcomes(env: ProgramEnv, start: ActorState, steps: Step, end: ActorState) -> Outcomes:
    before, result = _before_each(start, steps), steps.result
    acted = ~before.done if result.waiting is None else ~before.done & ~result.waiting
    was_over, is_over = (x.done if x.game_over is None else x.game_over for x in (before, result))
    score = jnp.where(~before.done, result.reward, 0.0) if result.score is None else result.score
    if before.player is not None:  # The first player's score is reported.
        score = jnp.where(before.player == 0, score, -score)
    info = result.info or {}
    return Outcomes(
        score=score,
        in_episode=~was_over,
        stepped=acted.reshape(len(acted), -1, env.num_agents).any(-1).repeat(env.num_agents, 1),
        game_over=is_over,
        faults=faults.find(env, before, result, acted),
        info={key: x for key, x in info.items() if not key.startswith(faults.INFO_PREFIX)},
        cost=jnp.where(acted, info[COST], 0.0) if env.counts_cost else None,
    )
