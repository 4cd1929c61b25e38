"""Moving learners between members: the one place where they communicate."""

import jax
import jax.numpy as jnp

from jaxrl_e2e.program.normalizers import Moments
from jaxrl_e2e.program.state import Learner, State
from jaxrl_e2e.types import Array, Tree


def breed(
    state: State, source: Array, averaged: Array, hyper: dict[str, Array], hosted: bool
) -> State:
    """Member i takes the place of member `source[i]`, but keeps its seed and its logs.

    If any are `averaged`, every member then gets their mean learner.
    """

    def copied(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: x[source], tree)

    members = state.members
    learner = jax.tree.map(
        lambda mean, own: jnp.where(averaged.any(), mean, own),
        _mean(members.learner, averaged),
        copied(members.learner),
    )
    members = members._replace(
        learner=learner, hyper=members.hyper | hyper, cause=jnp.zeros_like(members.cause)
    )
    # Host simulators stay where they are; only a diverged member's NaNs must go.
    actors = jax.tree.map(_finite, state.actors) if hosted else copied(state.actors)
    return State(members, actors, copied(state.pending), copied(state.replay))


def _mean(learner: Learner, chosen: Array) -> Learner:
    def mean(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):  # The optimiser's count of steps.
            return x[chosen.argmax()]
        return x.mean(0, where=chosen.reshape(-1, *[1] * (x.ndim - 1)))

    def mixed(own: Moments) -> Moments:
        """The variance of a mixture includes the spread of its means."""
        pooled = jax.tree.map(mean, own)
        spread = mean((own.mean.high - pooled.mean.high) ** 2)
        return pooled._replace(variance=pooled.variance.add(spread))

    moments = {name: mixed(own) for name, own in learner.moments.items()}
    return jax.tree.map(mean, learner)._replace(moments=moments)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0) if jnp.issubdtype(x.dtype, jnp.floating) else x
