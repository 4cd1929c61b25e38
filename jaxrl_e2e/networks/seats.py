"""Two memories in one slot, for the two players of a game of turns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.core.trees import index_tree, select_rows
from jaxrl_e2e.core.types import Array, Inputs, Memory, Prediction


def for_both(memory: Memory) -> Memory:
    """[N, ...] as [N, 2, ...], with a copy for each seat."""
    return jax.tree.map(lambda x: jnp.stack([x, x], 1), memory)


def take(both: Memory, seat: Array) -> Memory:
    """[N, ...] Each slot's memory of the given seat [N]."""
    return select_rows(
        seat == 0, index_tree(both, (slice(None), 0)), index_tree(both, (slice(None), 1))
    )


def put(both: Memory, seat: Array, memory: Memory) -> Memory:
    """[N, 2, ...] The memories, with those of the given seats [N] replaced."""
    is_replaced = seat[:, None] == jnp.arange(2)
    return jax.vmap(select_rows)(is_replaced, for_both(memory), both)


def unroll(predict: Callable[[Inputs], Prediction], inputs: Inputs, initial: Memory) -> Prediction:
    """Predict step by step, with each row on the memory of its seat.

    Args:
        predict: The network, for inputs with one memory in each slot.
        inputs: [T, N, ...], with a `seat`, and a memory [1, N, 2, ...].
        initial: [N, ...] The memory with which both seats start an episode.
    """

    def step(both: Memory, row: Inputs) -> tuple[Memory, Prediction]:
        assert row.first is not None
        assert row.seat is not None
        both = select_rows(row.first, for_both(initial), both)
        single = row._replace(memory=take(both, row.seat), seat=None)
        prediction = index_tree(predict(index_tree(single, None)), 0)
        return put(both, row.seat, prediction.memory), prediction._replace(memory=None)

    both, predictions = lax.scan(step, index_tree(inputs.memory, 0), inputs._replace(memory=None))
    return predictions._replace(memory=index_tree(both, None))
