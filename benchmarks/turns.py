"""A side's half of the case `speed`: one measurement for each line on stdin."""

import json
import os
import sys

FLAGS = json.loads(sys.argv[1])


def serve(measure, flops=lambda: 0):
    """`measure` returns steps per second and seconds of compiling, `flops` those of one step."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some peers print as they go.
    print("ready", file=replies, flush=True)
    for _ in sys.stdin:
        rate, compiling = measure()
        result = {"rate": rate, "compile": compiling, "flops": flops()}
        print(json.dumps(result), file=replies, flush=True)
