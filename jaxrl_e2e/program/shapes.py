"""The shapes of a run's arrays, from tracing one member's rollout and loss.

That finds what the state must hold, and reports mistakes in users' code before compiling.
"""

import dataclasses
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrl_e2e.agents import checks, optimizers, registry
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.backend.analysis import costs
from jaxrl_e2e.backend.analysis.costs import Costs
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.types import Clock, Minibatches, ProgramEnv, Trajectory, Tree
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import learner, metrics
from jaxrl_e2e.program.initial import (
    MemberSettings,
    first_episodes,
    initial_actors,
    initial_members,
)
from jaxrl_e2e.program.members import bind, index_tree
from jaxrl_e2e.program.prepare import Kept, prepare
from jaxrl_e2e.program.rollout import Rollout, RolloutCarry, inputs_of
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError

_RESERVED = {"member", "step", "seconds", "episodes", "learning_rate", "grad_norm"}
_RESERVED |= {"eval_return", "diverged", "steps_per_second", "frames_per_second"}
_RESERVED |= {"env_seconds", "act_seconds", "learn_seconds", learner.STEPS_TAKEN}
_ON_NONE = (
    "\nSome values may be None: inputs.action_mask if the env has none (head.arrange takes that), "
    "model.target without init_target, and in `act` the target and the clock (`noise` has that)."
)


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The shapes and dtypes of one member with all of its envs.

    Attributes:
        params: Its weights.
        trajectory: One rollout.
        replay: Its replay, if it has one.
        minibatches: Those of one update.
        diagnostics: The names that the loss reports, itself among them, in the learner's order.
        metrics: The names of the rows of `Member.sums`.
        rollout_costs: Those of one rollout.
        loss_costs: Those of one minibatch's loss, without its gradient.
    """

    params: Tree
    trajectory: Trajectory
    replay: Tree
    minibatches: Minibatches
    diagnostics: list[str]
    metrics: list[str]
    rollout_costs: Costs
    loss_costs: Costs

    @property
    def num_weights(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.params))

    @property
    def sequence_length(self) -> int:
        """Samples in one column of a minibatch."""
        return self.minibatches.data.valid.shape[0]

    @property
    def minibatch_samples(self) -> int:
        return self.minibatches.indices.shape[1] * self.sequence_length

    @property
    def sample_bytes(self) -> float:
        """About the memory that one sample's gradient takes: half of the floats of its loss."""
        return 2 * self.loss_costs.elements / self.minibatch_samples

    def empty_trajectory(self, slots: int) -> Trajectory:
        """A rollout of this many slots with no valid row."""
        return jax.tree.map(
            lambda x: jnp.zeros((x.shape[0], slots, *x.shape[2:]), x.dtype), self.trajectory
        )


def nbytes(tree: Tree) -> int:
    """The size of a tree of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def infer_shapes(env: ProgramEnv, agent: Agent, model: Model, floats: list[str]) -> Shapes:
    """`floats` names those of a member."""
    episode_names: list[str] = []
    loss_names: list[str] = []
    prepare_names: list[str] = []

    counted: list[Costs] = []

    def counting(function: Callable[[], Tree]) -> Tree:
        traced, results = jax.make_jaxpr(function, return_shape=True)()
        counted.append(costs.of_jaxpr(traced.jaxpr))
        return jax.tree.unflatten(jax.tree.structure(results), core.jaxpr_as_fun(traced)())

    def trace(settings: MemberSettings) -> Tree:
        axes, clock = MeshAxes(), Clock(jnp.int32(0), *jnp.zeros(3, jnp.float32))
        actors = initial_actors(
            env, model, *first_episodes(env, agent, axes, settings, clock.update)
        )
        members, actors = initial_members(agent, model, axes, settings, actors, num_metrics=0)
        member, first = index_tree((members, actors), 0)
        if registry.has_own_network(type(agent)):
            inputs = inputs_of(first.timestep, first.memory)
            checks.prediction(
                agent, bind(agent, model, member)[1](member.learner.params, inputs), inputs
            )
        rollout = Rollout(env, agent, model, members, in_turn=False)
        randomness = rollout.draw_randomness(clock, axes.local_indices(agent.num_envs))
        _, trajectory, outcomes = counting(
            lambda: rollout.collect(RolloutCarry.of(actors), randomness)
        )
        trajectory, outcomes = index_tree((trajectory, outcomes), 0)
        episode_names.extend(metrics.episode_metrics(first.episode_stats, outcomes)[1])

        bound = agent.with_floats(member.hyper)
        replay = bound.update_replay(bound.init_replay(trajectory), trajectory, clock)
        kept = Kept(first.discounted_return, first.agent_state)
        _, member, _, minibatches, diagnostics = prepare(
            agent, model, axes, clock, member, trajectory, kept, replay
        )
        prepare_names.extend(diagnostics)

        (bound, bound_model), (data, indices) = bind(agent, model, member), minibatches
        bound_model = dataclasses.replace(bound_model, key=jax.random.key(0))
        layout = learner.Layout(
            axes, trajectory.valid.shape[1], len(indices), loss_names, indices.shape[1]
        )
        step = learner.GradientStep(bound, bound_model, member.learner, data, clock, layout)
        batch, params = jax.tree.map(lambda x: x[:, indices[0]], data), member.learner.params
        carry = learner.LearnerCarry.start(bound, member.learner, 0)
        loss_names.extend(counting(lambda: step.loss(carry, params, batch, indices[0])))
        if type(agent) not in registry.AGENTS.values() or not optimizers.is_built_in(agent):
            step.run(
                learner.LearnerCarry.start(bound, member.learner, len(loss_names)), indices[:1]
            )
        return params, trajectory, replay, minibatches

    zero = np.zeros(1, np.int32)
    try:
        settings = MemberSettings(zero, zero, dict.fromkeys(floats, np.zeros(1, np.float32)))
        params, trajectory, replay, minibatches = jax.eval_shape(trace, settings)
    except UsageError:
        raise
    except jax.errors.ConcretizationTypeError as error:
        raise UsageError(
            f"{_describe(error)}\nArrays and an agent's float fields are traced: use "
            "jnp.where in place of `if`, or declare the field with rl.setting(..., static=True)."
        ) from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"The env, agent or network cannot run: {_describe(error)}") from error
    agent_names = loss_names + prepare_names
    scheduled = [n for n in schedules.scheduled(settings.hyper) if n != "learning_rate"]
    for name in agent_names:
        if name in (*_RESERVED, *episode_names, *scheduled) or agent_names.count(name) > 1:
            raise UsageError(f"The diagnostic '{name}' is already a column of the logs. Rename it.")
    names = [*episode_names, "learning_rate", *scheduled, *agent_names, "grad_norm"]
    names += [learner.STEPS_TAKEN] if learner.stops_early(agent) else []
    return Shapes(params, trajectory, replay, minibatches, loss_names, names, *counted)


def _describe(error: BaseException) -> str:
    method = checks.method_of(error)
    hint = _ON_NONE if method and re.search("NoneType|ApplyScopeInvalid", repr(error)) else ""
    return (f"in {method}, " if method else "") + usercode.summarize(error) + hint
