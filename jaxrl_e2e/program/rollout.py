"""Acting in the envs of one device."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.agents import checks
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.backend.analysis import launches
from jaxrl_e2e.core.types import Array, Clock, Inputs, ProgramEnv, TimeStep, Trajectory, Tree
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import faults, waiting
from jaxrl_e2e.program.members import (
    Stream,
    bind,
    count_of,
    flatten,
    index_tree,
    map_members,
    select_envs,
    slot_keys,
    unflatten,
)
from jaxrl_e2e.program.metrics import Outcomes
from jaxrl_e2e.program.state import Actors, Member


class RolloutCarry(NamedTuple):
    """What passes from one env step to the next."""

    env: Tree  # [M * E, ...]
    timestep: TimeStep  # [M, N, ...]
    memory: Tree  # [M, N, ...]
    held: Tree = None  # [M, N, ...] As in `Actors`.

    @classmethod
    def of(cls, actors: Actors) -> "RolloutCarry":
        return cls(flatten(actors.env), actors.timestep, actors.memory, actors.held)

    def store_in(self, actors: Actors) -> Actors:
        env = unflatten(self.env, count_of(self.timestep))
        actors = actors._replace(env=env, timestep=self.timestep, memory=self.memory)
        return actors if self.held is None else actors._replace(held=self.held)


class Randomness(NamedTuple):
    """That of one env step, or with a leading axis T, of a whole rollout."""

    env_keys: Array  # [M, E]
    action_noise: Tree  # [M, N, ...]
    warmup: Tree = None  # [M, N, ...] Whether to act at random instead, and the noise for that.


class Decision(NamedTuple):
    """[M, N, ...] The policy's half of an env step."""

    inputs: Inputs
    action: Array
    record: Tree


class Step(NamedTuple):
    """[M, N, ...] A decision, and the timestep that followed, without its observation."""

    decision: Decision
    result: TimeStep


class Collected(NamedTuple):
    """A whole rollout of every member."""

    carry: RolloutCarry  # After its last step.
    trajectory: Trajectory  # [M, T, N, ...]
    outcomes: Outcomes  # [M, T, N]


@dataclasses.dataclass(frozen=True)
class Rollout:
    """The members of one device, acting with fixed weights.

    Attributes:
        env: The envs of all these members, as one batch.
        agent: Before any member's floats are bound.
        model: Before any member's normalisers are bound.
        members: [M, ...]
        in_turn: Whether members act one after another.
        holds: Whether the carry has `held`, without which a waiting slot's rows are not right.
    """

    env: ProgramEnv
    agent: Agent
    model: Model
    members: Member
    in_turn: bool
    holds: bool = dataclasses.field(default=False, kw_only=True)

    def draw_randomness(self, clock: Clock, env_index: Array) -> Randomness:
        """For every step at once. `env_index` numbers this device's envs within a member."""
        length, agents = self.agent.rollout_length, self.env.num_agents
        assert length is not None
        slot_index = (env_index[:, None] * agents + jnp.arange(agents, dtype=jnp.int32)).ravel()

        def draw(member: Member) -> Randomness:
            agent, head = self.agent.with_floats(member.hyper), self.model.head
            is_warmup = None if agent.starts_trained else agent.is_warming_up(clock)

            def of_slot(key: Array) -> tuple[Tree, Tree]:
                noise = checks.noise(agent, agent.noise(head, key, length, clock), length)
                if is_warmup is None:
                    return noise, None
                return noise, (jnp.full(length, is_warmup), head.noise(key, length))

            env_keys = slot_keys(member.seed, Stream.ENV, clock.update, env_index)
            act_keys = slot_keys(member.seed, Stream.ACT, clock.update, slot_index)
            return Randomness(
                jax.vmap(lambda key: jax.random.split(key, length))(env_keys),
                *jax.vmap(of_slot)(act_keys),
            )

        return jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), map_members(draw, self.members))

    def collect(self, start: RolloutCarry, randomness: Randomness, unroll: int = 1) -> Collected:
        """Run a whole rollout. Up to `unroll` steps share one turn of its loop."""
        length = len(randomness.env_keys)
        unroll = max(count for count in range(1, unroll + 1) if length % count == 0)
        with jax.named_scope(launches.ENV_STEPS):
            if self.env.has_costly_reset:
                end, steps = self._with_stock(start, randomness, unroll=False)
            elif unroll > 1:
                end, steps = self._in_blocks(start, randomness, unroll)
            else:
                end, steps = lax.scan(self.step, start, randomness)
        return self.assemble(start, end, steps)

    def _with_stock(
        self, start: RolloutCarry, randomness: Randomness, unroll: bool
    ) -> tuple[RolloutCarry, Step]:
        state = self.env.with_stock(start.env, jax.vmap(flatten)(randomness.env_keys))
        end, steps = lax.scan(self.step, start._replace(env=state), randomness, unroll=unroll)
        return end._replace(env=self.env.without_stock(end.env)), steps

    def _in_blocks(
        self, start: RolloutCarry, randomness: Randomness, size: int
    ) -> tuple[RolloutCarry, Step]:
        """A block copies the carry, draws resets and writes the trajectory once for its steps."""
        blocks = unflatten(randomness, len(randomness.env_keys) // size)
        end, steps = lax.scan(functools.partial(self._with_stock, unroll=True), start, blocks)
        steps = flatten(steps)
        # Taken from the trajectory, most of the last timestep drops out of the loop's carry.
        last = index_tree(steps.result, -1)._replace(observation=end.timestep.observation)
        return end._replace(timestep=last), steps

    def step(self, carry: RolloutCarry, randomness: Randomness) -> tuple[RolloutCarry, Step]:
        decision, memory = self.decide(carry, randomness)
        stepped = self.env.step(carry.env, self.env_action(decision), flatten(randomness.env_keys))
        return self.advance(decision, memory, *stepped)

    def decide(self, carry: RolloutCarry, randomness: Randomness) -> tuple[Decision, Tree]:
        """Every member's actions, and its next memory."""

        def act(member: Member, timestep: TimeStep, memory: Tree, drawn: Tree) -> Tree:
            (agent, model), head = bind(self.agent, self.model, member), self.model.head
            inputs, (noise, warmup) = inputs_of(timestep, memory), index_tree(drawn, None)
            model = dataclasses.replace(model, target=None)  # A policy has none.
            result = agent.act(model, member.learner.params, inputs, noise)
            example = head.example_action((1, len(timestep.reward)))
            action, record, memory = checks.decision(agent, result, inputs, example)
            if warmup is not None:
                uniform = head.random_action(inputs.action_mask, warmup[1])
                action = select_envs(warmup[0][0], uniform[0], action[0])[None]
            decision = Decision(inputs._replace(memory=None), action, record)
            return jax.tree.map(lambda x: x[0], (decision, memory))

        arguments = self.members, carry.timestep, carry.memory, randomness[1:]
        decision, memory = map_members(act, *arguments, in_turn=self.in_turn)
        return waiting.keep(
            decision, carry.held, carry.timestep.waiting
        ) if self.holds else decision, memory

    def env_action(self, decision: Decision) -> Array:
        return self.model.head.to_env(flatten(decision.action))

    def advance(
        self, decision: Decision, memory: Tree, env_state: Tree, timestep: TimeStep
    ) -> tuple[RolloutCarry, Step]:
        """The end of a step, given what the env returned."""
        timestep = self.env.stack_frames(timestep, flatten(decision.inputs.observation))
        timestep = unflatten(timestep, len(self.members.seed))
        step = Step(decision, timestep._replace(observation=None))
        held = (decision.action, decision.record) if self.holds else None
        return RolloutCarry(env_state, timestep, memory, held), step

    def assemble(self, start: RolloutCarry, end: RolloutCarry, steps: Step) -> Collected:
        """Each member's trajectory and outcomes, from steps of shape [T, M, N, ...]."""
        steps = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
        carries = start._replace(env=None), end._replace(env=None)
        return Collected(end, *map_members(self._assemble_member, *carries, steps))

    def _assemble_member(
        self, start: RolloutCarry, end: RolloutCarry, steps: Step
    ) -> tuple[Trajectory, Outcomes]:
        (inputs, action, record), results = steps
        previous: TimeStep = jax.tree.map(
            lambda first, rest: jnp.concatenate([first[None], rest[:-1]]),
            start.timestep._replace(observation=None),
            results,
        )
        valid, sign = ~previous.done, None
        if previous.player is not None:
            sign = jnp.where(results.player == previous.player, jnp.float32(1), jnp.float32(-1))
        trajectory = Trajectory(
            inputs=inputs._replace(memory=index_tree(start.memory, None)),
            action=action,
            record=record,
            reward=jnp.where(valid, results.reward, 0.0),
            terminated=results.terminated,
            valid=valid,
            final=inputs_of(end.timestep, end.memory),
            sign=sign,
        )
        if results.waiting is None:
            return trajectory, self._outcomes(trajectory, previous, results)
        trajectory = trajectory._replace(valid=valid & ~results.waiting)
        outcomes = self._outcomes(trajectory, previous, results)
        return waiting.close_gaps(trajectory, results.waiting), outcomes

    def _outcomes(self, trajectory: Trajectory, previous: TimeStep, results: TimeStep) -> Outcomes:
        env, valid, info = self.env, trajectory.valid, results.info or {}
        was_over, is_over = (
            t.done if t.game_over is None else t.game_over for t in (previous, results)
        )
        score = trajectory.reward if results.score is None else results.score
        if previous.player is not None:  # That of the first player.
            score = jnp.where(previous.player == 0, score, -score)
        return Outcomes(
            score=score,
            in_episode=~was_over,
            stepped=valid.reshape(len(valid), -1, env.num_agents).any(-1).repeat(env.num_agents, 1),
            game_over=is_over,
            faults=faults.find(env, trajectory, previous, results),
            info={key: x for key, x in info.items() if not key.startswith(faults.INFO_PREFIX)},
        )


def inputs_of(timestep: TimeStep, memory: Tree) -> Inputs:
    """One member's timestep [N, ...] as a sequence of one step.

    A terminal observation may hold NaN, and a final mask may allow nothing. Both are replaced:
    their rows have no weight, but 0 * NaN is NaN.
    """

    def finite(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        terminated = timestep.terminated.reshape(-1, *[1] * (x.ndim - 1))
        return jnp.where(terminated & ~jnp.isfinite(x), 0.0, x)

    mask = timestep.action_mask
    if mask is not None:  # After a time limit, a mask with a legal action still shapes the value.
        mask = mask | ~mask.any(-1, keepdims=True)
    first = None if memory is None else timestep.first
    inputs = Inputs(jax.tree.map(finite, timestep.observation), mask, first, memory)
    return jax.tree.map(lambda x: x[None], inputs)
