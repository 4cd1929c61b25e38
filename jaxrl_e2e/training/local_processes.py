"""`--local_processes`: one run as several processes, which the calling one only supervises.

It starts no JAX backend, so it holds no device and can train again afterwards. It passes on signals
and the callback's rows, returns what process 0 returns, and ends all together.
"""

import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxrl_e2e.backend import cluster, hardware, resources
from jaxrl_e2e.backend.placement import Placement
from jaxrl_e2e.config.resolve import Request
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.system import subprocesses
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.signals import Stopper
from jaxrl_e2e.system.subprocesses import Exited, Share, Worker
from jaxrl_e2e.training import local_main

_Result = TypeVar("_Result")
Callback = Callable[[list[Json]], object]
_ERROR_SECONDS = 5.0  # After one process has failed, for the others to end by themselves.
_TICK_SECONDS = 0.05


def run(
    task: Callable[[Request, Callback | None], _Result],
    request: Request,
    callback: Callback | None = None,
) -> _Result:
    """`task(request, callback)`: in this process, or in as many as the request asks for."""
    placement = settings.make(Placement, request.values)
    if (placement.local_processes or 1) == 1 or placement.dry_run:
        return task(request, callback)
    cluster.require_collectives("--local_processes")
    shares = divide(placement, *hardware.find_devices(placement.platform))
    pickled = subprocesses.serialize((task, request), "The run", "leave out --local_processes")
    workers: list[Worker] = []
    with Stopper() as stopper, open(os.dup(1), "wb") as stdout:
        try:
            for number, share in enumerate(shares):
                worker = subprocesses.start(
                    local_main.main,
                    environment=share.environment,
                    cores=share.cores,
                    files=[stdout.fileno()],
                    task=pickled,
                    flags=settings.values_of(placement) | share.flags,
                    has_callback=callback is not None and number == 0,
                    stdout=stdout.fileno(),
                )
                workers.append(worker)
            return _supervise(workers, stopper, callback)
        finally:
            for worker in reversed(workers):  # JAX aborts noisily if process 0 goes first.
                worker.kill()
            for worker in workers:
                worker.close()


def divide(placement: Placement, platform: str, present: int) -> list[Share]:
    """Equal shares of the devices that the flags allow, of those that are present."""
    count = placement.local_processes or 1
    ids = list(placement.device_ids or range(placement.devices or present))
    if placement.distributed:
        raise UsageError(
            "--local_processes does not go with --distributed. Under SLURM, ask for one task per "
            "GPU. Elsewhere, give each host --coordinator, --num_processes and --process_id."
        )
    if count > len(ids) or (platform != "cpu" and max(ids) >= present):
        raise UsageError(
            f"--local_processes={count} needs a device for each process, but there are "
            f"{min(len(ids), present)} {platform} devices to use. Lower it."
        )
    host = (placement.process_id or 0) if cluster.is_requested(placement) else 0
    port, *tpu_ports = _free_ports(1 + count)
    each, mask = len(ids) // count, subprocesses.allowed_cores()
    blocks, workers = np.array_split(mask, min(count, len(mask))), placement.env_workers
    workers = resources.usable_cores() if workers is None else workers
    shares = []
    for number in range(count):
        flags = {
            "platform": platform,
            "devices": each,
            "device_ids": tuple(ids[number * each :][:each]) if platform == "gpu" else None,
            "env_workers": workers and max(workers // count, 1),
            "coordinator": placement.coordinator or f"127.0.0.1:{port}",
            "num_processes": (placement.num_processes or 1) * count,
            "process_id": host * count + number,
        }
        environment = {}
        if platform == "tpu":
            is_whole_host = placement.coordinator is None and count == present
            environment = hardware.tpu_slice_variables(number, tpu_ports, is_whole_host)
        shares.append(Share(blocks[number % len(blocks)].tolist(), environment, flags))
    return shares


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = (socket.create_server(("127.0.0.1", 0)) for _ in range(count))
        return [stack.enter_context(server).getsockname()[1] for server in servers]


def _supervise(workers: list[Worker], stopper: Stopper, callback: Callback | None) -> Any:
    results: dict[int, object] = {}
    errors: list[BaseException] = []
    deadline, passed_on = math.inf, None
    while len(results) < len(workers) and time.monotonic() < deadline:
        if stopper.signal != passed_on:
            passed_on = stopper.signal
            for worker in workers:
                worker.send(signal.Signals[str(passed_on)])
        if (number := subprocesses.first_to_reply(dict(enumerate(workers)), _TICK_SECONDS)) is None:
            continue
        try:
            kind, content = workers[number].receive()
        except Exited as exited:
            raise RunError(
                f"Process {number} {exited}. Run the same command again to resume from the last "
                "checkpoint."
            ) from None
        if kind == local_main.ROWS and callback:
            try:
                workers[number].send(bool(callback(content)))
            except (Exception, SystemExit) as error:  # The run saves, and then this is raised.
                errors.append(error)
                workers[number].send(RunError(str(error) or repr(error)))
            continue
        results[number] = content
        if kind == local_main.ERROR:
            errors.append(content)
            deadline = min(deadline, time.monotonic() + _ERROR_SECONDS)
    if errors:
        raise errors[0]
    return results[0]
