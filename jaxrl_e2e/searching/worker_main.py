"""A search's worker process. After a line of pickled objects, all it reads and writes is JSON."""

import base64
import json
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from jaxrl_e2e.system import subprocesses


def main() -> None:
    subprocesses.prepare_to_train(json.loads(sys.argv[1]))
    requests, replies = subprocesses.connect_to_parent()
    inbox: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        for line in requests:
            inbox.put(line)
        os._exit(0)  # The search has ended, or was killed.

    def reply(message: Mapping[str, object]) -> None:
        replies.write(json.dumps(message).encode() + b"\n")
        replies.flush()

    def should_prune(curves: object) -> bool:
        reply({"status": "running", "curves": curves})
        return json.loads(inbox.get())

    threading.Thread(target=listen, daemon=True).start()
    from jaxrl_e2e.envs.suites import gymnax
    from jaxrl_e2e.searching.trial import TrialRunner

    gymnax.defers_plotting_imports = True
    runner = TrialRunner(pickle.loads(base64.b64decode(inbox.get())))

    def exit_if_stalled() -> None:
        """An env in this process that hangs in compiled code cannot be interrupted."""
        while not (
            (config := runner.config)
            and config.options.env_workers == 0
            and config.env.host.is_stalled
        ):
            time.sleep(0.5)
        cause = f"A step took longer than --env_timeout={config.options.env_timeout:g} seconds."
        reply({"status": "exiting", "cause": cause})
        os._exit(1)

    threading.Thread(target=exit_if_stalled, daemon=True).start()
    while True:
        request = json.loads(inbox.get())
        with open(f"{request['folder']}.log", "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        trials, measures = request["trials"], request["measures"]
        if len(trials) == 1:
            reply(runner.run(trials[0], measures, should_prune))
        else:
            reply(runner.run_together(trials, measures, Path(request["folder"])))


if __name__ == "__main__":
    main()
