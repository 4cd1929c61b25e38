"""The record of a search: an Optuna study, which several machines may share."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import filelock
import numpy as np

from jaxrl_e2e.config import sources
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching.space import SearchSpace
from jaxrl_e2e.storage import file_names, files, runs
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.storage.scores import PER_STEP, RATING, RETURN
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import RunError, UsageError, require

if TYPE_CHECKING:
    import optuna

FOLDER = "trials"
RUNNING, FINISHED, PRUNED = "running", "finished", "pruned"
FAILURES = DIVERGED, CRASHED, INVALID = "diverged", "crashed", "invalid"
TOGETHER = "together"  # The status of a reply with the results of several trials.
Curves = Mapping[str, list[float | None]]  # By measure: the score at each tenth of a trial.


class Trial(NamedTuple):
    number: int
    flags: Json  # Those that have a range.
    folder: Path
    handle: "optuna.Trial"  # Optuna's.
    lock: filelock.BaseFileLock  # Only a live process holds it, so a killed trial is noticed.


class Study:
    """`folder_id` names the run directory, so that its trials can be told from other machines'."""

    def __init__(self, space: SearchSpace, run_dir: RunDir, folder_id: str):
        self._optuna = optuna = require("optuna", "search")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self._space = space
        self._run_dir = run_dir
        self._folder = run_dir.path
        self._folder_id = folder_id
        self._source_files: sources.SourceFiles = {}  # As last checked.
        search = space.search
        pruners = {
            "median": optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=3),
            "halving": optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=4),
        }
        with self._storage_errors():
            self._study = optuna.create_study(
                storage=search.storage or self._journal(),
                study_name=search.study,
                direction="minimize" if search.minimize else "maximize",
                pruner=pruners.get("none" if search.grid else search.pruner)
                or optuna.pruners.NopPruner(),
                load_if_exists=True,
            )
            ours, theirs = redaction.redact(
                [space.identity(), self._study.user_attrs.get("identity")]
            )
            if theirs is None:
                self._study.set_user_attr("identity", ours)
        for name in sorted(ours.keys() | theirs.keys()) if theirs else ():
            is_hidden = redaction.HIDDEN in str(theirs.get(name))  # It cannot be compared.
            if ours.get(name) != theirs.get(name) and not is_hidden:
                raise UsageError(
                    f"The study '{search.study}' is another search: its --{name} is "
                    f"{theirs.get(name, 'left out')}. Use the same flags, or another --study."
                )

    def _damaged(self, why: str) -> UsageError:
        return UsageError(
            f"{self._folder / file_names.STUDY} is damaged: {why}. Restore it from a copy, or "
            "search in another --run_dir. The trials that have ended are still runs, and `report` "
            "reads them."
        )

    def _journal(self) -> "optuna.storages.BaseStorage":
        path = self._folder / file_names.STUDY
        lock = filelock.FileLock(self._folder / f".{file_names.STUDY}.lock")
        with lock, open(path, "a+b") as file:  # Optuna cannot write on after half a line.
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
            if bad := [number for number, row in files.parse_lines(path, "op_code") if row is None]:
                raise ValueError(f"line {bad[0]} cannot be read")
        storages = self._optuna.storages
        storage = storages.JournalStorage(
            storages.journal.JournalFileBackend(os.fspath(path), lock)
        )
        # Optuna would start afresh, over the folders of earlier trials.
        summaries = self._optuna.get_all_study_summaries(storage, include_best_trial=False)
        ended = list(files.parse_lines(self._folder / file_names.TRIALS, "trial"))
        if sum(study.n_trials for study in summaries) < sum(row is not None for _, row in ended):
            raise ValueError("trials are missing")
        return storage

    @contextlib.contextmanager
    def _storage_errors(self) -> Iterator[None]:
        """A database's errors may quote its password."""
        self._run_dir.check()
        try:
            yield
        except Exception as error:
            url, is_open = redaction.redact(self._space.search.storage), hasattr(self, "_study")
            text = redaction.redact(" ".join(f"{error} {error.__cause__ or ''}".split()))[:400]
            if not (url or is_open or isinstance(error, OSError)):
                raise self._damaged(text) from None
            kind = RunError if is_open else UsageError
            raise kind(
                f"The study in {url or self._folder / file_names.STUDY} cannot be used: {text}"
            ) from None

    @property
    def measure(self) -> str | None:
        """None until a trial has shown whether episodes end."""
        with self._storage_errors():
            return self._space.search.metric or self._study.user_attrs.get("measure")

    def check_code(self) -> sources.SourceFiles:
        """The hashes of the user's files. They must be those of every trial that has not failed."""
        now = self._space.source_files()
        with self._storage_errors():
            trials = self._study.get_trials(deepcopy=False)
        for trial in trials:
            if trial.user_attrs.get("row", {}).get("status") in FAILURES:
                continue
            before = trial.user_attrs.get("source_files")
            folder = self._folder / FOLDER / str(trial.number)
            if before is None and (folder / file_names.CONFIG).exists():
                before = runs.open_run(folder).source_files
            if edited := sources.edited(before or {}, now):
                raise UsageError(
                    f"The code has changed since trial {trial.number}, in {' and '.join(edited)}, "
                    "so later scores would not compare. Undo the edit and run the same command "
                    "again, or start another search."
                )
        return now

    def next(self) -> Trial | None:
        """A trial that was cut off, or else a new one; None once all have been taken."""
        self._source_files = self.check_code()
        with self._run_dir.shared(), self._storage_errors():
            trials = self._study.get_trials(deepcopy=False)
            unclaimed = None if self._space.search.storage else self._folder_id
            for old in trials:
                ours = old.user_attrs.get("home", unclaimed) == self._folder_id
                if ours and not old.state.is_finished() and (lock := self.lock(str(old.number))):
                    return self._start(self._reopen(old), lock)
            if len(trials) >= self._space.trials:
                return None
            handle = self._study.ask()
            if handle.number >= self._space.trials:  # Another machine took the last at that moment.
                handle.set_user_attr("home", self._folder_id)  # It runs if --trials is raised.
                return None
            lock = self.lock(str(handle.number))
            assert lock is not None
            return self._start(handle, lock)

    def _reopen(self, trial: "optuna.trial.FrozenTrial") -> "optuna.Trial":
        """Optuna has no public way to go on with a trial that another process began."""
        return self._optuna.Trial(self._study, trial._trial_id)

    def lock(self, name: str) -> filelock.BaseFileLock | None:
        """None if a live process holds it."""
        lock = filelock.FileLock(self._folder / FOLDER / f".{name}.lock", thread_local=False)
        try:
            return lock.acquire(timeout=0).lock
        except filelock.Timeout:
            return None

    def _start(self, handle: "optuna.Trial", lock: filelock.BaseFileLock) -> Trial:
        space, samplers = self._space, self._optuna.samplers
        handle.set_user_attr("home", self._folder_id)
        handle.set_user_attr("source_files", self._source_files)
        if space.search.grid:
            flags = space.cell(handle.number)
        else:  # Seeded by the trial, so neither a resume nor another machine repeats a draw.
            entropy = np.random.SeedSequence([space.fixed.get("seed", 0), handle.number])
            seed = int(entropy.generate_state(1)[0])
            self._study.sampler = (
                samplers.TPESampler(seed=seed, constant_liar=True)
                if space.search.sampler == "tpe"
                else samplers.RandomSampler(seed)
            )
            flags = space.round_batch_size(
                {name: _suggest(handle, r) for name, r in space.ranges.items()}
            )
        folder = self._folder / FOLDER / str(handle.number)
        handle.set_user_attr("row", {"flags": redaction.redact(flags), "run_dir": str(folder)})
        return Trial(handle.number, flags, folder, handle, lock)

    def flags_of(self, number: int) -> Json:
        """A trial's drawn flags, with the secrets that its row hides."""
        if self._space.search.grid:
            return self._space.cell(number)
        with self._storage_errors():
            trial = self._study.get_trials(deepcopy=False)[number]
        drawn = trial.user_attrs["row"]["flags"]
        return {
            name: allowed.values[trial.distributions[name].choices.index(trial.params[name])]
            if allowed.kind == "choice"
            else drawn[name]
            for name, allowed in self._space.ranges.items()
        }

    def report(self, trial: Trial, curves: Curves, ended: bool = False) -> bool:
        """Note a trial's scores so far, and say whether to prune it."""
        with self._storage_errors():
            returns = any(x is not None for x in curves.get(RETURN, ()))
            if self.measure is None and (returns or ended):
                measure = RATING if RATING in curves else RETURN if returns else PER_STEP
                self._study.set_user_attr("measure", measure)
            curve, stop = curves.get(self.measure or "", []), False
            known = self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
            for tenth, score in enumerate(curve, 1):
                if score is not None and tenth not in known:
                    trial.handle.report(score, tenth)
                    stop |= bool(trial.handle.should_prune())
            return stop

    def finish(self, trial: Trial, result: Json) -> None:
        """`result` has the trial's status, and its score if that is `finished`."""
        states = self._optuna.trial.TrialState
        # The sampler ignores a failed trial, but learns to avoid the region of a pruned one.
        state = {FINISHED: states.COMPLETE, CRASHED: states.FAIL}.get(result["status"])
        with self._storage_errors():
            trial.handle.set_user_attr("row", trial.handle.user_attrs["row"] | dict(result))
            self._study.tell(trial.handle, result["score"], state or states.PRUNED)
        trial.lock.release()

    def rows(self) -> list[Json]:
        """Every trial of every machine. One that has not ended is `running`."""
        with self._storage_errors():
            trials = self._study.get_trials(deepcopy=False)[: self._space.trials]
        blank: Json = {"status": RUNNING, "flags": {}, "score": None, "run_dir": None}
        rows = []
        for trial in trials:
            row = {"trial": trial.number, **blank, **trial.user_attrs.get("row", {})}
            if trial.user_attrs.get("home") == self._folder_id:  # The folder may have moved.
                row["run_dir"] = str(self._folder / FOLDER / str(trial.number))
            ended = trial.state.is_finished()
            rows.append(row if ended else row | {"status": RUNNING, "score": None})
        return rows


def _suggest(handle: "optuna.Trial", allowed: Range) -> object:
    if allowed.kind == "choice":
        texts = [settings.text_of(value) for value in allowed.values]
        # The storage may be shared, so it gets no secrets, unless an earlier trial has set them.
        hidden = [
            x if x == (y := redaction.redact(x)) else f"{i}: {y}" for i, x in enumerate(texts)
        ]
        earlier = (
            t.distributions.get(allowed.name) for t in handle.study.get_trials(deepcopy=False)
        )
        texts = next((list(vars(known)["choices"]) for known in earlier if known), hidden)
        return allowed.values[texts.index(handle.suggest_categorical(allowed.name, texts))]
    draw = handle.suggest_int if allowed.is_integer else handle.suggest_float
    return draw(allowed.name, *allowed.values, log=allowed.kind == "loguniform")
