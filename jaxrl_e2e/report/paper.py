"""Learning curves and the table of scores, as files for a paper. Users' text stays text."""

import html
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxrl_e2e.report import figures, runs, sections
from jaxrl_e2e.report.runs import SeedGroup
from jaxrl_e2e.storage.scores import PER_STEP, RATING
from jaxrl_e2e.system.errors import require
from jaxrl_e2e.system.formatting import count, number
from jaxrl_e2e.system.streams import warn

FIGURES = (".pdf", ".png", ".svg")
_PANEL_INCHES, _MOST_COLUMNS = (3.4, 2.5), 3
# Journals refuse Type 3 fonts. An SVG keeps its text, so that it can be edited.
_STYLE = {"font.size": 8, "pdf.fonttype": 42, "svg.fonttype": "none", "legend.frameon": False}
_STYLE |= {"text.parse_math": False, "text.usetex": False, "axes.titlesize": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {"\\": r"\textbackslash{}", "|": r"\textbar{}"}
_LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}
_UNITS = {PER_STEP: ", per step", RATING: ", rating"}
_CAPTION = "IQM over seeds of the last tenth of training, with any 95% interval, and the seeds."


def write_figure(groups: Sequence[SeedGroup], path: Path, suffix: str) -> None:
    """One panel for each env, over one legend."""
    envs, ranked = runs.by_env(groups), sections.best_first(groups)
    labels = list(dict.fromkeys(group.label for group in ranked))
    if len(labels) > sections.MOST_SETTINGS:
        warn(f"The figure shows the best {sections.MOST_SETTINGS} of {len(labels)} settings.")
    shown = [
        x for x in dict.fromkeys(g.label for g in groups) if x in labels[: sections.MOST_SETTINGS]
    ]
    colours = dict(zip(shown, figures.COLOURS, strict=False))
    columns, (width, height) = min(len(envs), _MOST_COLUMNS), _PANEL_INCHES
    rows, names = math.ceil(len(envs) / columns), [textwrap.fill(_one_line(x), 50) for x in shown]
    across = max(min(int(columns * 56 / (max(map(len, names)) + 8)), len(names)), 1)
    legend_height = 0.16 * math.ceil(sum(1 + name.count("\n") for name in names) / across)
    with require("matplotlib", "report").rc_context(_STYLE):
        size = columns * width, rows * height + legend_height
        figure = require("matplotlib.figure", "report").Figure(size, layout="constrained")
        lines = {}
        for panel, on_env in enumerate(envs.values(), 1):
            axes, measure = figure.add_subplot(rows, columns, panel), on_env[0].measure
            for group in (group for group in on_env if group.label in colours):
                _, colour, x, band, seeds = sections.curve_of(
                    group, measure, colours[group.label], True
                )
                axes.fill_between(x, *band[1:], color=colour, alpha=0.18, linewidth=0)
                for seed in () if seeds is None else seeds:
                    axes.plot(x, seed, color=colour, alpha=0.3, linewidth=0.5)
                marker = "o" if len(x) == 1 else None
                (lines[group.label],) = axes.plot(
                    x, band[0], color=colour, linewidth=1.3, marker=marker
                )
            axes.set(title=on_env[0].env_name, xlabel="env steps", ylabel=measure.replace("_", " "))
            axes.xaxis.set_major_formatter(lambda steps, _: count(int(steps)))
            axes.locator_params(nbins=5)
            axes.grid(alpha=0.25, linewidth=0.5)
        # Matplotlib would hide a name that starts with an underscore.
        legend = figure.legend(
            [lines[x] for x in shown], ["x"] * len(shown), loc="outside lower center", ncols=across
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)
        figure.savefig(path, format=suffix[1:], dpi=300)


def write_table(groups: Sequence[SeedGroup], path: Path, suffix: str) -> None:
    """One row for each setting, and one column for each env."""
    escape, form = (_latex, "${}$") if suffix == ".tex" else (_markdown, "{}")
    envs = runs.by_env(groups)
    cells = {(g.label, g.env): _cell(g, form.format) for g in groups}
    titles = (x[0].env_name + _UNITS.get(x[0].measure, "") for x in envs.values())
    head, *body = [["Setting", *map(escape, titles)]] + [
        [escape(label), *(cells.get((label, env), "") for env in envs)]
        for label in dict.fromkeys(group.label for group in groups)
    ]
    if suffix == ".tex":
        head_line, *lines = (" & ".join(row) + r" \\" for row in (head, *body))
        start = [f"% {_CAPTION}", rf"\begin{{tabular}}{{l{'r' * len(envs)}}}", r"\hline"]
        lines = [*start, head_line, r"\hline", *lines, r"\hline", r"\end{tabular}"]
    else:
        rule = ["---", *["---:"] * len(envs)]
        lines = [*(f"| {' | '.join(row)} |" for row in (head, rule, *body)), "", _CAPTION]
    path.write_text("\n".join(lines) + "\n", "utf-8", "replace")


def _cell(group: SeedGroup, as_number: Callable[[str], str]) -> str:
    row = sections.score_row(group)
    middle, low, high = (
        as_number(number(row[name]).replace(",", "")) if math.isfinite(row[name]) else ""
        for name in ("IQM", "95% low", "95% high")
    )
    interval = f" [{low}, {high}]" if low else ""
    return f"{middle or 'none'}{interval} (n={row['seeds']})"


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _latex(text: str) -> str:
    return "".join(_LATEX.get(c, c) for c in _one_line(text))


def _markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", _one_line(text))
    return html.escape(escaped, quote=False)
