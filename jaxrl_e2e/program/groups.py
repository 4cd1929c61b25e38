"""The order in which a device's host envs are stepped: all together, or in two groups.

XLA orders work only by data flow. So other work is placed beside the simulators by making it depend
on the callback before it, and the callback after it on the work. There are no threads or queues.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.backend.analysis import launches
from jaxrl_e2e.core.types import Array, Tree
from jaxrl_e2e.program.members import count_of, flatten, index_tree, unflatten
from jaxrl_e2e.program.rollout import Collected, Decision, Randomness, Rollout, RolloutCarry, Step

_Tree = TypeVar("_Tree")
# Given a zero that is ready once the simulators have started, it returns a tree of results.
Work = Callable[[Array], Tree]


@dataclasses.dataclass(frozen=True)
class OneGroup:
    """A turn is one step of all envs."""

    rollout: Rollout

    def begin(self, start: RolloutCarry, randomness: Randomness) -> tuple[Tree, Randomness]:
        """The carry of the first turn, and the randomness of each."""
        return start, randomness

    def turn(self, carry: Tree, randomness: Randomness) -> tuple[Tree, Step]:
        return self.rollout.step(carry, randomness)

    def turn_around(
        self, work: Work, carry: Tree, randomness: Randomness
    ) -> tuple[Tree, Step, Tree]:
        """A turn with some work while the simulators step, and the results of that."""
        rollout, env = self.rollout, self.rollout.env
        decision, memory = rollout.decide(carry, randomness)
        sent = env.send(carry.env, rollout.env_action(decision), flatten(randomness.env_keys))
        results = work(env.zero_after(sent))
        received = env.recv(env.order_after(sent, _dependency(results)))
        return *rollout.advance(decision, memory, *received), results

    def finish(self, start: RolloutCarry, carry: Tree, steps: Step) -> Collected:
        return self.rollout.assemble(start, carry, steps)


class _Sent(NamedTuple):
    """A group whose simulators are stepping."""

    env: Tree
    decision: Decision
    memory: Tree


class _Pair(NamedTuple):
    ready: RolloutCarry
    sent: _Sent


class TwoGroups(OneGroup):
    """Each member's envs are two fixed halves. The policy acts for one while the other simulates.

    A turn has one callback, which starts a step of the first and waits for the second's. Then they
    change places. The first send and the last wait of a rollout lie outside its 2T - 1 turns.
    """

    def begin(self, start: RolloutCarry, randomness: Randomness) -> tuple[_Pair, Randomness]:
        rollout, members = self.rollout, count_of(start.timestep)
        halves = _split(start._replace(env=unflatten(start.env, members)))
        first, second = (index_tree(halves, group) for group in range(2))
        by_turn = flatten(jax.vmap(_split)(randomness))
        drawn = index_tree(by_turn, 0)
        (decision, memory), keys = rollout.decide(first, drawn), drawn.env_keys
        state = rollout.env.send(flatten(first.env), rollout.env_action(decision), flatten(keys))
        pair = _Pair(second._replace(env=flatten(second.env)), _Sent(state, decision, memory))
        return pair, index_tree(by_turn, slice(1, None))

    def turn(self, carry: _Pair, randomness: Randomness) -> tuple[_Pair, Step]:
        rollout, (ready, sent) = self.rollout, carry
        decision, memory = rollout.decide(ready, randomness)
        state, *received = rollout.env.exchange(
            ready.env, rollout.env_action(decision), flatten(randomness.env_keys), sent.env
        )
        ready, step = rollout.advance(sent.decision, sent.memory, *received)
        return _Pair(ready, _Sent(state, decision, memory)), step

    def turn_around(
        self, work: Work, carry: _Pair, randomness: Randomness
    ) -> tuple[_Pair, Step, Tree]:
        env, (ready, sent) = self.rollout.env, carry
        results = work(env.zero_after(sent.env))
        ready = ready._replace(env=env.order_after(ready.env, _dependency(results)))
        return *self.turn(_Pair(ready, sent), randomness), results

    def finish(self, start: RolloutCarry, carry: _Pair, steps: Step) -> Collected:
        rollout, (first, sent), members = self.rollout, carry, count_of(start.timestep)
        second, last = rollout.advance(sent.decision, sent.memory, *rollout.env.recv(sent.env))
        steps = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), steps, last)
        steps = jax.vmap(_join)(unflatten(steps, count_of(steps.result) // 2))
        end = join(*(half._replace(env=unflatten(half.env, members)) for half in (first, second)))
        return rollout.assemble(start, end._replace(env=flatten(end.env)), steps)


def collect(groups: OneGroup, start: RolloutCarry, randomness: Randomness) -> Collected:
    """A whole rollout, with no other work."""
    with jax.named_scope(launches.ENV_STEPS):
        carry, steps = lax.scan(groups.turn, *groups.begin(start, randomness))
    return groups.finish(start, carry, steps)


def join(*groups: _Tree) -> _Tree:
    """Groups of shape [M, n, ...] as one."""
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *groups)


def _split(tree: _Tree) -> _Tree:
    """[M, n, ...] as [2, M, n / 2, ...]."""
    return jax.tree.map(lambda x: jnp.stack(jnp.split(x, 2, 1)), tree)


def _join(tree: _Tree) -> _Tree:
    return join(index_tree(tree, 0), index_tree(tree, 1))


def _dependency(results: Tree) -> Array:
    return jnp.stack([x.ravel()[-1] for x in jax.tree.leaves(results)]).sum()
