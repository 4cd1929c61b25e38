"""`report`: from run directories to one page."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

from jaxrl_e2e.config.sources import edited
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.evaluation import statistics
from jaxrl_e2e.report import histories, paper, runs, sections, sources
from jaxrl_e2e.report.page import Page
from jaxrl_e2e.report.runs import LoggedRun, SeedGroup
from jaxrl_e2e.report.sources import Searches
from jaxrl_e2e.storage import directory, files
from jaxrl_e2e.system.errors import UsageError, require
from jaxrl_e2e.system.formatting import readable_bytes
from jaxrl_e2e.system.streams import warn

_SUFFIXES = {"out": (".html", ".htm", *paper.FIGURES), "csv": (".csv",), "table": (".tex", ".md")}
_METHOD = (
    "A member's score is its raw return, or in self-play its rating, over the last tenth of "
    "training. Lines are the "
    "interquartile mean (IQM) over seeds, and bands its 95% bootstrap interval. With fewer than "
    f"{statistics.FEWEST_SEEDS} seeds, or in a population, thin lines show the members instead."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    out: str = setting(
        "report.html", "The HTML page; or only the curves, as .pdf, .png or .svg.", path=True
    )
    table: str | None = setting(None, "Also write the scores to this .tex or .md file.", path=True)
    csv: str | None = setting(None, "Also write the same numbers to this file.", path=True)


def report(names: Sequence[str], flags: Report) -> None:
    is_figure = flags.out.lower().endswith(paper.FIGURES)
    require("matplotlib" if is_figure else "plotly", "report")
    outputs = {
        flag: directory.check_output(flag, name, suffixes, strict=flag == "table")
        for flag, suffixes in _SUFFIXES.items()
        if (name := getattr(flags, flag))
    }
    if outputs.get("csv") == outputs["out"]:
        raise UsageError("--out and --csv name the same file. Give each its own.")
    found = sources.find(names)
    logged_runs = runs.read_all(found.run_dirs)
    groups = runs.groups_of(logged_runs, found.labels)
    if not groups and (is_figure or flags.table):
        raise UsageError("There is no finished run or trial here, so there are no curves to write.")
    page = _page(found, logged_runs, groups)
    with contextlib.ExitStack() as together:
        partial = {
            flag: together.enter_context(files.output(flag, x)) for flag, x in outputs.items()
        }
        if is_figure:
            paper.write_figure(groups, partial["out"], outputs["out"].suffix.lower())
        else:
            page.write_html(partial["out"])
        if "csv" in outputs:
            page.write_csv(partial["csv"])
        if "table" in outputs:
            paper.write_table(groups, partial["table"], outputs["table"].suffix.lower())
    out, *others = outputs.values()
    print(" and ".join([f"Wrote {out} ({readable_bytes(out.stat().st_size)})", *map(str, others)]))


def _page(found: sources.Sources, logged_runs: list[LoggedRun], groups: list[SeedGroup]) -> Page:
    folders, searches = found.folders, found.searches
    page = Page(", ".join(f.name for f in folders) if len(folders) < 4 else f"{len(folders)} runs")
    base = os.path.commonpath([os.path.dirname(f"/{folder}") for folder in folders])  # URLs too.
    names = {run: os.path.relpath(f"/{run.folder}", base) for run in logged_runs}
    page.text(_METHOD)
    for note in _warnings(names, groups, searches):
        page.text(note, warning=True)
        warn(note)
    sections.verdicts(page, names)
    for folder, (search, trials) in searches.items():
        histories.search(page, folder, search, trials)
    if found.bred:
        histories.bred(page, found.bred)
    if logged_runs:
        colours = sections.across_envs(page, groups)
        for env, on_env in runs.by_env(groups).items():
            sections.one_env(page, env, on_env, colours)
        for run in (run for run in logged_runs if run.stored.evolution):
            histories.population(page, run, names[run])
        sections.settings(page, groups)
        histories.time_spent(page, names)
        sections.members(page, groups, names)
    return page


def _warnings(
    names: dict[LoggedRun, str], groups: list[SeedGroup], searches: Searches
) -> list[str]:
    notes = [
        f"The search {folder.name} is unfinished."
        for folder in searches
        if directory.read_summary(folder).get("status") != "finished"
    ]
    for run, name in names.items():
        if run.summary.get("status") != "finished":
            notes.append(
                f"{name} is unfinished: it has logged {run.steps[-1]:,} of "
                f"{run.stored.flags['total_steps']:,} steps."
            )
        if lost := sum(member["status"] != "ok" for member in run.members):
            notes.append(
                f"In {name}, {lost} of {len(run.members)} members diverged. They played on with "
                "their last good weights, and count in every score."
            )
    for env, on_env in runs.by_env(groups).items():
        first, *others = (group.seeds[0].run.stored.source_files for group in on_env)
        if changed := sorted({name for other in others for name in edited(first, other)}):
            notes.append(f"The runs on {env} differ in {' and '.join(changed)}, so they are apart.")
    for group in groups:
        if len({seed.member["seed"] for seed in group.seeds}) < len(group.seeds):
            notes.append(
                f"On {group.env}, {group.label} has a seed twice, so its interval is too narrow."
            )
    return notes
