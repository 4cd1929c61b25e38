"""The cores, the memory and the cache that this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import psutil

from jaxrl_e2e.system.errors import UsageError, first_line
from jaxrl_e2e.system.subprocesses import allowed_cores

CGROUP = Path("/sys/fs/cgroup")


def _limits(*names: str) -> list[list[str]]:
    """The words of these control files, for this process's group and those above it."""
    folders = [CGROUP]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            folders += [CGROUP / part for part in (group, *group.parents)]
    found = []
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            found.append([word for name in names for word in (folder / name).read_text().split()])
    return [words for words in found if words and words[0].isdigit()]


def usable_cores() -> int:
    """How many cores there are, within the affinity mask and any container's quota."""
    quotas = _limits("cpu.max") + _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(
        [len(allowed_cores()), *(math.ceil(int(quota) / int(period)) for quota, period in quotas)]
    )


def memory_per_device(devices: Sequence[jax.Device]) -> float:
    """In bytes. CPU devices share the host's memory."""
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    return host_memory() / len(devices)


def host_memory() -> int:
    """In bytes, within any container's limit."""
    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(words[0]) for words in limits)])


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Turn XLA's error for a device that has run out of memory into one with the remedy."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, UsageError) or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UsageError(
            f'The device has too little free memory: "{first_line(error)[:200]}". Lower '
            "--num_envs, --num_seeds or --replay_size, or stop other programs that use the device."
        ) from error


def cache_folder() -> Path:
    """This package's, among the user's caches. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxrl_e2e")
