"""The parts of a report that belong to one directory: a search, a population, where time went."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.report import figures
from jaxrl_e2e.report.page import Page
from jaxrl_e2e.report.runs import LoggedRun
from jaxrl_e2e.searching import progress
from jaxrl_e2e.storage import directory, file_names, files
from jaxrl_e2e.storage.runs import StoredSearch

MOST_BARS = 24  # Runs in the figure of times.
_TIMED_PARTS = "env", "act", "learn"  # With a host env, each has a column of seconds.


def search(page: Page, folder: Path, stored: StoredSearch, trials: Sequence[Json]) -> None:
    page.heading(f"Search {folder.name}")
    summary = directory.read_summary(folder)
    measure = summary.get("measure") or stored.search["metric"] or "score"
    counts = progress.status_counts(trials)
    page.text(f"Trials: {counts}. A trial's score is the IQM of its late {measure}.")
    if fresh := (summary.get("best") or {}).get("fresh"):
        best = summary["best"]
        row = {
            "trial": best["trial"],
            "score": best["score"],
            "score on fresh seeds": fresh["score"],
        }
        page.text("The winner's score in the search is biased by its selection.")
        page.table("winner", [row | {"seeds": len(fresh["seeds"])}], run=folder.name)
    known = [t["score"] or t.get("partial_score") or 0 for t in trials if "cause" not in t]
    worst = (max if stored.search["minimize"] else min)(known, default=0)
    series = {
        "finished": [(t, t["score"]) for t in trials if t["status"] == "finished"],
        "pruned": [(t, t.get("partial_score")) for t in trials if t["status"] == "pruned"],
        "failed": [(t, worst) for t in trials if "cause" in t],
    }
    page.text("Dots finished. Rings were pruned, and show their score then. Crosses failed.")
    drawn = []
    for name, text in {"trial": "uniform", **stored.ranges}.items():
        kind = {"uniform": "linear", "loguniform": "log", "choice": "category"}[text.split("(")[0]]

        def x_of(trial: Json, name: str = name, kind: str = kind) -> object:
            value = trial["flags"].get(name, trial["trial"])
            return progress.short_text(value) if kind == "category" else value

        points = {
            status: [(x_of(t), y, f"trial {t['trial']}") for t, y in scored if y is not None]
            for status, scored in series.items()
        }
        order = sorted(
            {t["flags"].get(name): x_of(t) for t in trials if _sortable(t, name)}.items()
        )
        drawn.append(figures.scatter(points, name, measure, kind, [label for _, label in order]))
    page.figures(drawn, least_width=340)
    rows = [
        {"trial": t["trial"], "status": t["status"], "score": t["score"]}
        | {"score when pruned": t.get("partial_score")}
        | {n: x if type(x) in (int, float) else settings.text_of(x) for n, x in t["flags"].items()}
        | {"step": t.get("steps"), "seconds": t.get("seconds")}
        | {"cause": progress.last_line(t["cause"]) if "cause" in t else None}
        for t in progress.ranked(trials, stored.search["minimize"])
    ]
    page.table("trials", rows, run=folder.name)


def _sortable(trial: Json, name: str) -> bool:
    return isinstance(trial["flags"].get(name), int | float)


def population(page: Page, run: LoggedRun, name: str) -> None:
    evolution, count = run.stored.evolution or {}, len(run.members)
    rows = list(files.read_lines(run.folder / file_names.LINEAGE, "generation", "hyper"))
    rows = rows[: len(rows) // count * count]
    page.heading(f"Population {name}")
    if not rows:
        return page.text("Its first generation has not ended yet.")
    page.text(f"Each line leads from a parent to its child. The merge was {evolution['merge']}.")

    def grid(values: list[float | None]) -> np.ndarray:
        return np.array(values, float).reshape(-1, count).T

    parents = grid([row["member"] if row["parent"] is None else row["parent"] for row in rows])
    drawn = {flag: [row["hyper"][flag] for row in rows] for flag in evolution["ranges"]}
    drawn = {rows[-1]["measure"]: [row["score"] for row in rows], **drawn}
    if count > figures.MOST_MEMBERS:
        page.text(f"The figures show {figures.MOST_MEMBERS} of the {count} members.")
    logarithmic = [flag for flag, text in evolution["ranges"].items() if text.startswith("log")]
    page.figures(
        figures.lineages({x: grid(drawn[x]) for x in drawn}, parents.astype(int), logarithmic)
    )
    kept = ("generation", "member", "parent", "step", "score")
    records = (
        {n: r[n] for n in kept} | {n: r["hyper"][n] for n in evolution["ranges"]} for r in rows
    )
    page.record("lineage", records, run=name)


def bred(page: Page, folders: Sequence[Path]) -> None:
    """The generations that `breed` has written into these folders, as one population."""
    paths = (folder / file_names.LINEAGE for folder in folders)
    rows = [row for path in paths for row in files.read_lines(path, "generation", "file", "jobs")]
    kept = [row for row in rows if not row["refused"]]
    numbers = sorted({row["generation"] for row in kept})
    generations = [[row for row in kept if row["generation"] == n] for n in numbers]
    page.heading("Population of separate jobs")
    page.text("Each line leads from a parent to its child. An average starts from its best parent.")
    shape = max(map(len, generations), default=0) + 1, len(generations)
    drawn = {name: np.full(shape, np.nan) for row in kept for name in ("score", *row["hyper"])}
    parents = np.full(shape, -1)  # Row -1 stays empty, for a file whose parent is not known.
    for column, uploads in enumerate(generations):
        earlier = {row["id"]: i for i, row in enumerate(generations[column - 1])}
        for i, row in enumerate(uploads):
            parents[i, column] = next((earlier[x] for x in row["parents"] if x in earlier), -1)
            for name, value in {"score": row["score"], **row["hyper"]}.items():
                drawn[name][i, column] = value
    page.figures(figures.lineages(drawn, parents))
    columns = "generation", "file", "score", "claimed", "refused"
    records = [
        {name: row.get(name) for name in columns}
        | row.get("hyper", {})
        | {"jobs": len(row["jobs"])}
        for row in sorted(rows, key=lambda row: row["generation"])
    ]
    page.table("uploads", records)


def time_spent(page: Page, names: Mapping[LoggedRun, str]) -> None:
    page.heading("Where the time went")
    page.text("On a device, envs, acting and learning are one program, and are timed together.")
    rows: list[Json] = []
    for run, name in names.items():
        columns = run.columns
        seconds = float(columns["seconds"][0, -1])
        parts = {
            part: float(np.nansum(columns[f"{part}_seconds"][0]))
            for part in _TIMED_PARTS
            if f"{part}_seconds" in columns
        }
        rows.append(
            {"run": name, "status": run.summary.get("status", "unfinished")}
            | {"device": "{devices} x {device_kind}".format(**run.stored.hardware)}
            | {"steps per second": len(run.members) * run.steps[-1] / max(seconds, 1e-3)}
            | {"compiling": run.summary.get("compile_seconds"), "training": seconds}
            | {f"of it {part}": x for part, x in parts.items()}
        )
    first_rows = rows[:MOST_BARS]
    bars = {"compiling": [row["compiling"] or 0 for row in first_rows]}
    bars["training on the device"] = [
        row["training"] * ("of it env" not in row) for row in first_rows
    ]
    bars |= {part: [row.get(f"of it {part}", 0) for row in first_rows] for part in _TIMED_PARTS}
    page.figures([figures.stacked_bars([row["run"] for row in first_rows], bars, "seconds")], 900)
    page.table("time", rows)
