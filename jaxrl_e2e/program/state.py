"""The state of a run. M counts members; E envs, N slots and T steps are those of one member."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxrl_e2e.core.types import Array, TimeStep, Trajectory, Tree
from jaxrl_e2e.program.compensated import CompensatedSum
from jaxrl_e2e.program.metrics import EpisodeStats
from jaxrl_e2e.program.moments import Moments

CAUSES = (None, "observation", "reward", "gradient")  # Of divergence: what was not finite.


class LearnerState(NamedTuple):
    """What an update changes, and what a member that diverges keeps.

    Attributes:
        params: The network's weights.
        optimizer: Its state.
        target: The agent's target weights, if it has any.
        moments: The normalisers, by the path of an observation's part, and those of `rewards`.
        state: The agent's, without its part per slot.
        rate_factor: On the learning rate, under the adaptive schedule.
    """

    params: Tree
    optimizer: Tree
    target: Tree
    moments: dict[str, Moments]
    state: Tree = None
    rate_factor: Array | None = None


class Member(NamedTuple):
    """One seed with one set of hyperparameters. In a `State`, each array has a leading axis M.

    Attributes:
        seed: From which all its random keys are made.
        hyper: The agent's floats, and env parameters as `env.NAME`. As data, they change without
            compiling.
        learner: Its weights, and what goes with them. With teams, a dict of one for each.
        cause: Why it diverged, as an index into `CAUSES`. 0 while it is healthy.
        diverged_at: The number of updates done by then.
        sums: [metrics, 2] Each metric's total and weight since the last log point.
    """

    seed: Array
    hyper: dict[str, Array]
    learner: LearnerState
    cause: Array
    diverged_at: Array
    sums: CompensatedSum

    @classmethod
    def acting(cls, seed: Tree, hyper: Tree, params: Tree, moments: Tree, state: Tree) -> "Member":
        """A member with only what a policy needs."""
        learner = LearnerState(params, None, None, moments, state)
        return cls._make([seed, hyper, learner, None, None, None])

    def for_acting(self) -> "Member":
        learner = self.map_learners(
            lambda x: LearnerState(x.params, None, None, x.moments, x.state)
        )
        return Member._make([self.seed, self.hyper, learner, None, None, None])

    def map_learners(self, f: Callable[[LearnerState], Tree]) -> Tree:
        """`f(learner)`, or with teams, a dict of that for each."""
        return jax.tree.map(f, self.learner, is_leaf=lambda x: isinstance(x, LearnerState))


class Actors(NamedTuple):
    """The envs, and what each slot carries from step to step.

    With teams, every field but `env` is a dict by team, as are a state's `pending` and `replay`.

    Attributes:
        env: [M, E or N, ...] The envs' own state.
        timestep: [M, N, ...] The latest.
        memory: [M, N, ...], or None without memory.
        episode_stats: [M, N]
        discounted_return: [M, N] The running sum whose variance normalises rewards.
        agent_state: [M, N, ...] The agent's state per slot, if it has any.
        held: [M, N, ...] If slots can wait: the action and the record of each one's last decision.
    """

    env: Tree
    timestep: TimeStep
    memory: Tree
    episode_stats: EpisodeStats
    discounted_return: Array
    agent_state: Tree = None
    held: Tree = None


class State(NamedTuple):
    """All that one update passes to the next.

    Attributes:
        members: [M, ...] The same on every device of the data axis.
        actors: [M, N, ...] Split over the data axis, as are the next two.
        pending: [M, T, N, ...] At lag 1, the rollout that has yet to be learned from.
        replay: [M, rows, N, ...] The agent's, if it has one.
    """

    members: Member
    actors: Actors
    pending: Trajectory | None
    replay: Tree

    def clear_sums(self, condition: Array | bool = True) -> "State":
        sums = CompensatedSum(*(jnp.where(condition, 0.0, part) for part in self.members.sums))
        return self._replace(members=self.members._replace(sums=sums))


REPLICATED, BY_MEMBER = PartitionSpec(), PartitionSpec("member")
_BY_SLOT, _TIME_MAJOR = PartitionSpec("member", "data"), PartitionSpec("member", None, "data")
PARTITION = cast(Tree, State._make([BY_MEMBER, _BY_SLOT, _TIME_MAJOR, _TIME_MAJOR]))
