"""Recurrence. Acting is a sequence of one step, so a rollout and a loss run the same code."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl_e2e.backend import tuning
from jaxrl_e2e.core.types import Array, Inputs

WIDTHS = {"none": 0, "gru": 1, "lstm": 2, "mingru": 1}  # Of the carry, per unit.


class Memory(nn.Module):
    """A GRU or LSTM over [T, N, features] that forgets wherever an episode starts."""

    kind: str
    size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        def step(cell: nn.Module, memory: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            features, first = row
            memory = jnp.where(first[:, None], 0.0, memory)
            if self.kind == "gru":
                return cell(memory, features)
            pair, output = cell(tuple(jnp.split(memory, 2, -1)), features)
            return jnp.concatenate(pair, -1), output

        assert inputs.memory is not None
        assert inputs.first is not None
        cell_type = nn.GRUCell if self.kind == "gru" else nn.OptimizedLSTMCell
        cell = cell_type(self.size, dtype=self.dtype, name="cell")
        unroll = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        memory, outputs = unroll(cell, inputs.memory[0], (x, inputs.first))
        return outputs, memory[None]


class MinGRU(nn.Module):
    """A GRU whose gates depend only on its input (Feng et al. 2024).

    So one product serves all T steps, and only an elementwise sum is sequential. An output gate
    mixes the state with this step's candidate, so that keeping the past does not hide the present.
    """

    size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        assert inputs.memory is not None
        assert inputs.first is not None
        gates = nn.Dense(3 * self.size, dtype=self.dtype, name="gates")(x).astype(jnp.float32)
        candidate, update, output = jnp.split(gates, 3, -1)
        # Units start with time scales from 2 to 50 steps.
        update = nn.sigmoid(update - np.linspace(0, 4, self.size, dtype=np.float32))
        written, kept = update * candidate, jnp.where(inputs.first[..., None], 0.0, 1 - update)
        if len(x) == 1:
            states = written + kept * inputs.memory
        else:
            states = tuning.linear_recurrence(written, kept, inputs.memory[0])
        return candidate + nn.sigmoid(output) * (states - candidate), states[-1:]
