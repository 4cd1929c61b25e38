"""One update on one device: a rollout, each team's learning, and the check for divergence."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.parts.replay import Replay
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.backend.tuning import PerfConfig
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.program_env import HostedEnv, ProgramEnv
from jaxrl_e2e.core.trees import flatten, select, select_rows, unflatten
from jaxrl_e2e.core.types import Array, Clock, Floats, ReplayBuffer, Trajectory
from jaxrl_e2e.program.acting.planner import in_training
from jaxrl_e2e.program.acting.rollout import Rollout, rollout
from jaxrl_e2e.program.acting.steppers import Carry, stepper_for
from jaxrl_e2e.program.initial import MemberSettings, initial_state
from jaxrl_e2e.program.learning import pretrain
from jaxrl_e2e.program.learning.gradient_step import Layout, LearnerCarry
from jaxrl_e2e.program.learning.learn import Learned, Learning, any_not_finite
from jaxrl_e2e.program.learning.overlap import AllLearning
from jaxrl_e2e.program.learning.prepare import add_to_replay, prepare
from jaxrl_e2e.program.members import env_params, map_members
from jaxrl_e2e.program.metrics import LEARNING_RATE, Mean, Metrics, episode_metrics, of_all_teams
from jaxrl_e2e.program.shapes import Shapes
from jaxrl_e2e.program.state import CAUSES, Lineup, Members, State
from jaxrl_e2e.program.team import Team

_LearnerCarries = dict[str, LearnerCarry]  # By team, after all gradient steps.


@dataclasses.dataclass(frozen=True)
class Update:
    """The functions that every device runs on its share of the members and of their envs.

    Attributes:
        env: The envs of all these members, as one batch.
        teams: By name, in the env's order. They differ only in their spaces and floats.
        shapes: Of the arrays of one member.
        perf: The choices that affect only speed.
        axes: Of the mesh.
        env_groups: Into how many groups host envs are divided.
    """

    env: ProgramEnv
    teams: Mapping[str, Team]
    shapes: Shapes
    perf: PerfConfig
    axes: MeshAxes = MeshAxes()
    env_groups: int = 1

    @property
    def scored(self) -> Team:
        """The team whose returns are the run's. Its agent has the sizes that all share."""
        return self.teams[self.env.scored_team]

    def init(self, settings: MemberSettings, update: Array) -> State:
        """The first state. A resume makes it too, and overlays the checkpoint."""
        state = initial_state(
            self.env,
            self.teams,
            settings,
            update,
            axes=self.axes,
            env_groups=self.env_groups,
            num_metrics=len(self.shapes.metrics),
        )
        for name, team in self._learning_teams().items():
            before = state.teams[name]
            empty = self.shapes.teams[name].empty_trajectory(
                before.slots.discounted_return.shape[1]
            )

            def buffers(
                floats: Floats, team: Team = team, empty: Trajectory = empty
            ) -> tuple[Trajectory | None, ReplayBuffer]:
                replay = team.agent.with_floats(floats).init_replay(empty)
                return empty if team.agent.policy_lag else None, replay

            pending, replay = map_members(buffers, team.floats(state.members.hyper))
            state.teams[name] = before._replace(pending=pending, replay=replay)
        return state

    def clock(self, update: Array, timeline: schedules.Timeline) -> Clock:
        done = update.astype(jnp.float32)
        steps = done * float(self.scored.agent.batch_size or 0)
        return Clock(update, steps, *timeline.at(done))

    def __call__(self, state: State, clock: Clock) -> State:
        """The state after one more update."""
        state = self._follow_schedules(state, clock)
        if self.scored.agent.policy_lag:  # The learning needs only the previous rollout.
            pending = {name: x.pending for name, x in state.teams.items() if x.pending is not None}
            state, work = self._prepare(state, pending, clock)
            played = self.collect(state, clock, work)
            carries = played.work
        else:
            played = self.collect(state, clock)
            state, work = self._prepare(state, self._trajectories(played), clock)
            carries = work.alone()
        learned = {name: learning.finish(carries[name]) for name, learning in work.teams.items()}
        for name, learning in work.teams.items():
            replay = learning.revised(state.teams[name].replay, carries[name])
            state.teams[name] = state.teams[name]._replace(replay=replay)
        return self._next_state(state, played, learned, clock)

    def pretrain(self, block: Array, state: State) -> State:
        """The state after a block of gradient steps on the demonstrations. It logs their loss."""
        team, members = self.scored, state.members
        run = functools.partial(pretrain.run_block, team, self._layout(team.name), block)
        lineup = Lineup(members.seed, members.hyper, state.learners)
        result = map_members(run, team.members(lineup), in_turn=self.perf.learn_in_turn)
        cause = jnp.where(result.is_finite, 0, CAUSES.index("gradient"))
        cause = jnp.where(members.cause == 0, cause, members.cause)
        learner = select_rows(cause == 0, result.learner, state.learners[team.name])
        loss = jnp.where(cause[:, None] == 0, jnp.stack(result.loss, 1), 0.0)
        table = jnp.zeros_like(members.sums.high).at[:, self.shapes.metrics.index("loss")].set(loss)
        state = state._replace(members=members._replace(cause=cause, sums=members.sums.add(table)))
        return state.with_learners(state.learners | {team.name: learner})

    def with_logs(self, arrays: Replay | None) -> "Update":
        """With the arrays of the demonstrations as an argument of the program, not a constant."""
        if arrays is None or self.scored.logs is None:
            return self
        logs = dataclasses.replace(self.scored.logs, replay=arrays)
        team = dataclasses.replace(self.scored, logs=logs)
        return dataclasses.replace(self, teams={**self.teams, team.name: team})

    def collect(
        self, state: State, clock: Clock, work: AllLearning | None = None
    ) -> Rollout[_LearnerCarries]:
        """Every member's next rollout."""
        lineup, agent = state.lineup, self.scored.agent
        actor = in_training(self.env, self.teams, lineup, self.perf.act_in_turn)
        assert agent.rollout_length is not None
        env_index = self.axes.local_indices(agent.num_envs)
        randomness = actor.draw_randomness(clock, env_index, agent.rollout_length)
        stepper = stepper_for(self.env, self.perf.unroll, self.env_groups)
        return rollout(stepper, actor, Carry.of(state), randomness, work)

    def _learning_teams(self) -> dict[str, Team]:
        return {name: team for name, team in self.teams.items() if team.learns}

    def _follow_schedules(self, state: State, clock: Clock) -> State:
        members = state.members
        floats = schedules.at(members.hyper, clock.progress, clock.decay)
        if params := env_params(self.env, floats, self.scored.agent.num_envs // self.axes.data):
            env_state = self.env.with_params(flatten(state.env), params)
            state = state._replace(env=unflatten(env_state, len(members.seed)))
        return state._replace(members=members._replace(hyper=floats))

    def _trajectories(self, played: Rollout) -> dict[str, Trajectory]:
        """Those of the teams that learn. Nothing of a halted rollout may count in a replay."""
        each = {name: played.trajectory(name) for name in self._learning_teams()}
        if not isinstance(self.env, HostedEnv):
            return each
        is_real = ~self.env.is_halted(played.end.env)
        return {name: x._replace(valid=x.valid & is_real) for name, x in each.items()}

    def _prepare(
        self, state: State, trajectories: Mapping[str, Trajectory], clock: Clock
    ) -> tuple[State, AllLearning]:
        """The state with these rollouts in its replays and slots, and the steps to take on them."""
        lineup = Lineup(state.members.seed, state.members.hyper, state.learners)
        teams, learning = dict(state.teams), {}
        for name, team in self._learning_teams().items():
            members, trajectory, before = team.members(lineup), trajectories[name], teams[name]
            replay = add_to_replay(team, members, before.replay, trajectory, clock)
            prepared = prepare(
                team, members, before.slots, trajectory, replay, clock=clock, axes=self.axes
            )
            teams[name] = before._replace(slots=prepared.slots, replay=replay)
            layout = self._layout(name)
            learning[name] = Learning(team, prepared, clock, layout, self.perf.learn_in_turn)
        return state._replace(teams=teams), AllLearning(learning, self.perf.overlap_samples)

    def _layout(self, team: str) -> Layout:
        shapes = self.shapes.teams[team]
        return Layout(
            axes=self.axes,
            total_slots=shapes.trajectory.valid.shape[1],
            steps_per_update=len(shapes.minibatches.indices),
            diagnostics=shapes.diagnostics,
            slice_width=max(round(self.perf.slice_samples / shapes.sequence_length), 1),
            feedback=self.teams[team].agent.replay_feedback,
        )

    def _next_state(
        self, state: State, played: Rollout, learned: Mapping[str, Learned], clock: Clock
    ) -> State:
        """A member keeps what its teams have learned, unless any of that is not finite."""
        members, after = state.members, played.end.store_in(state)
        cause = self._cause(played, learned)
        is_healthy = (members.cause == 0) & (cause == 0)
        metrics: dict[str, Metrics] = {}
        for name in self.teams:
            team = after.teams[name]
            stats, episodes = map_members(
                episode_metrics, team.slots.episode_stats, played.outcomes(name)
            )
            metrics[name] = self.axes.psum(episodes)
            team = team._replace(slots=team.slots._replace(episode_stats=stats))
            if name in learned:
                result = learned[name]
                zeros = jax.tree.map(jnp.zeros_like, result.metrics)
                metrics[name] |= select_rows(is_healthy, result.metrics, zeros)
                team = team._replace(
                    learner=select_rows(is_healthy, result.learner, team.learner),
                    pending=None if team.pending is None else played.trajectory(name),
                )
            after.teams[name] = team
        rate = learned[self.env.scored_team].learning_rate
        members = members._replace(
            cause=jnp.where(members.cause == 0, cause, members.cause),
            diverged_at=jnp.where(members.cause == 0, clock.update + 1, members.diverged_at),
            sums=members.sums.add(self._table(members, metrics, rate)),
        )
        return self._unless_halted(state, after._replace(members=members), played)

    def _cause(self, played: Rollout, learned: Mapping[str, Learned]) -> Array:
        """[M] The first of `CAUSES` that any team has met, or 0. Frozen ones only observe."""
        is_bad = functools.reduce(jnp.logical_or, (x.is_not_finite for x in learned.values()))
        for name in (name for name in self.teams if name not in learned):
            blinded = map_members(any_not_finite, played.trajectory(name).inputs.observation)
            is_bad = is_bad.at[:, 0].max(self.axes.psum(blinded) > 0)
        return jnp.where(is_bad.any(1), is_bad.argmax(1) + 1, 0).astype(jnp.int32)

    def _table(self, members: Members, by_team: Mapping[str, Metrics], rate: Array) -> Array:
        """[M, metrics, 2] This update's total and weight of each metric."""
        floats = self.scored.floats(members.hyper)
        values = {name: floats[name] for name in schedules.scheduled(floats)}
        values[LEARNING_RATE] = rate
        metrics = of_all_teams(by_team, self.env.scored_team)
        metrics |= {name: Mean(x, jnp.ones_like(x)) for name, x in values.items()}
        table = jnp.stack([x for name in self.shapes.metrics for x in metrics[name]], 1)
        return table.reshape(len(table), -1, 2).astype(jnp.float32)

    def _unless_halted(self, before: State, after: State, played: Rollout) -> State:
        """Once the host has halted on any device, the update counts on none."""
        if not isinstance(self.env, HostedEnv):
            return after
        is_halted = self.axes.anywhere(self.env.is_halted(played.end.env))
        teams = {
            name: team._replace(
                learner=select(is_halted, before.teams[name].learner, team.learner),
                pending=select(is_halted, before.teams[name].pending, team.pending),
            )
            for name, team in after.teams.items()
        }
        return State(select(is_halted, before.members, after.members), after.env, teams)
