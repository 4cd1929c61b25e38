"""Learning from the previous rollout while host simulators step.

Units of learning are placed between `send` and `recv`. XLA orders work only by data flow, so each
unit is made to need the result of `send`, and `recv` to need the result of the unit. There are no
threads or queues, and the weights equal the unsliced ones to rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.program import learner
from jaxrl_e2e.program.learner import Lesson, Work
from jaxrl_e2e.program.rollout import Carry, Rollout
from jaxrl_e2e.types import Array, HostedEnv, Tree

Teach = Callable[..., Any]  # Calls a method of every member's Lesson.


def overlap(
    rollout: Rollout, carry: Carry, draws: Tree, teach: Teach, work: Work, index: Array, unit: int
) -> tuple[Carry, Tree, Work]:
    """Run a rollout and all gradient steps. `index` is [M, gradient steps, width].

    `unit` is the fewest columns that are worth a gradient of their own.
    """
    env, length = rollout.env, len(draws[0])
    assert isinstance(env, HostedEnv)
    _, count, width = index.shape

    def step(carry: Carry, xs: Tree, learn: Callable[[Array], Any]) -> Tree:
        draw, index = xs
        carry, decision = rollout.send(carry, draw)
        learned = learn(index + (carry.env.pool[0] < 0))  # Adds zero, but only after `send`.
        witness = jnp.stack([x.ravel()[-1] for x in jax.tree.leaves(learned)]).sum()
        carry, result = rollout.recv(carry._replace(env=env.after(carry.env, witness)))
        return (carry, learned), (decision, result)

    def whole_steps(state: Tree, xs: Tree) -> Tree:
        """One env step around one or more gradient steps."""
        carry, work = state
        return step(carry, xs, lambda i: teach(Lesson.steps, work, i))

    def sliced_step(state: Tree, xs: Tree) -> Tree:
        """One gradient step, spread over several env steps."""
        carry, work = state
        gradient = functools.partial(teach, Lesson.gradient, work, teach(Lesson.params, work))

        def one_slice(inner: Tree, xs: Tree) -> Tree:
            carry, total = inner
            return step(carry, xs, lambda i: learner.add(total, gradient(i)))

        (carry, total), steps = lax.scan(one_slice, (carry, teach(Lesson.nothing, work)), xs)
        return (carry, teach(Lesson.apply, work, total)), steps

    most = max(min(length // count, width // unit), 1)
    slices = math.ceil(width / math.ceil(width / most))  # So that no slice is only padding.
    if slices > 1:
        busy, taken = count * slices, count
        grouped = jax.tree.map(lambda x: x[:busy].reshape(count, slices, *x.shape[1:]), draws)
        xs = grouped, jnp.moveaxis(learner.cut(index, slices), 0, 2)
        (carry, work), steps = lax.scan(sliced_step, (carry, work), xs)
        steps = jax.tree.map(lambda x: x.reshape(busy, *x.shape[2:]), steps)
    else:
        busy = min(length, count)
        taken = count // busy * busy
        dealt = index[:, :taken].reshape(len(index), busy, -1, width).swapaxes(0, 1)
        xs = jax.tree.map(lambda x: x[:busy], draws), dealt
        (carry, work), steps = lax.scan(whole_steps, (carry, work), xs)
    if busy < length:
        carry, bare = rollout.scan(carry, jax.tree.map(lambda x: x[busy:], draws))
        steps = jax.tree.map(lambda *x: jnp.concatenate(x), steps, bare)
    if taken < count:
        work = teach(Lesson.steps, work, index[:, taken:])
    return carry, steps, work
