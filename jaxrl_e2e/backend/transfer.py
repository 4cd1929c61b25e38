"""Moving whole arrays to and from process 0, which alone reads and writes a run's files.

They travel through the devices as bytes, in pieces, so no device needs room for more than a piece.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.core.spaces import AnyArray

PIECE_BYTES = 2**26


class _Shard(NamedTuple):
    """The part `where` of the array with this name, on one device."""

    name: str
    where: tuple[slice, ...]
    device: jax.Device


def to_leader(arrays: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    """The arrays, whole in process 0. With several processes they are then on its host."""
    if jax.process_count() == 1:
        return dict(arrays)
    sharded = {name: x for name, x in arrays.items() if isinstance(x, jax.Array)}
    shards = _shards_by_process(sharded)

    def sizes(process: int) -> list[int]:
        parts = (sharded[shard.name] for shard in shards[process])
        return [math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in parts]

    own = [
        _bytes_of(next(s.data for s in sharded[name].addressable_shards if s.device == device))
        for name, _, device in shards[jax.process_index()]
    ]
    longest = max(sum(sizes(process)) for process in range(1, len(shards)))
    sent = _joined([] if cluster.is_leader() else own)
    received = np.empty((len(shards), longest if cluster.is_leader() else 0), np.uint8)
    for start, piece in _pieces(sent, longest, PIECE_BYTES // len(shards)):
        rows = multihost_utils.process_allgather(piece)
        into = received[:, start : start + piece.nbytes]
        into[...] = np.asarray(rows).view(np.uint8)[:, : into.shape[1]]
    if not cluster.is_leader():
        return {}
    whole = {name: np.empty(x.shape, x.dtype) for name, x in sharded.items()}
    for process, row in enumerate(received):
        parts = np.split(row, np.cumsum(sizes(process), dtype=int))[:-1] if process else own
        for (name, index, _), part in zip(shards[process], parts, strict=True):
            x = whole[name]
            x[index] = part.view(x.dtype).reshape(x[index].shape)
    return {**arrays, **whole}


def from_leader(read: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """In every process, the arrays that process 0 reads."""
    if jax.process_count() == 1:
        return dict(read())
    arrays = cluster.together(read if cluster.is_leader() else dict)
    listing = cluster.gather([(n, x.shape, x.dtype.name, x.nbytes) for n, x in arrays.items()])[0]
    ends = np.cumsum([0, *(size for *_, size in listing)])
    received = np.empty(ends[-1], np.uint8)
    for start, piece in _pieces(_joined([*map(_bytes_of, arrays.values())]), ends[-1], PIECE_BYTES):
        words, into = multihost_utils.broadcast_one_to_all(piece), received[start:][: piece.nbytes]
        into[...] = np.asarray(words).view(np.uint8)[: len(into)]
    return {
        name: received[start : start + size].view(jnp.dtype(dtype)).reshape(shape)
        for (name, shape, dtype, size), start in zip(listing, ends, strict=False)
    }


def _shards_by_process(arrays: Mapping[str, jax.Array]) -> list[list[_Shard]]:
    """Each process's shards. Of those that are copies, only the one in the lowest process."""
    shards: list[list[_Shard]] = [[] for _ in range(jax.process_count())]
    for name, x in arrays.items():
        indices = cast(dict, x.sharding.devices_indices_map(x.shape))
        seen = set()
        for device in sorted(indices, key=lambda device: (device.process_index, device.id)):
            if (corner := tuple(part.start for part in indices[device])) not in seen:
                seen.add(corner)
                shards[device.process_index].append(_Shard(name, indices[device], device))
    return shards


def _bytes_of(x: AnyArray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint8), *parts])


def _pieces(data: np.ndarray, length: int, most: int) -> Iterator[tuple[int, np.ndarray]]:
    """The start and the words of each piece of `data`, padded to `length`. Few sizes compile."""
    size = 2 ** max(min(int(length).bit_length(), most.bit_length() - 1), 2)
    for start in range(0, length, size):
        part = data[start : start + size]
        yield start, np.pad(part, (0, size - len(part))).view(np.uint32)
