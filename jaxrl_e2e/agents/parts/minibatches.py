"""Splitting an update's samples into minibatches whose contents do not depend on the mesh.

Each device holds some of a member's slots, and picks its part of every minibatch by their numbers.
"""

import math

import jax
import jax.numpy as jnp

from jaxrl_e2e.core.types import Array, Minibatches, Samples, Shard
from jaxrl_e2e.system.errors import UsageError


def checked(agent: object, data: Samples) -> Samples:
    """The data that an agent has given to `make_minibatches`, if it has the right form."""
    where = f"In {type(agent).__name__}.prepare, make_minibatches needs"
    if not hasattr(data, "_replace") or jnp.ndim(getattr(data, "valid", 0)) != 2:
        raise UsageError(f"{where} a NamedTuple with a field `valid` of shape [T, N].")
    rows, slots = data.valid.shape
    for path, x in jax.tree.leaves_with_path(data):
        if jnp.shape(x)[1:2] != (slots,) or len(x) not in (1, rows, rows + 1):
            raise UsageError(
                f"{where} arrays of shape ({rows}, {slots}, ...), as `valid` is, but "
                f"{jax.tree_util.keystr(path)[1:]} has shape {jnp.shape(x)}."
            )
    return data


def epochs(
    data: Samples, shard: Shard, *, num_epochs: int, num_minibatches: int, keep_sequences: bool
) -> Minibatches:
    """Minibatches that take every sample once per epoch.

    Each slot shuffles its own steps. The member's samples, in order of slot, then go to the
    minibatches in turn.

    Args:
        data: [T, N, ...] A named tuple with a field `valid`.
        shard: This device's slots.
        num_epochs: Passes over the data.
        num_minibatches: Per pass.
        keep_sequences: Whether a sample is a slot's whole rollout, rather than one step.
    """
    length, slots = data.valid.shape
    if keep_sequences:
        length, indices = 1, jnp.broadcast_to(jnp.arange(slots), (num_epochs, slots))
    else:
        data = _as_columns(data)
        times = jax.vmap(lambda key: _permutations(key, num_epochs, length), out_axes=1)(shard.keys)
        indices = (times * slots + jnp.arange(slots)[:, None]).reshape(num_epochs, -1)
    if length % num_minibatches:  # A slot cannot be in all minibatches alike.
        return Minibatches(data, _split_in_random_order(indices, num_minibatches, shard, length))
    return Minibatches(data, _split_in_turn(indices, num_minibatches, shard.first_slot * length))


def samples_per_slot(shard: Shard, minibatch_size: int) -> int:
    """How many samples each slot must offer to one minibatch of `equal_shares`."""
    return math.ceil(minibatch_size / shard.total_slots)


def equal_shares(data: Samples, shard: Shard, minibatch_size: int, length: int = 1) -> Minibatches:
    """Minibatches that take every sample at most once, and equally many of each slot.

    Where the slots do not divide a minibatch, they take turns to give one sample less.

    Args:
        data: [gradient steps * samples_per_slot * length, N, ...] A named tuple with a field
            `valid`.
        shard: This device's slots.
        minibatch_size: In samples, over all of the member's devices.
        length: The consecutive rows that make one sample.
    """
    rows, slots, total = len(data.valid) // length, data.valid.shape[1], shard.total_slots
    share = samples_per_slot(shard, minibatch_size)
    steps = rows // share
    turn = (shard.first_slot + jnp.arange(slots) + shard.clock.update * steps) % total
    turn = (turn + jnp.arange(steps)[:, None, None]) % total
    is_taken = jnp.arange(share)[:, None] * total + turn < minibatch_size
    indices = jnp.arange(rows * slots).reshape(steps, -1)
    columns = _as_columns(data) if length == 1 else _as_sequences(data, length)
    return Minibatches(columns, jnp.where(is_taken.reshape(steps, -1), indices, -1))


def _as_sequences(data: Samples, length: int) -> Samples:
    """[samples * length, N, ...] as [length, samples * N, ...]. A memory serves every sample."""
    samples = len(data.valid) // length

    def as_sequences(x: Array) -> Array:
        x = x.repeat(samples, 0) if len(x) == 1 else x
        return jax.lax.collapse(x.reshape(samples, -1, *x.shape[1:]).swapaxes(0, 1), 1, 3)

    return jax.tree.map(as_sequences, data)


def _as_columns(data: Samples) -> Samples:
    """[T, N, ...] as [1, T * N, ...]."""
    for path, x in jax.tree.leaves_with_path(data):
        if len(x) != len(data.valid):
            raise UsageError(
                f"In prepare, make_minibatches needs {len(data.valid)} rows of every array, as "
                f"`valid` has, but {jax.tree_util.keystr(path)[1:]} has shape {x.shape}."
            )
    return jax.tree.map(lambda x: x.reshape(1, data.valid.size, *x.shape[2:]), data)


def _split_in_turn(indices: Array, count: int, first_sample: Array) -> Array:
    """[epochs, samples] as [epochs * count, width], padded."""
    epochs, samples = indices.shape
    width = math.ceil(samples / count)
    indices = jnp.pad(indices, ((0, 0), (0, width * count - samples)), constant_values=-1)
    indices = indices.reshape(epochs, width, count).swapaxes(1, 2)
    if samples % count:  # Offset by the shard's first sample, so that the mesh does not matter.
        indices = jnp.roll(indices, first_sample % count, axis=1)
    return indices.reshape(-1, width)


def _split_in_random_order(indices: Array, count: int, shard: Shard, per_slot: int) -> Array:
    """As `_split_in_turn`, but each block of `count` samples goes out in an order of its own.

    Blocks are numbered over the whole member, and one may lie on two devices.
    """
    epochs, samples = indices.shape
    starts = range(0, per_slot * shard.total_slots, samples)  # Of every shard.
    width = max(math.ceil((start % count + samples) / count) for start in starts)
    first_sample = shard.first_slot * per_slot
    blocks = first_sample // count + jnp.arange(width)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(shard.member_key, blocks)
    order = jax.vmap(lambda key: _permutations(key, epochs, count), out_axes=2)(keys)
    position = blocks * count + order - first_sample  # [epochs, count, width]
    chosen = jnp.take_along_axis(indices, position.reshape(epochs, -1), 1, mode="clip")
    is_here = (position >= 0) & (position < samples)
    return jnp.where(is_here, chosen.reshape(position.shape), -1).reshape(-1, width)


def _permutations(key: Array, count: int, length: int) -> Array:
    """[count, length] Sorting, with each position in the low bits, is far faster than argsort."""
    bits = jax.random.bits(key, (count, length), jnp.uint32)
    if length > 4096:  # Too few random bits would be left.
        return jnp.argsort(bits)
    low = jnp.uint32(2 ** (length - 1).bit_length() - 1)
    tagged = bits & ~low | jnp.arange(length, dtype=jnp.uint32)
    return (jnp.sort(tagged, stable=False) & low).astype(jnp.int32)
