"""`--normalize_reward`: a scale, and for rewards far from zero an offset. Nothing is clipped.

Taking a constant from every reward would change the task wherever episodes terminate. Taking one
from every value does not, so that is what the offset is: a reward loses `offset * (1 - discount)`.
This is shaping by a constant potential (Ng et al. 1999).
"""

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.backend import tuning
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.types import Array, Trajectory
from jaxrl_e2e.networks.model import RewardScaler
from jaxrl_e2e.program.statistics.moments import Moments

# The names of the moments. Those of a step are of its reward, `terminated` and `truncated`.
RETURNS, STEPS = "reward", "step"
LARGEST_REWARD = 10.0  # The scale keeps every reward so far within this.
_NEAR, _FAR = 4.0, 8.0  # The mean reward, in spreads: where the offset begins, and is whole.
_RESOLUTION = 2.0**-23  # Of a float32. Rounding alone can give equal rewards half of this spread.
_LONGEST_HORIZON = 1000.0  # In episodes, for a discount so close to 1 that values have no bound.


def init(agent: Agent) -> dict[str, Moments]:
    if not agent.normalize_reward:
        return {}
    largest = None if agent.value_range is None else jnp.float32(0)
    return {
        RETURNS: Moments.zeros()._replace(largest=largest),
        STEPS: Moments.zeros((3,))._replace(largest=jnp.float32(0)),
    }


def _offset(agent: Agent, steps: Moments) -> tuple[Array, Array]:
    """The mean value of a state, and the share of that to take away.

    The share is 0 while terminations or the rewards themselves vary by a fair part of the mean
    reward. It is also 0 if all rewards are equal, where values that start at zero help to explore.
    """
    reward, terminated, _ = steps.mean.high
    reward_variance, terminated_variance, _ = steps.variance.high
    ending = 1 - agent.gamma + agent.gamma * terminated
    value = jnp.where(ending > 0, reward / jnp.maximum(ending, 1e-30), 0.0)
    reward_spread = jnp.sqrt(jnp.maximum(reward_variance, 0.0))
    ending_spread = agent.gamma * value * jnp.sqrt(jnp.maximum(terminated_variance, 0.0))
    spread = jnp.hypot(reward_spread, ending_spread)
    is_varied = reward_spread > _RESOLUTION * abs(reward)
    low, high = agent.value_range or (-1, 1)  # Centred values have both signs.
    distance = jnp.where(is_varied & (low < 0 < high), abs(reward) / spread, 0.0)
    return value, jnp.clip((distance - _NEAR) / (_FAR - _NEAR), 0.0, 1.0)


def merge(
    agent: Agent,
    moments: dict[str, Moments],
    running: Array,
    trajectory: Trajectory,
    axes: MeshAxes,
) -> tuple[dict[str, Moments], Array]:
    """The moments with a rollout added, and each slot's discounted sum of past rewards after it."""
    if not agent.normalize_reward:
        return moments, running
    returns, steps = moments[RETURNS], moments[STEPS]
    valid, reward = trajectory.valid, trajectory.reward
    ended = valid & (trajectory.terminated | trajectory.truncated)
    # A row that is not valid is a reset, after an end, or a gap, which must leave the sum alone.
    follows_end = jnp.concatenate([jnp.zeros_like(ended[:1]), ended[:-1]])
    decay = jnp.where(follows_end, 0.0, jnp.where(valid, agent.gamma, 1.0))
    if trajectory.sign is None:
        share_before = _offset(agent, steps)[1]
        steps = _merge_steps(steps, trajectory, axes)
        value, share = _offset(agent, steps)
        reward = centered(agent, RewardScaler(1.0, share * value), trajectory).reward
        # After a jump of the offset, the sizes seen so far are those of other rewards.
        returns, running, largest = jax.tree.map(
            lambda x: jnp.where(abs(share - share_before) > 0.5, 0.0, x),
            (returns, running, steps.largest),
        )
        steps = steps._replace(largest=largest)
    else:  # The sum is that of the player who moves next. A zero-sum game has no offset.
        reward, decay = reward * trajectory.sign, decay * trajectory.sign
    sums = tuning.linear_recurrence(reward, decay, running)
    return moments | {
        RETURNS: _with_largest(returns.merge(sums, valid, axes.psum), sums, axes),
        STEPS: _with_largest(steps, reward, axes),
    }, jnp.where(ended[-1], 0.0, sums[-1])


def _merge_steps(steps: Moments, trajectory: Trajectory, axes: MeshAxes) -> Moments:
    valid, terminated = trajectory.valid, trajectory.terminated
    truncated = trajectory.truncated & ~terminated
    total, count = axes.psum((trajectory.reward.sum(), valid.sum(dtype=jnp.float32)))
    center = jnp.array([1.0, 0.0, 0.0], jnp.float32) * total / jnp.maximum(count, 1.0)
    rows = jnp.stack([trajectory.reward, terminated, truncated], -1)
    return steps.merge(rows, valid, axes.psum, center)


def _with_largest(moments: Moments, x: Array, axes: MeshAxes) -> Moments:
    if moments.largest is None:
        return moments
    return moments._replace(largest=jnp.maximum(moments.largest, axes.pmax(abs(x).max())))


def centered(agent: Agent, scaler: RewardScaler, trajectory: Trajectory) -> Trajectory:
    """The rollout with its rewards less the offset."""
    reward = scaler.center(trajectory.reward, trajectory.terminated, agent.gamma)
    return trajectory._replace(reward=jnp.where(trajectory.valid, reward, 0.0))


def scaler(agent: Agent, moments: dict[str, Moments]) -> RewardScaler | None:
    """It divides by the returns' standard deviation, or by more if they would not fit otherwise."""
    if not agent.normalize_reward:
        return None
    returns, steps = jax.tree.map(jnp.asarray, (moments[RETURNS], moments[STEPS]))
    assert steps.largest is not None
    # Until the first reward, every scale learns the same. A large one reports values near zero.
    epsilon = jnp.where(steps.largest > 0, 0.0, 1e-8)
    scale = jnp.minimum(returns.scale(epsilon), LARGEST_REWARD / steps.largest)
    if agent.value_range is not None and returns.largest is not None:
        low, high = agent.value_range
        bound = min(-low, high) if low < 0 < high else max(-low, high)
        scale = jnp.minimum(scale, bound / (returns.largest * _beyond_limit(agent, steps)))
    value, share = _offset(agent, steps)
    return RewardScaler(scale, share * value)


def _beyond_limit(agent: Agent, steps: Moments) -> Array:
    """How many times an episode's discounted sum a value may be, since it runs past truncations."""
    _, terminated, truncated = steps.mean.high
    left = jnp.where(truncated > 0, (agent.gamma * (1 - terminated)) ** (1 / truncated), 0.0)
    return 1 / jnp.maximum(1 - left, 1 / _LONGEST_HORIZON)
