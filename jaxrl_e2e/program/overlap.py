"""Learning from the previous rollout while host simulators step.

The learning is cut into pieces, and one runs in each turn of the rollout. The weights equal those
without overlap, to rounding.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.backend.analysis import launches
from jaxrl_e2e.core.types import Array, Tree
from jaxrl_e2e.program.groups import OneGroup
from jaxrl_e2e.program.learner import GradientStep, LearnerCarry, Learning, split_indices
from jaxrl_e2e.program.members import flatten
from jaxrl_e2e.program.rollout import Collected, Randomness, RolloutCarry, Step


class _Carry(NamedTuple):
    rollout: Tree  # The carry of a turn.
    learned: Tree  # A `LearnerCarry`; between the slices of one gradient step, `GradientSums`.


class _Work(NamedTuple):
    """That of one turn, or with leading axes, of several."""

    randomness: Randomness
    indices: Array  # [M, ...] The columns to learn from meanwhile.


@dataclasses.dataclass(frozen=True)
class Overlap:
    """A rollout and an update's gradient steps, interleaved.

    Attributes:
        groups: The rollout, of a host env.
        learning: From the previous rollout.
        min_width: The fewest columns that are worth a gradient of their own.
    """

    groups: OneGroup
    learning: Learning
    min_width: int

    def run(
        self, start: RolloutCarry, randomness: Randomness, learned: LearnerCarry
    ) -> tuple[Collected, LearnerCarry]:
        """Spread the gradient steps over as many turns as they fill. The rest run alone."""
        with jax.named_scope(launches.ENV_STEPS):
            (end, learned), steps = self._turns(*self.groups.begin(start, randomness), learned)
        return self.groups.finish(start, end, steps), learned

    def _turns(
        self, start: Tree, randomness: Randomness, learned: LearnerCarry
    ) -> tuple[_Carry, Step]:
        length, indices = len(randomness.env_keys), self.learning.minibatches.indices
        members, num_steps, width = indices.shape
        most_slices = max(min(length // num_steps, width // self.min_width), 1)
        slices = math.ceil(width / math.ceil(width / most_slices))  # So that none is only padding.
        busy = min(length, num_steps * slices)  # Turns with learning beside them.
        early, late = (
            jax.tree.map(lambda x, s=s: x[s], randomness) for s in (slice(busy), slice(busy, None))
        )
        if slices > 1:
            done = num_steps
            grouped = jax.tree.map(lambda x: x.reshape(num_steps, slices, *x.shape[1:]), early)
            work = _Work(grouped, jnp.moveaxis(split_indices(indices, slices), 0, 2))
            (end, learned), steps = lax.scan(self._sliced_step, _Carry(start, learned), work)
            steps = flatten(steps)
        else:
            done = num_steps // busy * busy
            work = _Work(early, indices[:, :done].reshape(members, busy, -1, width).swapaxes(0, 1))
            (end, learned), steps = lax.scan(self._whole_steps, _Carry(start, learned), work)
        if busy < length:
            end, later_steps = lax.scan(self.groups.turn, end, late)
            steps = jax.tree.map(lambda *x: jnp.concatenate(x), steps, later_steps)
        if done < num_steps:
            learned = self.learning.run(learned, first_step=done)
        return _Carry(end, learned), steps

    def _whole_steps(self, carry: _Carry, work: _Work) -> tuple[_Carry, Step]:
        """One turn around one or more gradient steps."""
        learn = functools.partial(self.learning.map_members, GradientStep.run, carry.learned)
        return self._turn(carry.rollout, work, learn)

    def _sliced_step(self, carry: _Carry, work: _Work) -> tuple[_Carry, Step]:
        """One gradient step, spread over several turns."""
        map_members, learned = self.learning.map_members, carry.learned
        params = map_members(GradientStep.params, learned)
        gradient = functools.partial(map_members, GradientStep.gradient, learned, params)

        def one_slice(carry: _Carry, work: _Work) -> tuple[_Carry, Step]:
            return self._turn(carry.rollout, work, lambda i: carry.learned.add(gradient(i)))

        first = _Carry(carry.rollout, map_members(GradientStep.zeros, learned))
        (end, sums), steps = lax.scan(one_slice, first, work)
        return _Carry(end, map_members(GradientStep.apply, learned, sums)), steps

    def _turn(
        self, carry: Tree, work: _Work, learn: Callable[[Array], Tree]
    ) -> tuple[_Carry, Step]:
        carry, step, learned = self.groups.turn_around(
            lambda zero: learn(work.indices + zero), carry, work.randomness
        )
        return _Carry(carry, learned), step
