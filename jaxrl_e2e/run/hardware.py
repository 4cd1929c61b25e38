"""What this process may use, and starting JAX on it."""

import contextlib
import glob
import math
import os
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxrl_e2e.errors import UsageError, install_hint
from jaxrl_e2e.run import cluster
from jaxrl_e2e.run.options import Placement

CGROUP = Path("/sys/fs/cgroup")
XLA_FLAGS = {  # As options of one compilation, XLA accepts these and ignores them.
    # XLA:CPU makes one kernel of a loop that touches fewer bytes than this in each turn, which
    # saves dispatching its dozens of small operations.
    "xla_backend_extra_options": "xla_cpu_small_while_loop_byte_threshold=131072",
    # It would abort once a device has waited a minute for another: for a slow simulator, say, or
    # because the process was suspended.
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 10**6,
    "xla_cpu_collective_call_terminate_timeout_seconds": 10**6,
}


def _limits(*names: str) -> list[list[str]]:
    """The words of these control files, for this process's group and those above it."""
    folders = [CGROUP]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            folders += [CGROUP / part for part in (own, *own.parents)]
    found = []
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            found.append([word for name in names for word in (folder / name).read_text().split()])
    return [words for words in found if words and words[0].isdigit()]


def usable_cores() -> int:
    """Within the affinity mask and any container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quotas = _limits("cpu.max") + _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas)])


def memory_per_device(devices: list[Any]) -> float:
    """CPU devices share the host's memory."""
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(words[0]) for words in limits)]) / len(devices)


def add_xla_flags() -> None:
    """The user's own values stand."""
    given = os.environ.get("XLA_FLAGS", "")
    added = (f"--{name}={value}" for name, value in XLA_FLAGS.items() if name not in given)
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def configure(placement: Placement) -> bool:
    """Set what only counts before JAX's backend starts. False if it already has."""
    count, ids = placement.devices, placement.device_ids
    if ids is not None and (not ids or len(set(ids)) < len(ids) or count not in (None, len(ids))):
        raise UsageError("--device_ids must list different devices, as many as --devices if given.")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        with contextlib.suppress(OSError):  # Without a cache, a run only starts more slowly.
            (folder := Path(home, "jaxrl_e2e")).mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if cluster.backend_started():
        return False
    add_xla_flags()
    chosen = (
        jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ["XLA_FLAGS"]
    )
    if count or ids or not chosen:  # XLA gives each CPU device a thread of its own.
        cores = 1 + max(ids) if ids else count or usable_cores()
        jax.config.update("jax_num_cpu_devices", cores)
    if placement.platform == "cpu" or placement.target:
        jax.config.update("jax_platforms", "cpu")
    elif (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # For callbacks.
    gpus = ids or cluster.slurm_gpus(os.environ) if placement.distributed else ids
    gpus = gpus or (tuple(range(count)) if count else None)
    if gpus:  # Other cards get no context, and so lose no memory.
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus[:count])))
    cluster.join(placement, gpus and gpus[:count])
    return True


def start(placement: Placement) -> list[Any]:
    """The devices that the run may use, in every process."""
    configure(placement)
    cluster.check_joined(placement)
    try:
        local = jax.local_devices(backend=placement.platform)
    except RuntimeError as error:
        extra = "tpu" if placement.platform == "tpu" else "cuda"
        raise UsageError(
            f"JAX finds no {(placement.platform or 'device').upper()} here. Use --platform=cpu, or "
            f"check the driver and JAX's plugin for it. {install_hint(extra)}"
        ) from error
    platform = local[0].platform
    # A GPU keeps its number when others are hidden.
    numbered = {d.local_hardware_id if platform == "gpu" else i: d for i, d in enumerate(local)}
    wanted = placement.device_ids or list(numbered)[: placement.devices]
    if len(wanted) < (placement.devices or 0) or not set(wanted) <= set(numbered):
        flag = (
            f"--device_ids={','.join(map(str, wanted))}"
            if placement.device_ids
            else f"--devices={placement.devices}"
        )
        why = " JAX had already started; ask for them in the process's first call." * (
            platform == "cpu"
        )
        raise UsageError(f"{flag}: this process has {platform} devices {list(numbered)}.{why}")
    own = [numbered[number] for number in wanted]
    offered = {i for ids in cluster.gather([device.id for device in own]) for i in ids}
    return [device for device in jax.devices(platform) if device.id in offered]


def notes(placement: Placement, platform: str) -> list[str]:
    """Warnings about hardware that is present but out of reach."""
    if platform != "cpu":
        return []
    found = []
    hidden = (
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        or jax.config.values["jax_platforms"] == "cpu"
    )
    if placement.platform is None and not hidden and nvidia_card_present():
        found.append(
            f"There is an NVIDIA card here, but JAX runs on the CPU. {install_hint('cuda')}"
        )
    if (
        jax.config.values["jax_num_cpu_devices"] < 0
        and jax.local_device_count() == 1 < usable_cores()
    ):
        found.append(
            "JAX had already started with one CPU device, so members share one core. To use all, "
            f"set JAX_NUM_CPU_DEVICES={usable_cores()} before starting Python."
        )
    return found


def nvidia_card_present() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/proc/driver/nvidia/gpus/*"))
