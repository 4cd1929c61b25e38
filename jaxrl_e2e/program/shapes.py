"""The shapes of a run's arrays, from tracing one member's rollout and loss.

That finds what the state must hold, and reports mistakes in users' code before compiling.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrl_e2e.agents import checks, registry
from jaxrl_e2e.backend.analysis import costs
from jaxrl_e2e.backend.analysis.costs import Costs
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import Clock, Minibatches, Params, ReplayBuffer, Trajectory
from jaxrl_e2e.program.acting.actors import inputs_of
from jaxrl_e2e.program.acting.planner import in_training
from jaxrl_e2e.program.acting.rollout import Rollout, rollout
from jaxrl_e2e.program.acting.steppers import Carry, stepper_for
from jaxrl_e2e.program.initial import MemberSettings, initial_state
from jaxrl_e2e.program.learning import gradient_step, optimizers
from jaxrl_e2e.program.learning.gradient_step import GradientStep, Layout, LearnerCarry
from jaxrl_e2e.program.learning.prepare import add_to_replay, prepare
from jaxrl_e2e.program.metrics import LEARNING_RATE, Outcomes, episode_metrics, team_column
from jaxrl_e2e.program.state import ActorState, Lineup, State
from jaxrl_e2e.program.team import Team
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError

_Result = TypeVar("_Result")
_RESERVED = {"member", "step", "seconds", "episodes", LEARNING_RATE, "grad_norm"}
_RESERVED |= {"eval_return", "diverged", "steps_per_second", "frames_per_second"}
_RESERVED |= {"env_seconds", "act_seconds", "learn_seconds", gradient_step.STEPS_TAKEN}
_ON_NONE = (
    "\nSome values may be None: inputs.action_mask if the env has none (head.arrange takes that), "
    "model.target without init_target, and in `act` the target and the clock (`noise` has that)."
)


@dataclasses.dataclass(frozen=True)
class TeamShapes:
    """The shapes and dtypes of one team of one member, with all of its envs.

    Attributes:
        params: Its weights.
        trajectory: One rollout.
        replay: Its replay buffer, if it has one.
        minibatches: Those of one update.
        diagnostics: The names that the loss reports, itself among them, in the learner's order.
        episode_metrics: The names of the metrics of its episodes.
        learning_metrics: The names of the metrics of its learning.
        loss_costs: Those of one minibatch's loss, without its gradient.
    """

    params: Params
    trajectory: Trajectory
    replay: ReplayBuffer
    minibatches: Minibatches
    diagnostics: list[str]
    episode_metrics: list[str]
    learning_metrics: list[str]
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


@dataclasses.dataclass(frozen=True)
class Shapes:
    """What tracing has shown of one member.

    Attributes:
        teams: By name.
        scored: The team whose returns are the run's.
        metrics: The names of the rows of `Members.sums`.
        rollout_costs: Those of one rollout.
    """

    teams: dict[str, TeamShapes]
    scored: TeamShapes
    metrics: list[str]
    rollout_costs: Costs


def nbytes(tree: object) -> int:
    """The size of a tree of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def abstract(tree: _Result) -> _Result:
    """Only the shapes and dtypes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def infer_shapes(env: ProgramEnv, teams: Mapping[str, Team], floats: Collection[str]) -> Shapes:
    """`floats` names those of a member."""
    zero, found = np.zeros(1, np.int32), []
    settings = MemberSettings(zero, zero, dict.fromkeys(floats, np.zeros(1, np.float32)))
    try:
        jax.eval_shape(lambda settings: found.append(_trace(env, teams, settings)), settings)
    except UsageError:
        raise
    except jax.errors.ConcretizationTypeError as error:
        raise UsageError(
            f"{_describe(error)}\nArrays and an agent's float fields are traced: use "
            "jnp.where in place of `if`, or declare the field with rl.setting(..., static=True)."
        ) from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"The env, agent or network cannot run: {_describe(error)}") from error
    return found[0]


def _trace(env: ProgramEnv, teams: Mapping[str, Team], settings: MemberSettings) -> Shapes:
    clock, agent = Clock(jnp.int32(0), *jnp.zeros(3, jnp.float32)), teams[env.scored_team].agent
    state = initial_state(
        env, teams, settings, clock.update, axes=MeshAxes(), env_groups=1, num_metrics=0
    )
    for team in teams.values():
        _check_prediction(team, state)
    actor = in_training(env, teams, state.lineup)
    randomness = actor.draw_randomness(clock, jnp.arange(agent.num_envs), agent.rollout_length or 0)

    def collect() -> dict[str, tuple[Trajectory, Outcomes]]:
        played: Rollout[None] = rollout(stepper_for(env), actor, Carry.of(state), randomness)
        return {name: (played.trajectory(name), played.outcomes(name)) for name in teams}

    collected, rollout_costs = _with_costs(collect)
    each = {name: _trace_team(x, state, *collected[name], clock) for name, x in teams.items()}
    scored = each[env.scored_team]
    scheduled = [name for name in schedules.scheduled(settings.hyper) if name != LEARNING_RATE]
    if clashes := set(scheduled) & set(scored.learning_metrics):
        raise _name_is_taken(clashes.pop())
    names = [*scored.episode_metrics, LEARNING_RATE, *scheduled, *scored.learning_metrics]
    for name, shapes in each.items():
        own = shapes.episode_metrics + (shapes.learning_metrics if teams[name].learns else [])
        names += [team_column(name, metric) for metric in own]
    return Shapes(each, scored, list(dict.fromkeys(names)), rollout_costs)


def _check_prediction(team: Team, state: State) -> None:
    """A user's network is called by itself first, for a clearer message than from inside `act`."""
    if registry.has_own_network(type(team.agent)):
        member, slots = index_tree((team.members(state.lineup), state.teams[team.name].slots), 0)
        timestep = slots.actor.timestep
        inputs = inputs_of(ActorState(timestep, team.model.initial_memory(timestep.reward.shape)))
        checks.prediction(team.agent, team.bind(member)[1](member.learner.params, inputs), inputs)


def _trace_team(
    team: Team, state: State, trajectory: Trajectory, outcomes: Outcomes, clock: Clock
) -> TeamShapes:
    learner, slots, _, _ = state.teams[team.name]
    members = team.members(Lineup(state.members.seed, state.members.hyper, {team.name: learner}))
    _, episodes = episode_metrics(*index_tree((slots.episode_stats, outcomes), 0))
    agent = team.agent.with_floats(index_tree(members.hyper, 0))
    replay = index_tree(agent.init_replay(index_tree(trajectory, 0)), None)
    replay = add_to_replay(team, members, replay, trajectory, clock)
    prepared = prepare(team, members, slots, trajectory, replay, clock=clock, axes=MeshAxes())
    prepared = index_tree(prepared, 0)

    member, (data, indices) = prepared.members, prepared.minibatches
    agent, model = team.bind(member)
    layout = Layout(
        axes=MeshAxes(),
        total_slots=trajectory.valid.shape[2],
        steps_per_update=len(indices),
        diagnostics=[],
        slice_width=indices.shape[1],
    )
    model = dataclasses.replace(model, key=jax.random.key(0))
    step = GradientStep(agent, model, member.learner, data, clock, layout)
    batch, params = index_tree(data, (slice(None), indices[0])), member.learner.params
    carry = LearnerCarry.start(agent, member.learner, data, layout)
    losses, loss_costs = _with_costs(lambda: step.loss(carry, params, batch, indices[0]))
    if type(agent) not in registry.AGENTS.values() or not optimizers.is_built_in(agent):
        step = dataclasses.replace(step, layout=layout._replace(diagnostics=list(losses)))
        step.run(LearnerCarry.start(agent, member.learner, data, step.layout), indices[:1])
    if agent.replay_feedback not in (None, *losses):
        raise UsageError(
            f"{type(agent).__name__}.loss must return the diagnostic '{agent.replay_feedback}' for "
            "each sample, since its replay is revised by that, as for --priority_exponent."
        )

    names = [*losses, *prepared.diagnostics]
    for name in names:
        if name in (*_RESERVED, *episodes) or names.count(name) > 1:
            raise _name_is_taken(name)
    names += [
        "grad_norm",
        *([gradient_step.STEPS_TAKEN] if gradient_step.stops_early(agent) else []),
    ]
    return TeamShapes(
        params=abstract(params),
        trajectory=abstract(index_tree(trajectory, 0)),
        replay=abstract(index_tree(replay, 0)),
        minibatches=abstract(prepared.minibatches),
        diagnostics=list(losses),
        episode_metrics=list(episodes),
        learning_metrics=names,
        loss_costs=loss_costs,
    )


def _with_costs(function: Callable[[], _Result]) -> tuple[_Result, Costs]:
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    result = jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(traced)())
    return result, costs.of_jaxpr(traced.jaxpr)


def _name_is_taken(name: str) -> UsageError:
    return UsageError(f"The diagnostic '{name}' is already a column of the logs. Rename it.")


def _describe(error: BaseException) -> str:
    method = checks.method_of(error)
    hint = _ON_NONE if method and re.search("NoneType|ApplyScopeInvalid", repr(error)) else ""
    return (f"in {method}, " if method else "") + usercode.summarize(error) + hint
