"""Keeping every worker busy until a search's trials have ended."""

import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path

from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching.curves import END
from jaxrl_e2e.searching.progress import ProgressTable, last_line
from jaxrl_e2e.searching.space import SearchSpace
from jaxrl_e2e.searching.study import (
    FAILURES,
    FINISHED,
    INVALID,
    PRUNED,
    RUNNING,
    TOGETHER,
    Study,
    Trial,
)
from jaxrl_e2e.searching.workers import WorkerPool
from jaxrl_e2e.storage import file_names, files
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.storage.scores import PER_STEP, RATING, RETURN
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.signals import Stopper
from jaxrl_e2e.system.streams import warn

# If this many fail alike before any other has ended, the sampled values are not at fault.
FIRST_FEW = 3
_SPENT = "steps", "seconds", "compile_seconds"


class Scheduler:
    def __init__(
        self,
        space: SearchSpace,
        study: Study,
        workers: WorkerPool,
        run_dir: RunDir,
        stopper: Stopper,
        trials_per_worker: int,
    ):
        self._space, self._study, self._workers = space, study, workers
        self._run_dir, self._stopper = run_dir, stopper
        self._measures = (
            [space.search.metric] if space.search.metric else [RATING, RETURN, PER_STEP]
        )
        self._ended: list[Json] = []  # In this invocation.
        self._warned, self._uploaded_at = False, time.monotonic()
        self._trials_per_worker = trials_per_worker
        self._waiting: list[Trial] = []  # Drawn, but not yet given to a worker.
        self._alone: set[int] = set()  # Trials whose joint run has failed.
        self.stopping: str | None = None

    def run(self, progress_table: ProgressTable) -> None:
        busy: dict[int, list[Trial]] = {}
        progress: dict[int, Json] = {}
        try:
            while True:
                for worker in sorted(set(range(len(self._workers.resources))) - set(busy)):
                    if self._is_stopping() or not (trials := self._next_trials()):
                        break
                    busy[worker] = trials
                    drawn = {trial.folder: trial.flags for trial in trials}
                    self._start(worker, drawn, _folder_of(trials), trials[0].until)
                if progress_table.is_live:
                    progress_table.show(self._study.rows(), progress, self._study.measure)
                if not busy:
                    return
                worker, reply = self._receive()
                if worker in busy and reply["status"] == RUNNING:
                    (trial,) = busy[worker]
                    self._workers.send(worker, self._study.report(trial, reply["curves"]))
                    curve = reply["curves"][self._study.measure or PER_STEP]
                    progress[trial.number] = {
                        "status": f"{10 * len(curve)}%",
                        "partial_score": curve[-1],
                    }
                elif worker in busy:
                    self._take_result(busy.pop(worker), reply, progress_table)
        finally:
            for trials in (*busy.values(), self._waiting):
                for trial in trials:
                    trial.lock.release()

    def _next_trials(self) -> list[Trial]:
        """The first waiting trial, and those that can train as one run with it."""
        while len(self._waiting) < self._trials_per_worker and (trial := self._study.next()):
            self._waiting.append(trial)
        joinable = [
            x for x in self._waiting if x.number not in self._alone and not x.folder.exists()
        ]
        chosen = self._waiting[:1]
        if chosen and chosen[0] in joinable:
            shape = self._space.shape_of(chosen[0].flags)
            chosen = [x for x in joinable if self._space.shape_of(x.flags) == shape]
        self._waiting = [x for x in self._waiting if x not in chosen]
        return chosen

    def _take_result(self, trials: list[Trial], reply: Json, progress_table: ProgressTable) -> None:
        if reply["status"] == "stopped":
            self._waiting += trials
        elif len(trials) == 1:
            self._finish(trials[0], reply, progress_table)
        else:
            shutil.rmtree(_folder_of(trials), ignore_errors=True)
            if reply["status"] == TOGETHER:
                for trial, result in zip(trials, reply["results"], strict=True):
                    self._finish(trial, result, progress_table)
            else:  # It was too large, or one of them is at fault.
                self._alone |= {trial.number for trial in trials}
                self._waiting = trials + self._waiting

    def run_outside_study(self, flags: Json, folder: Path) -> Json:
        """One run outside the study, to its end."""
        self._study.check_code()
        self._start(0, {folder: flags}, folder, END)
        while (received := self._receive())[0] != 0 or received[1]["status"] == RUNNING:
            if received[0] == 0:
                self._workers.send(0, False)
        return self._result_of(received[1])

    def _is_stopping(self) -> bool:
        if self._stopper.reason and not self.stopping:
            self.stopping = self._stopper.reason
            self._workers.interrupt()
        return self.stopping is not None

    def _receive(self) -> tuple[int, Json]:
        while (received := self._workers.receive(0.1)) is None:
            self._is_stopping()
            self._upload_if_due()
        if received[1]["status"] == "stopped" and not self._is_stopping():
            self.stopping = "SIGTERM"  # A scheduler signals every process of a job.
            self._workers.interrupt()
        return received

    def _upload_if_due(self) -> None:
        seconds = self._space.fixed.get("checkpoint_secs", Options.checkpoint_secs)
        if time.monotonic() - self._uploaded_at >= seconds:
            try:
                with contextlib.suppress(FileNotFoundError):  # A worker has replaced a checkpoint.
                    buckets.upload(self._run_dir.path)
            except OSError as error:
                warn(
                    f"{self._run_dir.path} cannot be written: {error.strerror}. The search goes on."
                )
            self._uploaded_at = time.monotonic()

    def _start(self, worker: int, drawn: dict[Path, Json], folder: Path, until: int) -> None:
        """`drawn` has each trial's flags by its folder. Their run in `folder` stops at `until`."""
        with self._run_dir.writing():
            folder.parent.mkdir(exist_ok=True)
        buckets.fetch(folder)
        fixed, hardware = self._space.fixed, self._workers.resources[worker].flags
        fixed = self._space.defaults | fixed | {"trust_code": self._space.trust_code}
        trials = [fixed | x | hardware | {"run_dir": os.fspath(own)} for own, x in drawn.items()]
        trials = [{name: x for name, x in flags.items() if x is not None} for flags in trials]
        request = {"trials": trials, "measures": self._measures, "folder": os.fspath(folder)}
        self._workers.send(worker, request | {"until": until})

    def _result_of(self, reply: Json) -> Json:
        """What is recorded of a worker's last reply. Only a finished trial has a score."""
        kept = ("status", "cause", *_SPENT)
        result = {"score": None} | {name: reply[name] for name in kept if name in reply}
        if "scores" in reply:
            score = reply["scores"][self._study.measure]
            if reply["status"] == PRUNED:
                return result | {"partial_score": score}
            if score is None:
                fix = " Raise --total_steps, or use --metric=reward_per_step."
                cause = f"It logged no {self._study.measure} for some seed."
                return result | {
                    "status": INVALID,
                    "cause": cause + (fix if "episode" in cause else ""),
                }
            result["score"] = score
        return result

    def _finish(self, trial: Trial, reply: Json, progress_table: ProgressTable) -> None:
        if reply["status"] == PRUNED and trial.until < END:
            self._study.report(trial, reply["curves"])
            self._study.pause(trial, {name: reply[name] for name in _SPENT}, reply["curves"])
            progress_table.paused(trial, reply["curves"], self._study.measure)
            return
        if "curves" in reply:
            self._study.report(trial, reply["curves"], ended=True)
        result = self._result_of(reply)
        self._study.finish(trial, result)
        rows = self.write_trials()
        progress_table.ended(rows[trial.number], rows)
        if result["status"] == FINISHED and not self._warned and not self._space.search.metric:
            self._warned = True
            if self._study.measure == PER_STEP and not self._space.fixed.get("stagger_starts"):
                warn(_no_episode_warning(reply["steps_per_env"], reply["time_limit"]))
        self._ended.append(rows[trial.number])
        self._stop_if_all_fail(rows)

    def write_trials(self) -> list[Json]:
        """Write the trials that have ended, and return all."""
        with self._run_dir.shared():
            rows = self._study.rows()
            ended = (row for row in rows if row["status"] != RUNNING)
            files.write_lines(self._run_dir.path / file_names.TRIALS, map(redaction.redact, ended))
        return rows

    def _stop_if_all_fail(self, rows: list[Json]) -> None:
        """In a grid, neighbouring cells fail alike for reasons of their own."""
        ways = {(row["status"], last_line(row.get("cause", " -"))) for row in self._ended}
        others = any("steps" in row and row["status"] not in FAILURES for row in rows)
        if len(self._ended) != FIRST_FEW or len(ways) > 1 or others or self._space.search.grid:
            return
        last = self._ended[-1]
        if last["status"] in FAILURES:
            kind = UsageError if last["status"] == INVALID else RunError
            raise kind(
                f"The first {FIRST_FEW} trials all failed in the same way, so the search has "
                f"stopped. {last['cause']}\nFix that and run the same command to go on. Other "
                "flags need another --run_dir."
            )


def _folder_of(trials: list[Trial]) -> Path:
    """That of their run. The same trials have the same one after a resume."""
    if len(trials) == 1:
        return trials[0].folder
    digest = hashlib.sha256(str([trial.number for trial in trials]).encode()).hexdigest()[:6]
    return trials[0].folder.parent / f"{trials[0].number}_to_{trials[-1].number}_{digest}"


def _no_episode_warning(steps: int, limit: int | None) -> str:
    part = f"the first {steps:,} steps of an episode"
    if limit and limit > steps:
        part += f" of up to {limit:,} ({100 * steps / limit:.2g}%)"
    return (
        f"No episode ends within a trial, which sees only {part}. The score is reward per step, "
        "and says nothing of what comes later. To cover whole episodes, use --stagger_starts."
    )
