"""One team's learning in one update: all its gradient steps, and what comes of them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl_e2e.agents import checks
from jaxrl_e2e.backend import tuning
from jaxrl_e2e.backend.analysis import launches
from jaxrl_e2e.core.types import Array, Clock, Floats, ReplayBuffer, Samples
from jaxrl_e2e.networks import modes
from jaxrl_e2e.program.learning import optimizers
from jaxrl_e2e.program.learning.gradient_step import GradientStep, Layout, LearnerCarry
from jaxrl_e2e.program.learning.prepare import Prepared
from jaxrl_e2e.program.members import Stream, map_members, member_key
from jaxrl_e2e.program.metrics import Mean, Metrics
from jaxrl_e2e.program.state import LearnerState
from jaxrl_e2e.program.statistics import normalizers
from jaxrl_e2e.program.team import Team, TeamMember

_Result = TypeVar("_Result")


class Learned(NamedTuple):
    """[M, ...] The result of a team's learning.

    Attributes:
        learner: After the gradient steps, with the rollout in its normalisers.
        is_not_finite: [M, 3] For the observations, the rewards and the weights, as in `CAUSES`.
        metrics: The loss, its diagnostics and those of `Agent.prepare`.
        learning_rate: At the end of this update.
    """

    learner: LearnerState
    is_not_finite: Array
    metrics: Metrics
    learning_rate: Array


@dataclasses.dataclass(frozen=True)
class Learning:
    """The gradient steps on one prepared rollout, for all members of a device.

    Attributes:
        team: The one that learns.
        prepared: Its members and their minibatches.
        clock: How far training has come.
        layout: What all its gradient steps have in common.
        in_turn: Whether members learn one after another, and not as one batch.
    """

    team: Team
    prepared: Prepared
    clock: Clock
    layout: Layout
    in_turn: bool

    def start(self) -> LearnerCarry:
        """[M, ...] The carry before the first gradient step."""

        def of_member(member: TeamMember, data: Samples) -> LearnerCarry:
            agent = self.team.agent.with_floats(member.hyper)
            return LearnerCarry.start(agent, member.learner, data, self.layout)

        return map_members(of_member, self.prepared.members, self.prepared.minibatches.data)

    def run(self, carry: LearnerCarry, first_step: int = 0) -> LearnerCarry:
        """Take all the gradient steps from this one on."""

        def steps(carry: LearnerCarry) -> LearnerCarry:
            indices = self.prepared.minibatches.indices[:, first_step:]
            return self.for_members(GradientStep.run, carry, indices)

        is_warmup = self.team.agent.is_warming_up(self.clock)  # Then no sample is valid.
        if is_warmup is None:
            return steps(carry)
        return tuning.apply_if_needed(~is_warmup, steps, carry)

    def for_members(self, method: Callable[..., _Result], *args: object) -> _Result:
        """Call a method of every member's `GradientStep`. The arguments are [M, ...]."""

        def of_member(member: TeamMember, data: Samples, *args: object) -> _Result:
            agent, model = self.team.bind(member)
            key = member_key(member.seed, Stream.LOSS, self.clock.update)
            step = GradientStep(
                agent=agent,
                model=dataclasses.replace(model, key=key),
                learner=member.learner,
                data=data,
                clock=self.clock,
                layout=self.layout,
            )
            return method(step, *args)

        members, data = self.prepared.members, self.prepared.minibatches.data
        with jax.named_scope(launches.GRADIENT_STEPS):
            return map_members(of_member, members, data, *args, in_turn=self.in_turn)

    def finish(self, carry: LearnerCarry) -> Learned:
        """The result, from the carry after the last gradient step."""
        return map_members(self._finish_member, self.prepared, carry)

    def revised(self, replay: ReplayBuffer, carry: LearnerCarry) -> ReplayBuffer:
        """[M, ...] The replay, with what the gradient steps have shown of its samples."""
        if carry.feedback is None:
            return replay

        def revise(floats: Floats, replay: ReplayBuffer, data: Samples, sums: Array) -> object:
            agent = self.team.agent.with_floats(floats)
            revised = agent.revise_replay(replay, data, sums[1] / sums[0], self.clock)
            return checks.like(agent, "revise_replay", revised, replay)

        members, data = self.prepared.members, self.prepared.minibatches.data
        return jax.vmap(revise)(members.hyper, replay, data, carry.feedback)  # As `add_to_replay`.

    def _finish_member(self, prepared: Prepared, carry: LearnerCarry) -> Learned:
        agent = self.team.agent.with_floats(prepared.members.hyper)
        learner, trajectory = carry.store_in(agent, prepared.members.learner), prepared.trajectory
        space, psum = self.team.model.observation_space, self.layout.axes.psum
        params = self.team.bind(prepared.members)[1].with_batch_statistics(
            modes.with_statistics_of(prepared.members.learner.params, learner.params),
            trajectory.inputs,
            trajectory.valid,
            psum,
        )
        moments = normalizers.merge_observations(
            agent,
            space,
            learner.moments,
            trajectory.inputs.observation,
            trajectory.valid,
            psum=psum,
        )

        observations = trajectory.inputs.observation, trajectory.final.observation
        bad_data = jnp.stack([any_not_finite(observations), any_not_finite(trajectory.reward)])
        # Discrete actions stay valid under NaN weights, so only the weights themselves can tell.
        # A user's optimiser may rightly hold infinity.
        optimizer = carry.optimizer if optimizers.is_built_in(agent) else None
        changed = ravel_pytree((carry.weights, optimizer, moments, carry.norms))[0]

        weight = (carry.sums[0] > 0).astype(jnp.float32)  # Zero if there was no valid sample.
        metrics = carry.metrics(self.layout.diagnostics)
        metrics |= {name: Mean(x * weight, weight) for name, x in prepared.diagnostics.items()}
        schedule = optimizers.schedule(agent, self.clock, carry.rate_factor)
        return Learned(
            learner=learner._replace(params=params, moments=moments),
            is_not_finite=jnp.append(psum(bad_data), any_not_finite(changed)) > 0,
            metrics=metrics,
            learning_rate=jnp.asarray(agent.learning_rate * schedule),
        )


def any_not_finite(tree: object) -> Array:
    """1.0 or 0.0. Zero times infinity is NaN, and a sum is one kernel; `isfinite` takes four."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.float32(jnp.isnan(sum((x * 0).sum() for x in floats)))
