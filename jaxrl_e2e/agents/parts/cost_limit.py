"""`--cost_limit`: a Lagrange multiplier, set by a PI controller (Stooke et al. 2020).

A multiplier that only sums its error swings around the limit, since the policy sums it once more.
The proportional term damps that. The error is a share of the limit, and the advantages of cost and
reward get the same spread, so the gains suit any units.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxrl_e2e.agents.parts import returns
from jaxrl_e2e.core.info import COST
from jaxrl_e2e.core.types import Array, Psum, Shard, Trajectory
from jaxrl_e2e.system.errors import UsageError

CONTROLLER = "cost_controller"  # Its entry in the agent's state.
# The names of diagnostics. The excess is that of the estimated cost, as a share of the limit.
MULTIPLIER, EXCESS, VALUE_LOSS = "cost_multiplier", "cost_excess", "cost_value_loss"
_PROPORTIONAL, _INTEGRAL = 1.0, 0.3  # The gains. The integral grows by this much per episode.
_FASTEST = 0.25  # The most weight that one rollout has in `cost_rate`.
_MARGIN = 0.03  # It aims this far under the limit, so that noise seldom takes the cost over it.
_LARGEST_INTEGRAL = 20.0  # By then the reward hardly counts, and more would only have to unwind.


class Lengths(NamedTuple):
    """[N] What each slot knows of the lengths of its episodes.

    Attributes:
        running: The steps of the current one.
        ended: Those of all that ended in the latest rollout in which any did.
        episodes: How many these were.
    """

    running: Array
    ended: Array
    episodes: Array

    @classmethod
    def zeros(cls) -> "Lengths":
        return cls(*jnp.zeros(3, jnp.float32))

    def after(self, trajectory: Trajectory) -> "Lengths":
        valid = trajectory.valid
        ends = valid & (trajectory.terminated | trajectory.truncated)
        steps = self.running + valid.cumsum(0, jnp.float32)
        ended, count = jnp.where(ends, steps, 0.0).max(0), ends.sum(0, jnp.float32)
        return Lengths(
            running=steps[-1] - ended,
            ended=jnp.where(count > 0, ended, self.ended),
            episodes=jnp.where(count > 0, count, self.episodes),
        )


class Controller(NamedTuple):
    """One member's scalars.

    An episode's cost is estimated as the cost per step times the length, which is known long before
    the episode ends.

    Attributes:
        steps: All that it has seen.
        mean_size: Of the cost of a step, over all those.
        cost_rate: The mean cost of a step, over about the last episode.
        length: The mean length of the latest episodes.
        integral: The sum of the errors, with its gain.
        multiplier: The weight of the cost's advantage, beside 1 for the reward's.
    """

    steps: Array
    mean_size: Array
    cost_rate: Array
    length: Array
    integral: Array
    multiplier: Array

    @classmethod
    def zeros(cls) -> "Controller":
        return cls(*jnp.zeros(len(cls._fields), jnp.float32))

    def excess(self, limit: float) -> Array:
        """At most 1. A limit of 0 counts as a thousandth of the cost that has been usual."""
        unit = jnp.maximum(limit, 1e-3 * self.mean_size * self.length)
        return jnp.clip((self.cost_rate * self.length - limit) / jnp.maximum(unit, 1e-30), -1, 1)

    def after(
        self, trajectory: Trajectory, lengths: Lengths, limit: float, shard: Shard
    ) -> "Controller":
        cost, valid = cost_of(trajectory), trajectory.valid
        sums = (x.sum(dtype=jnp.float32) for x in (valid, cost, abs(cost), *lengths))
        count, total, size, running, ended, episodes = shard.psum(jnp.stack(list(sums)))
        at_least = jnp.maximum(running / shard.total_slots, jnp.maximum(self.length, 1.0))
        length = jnp.where(episodes > 0, ended / jnp.maximum(episodes, 1.0), at_least)

        steps, divisor = self.steps + count, jnp.maximum(count, 1.0)
        share_of_run = count / jnp.maximum(steps, 1.0)
        pace = jnp.minimum(count / shard.total_slots / length, _FASTEST)
        weight = jnp.maximum(pace, share_of_run)
        measured = self._replace(
            steps=steps,
            mean_size=self.mean_size + share_of_run * (size / divisor - self.mean_size),
            cost_rate=self.cost_rate + weight * (total / divisor - self.cost_rate),
            length=length,
        )
        error = measured.excess(limit) + _MARGIN
        integral = jnp.clip(self.integral + _INTEGRAL * pace * error, 0, _LARGEST_INTEGRAL)
        multiplier = jnp.maximum(integral + _PROPORTIONAL * error, 0)
        return measured._replace(integral=integral, multiplier=multiplier)

    def scale(self, cost: Array, gamma: float) -> Array:
        """Costs in units in which their discounted sums are near 1."""
        horizon = 1 / jnp.maximum(1 - gamma, 1 / jnp.maximum(self.length, 1.0))
        return cost / jnp.maximum(self.mean_size * horizon, 1e-30)

    def mix(self, advantage: Array, of_cost: Array, valid: Array, psum: Psum) -> Array:
        """[T, N] The advantage of the Lagrangian, no larger than that of the reward."""
        mean, variance = returns.mean_and_variance(jnp.stack([advantage, of_cost]), valid, psum)
        spread = jnp.sqrt(variance)
        of_cost = (of_cost - mean[1]) * spread[0] / (spread[1] + 1e-8)
        return (advantage - self.multiplier * of_cost) / (1 + self.multiplier)


def cost_of(trajectory: Trajectory) -> Array:
    """[T, N] One that is not finite stops the run as the env's fault. Until then it counts as 0."""
    cost = trajectory.info[COST]
    return jnp.where(trajectory.valid & jnp.isfinite(cost), cost, 0.0)


def not_kept_by(agent: object) -> UsageError:
    return UsageError(
        f"{type(agent).__name__} would not keep to --cost_limit, which needs PPO's network, its "
        'state, with the entry "per_slot", and its prepare and loss. Build on those by super(), or '
        'ask for "cost" in info_keys and limit it yourself.'
    )
