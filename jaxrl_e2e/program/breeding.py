"""Copying and averaging learners between the members of a population."""

import jax
import jax.numpy as jnp

from jaxrl_e2e.core.types import Array
from jaxrl_e2e.program.members import index_tree, select
from jaxrl_e2e.program.moments import Moments
from jaxrl_e2e.program.state import LearnerState, State


def breed(
    state: State, source: Array, averaged: Array, hyper: dict[str, Array], is_hosted: bool
) -> State:
    """Member i takes the place of member `source[i]`, but keeps its seed and its logs.

    If any are `averaged`, every member then gets their mean learner.
    """
    members, copied = state.members, index_tree(state, source)
    mean = members.map_learners(lambda learner: _mean(learner, averaged))
    learner = select(averaged.any(), mean, copied.members.learner)
    members = members._replace(
        learner=learner, hyper=members.hyper | hyper, cause=jnp.zeros_like(members.cause)
    )
    # Host simulators stay where they are; only a diverged member's NaNs must go.
    actors = jax.tree.map(_finite, state.actors) if is_hosted else copied.actors
    return State(members, actors, copied.pending, copied.replay)


def _mean(learner: LearnerState, chosen: Array) -> LearnerState:
    def mean(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):  # The optimiser's count of steps.
            return x[chosen.argmax()]
        return x.mean(0, where=chosen.reshape(-1, *[1] * (x.ndim - 1)))

    def mixed(parts: Moments) -> Moments:
        """The variance of a mixture includes the spread of its means."""
        mixture = jax.tree.map(mean, parts)
        spread = mean((parts.mean.high - mixture.mean.high) ** 2)
        return mixture._replace(variance=mixture.variance.add(spread))

    moments = {name: mixed(parts) for name, parts in learner.moments.items()}
    return jax.tree.map(mean, learner)._replace(moments=moments)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0) if jnp.issubdtype(x.dtype, jnp.floating) else x
