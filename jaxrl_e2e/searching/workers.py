"""The worker processes of a search on this machine, each with its share of cores and devices."""

import signal

import numpy as np

from jaxrl_e2e.backend import hardware, resources
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.envs.host.simulators import INDEX_SHARE
from jaxrl_e2e.searching import worker_main
from jaxrl_e2e.system import subprocesses
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.signals import STOP_SIGNALS
from jaxrl_e2e.system.subprocesses import Exited, Share, Worker

_PASSED_ON = ("trust_code", "env_groups", "xla_options")


def allocate(options: Options, workers: int | None, platform: str, present: int) -> list[Share]:
    """Each worker gets `--devices` cores or accelerators. More workers than those share them."""
    each, ids = options.devices or 1, list(options.device_ids or range(present))
    if each > len(ids) or max(ids) >= present:
        raise UsageError(
            f"There are {present} {platform} devices here, numbered from 0. In a search, --devices "
            "counts those of one worker, and --device_ids lists those of all."
        )
    groups = [ids[i : i + each] for i in range(0, len(ids) - each + 1, each)]
    count, mask = workers or len(groups), subprocesses.allowed_cores()
    # Under a container's quota the mask is wider than the cores that may be used.
    blocks = np.array_split(mask, present if platform == "cpu" else min(count, len(mask)))
    allocated = []
    for number in range(count):
        group, environment = groups[number % len(groups)], {INDEX_SHARE: f"{number}/{count}"}
        if platform == "cpu":
            cores, usable = np.concatenate([blocks[i] for i in group]), each
            environment |= {"JAX_PLATFORMS": "cpu"}
        else:
            cores, usable = blocks[number % len(blocks)], max(resources.usable_cores() // count, 1)
            environment |= hardware.visibility_variables(platform, group, count > len(groups))
        # On one core, another process for the envs would only add switching.
        env_workers = (
            (usable if usable > 1 else 0) if options.env_workers is None else options.env_workers
        )
        flags = dict(platform=platform, devices=each, mesh=options.mesh, env_workers=env_workers)
        flags |= {name: getattr(options, name) for name in _PASSED_ON}
        allocated.append(Share(cores.tolist(), environment, flags))
    return allocated


class WorkerPool:
    """Workers live on from trial to trial. One that dies is replaced at its next request."""

    def __init__(self, allocated: list[Share], objects: Json):
        self.resources = allocated
        self._objects = subprocesses.serialize(objects, "The search")
        self._workers: dict[int, Worker] = {}
        self._is_interrupted = False

    def start(self, number: int) -> Worker:
        if number not in self._workers:
            cores, environment, _ = self.resources[number]
            self._workers[number] = subprocesses.start(
                worker_main.main, environment=environment, cores=cores, objects=self._objects
            )
        return self._workers[number]

    def send(self, number: int, request: Json | bool) -> None:
        self.start(number).send(request)

    def receive(self, seconds: float) -> tuple[int, Json] | None:
        """The next reply and its worker's number, or None if none comes in time."""
        if (number := subprocesses.first_to_reply(self._workers, seconds)) is None:
            return None
        try:
            reply = self._workers[number].receive()
        except Exited as exited:
            is_stopped = self._is_interrupted or -exited.status in STOP_SIGNALS
            status = "stopped" if is_stopped else "crashed"
            reply = {"status": status, "cause": f"The worker process {exited}.", "is_last": True}
        if reply.pop("is_last", False):
            self._workers.pop(number).close()
        return number, reply

    def interrupt(self) -> None:
        """Ask each worker to save its trial."""
        self._is_interrupted = True
        for worker in self._workers.values():
            worker.send(signal.SIGTERM)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()
