"""Run directories, read back."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.evaluation import baselines
from jaxrl_e2e.evaluation.policy import Policy, load_policy
from jaxrl_e2e.report import frame, runs, sources
from jaxrl_e2e.storage import directory, metric_log
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.runs import open_run
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import require
from jaxrl_e2e.system.streams import warn


class Run:
    """A run directory, as it was when loaded. `train` and `load_run` return one.

    Attributes:
        run_dir: Its absolute path. One in a bucket prints as its URL, and opens as a local copy.
        config: Every resolved flag, with any secrets hidden.
        summary: The contents of summary.json. Empty while a run trains, or after it was killed.
        metrics: Each column of metrics.jsonl as an array [member, log point], with NaN for null.
    """

    _env: object = None  # If this process trained it on an object.

    def __init__(self, run_dir: str | os.PathLike[str]):
        self.run_dir = directory.absolute(run_dir)
        self._set_contents(*_read(self.run_dir))

    def _set_contents(self, config: Json, summary: Json, rows: list[Json]) -> None:
        self.config, self.summary, self.metrics = config, summary, metric_log.to_columns(rows)

    @property
    def baselines(self) -> dict[str, float | None]:
        """The mean returns of `random` and `idle` play. None for one that was not measured."""
        return dict.fromkeys(baselines.NAMES) | self.summary.get("baselines", {})

    @property
    def diagnosis(self) -> list[Json] | None:
        """What went wrong, as dicts with a `code` and a `text`.

        It is empty for a healthy run, and None for a run that has no verdict.
        """
        return self.summary.get("diagnosis")

    def policy(self, member: int = 0, checkpoint: str | int = "last", **options: Any) -> Policy:
        """One member's policy.

        Args:
            member: Which of the run's members.
            checkpoint: "last", "best" or a step.
            **options: The other arguments of `load_policy`.
        """
        policy = load_policy(self.run_dir, member, checkpoint, **options)
        policy._run = dataclasses.replace(
            policy._run, code=policy._run.code._replace(env=self._env)
        )
        return policy

    def __fspath__(self) -> str:
        return str(self.run_dir)

    def __repr__(self) -> str:
        return f"Run({str(self.run_dir)!r}, status={self.summary.get('status')!r})"


def _read(folder: Path) -> tuple[Json, Json, list[Json]]:
    config, summary = open_run(folder).record, directory.read_summary(folder)
    if damage := metric_log.damage_of_run(folder, summary):
        warn(f"{damage} Those log points are left out. Restore it from a copy.")
    return (
        directory.without_secrets(config),
        redaction.redact(summary),
        list(metric_log.read_rows(folder)),
    )


def in_every_process(run_dir: Path) -> Run:
    """The run as process 0 reads it. The other hosts may not see its folder."""
    run = Run.__new__(Run)
    run.run_dir = directory.locate(run_dir)

    def read() -> tuple[Json, Json, list[Json]]:
        buckets.download(run.run_dir)
        return _read(run.run_dir)

    run._set_contents(*cluster.by_leader(read))
    return run


def load_run(run_dir: str | os.PathLike[str]) -> Run:
    """The run in this directory. It needs neither the env nor the agent's code.

    Args:
        run_dir: The folder or URL of a run or a population, which may still be training.

    Raises:
        UsageError: If it holds no run.
    """
    return Run(run_dir)


class Runs(tuple[Run, ...]):
    """A tuple of runs, from `load_runs`."""

    _labels: dict[Path, str] = {}

    def to_pandas(self) -> Any:
        """A DataFrame with one row per member and log point.

        Beside the metrics it has `label`, `env`, `seed`, `run_dir`, and each setting that differs.
        A metric with the name of such a setting becomes `current_NAME`.
        """
        logged = runs.read_all([run.run_dir for run in self])
        return frame.of(require("pandas", "report"), runs.groups_of(logged, self._labels))


def load_runs(*paths: str | os.PathLike[str] | Run) -> Runs:
    """Several runs, as `jaxrl-e2e report` finds them.

    Args:
        *paths: Runs, searches, or folders of them. A search gives its finished trials.

    Returns:
        A tuple of `Run`s. Its `to_pandas()` gives all their metrics as one DataFrame.
    """
    found = sources.find([str(x.run_dir if isinstance(x, Run) else x) for x in paths])
    loaded = Runs(map(Run, found.run_dirs))
    loaded._labels = found.labels
    return loaded
