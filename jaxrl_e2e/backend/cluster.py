"""Several processes: finding each other, and agreeing. With one process all of it is trivial."""

import json
import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl_e2e.backend.placement import Placement
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.system.errors import RunError, Stopped, UsageError

_Json = TypeVar("_Json")  # Anything that survives a round trip through JSON.
OnHost: TypeAlias = Any  # A pytree whose leaves are NumPy arrays.
_Result = TypeVar("_Result")
HEARTBEAT_SECONDS = 15  # After this long in silence, a process counts as dead.
LOST_PEER = "The link to another process broke. Start all again to resume from the last checkpoint."


def is_leader() -> bool:
    """Whether this process writes the run's files."""
    return jax.process_index() == 0


def is_requested(placement: Placement) -> bool:
    named = placement.coordinator, placement.num_processes, placement.process_id
    if any(x is not None for x in named) and any(x is None for x in named):
        raise UsageError("Give --coordinator, --num_processes and --process_id together.")
    return placement.distributed or placement.coordinator is not None


def require_collectives(flag: str) -> None:
    if platform.system() == "Windows":  # Its jaxlib has no Gloo.
        raise UsageError(
            f"On Windows, JAX cannot train one run in several processes. Leave out {flag}, or use "
            "Linux, as in WSL."
        )


def join(placement: Placement, gpus: tuple[int, ...] | None) -> None:
    """Connect to the other processes, if the flags name any."""
    if not is_requested(placement) or jax.distributed.is_initialized():
        return
    require_collectives("--distributed" if placement.distributed else "--coordinator")
    arguments: Values = {}
    if placement.coordinator is not None:
        host, _, port = placement.coordinator.rpartition(":")
        assert placement.process_id is not None
        assert placement.num_processes is not None
        if not host or not port.isdigit() or not 0 < int(port) < 65536:
            raise UsageError(f"--coordinator={placement.coordinator}: write it as HOST:PORT.")
        if placement.process_id >= placement.num_processes:
            raise UsageError(f"--process_id counts from 0 to {placement.num_processes - 1}.")
        if placement.process_id:
            _wait_for_coordinator(host.strip("[]"), int(port), placement.connect_timeout)
        on_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
        arguments = dict(
            coordinator_address=placement.coordinator,
            num_processes=placement.num_processes,
            process_id=placement.process_id,
            cluster_detection_method="deactivate",  # It might query a cloud's metadata server.
            coordinator_bind_address=placement.coordinator if on_loopback else None,
        )
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    alarm = threading.Timer(
        placement.connect_timeout, _exit_after_timeout, [placement.connect_timeout]
    )
    alarm.start()
    try:
        jax.distributed.initialize(
            local_device_ids=gpus,
            initialization_timeout=placement.connect_timeout + 10,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            **arguments,
        )
    except ValueError as error:
        raise UsageError(
            "--distributed found no SLURM job or TPU pod. Give --coordinator, --num_processes "
            f"and --process_id instead ({error})"
        ) from error
    except RuntimeError as error:
        raise RunError(f"The processes did not all connect: {error}") from error
    finally:
        alarm.cancel()


def _exit_after_timeout(seconds: int) -> None:
    """JAX's own timeout cannot be caught: it aborts the process with a C++ stack trace."""
    message = f"The processes did not all connect within --connect_timeout={seconds} seconds."
    print(f"Error: {message} Check that each of them was started.", file=sys.stderr, flush=True)
    os._exit(1)


def _wait_for_coordinator(host: str, port: int, seconds: float) -> None:
    """JAX would abort the process with a C++ stack trace."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection((host, port), timeout=min(seconds, 5)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"The coordinator at {host}:{port} did not answer within --connect_timeout="
                    f"{seconds} seconds ({error}). Check that process 0 runs there, and the port."
                ) from error
            time.sleep(0.25)


def check_joined(placement: Placement) -> None:
    if is_requested(placement) and not jax.distributed.is_initialized():
        require_collectives("--distributed" if placement.distributed else "--coordinator")
        raise UsageError(
            "JAX had already started, so this process cannot join others. Train first."
        )


def gather_numbers(numbers: list[float]) -> np.ndarray:
    """Every process's numbers: [processes, len(numbers)]."""
    if jax.process_count() == 1:
        return np.array([numbers], np.float32)
    return np.asarray(multihost_utils.process_allgather(np.array(numbers, np.float32)))


def gather(value: _Json) -> list[_Json]:
    """Every process's JSON value."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    width = 4096 * (1 + int(gather_numbers([len(text)]).max()) // 4096)
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(width), np.uint8))
    return [json.loads(bytes(row)) for row in rows]


def together(task: Callable[[], _Result]) -> _Result:
    """This process's result of a task that all run. If it is refused in one, it is in all."""
    if jax.process_count() == 1:
        return task()
    refusal = None
    try:
        result = task()
    except (UsageError, RunError) as error:
        refusal = [type(error).__name__, error.args[0]]
    if refusal := next(filter(None, gather(refusal)), None):
        raise {"UsageError": UsageError, "Stopped": Stopped}.get(refusal[0], RunError)(refusal[1])
    return result


def by_leader(task: Callable[[], _Json]) -> _Json:
    """In every process, the result of a task that only process 0 runs."""
    return cast(_Json, gather(together(task if is_leader() else lambda: None))[0])


def require_same(values: Mapping[str, object]) -> None:
    first, *others = gather(dict(values))
    for number, other in enumerate(others, 1):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise UsageError(
                    f"The processes differ in {name}: process 0 has {first.get(name)}, and process "
                    f"{number} has {other.get(name)}. Start all with the same flags and versions."
                )


def fetch(tree: object) -> OnHost:
    """Whole arrays on the host, wherever their shards are."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def put(value: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """A value that every process knows, on its devices."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
