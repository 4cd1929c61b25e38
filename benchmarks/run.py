"""Run the benchmarks, and print their tables.

    python benchmarks/run.py [CASE[/ROW] ...] [--publish]

Each row is measured in a process of its own, and kept in runs/benchmarks. So the command can be
stopped, and goes on where it was. To measure a row again, delete its folder there.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
FOLDER, PAGE, RESULT = ROOT / "runs/benchmarks", ROOT / "docs/benchmarks.md", "result.json"
CASES = "wait", "speed", "suite", "presets", "features", "planning", "verdicts"


def module_of(case):
    """It has `ROWS`, `measure(row)` and `table(results)`, and may have `draw(results, axes)`."""
    return importlib.import_module(f"cases.{case}")


def result_of(case, row):
    folder = FOLDER / case / row
    if not (folder / RESULT).exists():
        print(f"Measuring {case}/{row}", file=sys.stderr, flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        code = f"import results, cases.{case} as x; results.kept({RESULT!r}, x.measure, {row!r})"
        path = os.pathsep.join([str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")])
        command, variables = [sys.executable, "-c", code], os.environ | {"PYTHONPATH": path}
        subprocess.run(command, cwd=folder, env=variables, stdout=sys.stderr, check=True)
    return json.loads((folder / RESULT).read_text("utf-8"))


def markdown(rows):
    rows = list(rows)
    header, *body = (f"| {' | '.join(map(str, cells))} |" for cells in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def publish(case, results, table):
    """The page has a pair of comments around each case's table."""
    span = re.compile(f"(?s)(?<=<!-- {case} -->\n).*?(?=<!-- /{case} -->)")
    PAGE.write_text(span.sub(lambda _: table + "\n", PAGE.read_text("utf-8")), "utf-8")
    if draw := getattr(module_of(case), "draw", None):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 1 + 0.4 * len(results) ** 0.85), layout="constrained")
        draw(results, axes := figure.subplots())
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(PAGE.with_suffix("") / f"{case}.png", dpi=120)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(CASES)}. Default: all.")
    parser.add_argument("--publish", action="store_true", help="Write them into the manual.")
    given, chosen = parser.parse_args(), {}
    for name in given.names or CASES:
        case, _, row = name.partition("/")
        if case not in CASES:
            parser.error(f"unknown case {case}; choose from {', '.join(CASES)}")
        rows = list(module_of(case).ROWS)
        if row and (row not in rows or given.publish):
            parser.error(f"{case} has the rows {', '.join(rows)}, and is published only whole")
        chosen.setdefault(case, []).extend([row] if row else rows)
    for case, rows in chosen.items():
        results = {row: result_of(case, row) for row in rows}
        print(table := markdown(module_of(case).table(results)), end="\n\n", flush=True)
        if given.publish:
            publish(case, results, table)


if __name__ == "__main__":
    main()
