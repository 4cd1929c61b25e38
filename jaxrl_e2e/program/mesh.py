"""Laying members and envs over devices."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxrl_e2e.errors import UsageError


def build(devices: Sequence[Any], members: int, envs: int, asked: str | None, useful: int) -> Mesh:
    """The (member, data) mesh. `useful` is the most devices that one member's envs repay."""
    hosts: dict[int, list[Any]] = {}
    for device in devices:
        hosts.setdefault(device.process_index, []).append(device)
    each = min(map(len, hosts.values()))
    # Every process must hold as many devices as every other.
    fitting = [
        (m, d)
        for m in _divisors(members, len(devices))
        for d in _divisors(envs, len(devices) // m)
        if m * d % len(hosts) == 0 and m * d <= each * len(hosts)
    ]
    if not fitting:
        raise UsageError(
            f"{members} members of {envs} envs cannot be spread evenly over {len(hosts)} "
            f"processes. Make --num_seeds or --num_envs a multiple of {len(hosts)}."
        )
    worthwhile = [shape for shape in fitting if shape[1] <= useful]
    worthwhile = worthwhile or [min(fitting, key=lambda shape: shape[1])]
    shape = max(worthwhile, key=lambda shape: (math.prod(shape), shape[0]))
    if asked is not None:
        best, shape = shape, parse(asked)
        if shape not in fitting:
            raise UsageError(
                f"--mesh={asked} does not fit: its first number must divide the {members} members, "
                f"its second the {envs} envs, and it can use {len(devices)} devices"
                + (f", equally many in each of {len(hosts)} processes" if len(hosts) > 1 else "")
                + f". Use --mesh={best[0]}x{best[1]}, or leave the flag out."
            )
    used = [device for own in hosts.values() for device in own[: math.prod(shape) // len(hosts)]]
    return Mesh(np.array(used).reshape(shape), ("member", "data"))


def name_of(mesh: Mesh) -> str:
    return "x".join(map(str, mesh.devices.shape))


def parse(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)\s*[xX]\s*([1-9]\d*)", text)
    if not match:
        raise UsageError(f"--mesh={text}: write it as MEMBERxDATA, such as 2x4.")
    return int(match[1]), int(match[2])


def _divisors(number: int, most: int) -> list[int]:
    return [d for d in range(1, most + 1) if number % d == 0]
