"""What a run prints."""

import sys
import time

import tqdm

from jaxrl_e2e.program.metrics import EPISODE_COST
from jaxrl_e2e.storage.metric_log import Row
from jaxrl_e2e.storage.scores import PER_STEP, RATING, RETURN, WIN_RATE, iqm
from jaxrl_e2e.system.formatting import count, number

LINE_SECONDS = 5.0  # At first; plain lines grow rarer as a run grows long.


class Console:
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, silent: bool):
        self.silent = silent
        self._bar: tqdm.tqdm | None = None
        self._score, self._cost, self._greedy, self._has_return = "return -", "", "", False
        self._started = self._printed = time.monotonic()

    def say(self, message: str) -> None:
        if not self.silent:
            tqdm.tqdm.write(message, sys.stdout)
            sys.stdout.flush()
            self._printed = time.monotonic()

    def note_rows(self, rows: list[Row]) -> None:
        """Show the latest return, or reward per step until an episode has ended."""
        if RATING in rows[0]:
            if rows[0][RATING] is not None:
                wins, rating = (iqm([row[name] for row in rows]) for name in (WIN_RATE, RATING))
                self._score = f"wins {wins:.0%} against random, rating {rating:.0f}"
            return
        self._has_return |= any(row["episodes"] for row in rows)
        name = RETURN if self._has_return else PER_STEP
        if values := [row["eval_return"] for row in rows if row.get("eval_return") is not None]:
            self._greedy = f", greedy {number(iqm(values))}"
        if values := [row[EPISODE_COST] for row in rows if row.get(EPISODE_COST) is not None]:
            self._cost = f", cost {number(iqm(values))}"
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
        score = self._score + self._cost + self._greedy
        text = f"{count(step)}/{count(total)} steps, {speed}, {score}, {left} left"
        if not self.silent and sys.stderr.isatty():
            if self._bar is None:
                layout = "{percentage:3.0f}%|{bar}| {desc}"
                self._bar = tqdm.tqdm(
                    total=total, initial=step, bar_format=layout, dynamic_ncols=True
                )
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        elif step == total or self._is_line_due:
            self.say(f"{100 * step // total:3d}%  {text}")

    def pretraining(self, step: int, total: int, losses: list[float | None]) -> None:
        """`losses` has each member's latest, or None for one that has diverged."""
        known = [x for x in losses if x is not None]
        if known and (step == total or self._is_line_due):
            self.say(f"Pretraining: {step:,} of {total:,} gradient steps, loss {iqm(known):.4g}")

    @property
    def _is_line_due(self) -> bool:
        now = time.monotonic()
        return now - self._printed > min(max(LINE_SECONDS, (now - self._started) / 10), 60)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
