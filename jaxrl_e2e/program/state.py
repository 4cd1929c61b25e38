"""Everything that a run is. M counts members; E envs, N slots and T steps belong to one member."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxrl_e2e.program.normalizers import Moments
from jaxrl_e2e.program.statistics import Games
from jaxrl_e2e.program.totals import Total
from jaxrl_e2e.types import Array, TimeStep, Trajectory, Tree

CAUSES = (None, "observation", "reward", "gradient")


class Learner(NamedTuple):
    """What an update changes, and what a member that diverges keeps."""

    params: Tree
    optimizer: Tree  # Over the weights as one vector.
    target: Tree
    moments: dict[str, Moments]


class Member(NamedTuple):
    """[M, ...], the same on every device of the data axis."""

    seed: Array
    hyper: dict[str, Array]  # The agent's floats. As data, they change without compiling.
    learner: Learner
    cause: Array  # Of divergence: an index into CAUSES.
    diverged_at: Array  # The number of updates done by then.
    sums: Total  # [M, metrics, 2] Since the last log point.

    @classmethod
    def acting(cls, seed: Any, hyper: dict[str, Any], params: Tree, moments: Tree) -> "Member":
        """Only what a policy needs."""
        nothing: Any = None
        return cls(seed, hyper, Learner(params, None, None, moments), nothing, nothing, nothing)

    def for_acting(self) -> "Member":
        return self.acting(self.seed, self.hyper, self.learner.params, self.learner.moments)


class Actors(NamedTuple):
    """[M, E or N, ...], split over the data axis."""

    env: Tree
    timestep: TimeStep
    memory: Array | None
    games: Games
    discounted: Array  # The running sum behind the reward normaliser.


class State(NamedTuple):
    members: Member
    actors: Actors
    pending: Trajectory | None  # [M, T, N, ...] At lag 1, the rollout still to be learned from.
    replay: Tree  # [M, rows, N, ...]

    def cleared(self, logged: Array | bool) -> "State":
        """With empty sums if they have been logged."""
        sums = Total(*(jnp.where(logged, 0.0, part) for part in self.members.sums))
        return self._replace(members=self.members._replace(sums=sums))


_TIME_MAJOR = PartitionSpec("member", None, "data")
PARTITION: Tree = State(
    PartitionSpec("member"),  # type: ignore[arg-type]
    PartitionSpec("member", "data"),  # type: ignore[arg-type]
    _TIME_MAJOR,  # type: ignore[arg-type]
    _TIME_MAJOR,
)
