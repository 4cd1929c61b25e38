"""The worker processes of a search on this machine, each with its share of cores and devices."""

import base64
import json
import queue
import threading

import cloudpickle
import numpy as np

from jaxrl_e2e.backend import hardware, resources
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.envs.host.simulators import INDEX_SHARE
from jaxrl_e2e.searching import worker_main
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.signals import STOP_SIGNALS
from jaxrl_e2e.system.subprocesses import Share, Worker, describe_exit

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
    count, mask = workers or len(groups), resources.allowed_cores()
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
        try:
            self._objects = base64.b64encode(cloudpickle.dumps(objects)) + b"\n"
        except Exception as error:
            raise UsageError(
                f"The search cannot be sent to its worker processes ({error}). Open files, locks "
                "and connections inside the env's factory."
            ) from error
        self._workers: dict[int, Worker] = {}
        self._replies: queue.Queue[tuple[int, Json]] = queue.Queue()

    def start(self, number: int) -> Worker:
        if number not in self._workers:
            cores, environment, _ = self.resources[number]
            worker = Worker(worker_main.__name__, json.dumps(cores), environment=environment)
            self._workers[number] = worker
            worker.send(self._objects)
            threading.Thread(target=self._listen, args=(number, worker), daemon=True).start()
        return self._workers[number]

    def send(self, number: int, request: Json | bool) -> None:
        self.start(number).send(json.dumps(request).encode() + b"\n")

    def receive(self, seconds: float) -> tuple[int, Json] | None:
        """The next reply and its worker's number, or None if none comes in time."""
        try:
            number, reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            return None
        if reply.pop("has_exited", False):
            self._workers.pop(number).close()
        return number, reply

    def interrupt(self) -> None:
        """Ask each to save its trial."""
        for worker in self._workers.values():
            worker.process.terminate()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _listen(self, number: int, worker: Worker) -> None:
        cause = None
        for line in worker.replies:
            if (reply := json.loads(line))["status"] == "exiting":
                cause = reply["cause"]
            else:
                self._replies.put((number, reply))
        code = worker.process.wait()
        cause = cause or f"The worker process {describe_exit(code)}."
        status = "stopped" if -code in STOP_SIGNALS else "crashed"
        self._replies.put((number, {"status": status, "cause": cause, "has_exited": True}))
