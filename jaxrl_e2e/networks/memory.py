"""Memory layers. Acting is a sequence of one step, so a rollout and a loss run the same code.

Each takes features [T, N, width] and `Inputs` whose memory is [1, N, its own width], where zeros
mean that nothing is remembered. It returns its outputs and the next memory.
"""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl_e2e.backend import tuning
from jaxrl_e2e.core.types import Array, Inputs

KINDS = "none", "gru", "lstm", "mingru", "transformer"
_MASKED = -1e9  # A logit of attention.
# A bias must grow by several units to single out one step of many. At a weight's pace it would not.
_BIAS_SCALE = 20.0
_RECENCY = 0.5, 0.0  # Each attention head's initial penalty per step of distance.


def width_of(kind: str, size: int, length: int) -> int:
    """That of one layer's memory."""
    return {"none": 0, "lstm": 2 * size, "transformer": length * (size + 1)}.get(kind, size)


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


class Transformer(nn.Module):
    """A block whose attention covers this step and the `length` before it in the episode.

    Its memory caches the block's normalised inputs, each with a flag that it is there. They are
    both keys and values, whose usual projections are part of those of the query and the result. So
    a step costs no product for each cached row, and those projections also learn from rows that
    came before the rollout. Positions count by a learned bias for each distance.
    """

    size: int
    length: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        assert inputs.memory is not None
        assert inputs.first is not None
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        x = x if x.shape[-1] == self.size else dense(self.size, name="input")(x)
        x, first = x.swapaxes(0, 1).astype(jnp.float32), inputs.first.T  # Slots come first.
        slots, steps = first.shape
        normalized = nn.LayerNorm(name="attention_norm")(x)
        cache = inputs.memory.reshape(slots, self.length, self.size + 1)
        rows = jnp.concatenate([cache[..., :-1], normalized], 1)
        # Each row's episode: 0 in the cache, or -1 where that is empty, and 1 more at each start.
        episode = jnp.concatenate([cache[..., -1] - 1, first.astype(jnp.float32).cumsum(1)], 1)
        is_same_episode = episode[:, self.length :, None] == episode[:, None]

        query = dense(len(_RECENCY) * self.size, name="query")(normalized)
        query = query.reshape(slots, steps, len(_RECENCY), self.size) * self.size**-0.5
        logits = jnp.einsum("nthd,nsd->nths", query, rows) + self._position_bias(steps)
        weights = nn.softmax(jnp.where(is_same_episode[:, :, None], logits, _MASKED))
        attended = jnp.einsum("nths,nsd->nthd", weights, rows).reshape(slots, steps, -1)
        x = x + dense(self.size, name="result")(attended)
        hidden = dense(2 * self.size, name="hidden")(nn.LayerNorm(name="dense_norm")(x))
        x = x + dense(self.size, name="output")(nn.relu(hidden))

        is_kept = is_same_episode[:, -1, steps:, None]
        cache = jnp.concatenate([rows[:, steps:], jnp.ones(is_kept.shape, jnp.float32)], -1)
        return x.swapaxes(0, 1), jnp.where(is_kept, cache, 0.0).reshape(1, slots, -1)

    @nn.nowrap
    def _position_bias(self, steps: int) -> Array:
        """[steps, heads, length + steps] It masks the future, and what lies too far back."""
        falling = -np.outer(_RECENCY, np.arange(self.length, -1, -1)).astype(np.float32)
        learned = self.param("position_bias", nn.initializers.zeros, falling.shape)
        bias = falling + _BIAS_SCALE * learned
        # Reading the rows one column shorter than they are written shifts each by one more step.
        padded = jnp.pad(bias, ((0, 0), (0, steps)), constant_values=_MASKED)
        repeated = jnp.broadcast_to(padded[:, None], (len(bias), steps, padded.shape[1]))
        shifted = repeated.reshape(len(bias), -1)[:, : steps * (self.length + steps)]
        return shifted.reshape(len(bias), steps, -1).swapaxes(0, 1)
