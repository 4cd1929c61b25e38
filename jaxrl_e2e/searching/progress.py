"""What a search prints: a live table on a terminal, and a line per trial anywhere else."""

import collections
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching.study import FINISHED, PRUNED, RUNNING
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import require
from jaxrl_e2e.system.formatting import number, table

Row = Json


def ranked(rows: Sequence[Row], minimize: bool) -> list[Row]:
    """Finished trials from the best down, then the others."""
    sign = 1 if minimize else -1
    return sorted(rows, key=lambda r: (r["score"] is None, sign * (r["score"] or 0), r["trial"]))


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
            flags = " ".join(f"{name}={short_text(value)}" for name, value in row["flags"].items())
            if row["status"] not in (FINISHED, PRUNED):
                outcome, flags = row["status"], f"{flags}\n  {last_line(row['cause'])}"
            done = sum(not _is_running(other) for other in rows)
            print(f"[{done}/{self._total}] Trial {row['trial']} {outcome}: {flags}", flush=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()


def _is_running(row: Row) -> bool:
    return row["status"] == RUNNING
