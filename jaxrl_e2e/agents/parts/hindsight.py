"""Hindsight replay (Andrychowicz et al. 2017): steps replayed as if they had another goal."""

import jax.numpy as jnp

from jaxrl_e2e.agents.parts.replay import ReplayReader, Steps
from jaxrl_e2e.agents.parts.transitions import Window
from jaxrl_e2e.core.goals import ACHIEVED, DESIRED, Goals
from jaxrl_e2e.core.trees import select
from jaxrl_e2e.core.types import Array, Inputs


def relabelled(
    steps: Steps,
    *,
    reader: ReplayReader,
    age: Array,
    window: Window,
    goals: Goals,
    distance: Array,
    is_chosen: Array,
) -> Steps:
    """The steps, with the chosen samples' goal replaced by one that their episode achieved.

    Args:
        steps: [samples * window.length, N, ...] As the reader gave them.
        reader: Of the replay that they are from.
        age: [samples, N] Of each sample.
        window: The rows of a sample. Those of one episode get the same goal, from after them all.
        goals: The env's.
        distance: [samples, N] Where that goal lies, from 0 for the episode's end to 1 for the
            sample's.
        is_chosen: [samples, N]
    """
    ages = window.ages(age)
    last_age, distance, is_chosen = (
        x.repeat(window.length, 0) for x in (age - (window.learned - 1), distance, is_chosen)
    )

    def stored(part: str, age: Array) -> Array:
        return reader.replay.frames.newest[part][reader.row(age)]

    def goal_at(age: Array) -> Array:
        end = age - reader.steps_left(age)
        return stored(ACHIEVED, end + jnp.int32(distance * jnp.maximum(last_age - end, 1)))

    def toward(goal: Array, inputs: Inputs) -> Inputs:
        old = inputs.observation[DESIRED]
        stack = jnp.tile(goal, reader.stack_depth).reshape(old.shape)
        new = jnp.where(is_chosen.reshape(*ages.shape, *[1] * (old.ndim - 2)), stack, old)
        return inputs._replace(observation=inputs.observation | {DESIRED: new})

    goal, each = goal_at(ages), ages[..., None] - jnp.arange(steps.reward.shape[-1])
    achieved = stored(ACHIEVED, each - 1)
    wanted = jnp.broadcast_to(goal[:, :, None], achieved.shape)
    terminated = steps.terminated
    if goals.is_ending is not None:  # An ending for another cause stays one.
        terminated &= ~goals.is_ending(achieved, stored(DESIRED, each))
        terminated |= goals.is_ending(achieved, wanted)
    results = goals.reward(achieved, wanted), terminated
    reward, terminated = select(is_chosen[..., None], results, (steps.reward, steps.terminated))
    # In a sequence, the row after an episode's last observation is another episode's.
    next_goal = goal if steps.inputs.first is None else goal_at(ages - 1)
    return steps._replace(
        inputs=toward(goal, steps.inputs),
        reward=reward,
        terminated=terminated,
        next_inputs=toward(next_goal, steps.next_inputs),
    )
