"""The time to a good policy, and then the speed on equal work, as one table.

    python benchmarks/run.py headline [NAME ...]

A name is a task of the case `wait` or a workload of the case `speed`. Waiting for Pong takes hours,
so that is left to the case `wait`.
"""

import sys

import table
from cases import speed, wait

if __name__ == "__main__":
    names, known = sys.argv[1:], [*wait.SHORT_TASKS, *speed.WORKLOADS]
    if unknown := set(names) - set(known):
        sys.exit(f"Unknown names {sorted(unknown)}. Choose from {', '.join(dict.fromkeys(known))}.")
    table.header()
    for name in wait.SHORT_TASKS:
        if name in names or not names:
            wait.compare(name)
    for name in speed.WORKLOADS:
        if name in names or not names:
            speed.compare(name)
