"""What a run prints."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import tqdm

from jaxrl_e2e.run.logs import Row
from jaxrl_e2e.run.summary import iqm, measure_of

LINE_SECONDS = 5.0  # At first; plain lines grow rarer as a run grows long.


def warn(message: str) -> None:
    tqdm.tqdm.write(f"Warning: {message}", sys.stderr)


def count(n: float) -> str:
    return tqdm.tqdm.format_sizeof(n) if n >= 1000 else f"{n:.0f}"


def number(x: float | None) -> str:
    return "-" if x is None else f"{x:,.1f}" if abs(x) >= 100 else f"{x:.3g}"


def table(rows: Sequence[Sequence[Any]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(str(c).ljust(w) for c, w in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def closing_table(members: list[dict[str, Any]]) -> str:
    """One line for each setting of the hyperparameters."""
    swept = [n for n in members[0]["hyper"] if len({m["hyper"][n] for m in members}) > 1]
    key = measure_of(members)
    groups: dict[tuple[float, ...], list[dict[str, Any]]] = {}
    for member in members:
        groups.setdefault(tuple(member["hyper"][name] for name in swept), []).append(member)
    rows: list[list[Any]] = [[*swept, "seeds", f"{key} (IQM)", "by seed"]]
    for values, group in groups.items():
        scores = [m[key] for m in group if m["status"] == "ok" and m[key] is not None]
        cells = [number(m[key]) if m["status"] == "ok" else "diverged" for m in group]
        if len(group) > 10:
            lost = cells.count("diverged")
            cells = [f"{number(min(scores))} to {number(max(scores))}"] if scores else []
            cells += [f"({lost} diverged)"] if lost else []
        middle = number(iqm(scores) if scores else None)
        rows.append([*(f"{value:g}" for value in values), len(group), middle, " ".join(cells)])
    return table(rows)


class Console:
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, silent: bool):
        self.silent = silent
        self._bar: Any = None
        self._score, self._greedy, self._has_return = "return -", "", False
        self._started = self._printed = time.monotonic()

    def say(self, message: str) -> None:
        if not self.silent:
            tqdm.tqdm.write(message, sys.stdout)
            sys.stdout.flush()
            self._printed = time.monotonic()

    def note_rows(self, rows: list[Row]) -> None:
        """Show the latest return, or reward per step until an episode has ended."""
        self._has_return |= any(row["episodes"] for row in rows)
        name = "episode_return" if self._has_return else "reward_per_step"
        if values := [row["eval_return"] for row in rows if row.get("eval_return") is not None]:
            self._greedy = f", greedy {number(iqm(values))}"
        if values := [row[name] for row in rows if row[name] is not None]:
            self._score = (
                f"{'return' if self._has_return else 'reward per step'} {number(iqm(values))}"
            )

    def progress(self, step: int, total: int, rate: float, members: int, frames: int) -> None:
        """`rate` is one member's steps per second."""
        speed = f"{count(rate * members)} steps/s"
        if frames > 1:
            speed += f", {count(rate * members * frames)} frames/s"
        left = tqdm.tqdm.format_interval((total - step) / rate)
        score, now = self._score + self._greedy, time.monotonic()
        pause = min(max(LINE_SECONDS, (now - self._started) / 10), 60)
        text = f"{count(step)}/{count(total)} steps, {speed}, {score}, {left} left"
        if not self.silent and sys.stderr.isatty():
            if self._bar is None:
                layout = "{percentage:3.0f}%|{bar}| {desc}"
                self._bar = tqdm.tqdm(
                    total=total, initial=step, bar_format=layout, dynamic_ncols=True
                )
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        elif step == total or now - self._printed > pause:
            self.say(f"{100 * step // total:3d}%  {text}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
