"""Metric rows: made from the program's sums, and written to metrics.jsonl and TensorBoard."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_e2e.run import directory, files, tensorboard

Row = dict[str, Any]
UNLISTED = ("no_legal_action",)


def rounded(x: float) -> float | None:
    """As many digits as a float32 has, and never NaN."""
    return float(f"{x:.7g}") if math.isfinite(x) else None


def shortest(x: Any) -> float:
    """The shortest decimal that reads back as this float32."""
    return float(str(np.float32(x)))


def rows_from(sums: np.ndarray, names: list[str], num_agents: int, common: Row) -> list[Row]:
    """`sums` is [members, metrics, 2]: a sum and its weight."""
    with np.errstate(all="ignore"):
        means = (sums[..., 0] / sums[..., 1]).tolist()
    episodes = np.rint(sums[:, names.index("episode_return"), 1] / num_agents).astype(int).tolist()
    return [
        {"member": member, **common, "episodes": episodes[member]}
        | {name: rounded(x) for name, x in zip(names, values, strict=True) if name not in UNLISTED}
        for member, values in enumerate(means)
    ]


def read_rows(run_dir: Path) -> Iterator[Row]:
    return files.read_lines(run_dir / directory.METRICS, "member", "step")


class Logs:
    """Rows that cannot be written wait in memory, so a disk that is full for a while loses none."""

    def __init__(self, run_dir: Path, step: int, warn: Callable[[str], None]):
        """Drops the rows after `step`: the run is about to make them again."""
        self._path, self._warn = run_dir / directory.METRICS, warn
        self._waiting, self._failing = b"", False
        files.write_lines(self._path, (r for r in read_rows(run_dir) if r["step"] <= step))
        self._size = self._path.stat().st_size
        self._events = tensorboard.Events(run_dir)
        self._events.write(read_rows(run_dir))

    def write(self, rows: list[Row]) -> None:
        self._waiting += b"".join(map(files.line, rows))
        try:
            self.flush(sync=False)
            self._events.write(rows)
            self._failing = False
        except OSError as error:
            if not self._failing:
                self._warn(f"The logs cannot be written: {error.strerror}. Training goes on.")
            self._failing = True

    def flush(self, sync: bool = True) -> None:
        with open(self._path, "r+b", buffering=0) as file:
            file.seek(self._size)  # Over any half of a line from a failed write.
            while self._waiting and file.tell() < self._size + len(self._waiting):
                file.write(self._waiting[file.tell() - self._size :])
            self._size, self._waiting = file.tell(), b""
            if sync:
                os.fsync(file.fileno())
