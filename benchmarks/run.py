"""Run one benchmark: python benchmarks/run.py CASE [ARGUMENT ...]

Each case is a file in benchmarks/cases, whose docstring gives its arguments.
"""

import ast
import runpy
import sys
from pathlib import Path

CASES = {path.stem: path for path in sorted(Path(__file__).absolute().parent.glob("cases/*.py"))}


def usage():
    lines = [__doc__]
    for name, path in CASES.items():
        summary = ast.get_docstring(ast.parse(path.read_text("utf-8"))).splitlines()[0]
        lines.append(f"{name:<12} {summary}")
    return "\n".join(lines)


if __name__ == "__main__":
    del sys.argv[0]
    if not sys.argv or sys.argv[0] not in CASES:
        sys.exit(usage())
    runpy.run_path(str(CASES[sys.argv[0]]), run_name="__main__")
