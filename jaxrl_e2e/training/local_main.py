"""One of the processes of `--local_processes`. Its messages are pickled (kind, content) pairs."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from jaxrl_e2e.system import signals, subprocesses
from jaxrl_e2e.system.errors import RunError, UsageError

TASK, SIGNAL, ANSWER = "task", "signal", "answer"  # From the supervisor.
ROWS, RESULT, ERROR = "rows", "result", "error"  # To it.


def main() -> None:
    output, *cores = map(int, sys.argv[1:])
    subprocesses.prepare_to_train(cores)
    requests, replies = subprocesses.connect_to_parent()
    os.dup2(output, 1)
    inbox: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                kind, content = pickle.load(requests)
                if kind != SIGNAL:
                    inbox.put(content)
                elif not signals.received():  # A scheduler may have signalled every process.
                    os.kill(os.getpid(), content)
        finally:  # The supervisor has been killed.
            os.killpg(0, signal.SIGKILL)

    def reply(kind: str, content: object) -> None:
        sys.stdout.flush()
        replies.write(pickle.dumps((kind, content)))
        replies.flush()

    def callback(rows: object) -> bool:
        reply(ROWS, rows)
        if isinstance(answer := inbox.get(), Exception):
            raise answer
        return answer

    with signals.Stopper():
        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        try:
            sys.path[:], flags, pickled, has_callback = inbox.get()
            reply(RESULT, _run(flags, pickled, callback if has_callback else None))
        except (UsageError, RunError) as error:
            reply(ERROR, error)
        except BaseException:
            reply(ERROR, RunError(f"A process failed.\n{traceback.format_exc().rstrip()}"))
        listener.join()


def _run(flags: dict[str, Any], pickled: bytes, callback: Callable[..., bool] | None) -> object:
    from jaxrl_e2e.backend import devices
    from jaxrl_e2e.backend.placement import Placement
    from jaxrl_e2e.envs.suites import gymnax

    gymnax.defers_plotting_imports = True
    with devices.use(Placement(**flags)):  # First, since unpickling an array would start JAX.
        task, request = pickle.loads(pickled)
        return task(request._replace(values={**request.values, **flags}), callback)


if __name__ == "__main__":
    main()
