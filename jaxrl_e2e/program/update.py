"""One update on one device: a rollout, learning, and the check for divergence."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl_e2e.agents import optimizers
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.backend.tuning import PerfConfig
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.types import Array, Clock, ProgramEnv, Trajectory, Tree
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import groups, normalizers
from jaxrl_e2e.program.initial import (
    MemberSettings,
    first_episodes,
    initial_actors,
    initial_members,
)
from jaxrl_e2e.program.learner import Layout, LearnerCarry, Learning
from jaxrl_e2e.program.members import (
    env_params,
    flatten,
    map_members,
    select,
    unflatten,
)
from jaxrl_e2e.program.metrics import Mean, Metrics, episode_metrics
from jaxrl_e2e.program.overlap import Overlap
from jaxrl_e2e.program.prepare import Kept, Prepared, prepare
from jaxrl_e2e.program.rollout import Collected, Randomness, Rollout, RolloutCarry
from jaxrl_e2e.program.shapes import Shapes
from jaxrl_e2e.program.state import Member, State
from jaxrl_e2e.program.team_rollout import rollout_of


@dataclasses.dataclass(frozen=True)
class Update:
    """The functions that every device runs on its share of the members and of their envs."""

    env: ProgramEnv
    agent: Agent
    model: Model
    shapes: Shapes
    perf: PerfConfig
    axes: MeshAxes = MeshAxes()
    env_groups: int = 1

    def init(self, settings: MemberSettings, update: Array) -> State:
        """The first state. A resume makes it too, and overlays the checkpoint."""
        started = first_episodes(self.env, self.agent, self.axes, settings, update, self.env_groups)
        return self.start(settings, *started)

    def start(self, settings: MemberSettings, env_state: Tree, timestep: Tree) -> State:
        """`init`, from the results of `first_episodes`."""
        agent, model, shapes = self.agent, self.model, self.shapes
        actors = initial_actors(self.env, model, env_state, timestep)
        members, actors = initial_members(
            agent, model, self.axes, settings, actors, len(shapes.metrics)
        )

        if self.env.has_waits:
            empty, shape = shapes.trajectory, actors.timestep.reward.shape
            held = jax.tree.map(
                lambda x: jnp.zeros((*shape, *x.shape[2:]), x.dtype), (empty.action, empty.record)
            )
            actors = actors._replace(held=held)

        def buffers(member: Member) -> tuple[Trajectory | None, Tree]:
            empty = shapes.empty_trajectory(actors.timestep.reward.shape[1])
            replay = agent.with_floats(member.hyper).init_replay(empty)
            return empty if agent.policy_lag else None, replay

        return State(members, actors, *map_members(buffers, members))

    def clock(self, update: Array, timeline: schedules.Timeline) -> Clock:
        done = update.astype(jnp.float32)
        steps = done * float(self.agent.batch_size or 0)
        return Clock(update, steps, *timeline.at(done))

    def __call__(self, state: State, clock: Clock) -> State:
        """The state after one more update."""
        state = self._follow_schedules(state, clock)
        if self.agent.policy_lag and self.env.is_hosted and not self.env.teams:
            return self._collect_while_learning(state, clock)
        return self.learn(state, clock, self.collect(state, clock))

    def learn(self, state: State, clock: Clock, collected: Collected) -> State:
        """The next state. At lag 1 it learns from the pending rollout, and keeps the new one."""
        trajectory = collected.trajectory
        if self.env.is_hosted:  # Nothing of a halted rollout may count in the replay.
            is_real = ~self.env.is_halted(collected.carry.env)
            trajectory = trajectory._replace(valid=trajectory.valid & is_real)
        lagging = self.agent.policy_lag
        state, prepared = self._prepare(state, state.pending if lagging else trajectory, clock)
        learned = self._learning(prepared, clock).run(self._first_carry(prepared))
        return self._next_state(state, clock, collected, prepared, learned)

    def _collect_while_learning(self, state: State, clock: Clock) -> State:
        """At lag 1 with a host env, the learning is spread between the env steps."""
        state, prepared = self._prepare(state, state.pending, clock)
        rollout, randomness = self._rollout(state, clock)
        min_width = max(self.perf.overlap_samples // self.shapes.sequence_length, 1)
        overlap = Overlap(self._groups(rollout), self._learning(prepared, clock), min_width)
        collected, learned = overlap.run(
            RolloutCarry.of(state.actors), randomness, self._first_carry(prepared)
        )
        return self._next_state(state, clock, collected, prepared, learned)

    # ---- Their parts

    def _follow_schedules(self, state: State, clock: Clock) -> State:
        members, actors = state.members, state.actors
        floats = schedules.at(members.hyper, clock.progress, clock.decay)
        if params := env_params(self.env, floats, self.agent.num_envs // self.axes.data):
            env_state = self.env.with_params(flatten(actors.env), params)
            actors = actors._replace(env=unflatten(env_state, len(members.seed)))
        return state._replace(members=members._replace(hyper=floats), actors=actors)

    def collect(self, state: State, clock: Clock) -> Collected:
        """Every member's next rollout."""
        rollout, randomness = self._rollout(state, clock)
        start = RolloutCarry.of(state.actors)
        if self.env.is_hosted:
            return groups.collect(self._groups(rollout), start, randomness)
        return rollout.collect(start, randomness, self.perf.unroll)

    def _groups(self, rollout: Rollout) -> groups.OneGroup:
        return groups.TwoGroups(rollout) if self.env_groups == 2 else groups.OneGroup(rollout)

    def _rollout(self, state: State, clock: Clock) -> tuple[Rollout, Randomness]:
        rollout = self._acting(state.members)
        return rollout, rollout.draw_randomness(clock, self.axes.local_indices(self.agent.num_envs))

    def _acting(self, members: Member) -> Rollout:
        rollout = rollout_of(self.env, *self.policies, members, self.perf.act_in_turn)
        return dataclasses.replace(rollout, holds=self.env.has_waits)

    @property
    def policies(self) -> tuple[Tree, Tree]:
        """The agent and the model, or with teams, a dict of each."""
        return self.agent, self.model

    @property
    def by_team(self) -> Mapping[str | None, "Update"]:
        """Each team's own update. Without teams, this one is under None."""
        return {None: self}

    def _prepare(
        self, state: State, trajectory: Trajectory | None, clock: Clock
    ) -> tuple[State, Prepared]:
        """The state with the rollout in its replay, and the minibatches."""

        def add(floats: Tree, replay: Tree, trajectory: Tree) -> Tree:
            return self.agent.with_floats(floats).update_replay(replay, trajectory, clock)

        # Even for one member: XLA writes in place only if the array keeps its shape throughout.
        replay = jax.vmap(add)(state.members.hyper, state.replay, trajectory)
        kept = Kept(state.actors.discounted_return, state.actors.agent_state)
        one = functools.partial(prepare, self.agent, self.model, self.axes, clock)
        prepared = map_members(one, state.members, trajectory, kept, replay)
        return state._replace(replay=replay), prepared

    def _first_carry(self, prepared: Prepared) -> LearnerCarry:
        def start(member: Member) -> LearnerCarry:
            agent = self.agent.with_floats(member.hyper)
            return LearnerCarry.start(agent, member.learner, len(self.shapes.diagnostics))

        return map_members(start, prepared.member)

    def _learning(self, prepared: Prepared, clock: Clock) -> Learning:
        layout = Layout(
            axes=self.axes,
            total_slots=self.agent.num_envs * self.env.num_agents,
            steps_per_update=len(self.shapes.minibatches.indices),
            diagnostics=self.shapes.diagnostics,
            slice_width=max(round(self.perf.slice_samples / self.shapes.sequence_length), 1),
        )
        what = prepared.member, prepared.minibatches, clock
        return Learning(self.agent, self.model, *what, layout, self.perf.learn_in_turn)

    def _next_state(
        self,
        state: State,
        clock: Clock,
        collected: Collected,
        prepared: Prepared,
        learned: LearnerCarry,
    ) -> State:
        stats, metrics = map_members(
            episode_metrics, state.actors.episode_stats, collected.outcomes
        )
        next_member = functools.partial(self._next_member, clock)
        members = map_members(next_member, state.members, prepared, learned, metrics)
        pending = collected.trajectory if self.agent.policy_lag else None
        if self.env.is_hosted:  # After a halt on any device, the update counts on none.
            is_halted = self.axes.anywhere(self.env.is_halted(collected.carry.env))
            members, pending = select(is_halted, (state.members, state.pending), (members, pending))
        running, per_slot = prepared.kept
        actors = state.actors._replace(
            episode_stats=stats, discounted_return=running, agent_state=per_slot
        )
        return State(members, collected.carry.store_in(actors), pending, state.replay)

    def _next_member(
        self,
        clock: Clock,
        member: Member,
        prepared: Prepared,
        learned: LearnerCarry,
        episodes: Metrics,
    ) -> Member:
        """One member with what it has learned, unless any of that is not finite."""
        agent, trajectory = self.agent.with_floats(member.hyper), prepared.trajectory
        learner = learned.store_in(agent, prepared.member.learner)
        moments = normalizers.merge_observations(
            agent, self.env.observation_space, learner.moments, trajectory, self.axes.psum
        )
        observations = trajectory.inputs.observation, trajectory.final.observation
        bad_data = jnp.stack([_any_not_finite(observations), _any_not_finite(trajectory.reward)])
        episodes, bad_data = self.axes.psum((episodes, bad_data))
        # Discrete actions stay valid under NaN weights, so only the weights themselves can tell.
        # A user's optimiser may rightly hold infinity.
        optimizer = learned.optimizer if optimizers.is_built_in(agent) else None
        changed = learned.weights, optimizer, ravel_pytree((moments, learned.norms))[0]
        faults = jnp.append(bad_data, _any_not_finite(changed)) > 0  # In the order of `CAUSES`.
        cause = jnp.where(faults.any(), faults.argmax() + 1, 0).astype(jnp.int32)
        is_healthy = (member.cause == 0) & (cause == 0)

        weight = (learned.sums[0] > 0).astype(jnp.float32)  # Zero if there was no valid sample.
        metrics = learned.metrics(self.shapes.diagnostics)
        metrics |= {name: Mean(x * weight, weight) for name, x in prepared.diagnostics.items()}
        metrics = select(is_healthy, metrics, jax.tree.map(jnp.zeros_like, metrics))
        rate = jnp.asarray(
            agent.learning_rate * optimizers.schedule(agent, clock, learned.rate_factor)
        )
        values = {name: member.hyper[name] for name in schedules.scheduled(member.hyper)}
        values["learning_rate"] = rate
        metrics |= episodes | {name: Mean(x, jnp.float32(1)) for name, x in values.items()}
        table = jnp.stack([x for name in self.shapes.metrics for x in metrics[name]])
        return member._replace(
            learner=select(is_healthy, learner._replace(moments=moments), member.learner),
            cause=jnp.where(member.cause == 0, cause, member.cause),
            diverged_at=jnp.where(member.cause == 0, clock.update + 1, member.diverged_at),
            sums=member.sums.add(table.reshape(-1, 2).astype(jnp.float32)),
        )


def _any_not_finite(tree: Tree) -> Array:
    """1.0 or 0.0. Zero times infinity is NaN, and a sum is one kernel; `isfinite` takes four."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.float32(jnp.isnan(sum((x * 0).sum() for x in floats)))
