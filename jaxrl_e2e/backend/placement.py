"""The flags that say where a run trains."""

import dataclasses
import functools

from jaxrl_e2e.core.settings import Json, setting

_hardware = functools.partial(setting, group="Hardware")
_hosts = functools.partial(setting, group="Several hosts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """The devices and processes of one invocation."""

    platform: str | None = _hardware(
        None, "Default: a TPU or GPU if there is one.", choices=("cpu", "gpu", "tpu")
    )
    devices: int | None = _hardware(
        None, "The most devices that this process uses. Default: all.", low=1, high=1024
    )
    device_ids: tuple[int, ...] | None = _hardware(None, "Which devices, as 0,1.", low=0, high=1023)
    mesh: str | None = _hardware(
        None, "MEMBERxDATA. Default: members first, then envs where minibatches are large."
    )
    env_workers: int | None = _hardware(
        None,
        "Threads or processes for host envs. Default: by the cost of a step. 0: this process.",
        low=0,
        high=1024,
    )
    env_groups: int | None = _hardware(
        None,
        "With 2, half of the host envs simulate while the policy acts for the other half. "
        "Default: 2 on accelerators.",
        low=1,
        high=2,
    )
    local_processes: int | None = _hardware(
        None,
        "Start this many processes here, each with its share of the devices and cores.",
        low=1,
        high=1024,
    )
    xla_options: Json | None = _hardware(
        None, "Compiler options, as a JSON object. `jaxrl-e2e benchmark` suggests some for a GPU."
    )
    coordinator: str | None = _hosts(None, "HOST:PORT of process 0.")
    num_processes: int | None = _hosts(
        None, "How many processes train together.", low=1, high=2**20
    )
    process_id: int | None = _hosts(None, "The number of this process, from 0.", low=0)
    distributed: bool = _hosts(False, "Find the other processes under SLURM or on a TPU pod.")
    connect_timeout: int = _hosts(
        120, "Seconds to wait for the other processes.", low=1, high=10**6
    )
    dry_run: bool = _hardware(False, "Compile and print what the run needs, but train nothing.")
    target: str | None = _hardware(
        None, "With --dry_run: compile for absent hardware, as h100, h100:8, a100:4 or v5e:2x4."
    )
