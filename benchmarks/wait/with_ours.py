"""Our command with its defaults. A thread follows its log."""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

from finish_line import AGENT, SEED, TASK, record

from jaxrl_e2e.experiments.main import main

LOG = Path(tempfile.mkdtemp(), "metrics.jsonl")


def follow():
    seen = 0
    while not time.sleep(0.02):
        lines = LOG.read_text().split("\n")[:-1] if LOG.exists() else []
        for row in map(json.loads, lines[seen:]):
            record(row["episodes"], row["episode_return"])
        seen = len(lines)


threading.Thread(target=follow, daemon=True).start()
sys.argv[1:] = ["train", f"--env={TASK['env']}", f"--agent={AGENT}", f"--seed={SEED}"]
sys.argv += [f"--run_dir={LOG.parent}", "--quiet"]
main()
