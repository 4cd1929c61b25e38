"""Laying members and envs over devices."""

import dataclasses
import math
import re
import sys
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from jaxrl_e2e.core.types import Array
from jaxrl_e2e.system.errors import UsageError

_Pytree = TypeVar("_Pytree")


@dataclasses.dataclass(frozen=True)
class MeshAxes:
    """The mesh, as a function that runs on one of its devices sees it. The default is no mesh.

    Attributes:
        member: The size of the axis over which members are split.
        data: The size of the axis over which one member's envs are split.
        local_devices: The mesh's devices in this process.
    """

    member: int = 1
    data: int = 1
    local_devices: int = 1

    @classmethod
    def of(cls, mesh: Mesh) -> "MeshAxes":
        local = sum(device.process_index == jax.process_index() for device in mesh.devices.flat)
        return cls(mesh.shape["member"], mesh.shape["data"], max(local, 1))

    def psum(self, tree: _Pytree) -> _Pytree:
        """The sum over the devices that share a member."""
        return lax.psum(tree, "data") if self.data > 1 else tree

    def psum_as_one(self, floats: _Pytree) -> _Pytree:
        """`psum` through one vector. CPU devices wait for each other once for every array."""
        if self.data == 1:
            return floats
        vector, unravel = ravel_pytree(floats)
        return unravel(self.psum(vector))

    def pmax(self, x: Array) -> Array:
        return lax.pmax(x, "data") if self.data > 1 else x

    def anywhere(self, condition: Array) -> Array:
        """Whether a condition holds on any device of the mesh."""
        axes = tuple(name for name in ("member", "data") if getattr(self, name) > 1)
        return lax.psum(condition.astype(jnp.int32), axes) > 0

    def local_indices(self, total: int) -> Array:
        """The numbers of this device's share of a member's `total` envs or slots."""
        count = total // self.data
        first = lax.axis_index("data") * count if self.data > 1 else 0
        return jnp.arange(count, dtype=jnp.int32) + first


def build(
    devices: Sequence[jax.Device],
    members: int,
    envs: int,
    asked: str | None,
    max_data: int,
    max_devices: int = sys.maxsize,
) -> Mesh:
    """The (member, data) mesh: as asked, or else the largest, with `member` filled first.

    Args:
        devices: Those of all processes.
        members: Of the run.
        envs: Of one member, in one group.
        asked: The value of `--mesh`.
        max_data: The most devices over which one member's envs are worth splitting.
        max_devices: The most that the whole run is worth.
    """
    by_process: dict[int, list[jax.Device]] = {}
    for device in devices:
        by_process.setdefault(device.process_index, []).append(device)
    processes, per_process = len(by_process), min(map(len, by_process.values()))
    fitting = [  # Every process must hold as many devices as every other.
        (m, d)
        for m in _divisors(members, len(devices))
        for d in _divisors(envs, len(devices) // m)
        if m * d % processes == 0 and m * d <= per_process * processes
    ]
    if not fitting:
        raise UsageError(
            f"{members} members of {envs} envs cannot be spread evenly over {processes} "
            f"processes. Make --num_seeds or --num_envs a multiple of {processes}."
        )
    worthwhile = [
        shape for shape in fitting if shape[1] <= max_data and math.prod(shape) <= max_devices
    ]
    worthwhile = worthwhile or [min(fitting, key=lambda shape: (math.prod(shape), shape[1]))]
    best = max(worthwhile, key=lambda shape: (math.prod(shape), shape[0]))
    shape = best if asked is None else _parse(asked)
    if shape not in fitting:
        raise UsageError(
            f"--mesh={asked} does not fit: its first number must divide the {members} members, "
            f"its second the {envs} envs, and it can use {len(devices)} devices"
            + (f", equally many in each of {processes} processes" if processes > 1 else "")
            + f". Use --mesh={best[0]}x{best[1]}, or leave the flag out."
        )
    used = [d for local in by_process.values() for d in local[: math.prod(shape) // processes]]
    return Mesh(np.array(used).reshape(shape), ("member", "data"))


def name_of(mesh: Mesh) -> str:
    """The mesh's shape in the form of `--mesh`, such as 2x4."""
    return "x".join(map(str, mesh.devices.shape))


def _parse(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)\s*[xX]\s*([1-9]\d*)", text)
    if not match:
        raise UsageError(f"--mesh={text}: write it as MEMBERxDATA, such as 2x4.")
    return int(match[1]), int(match[2])


def _divisors(number: int, most: int) -> list[int]:
    return [d for d in range(1, most + 1) if number % d == 0]
