"""Metric rows: made from the program's sums, and written to metrics.jsonl and TensorBoard."""

import collections
import itertools
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.program.faults import FAULTS
from jaxrl_e2e.program.metrics import ACHIEVEMENT
from jaxrl_e2e.storage import file_names, files, tensorboard
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.system.streams import warn

Row = Json  # One member's metrics at one log point.
_COUNTS = "member", "step", "episodes"
CRAFTER_SCORE = "crafter_score"


def rounded(x: float) -> float | None:
    """As many digits as a float32 has, and never NaN."""
    return float(f"{x:.7g}") if math.isfinite(x) else None


def shortest(x: float | np.floating) -> float:
    """The shortest decimal that reads back as this float32."""
    return float(str(np.float32(x)))


def with_crafter_score(row: Row) -> Row:
    """If it has achievements: their geometric mean, offset by 1% (Hafner 2022)."""
    rates = np.array([x for name, x in row.items() if name.startswith(ACHIEVEMENT)], float)
    return row | {CRAFTER_SCORE: rounded(np.expm1(np.log1p(rates).mean()))} if len(rates) else row


def rows_from(sums: np.ndarray, names: list[str], num_agents: int, common: Row) -> list[Row]:
    """`sums` is [members, metrics, 2]: a sum and its weight."""
    with np.errstate(all="ignore"):
        means = (sums[..., 0] / sums[..., 1]).tolist()
    episodes = np.rint(sums[:, names.index("episode_return"), 1] / num_agents).astype(int).tolist()
    rows = (
        {"member": member, **common, "episodes": episodes[member]}
        | {name: rounded(x) for name, x in zip(names, values, strict=True) if name not in FAULTS}
        for member, values in enumerate(means)
    )
    return list(map(with_crafter_score, rows))


def _parse(run_dir: Path) -> Iterator[tuple[int, Row | None]]:
    for number, row in files.parse_lines(run_dir / file_names.METRICS, *_COUNTS):
        is_valid = (
            row is not None
            and all(type(row[name]) is int and row[name] >= 0 for name in _COUNTS)
            and all(isinstance(x, int | float | None) for x in row.values())
        )
        yield number, row if is_valid else None


def read_rows(run_dir: Path) -> Iterator[Row]:
    """The rows that can be read. `find_damage` tells whether those are all."""
    return (row for _, row in _parse(run_dir) if row is not None)


def _whole_points(run_dir: Path, members: int, last_step: int) -> Iterator[Row]:
    """The rows of those log points, up to a step, that have exactly one for each member."""
    previous = -1
    for step, group in itertools.groupby(read_rows(run_dir), lambda row: row["step"]):
        rows = {row["member"]: row for row in group}
        if previous < step <= last_step and sorted(rows) == list(range(members)):
            previous = step
            yield from rows.values()


def to_columns(rows: list[Row]) -> dict[str, np.ndarray]:
    """Each column as an array [members, log points], with NaN for null. Only whole points count."""
    members = 1 + max((row["member"] for row in rows), default=-1)
    counts = collections.Counter(row["step"] for row in rows)
    steps = sorted(step for step, count in counts.items() if count >= members)
    point = {step: i for i, step in enumerate(steps)}
    columns: dict[str, np.ndarray] = collections.defaultdict(
        lambda: np.full((members, len(steps)), np.nan)
    )
    for row in rows:
        for name, value in row.items() if row["step"] in point else ():
            columns[name][row["member"], point[row["step"]]] = np.nan if value is None else value
    return {name: x.astype(np.int64) if name in _COUNTS else x for name, x in columns.items()}


def find_damage(run_dir: Path, members: int | None, reached: int = 0) -> str | None:
    """What is wrong with a run's rows, if anything. A crash may have cut off the last of them.

    Args:
        run_dir: The run.
        members: How many it has, if that is known.
        reached: A step up to which rows are known to have been written.
    """
    path, bad_line = run_dir / file_names.METRICS, None
    members = members or 1 + max((row["member"] for row in read_rows(run_dir)), default=0)
    whole_step, step, next_member = 0, 0, members
    for number, row in _parse(run_dir):
        if row is None:
            bad_line = bad_line or number
            continue
        if bad_line:
            return f"{path} is damaged: line {bad_line} is not a row."
        is_next_point = next_member == members and row["step"] > step
        step, next_member = (row["step"], 0) if is_next_point else (step, next_member)
        if (row["step"], row["member"]) != (step, next_member) or next_member == members:
            return f"{path} is damaged: at line {number}, rows are missing or repeated."
        next_member += 1
        whole_step = step if next_member == members else whole_step
    if whole_step < reached:
        return f"{path} is damaged: its rows end at step {whole_step:,}, before {reached:,}."
    return None


def damage_of_run(run_dir: Path, summary: Json) -> str | None:
    """`find_damage`, with what the run's summary tells. That may be empty."""
    reached = summary["steps"] if summary.get("status") == "finished" else 0
    return find_damage(run_dir, len(summary.get("members", ())) or None, reached)


class MetricLog:
    """Rows that cannot be written wait in memory, so a disk that is full for a while loses none."""

    def __init__(self, run_dir: RunDir, members: int, step: int, logged: int):
        """Drops the rows after `step`, which the run is about to make again.

        `logged` is the step of the last log point before that.
        """
        self._run_dir, self._path = run_dir, run_dir.path / file_names.METRICS
        self._waiting, self._failing = b"", False
        if damage := find_damage(run_dir.path, members, logged):
            kept = run_dir.path / file_names.DAMAGED / f"{step}_{file_names.METRICS}"
            kept.parent.mkdir(exist_ok=True)
            self._path.touch()
            shutil.copy(self._path, kept)
            warn(
                f"{damage} Training goes on without those rows, and the file is kept as {kept}. "
                "If you have a copy, put it back while the run is stopped."
            )
        files.write_lines(self._path, _whole_points(run_dir.path, members, step))
        self._size = self._path.stat().st_size
        self._events = tensorboard.Events(run_dir.path)
        self._events.write(read_rows(run_dir.path))

    def write(self, rows: list[Row]) -> None:
        self._waiting += b"".join(map(files.line, rows))
        if self._run_dir.fault:
            return
        try:
            self.flush(sync=False)
            self._events.write(rows)
            self._failing = False
        except OSError as error:
            if not self._failing:
                warn(f"The logs cannot be written: {error.strerror}. Training goes on.")
            self._failing = True

    def flush(self, sync: bool = True) -> None:
        with open(self._path, "r+b", buffering=0) as file:
            file.seek(self._size)  # Over any half of a line from a failed write.
            while self._waiting and file.tell() < self._size + len(self._waiting):
                file.write(self._waiting[file.tell() - self._size :])
            self._size, self._waiting = file.tell(), b""
            if sync:
                files.sync(file)
