"""A search's worker process, which runs the trials that it is sent."""

import os
import pickle
import threading
import time
from pathlib import Path

from jaxrl_e2e.system.subprocesses import Parent


def main(parent: Parent, objects: bytes) -> None:
    """`objects` are the pickled flags whose values JSON cannot hold."""
    inbox, reply = parent.listen(), parent.replies.send
    from jaxrl_e2e.envs.suites import gymnax
    from jaxrl_e2e.searching.trial import TrialRunner

    gymnax.defers_plotting_imports = True
    runner = TrialRunner(pickle.loads(objects))

    def should_prune(curves: object) -> bool:
        reply({"status": "running", "curves": curves})
        return inbox.get()

    def report_stall() -> None:
        """An env in this process that hangs in compiled code cannot be interrupted."""
        while not (
            (config := runner.config)
            and config.options.env_workers == 0
            and config.env.host.is_stalled
        ):
            time.sleep(0.5)
        cause = f"A step took longer than --env_timeout={config.options.env_timeout:g} seconds."
        reply({"status": "crashed", "cause": cause, "is_last": True})  # The search kills us.

    threading.Thread(target=report_stall, daemon=True).start()
    while True:
        request = inbox.get()
        with open(f"{request['folder']}.log", "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        trials, measures, until = request["trials"], request["measures"], request["until"]
        if len(trials) == 1:
            reply(runner.run(trials[0], measures, should_prune, until))
        else:
            reply(runner.run_together(trials, measures, Path(request["folder"]), until))
