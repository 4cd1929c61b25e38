"""What every side of the case `wait` shares: its task, and when it has learned it."""

import json
import os
import sys

TASK = json.loads(sys.argv[1])
ENV, AGENT, SEED = TASK["env"].removeprefix("gymnasium/"), TASK["agent"], TASK["seed"]
EPISODES, REACHED = 20, "The goal is reached."
_finished = []  # The count and the mean return of each batch of training episodes.


def record(count, mean_return):
    """Says so at once, when the fewest latest batches that hold enough episodes reach the goal."""
    if count:
        _finished.append((count, mean_return))
    episodes = total = 0
    for count, mean_return in reversed(_finished):
        episodes, total = episodes + count, total + count * mean_return
        if episodes >= EPISODES:
            break
    if episodes >= EPISODES and total / episodes >= TASK["goal"]:
        os.write(1, f"\n{REACHED}\n".encode())
