"""One of the processes of `--local_processes`."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

from jaxrl_e2e.system import signals
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.subprocesses import Parent

ROWS, RESULT, ERROR = "rows", "result", "error"  # A reply is one of these, and its content.


def main(
    parent: Parent, task: bytes, flags: dict[str, Any], has_callback: bool, stdout: int
) -> None:
    """`task` is a pickled function with its request, and `stdout` is the supervisor's."""
    os.dup2(stdout, 1)

    def reply(kind: str, content: object) -> None:
        sys.stdout.flush()
        parent.replies.send((kind, content))

    def callback(rows: object) -> bool:
        reply(ROWS, rows)
        if isinstance(answer := inbox.get(), Exception):
            raise answer
        return answer

    with signals.Stopper():
        inbox = parent.listen()
        try:
            reply(RESULT, _run(flags, task, callback if has_callback else None))
        except (UsageError, RunError) as error:
            reply(ERROR, error)
        except BaseException:
            reply(ERROR, RunError(f"A process failed.\n{traceback.format_exc().rstrip()}"))
        inbox.get()  # Until the supervisor kills all processes together.


def _run(flags: dict[str, Any], pickled: bytes, callback: Callable[..., bool] | None) -> object:
    from jaxrl_e2e.backend import devices
    from jaxrl_e2e.backend.placement import Placement
    from jaxrl_e2e.envs.suites import gymnax

    gymnax.defers_plotting_imports = True
    with devices.use(Placement(**flags)):  # First, since unpickling an array would start JAX.
        task, request = pickle.loads(pickled)
        return task(request._replace(values={**request.values, **flags}), callback)
