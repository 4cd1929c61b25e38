"""All teams' learning in an update: by itself, or while host simulators step.

For the second, the learning is cut into pieces, and one runs in each turn of the rollout's loop.
The weights equal those without overlap, to rounding.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.core.trees import flatten, index_tree, unflatten
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.program.acting.steppers import NoWork, Steps, Turn
from jaxrl_e2e.program.acting.teams import Randomness
from jaxrl_e2e.program.learning.gradient_step import (
    GradientStep,
    GradientSums,
    LearnerCarry,
    split_indices,
)
from jaxrl_e2e.program.learning.learn import Learning

_Carry = TypeVar("_Carry")  # The stepper's.
_Piece = tuple[Randomness, Array]  # Of one turn, and the columns [M, ...] to learn from meanwhile.


@dataclasses.dataclass(frozen=True)
class AllLearning:
    """All gradient steps of an update, as the `Work` of a rollout.

    Attributes:
        teams: The learning of each team that is not frozen.
        least_samples: The fewest that are worth a gradient of their own.
    """

    teams: Mapping[str, Learning]
    least_samples: int

    def alone(self) -> dict[str, LearnerCarry]:
        return {name: learning.run(learning.start()) for name, learning in self.teams.items()}

    def beside(
        self, turn: Turn[_Carry], carry: _Carry, randomness: Randomness
    ) -> tuple[_Carry, Steps, dict[str, LearnerCarry]]:
        """Each team gets an equal share of the turns. Those that it does not fill run alone."""
        length, done = len(randomness.env_keys), 0
        parts, learned = [], {}
        for number, (name, learning) in enumerate(self.teams.items()):
            turns = math.ceil((length - done) / (len(self.teams) - number))
            if not turns:
                learned[name] = learning.run(learning.start())
                continue
            overlap = _Overlap(turn, learning, self.least_samples)
            share = index_tree(randomness, slice(done, done + turns))
            carry, steps, learned[name] = overlap.run(carry, share)
            parts.append(steps)
            done += len(jax.tree.leaves(steps)[0])
        if done < length:
            rest = index_tree(randomness, slice(done, None))
            carry, steps, _ = NoWork().beside(turn, carry, rest)
            parts.append(steps)
        return carry, jax.tree.map(lambda *x: jnp.concatenate(x), *parts), learned


@dataclasses.dataclass(frozen=True)
class _Overlap(Generic[_Carry]):
    """One team's gradient steps, between the sends and receives of some turns."""

    turn: Turn[_Carry]
    learning: Learning
    least_samples: int

    def run(self, carry: _Carry, randomness: Randomness) -> tuple[_Carry, Steps, LearnerCarry]:
        """Take all gradient steps, and as many of these turns as they fill."""
        data, indices = self.learning.prepared.minibatches
        turns, (members, num_steps, width) = len(randomness.env_keys), indices.shape
        least_width = max(self.least_samples // data.valid.shape[1], 1)
        most_slices = max(min(turns // num_steps, width // least_width), 1)
        slices = math.ceil(width / math.ceil(width / most_slices))  # So that none is only padding.
        turns = min(turns, num_steps * slices)
        randomness, start = index_tree(randomness, slice(turns)), (carry, self.learning.start())
        if slices > 1:
            columns = jnp.moveaxis(split_indices(indices, slices), 0, 2)
            pieces = unflatten(randomness, num_steps), columns
            (carry, learned), steps = lax.scan(self._sliced_step, start, pieces)
            return carry, flatten(steps), learned
        done = num_steps // turns * turns
        columns = indices[:, :done].reshape(members, turns, -1, width).swapaxes(0, 1)
        (carry, learned), steps = lax.scan(self._whole_steps, start, (randomness, columns))
        return carry, steps, self.learning.run(learned, done) if done < num_steps else learned

    def _whole_steps(
        self, before: tuple[_Carry, LearnerCarry], piece: _Piece
    ) -> tuple[tuple[_Carry, LearnerCarry], Steps]:
        """One turn around one or more gradient steps."""
        (carry, learned), (randomness, columns) = before, piece
        learn = functools.partial(self.learning.for_members, GradientStep.run, learned)
        carry, steps, learned = self.turn(carry, randomness, lambda zero: learn(columns + zero))
        return (carry, learned), steps

    def _sliced_step(
        self, before: tuple[_Carry, LearnerCarry], pieces: _Piece
    ) -> tuple[tuple[_Carry, LearnerCarry], Steps]:
        """One gradient step, spread over several turns."""
        (carry, learned), for_members = before, self.learning.for_members
        params = for_members(GradientStep.params, learned)
        gradient = functools.partial(for_members, GradientStep.gradient, learned, params)

        def one_slice(
            before: tuple[_Carry, GradientSums], piece: _Piece
        ) -> tuple[tuple[_Carry, GradientSums], Steps]:
            (carry, sums), (randomness, columns) = before, piece
            carry, steps, sums = self.turn(
                carry, randomness, lambda zero: sums.add(gradient(columns + zero))
            )
            return (carry, sums), steps

        zeros = for_members(GradientStep.zeros, learned)
        (carry, sums), steps = lax.scan(one_slice, (carry, zeros), pieces)
        return (carry, for_members(GradientStep.apply, learned, sums)), steps
