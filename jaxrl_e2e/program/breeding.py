"""Copying and averaging learners between the members of a population."""

import jax
import jax.numpy as jnp

from jaxrl_e2e.core.trees import index_tree, select
from jaxrl_e2e.core.types import Array, Floats
from jaxrl_e2e.program.state import LearnerState, State
from jaxrl_e2e.program.statistics.moments import Moments


def breed(state: State, source: Array, averaged: Array, hyper: Floats, is_hosted: bool) -> State:
    """Member i takes the place of member `source[i]`, but keeps its seed and its logs.

    If any are `averaged`, every member then gets their mean learner.
    """
    members, copied, teams = state.members, index_tree(state, source), {}
    for name, team in copied.teams.items():
        before = state.teams[name]
        teams[name] = team._replace(
            learner=select(averaged.any(), _mean(before.learner, averaged), team.learner),
            # Host simulators stay where they are; only a diverged member's NaNs must go.
            slots=jax.tree.map(_finite, before.slots) if is_hosted else team.slots,
        )
    members = members._replace(hyper=members.hyper | hyper, cause=jnp.zeros_like(members.cause))
    return State(members, state.env if is_hosted else copied.env, teams)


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
