"""What a machine's CPU can do, which accelerators it has, and which of them a process sees."""

import functools
import glob
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from jaxrl_e2e.backend import resources
from jaxrl_e2e.system.errors import UsageError, install_hint

_COUNT_DEVICES = (
    "import sys, jax; found = jax.local_devices(backend=sys.argv[1] or None); "
    "print(found[0].platform, len(found))"
)
_TPU_PROCESS_GRIDS = {4: "2,2,1", 8: "4,2,1"}  # For a host's chips, with one in each process.
_REMEDIES = [  # By a pattern in JAX's reason.
    (
        r"already in use|resource busy|busy or unavailable|devices?_unavailable|out.of.memory",
        "Another process holds it. Stop that one, or choose other devices with --device_ids.",
    ),
    (
        r"driver version is insufficient|insufficient_driver|driver_mismatch|compute capability",
        f"CUDA 13 needs driver 580 and a card newer than the V100. CUDA 12 takes older ones. "
        f"{install_hint('cuda12')}",
    ),
    (r"no_device|no visible", "Check CUDA_VISIBLE_DEVICES, and that this job was given a card."),
    (
        r"cudnn|cublas|cusparse|cusolver|cupti|\.so\b",
        "One of its libraries is missing or of another version. Unset LD_LIBRARY_PATH, so that "
        "those from pip are used.",
    ),
]


def explain_failure(platform: str | None, reason: str) -> str:
    """A message for a backend that did not start: JAX's own reason, and the remedy that fits it."""
    reason = " ".join(re.sub(r"\((set JAX_PLATFORMS|you may need to)[^)]*\)", "", reason).split())
    is_tpu = platform == "tpu" or (platform is None and "'tpu'" in reason)
    remedy = next((x for pattern, x in _REMEDIES if re.search(pattern, reason, re.I)), None)
    if remedy is None and not _has_plugin(is_tpu):
        remedy = f"JAX has no plugin for it. {install_hint('tpu' if is_tpu else 'cuda')}"
    remedy = remedy or ("Check the TPU's runtime." if is_tpu else "Check that nvidia-smi works.")
    return (
        f'JAX finds no {"TPU" if is_tpu else "GPU"} that it can use: "{reason[:500]}". {remedy} '
        "To do without it, use --platform=cpu."
    )


def _has_plugin(is_tpu: bool) -> bool:
    return importlib.util.find_spec("libtpu" if is_tpu else "jax_plugins") is not None


@functools.cache
def cpu_features() -> frozenset[str]:
    """Linux's names for them, among other words. Empty on other systems."""
    listing = Path("/proc/cpuinfo")
    return frozenset(listing.read_text().split() if listing.exists() else ())


def is_nvidia_card_present() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/proc/driver/nvidia/gpus/*"))


def find_devices(platform: str | None) -> tuple[str, int]:
    """The platform for worker processes, and its number of devices. Another process opens them."""
    if platform == "cpu" or (platform is None and not (_has_plugin(True) or _has_plugin(False))):
        return "cpu", resources.usable_cores()
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-c", _COUNT_DEVICES, platform or ""]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise UsageError(explain_failure(platform, result.stderr.rpartition("Error: ")[2]))
    found, count = result.stdout.split()[-2:]
    return found, resources.usable_cores() if found == "cpu" else int(count)


def visibility_variables(platform: str, ids: list[int], is_shared: bool) -> dict[str, str]:
    """The environment that hides all other accelerators from a process."""
    if platform == "tpu":
        if len(ids) > 1:
            raise UsageError("On TPU each worker has one chip. Leave out --devices.")
        bounds = dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1")
        return bounds | {"TPU_VISIBLE_CHIPS": str(ids[0])}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[i] if visible else str(i) for i in ids]
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if is_shared else {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)} | sharing


def tpu_slice_variables(number: int, ports: list[int], is_whole_host: bool) -> dict[str, str]:
    """The environment of one of the processes that share a TPU host, and listen on these ports."""
    if len(ports) not in _TPU_PROCESS_GRIDS or not is_whole_host:
        raise UsageError("On TPU, --local_processes takes all 4 or 8 chips of a single host.")
    return visibility_variables("tpu", [number], is_shared=False) | {
        "TPU_PROCESS_BOUNDS": _TPU_PROCESS_GRIDS[len(ports)],
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{port}" for port in ports),
        "TPU_PROCESS_PORT": str(ports[number]),
        "CLOUD_TPU_TASK_ID": str(number),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def slurm_gpus(environment: Mapping[str, str]) -> tuple[int, ...] | None:
    """This task's GPUs, numbered among those that it can see. JAX's default is one per task."""
    visible = [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if "SLURM_JOB_ID" not in environment or not visible:
        return None
    counts = []  # From a list such as "2(x3),1".
    for tasks, repeat in re.findall(
        r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "1")
    ):
        counts += [int(tasks)] * int(repeat or 1)
    tasks = counts[min(int(environment.get("SLURM_NODEID", 0)), len(counts) - 1)]
    resources = environment.get("SLURM_TRES_PER_TASK", "")
    bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in resources
    if bound or len(visible) < max(int(environment.get("SLURM_GPUS_ON_NODE", 0)), tasks):
        tasks = 1
    share = len(visible) // tasks  # Tasks that all see the node's GPUs divide them.
    first = int(environment.get("SLURM_LOCALID", 0)) % tasks * share
    return tuple(range(first, first + share))
