"""What a search prints: a live table on a terminal, and a line per trial anywhere else."""

import collections
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching import curves as scoring
from jaxrl_e2e.searching.curves import Curves
from jaxrl_e2e.searching.study import FINISHED, PRUNED, RUNNING, Trial
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import require
from jaxrl_e2e.system.formatting import number, plural, table

Row = Json


def ranked(rows: Sequence[Row], minimize: bool) -> list[Row]:
    """Finished trials from the best down, then pruned ones from the furthest, then the others."""
    sign = 1 if minimize else -1

    def place(row: Row) -> tuple[float, ...]:
        if row["score"] is not None:
            return 0, sign * row["score"], row["trial"]
        if row.get("partial_score") is not None:
            return 1, -row.get("steps", 0), sign * row["partial_score"], row["trial"]
        return 2, row["trial"]

    return sorted(rows, key=place)


def short_text(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else settings.text_of(redaction.redact(value))
    return text.rpartition("/")[2] if ".py:" in text else text


def last_line(cause: str) -> str:
    """A cause in one line: of a traceback, the last."""
    return cause.strip().splitlines()[-1][:200]


def trial_table(rows: Sequence[Row], names: Sequence[str], measure: str | None) -> str:
    def cells(row: Row) -> list[object]:
        score = number(row["score"])
        if row.get("partial_score") is not None:
            score = f"({number(row['partial_score'])})"
        return [
            row["trial"],
            row["status"],
            score,
            *(short_text(row["flags"].get(n, "")) for n in names),
        ]

    return table([["trial", "status", measure or "score", *names], *map(cells, rows)])


def importance_table(importance: Json) -> str:
    """The `importance` of a search's summary, with a verdict."""
    found = importance["settings"]
    when = "the end" if importance["progress"] == 1 else f"{importance['progress']:.0%} of training"
    basis = f"{plural(importance['trials'], 'trial')}, compared at {when}"
    if mattered := [name for name, x in found.items() if x["matters"]]:
        verdict = f"What mattered in {basis}: {', '.join(mattered)}."
    elif any(x["p_value"] is not None for x in found.values()):
        verdict = f"No setting stands out from the noise in {basis}."
    else:
        verdict = f"There are too few trials to tell any setting from noise: {basis}."
    rows = [
        [
            name,
            number(x["effect"]),
            f"best at {short_text(x['best'])}" if x["matters"] else "may be noise",
        ]
        for name, x in found.items()
        if x["effect"] is not None
    ]
    heading = ["setting", f"effect on {importance['measure']}", ""]
    return f"{verdict}\n{table([heading, *rows])}" if rows else verdict


def status_counts(rows: Sequence[Row]) -> str:
    counts = collections.Counter(row["status"] for row in rows)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


class ProgressTable:
    def __init__(self, names: Sequence[str], total: int, minimize: bool, silent: bool):
        self._names, self._total, self._minimize, self._silent = names, total, minimize, silent
        self._live: Any = None
        if sys.stdout.isatty() and not silent:
            self._live = require("rich.live", "search").Live(transient=True, auto_refresh=False)
            self._live.start()

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def show(self, rows: Sequence[Row], progress: Mapping[int, Row], measure: str | None) -> None:
        """`progress` has what is known of this machine's running trials, by number."""
        running = [{**row, **progress.get(row["trial"], {})} for row in rows if _is_running(row)]
        ended = ranked([row for row in rows if not _is_running(row)], self._minimize)
        listed = [*running, *ended][: max(shutil.get_terminal_size().lines - 6, 4)]
        text = trial_table(listed, self._names, measure)
        text += f"\n\n{len(ended)} of {self._total} trials have ended. {status_counts(ended)}"
        lines = require("rich.text", "search").Text(text, no_wrap=True, overflow="ellipsis")
        self._live.update(lines, refresh=True)

    def ended(self, row: Row, rows: Sequence[Row]) -> None:
        if self._live is None and not self._silent:
            outcome = f"{row['status']}, {number(row['score'] or row.get('partial_score', 0))}"
            flags = _flags_text(row["flags"])
            if row["status"] not in (FINISHED, PRUNED):
                outcome, flags = row["status"], f"{flags}\n  {last_line(row['cause'])}"
            done = sum(not _is_running(other) for other in rows)
            print(f"[{done}/{self._total}] Trial {row['trial']} {outcome}: {flags}", flush=True)

    def paused(self, trial: Trial, curves: Curves, measure: str | None) -> None:
        if self._live is None and not self._silent:
            tenth = scoring.reached(curves)
            measure, scores = scoring.compared({trial.number: curves}, tenth, measure)
            outcome = f"paused at {10 * tenth}%, {measure} {number(scores.get(trial.number))}"
            print(f"Trial {trial.number} {outcome}: {_flags_text(trial.flags)}", flush=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()


def _flags_text(flags: Json) -> str:
    return " ".join(f"{name}={short_text(value)}" for name, value in flags.items())


def _is_running(row: Row) -> bool:
    return row["status"] == RUNNING
