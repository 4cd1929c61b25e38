"""The record of a search: an Optuna study, which several machines may share."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import filelock
import numpy as np

from jaxrl_e2e.config import sources
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching import halving
from jaxrl_e2e.searching.curves import END, Curves
from jaxrl_e2e.searching.space import SearchSpace
from jaxrl_e2e.storage import file_names, files, runs
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.storage.scores import PER_STEP, RATING, RETURN
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import RunError, UsageError, require

if TYPE_CHECKING:
    import optuna
    from optuna.trial import FrozenTrial

FOLDER = "trials"
RUNNING, FINISHED, PRUNED = "running", "finished", "pruned"
FAILURES = DIVERGED, CRASHED, INVALID = "diverged", "crashed", "invalid"
TOGETHER = "together"  # The status of a reply with the results of several trials.


class Trial(NamedTuple):
    number: int
    flags: Json  # Those that have a range.
    folder: Path
    handle: "optuna.Trial"  # Optuna's.
    lock: filelock.BaseFileLock  # Only a live process holds it, so a killed trial is noticed.
    until: int  # The tenth of its steps at which it pauses or ends.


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
        self._is_halving = search.pruner == "halving"
        pruner = optuna.pruners.NopPruner()
        if search.pruner == "median" and not search.grid:
            pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=3)
        with self._storage_errors():
            self._study = optuna.create_study(
                storage=search.storage or self._journal(),
                study_name=search.study,
                direction="minimize" if search.minimize else "maximize",
                pruner=pruner,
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
        """A trial that was cut off or may go on from its pause, or else a new one, if any."""
        self._source_files = self.check_code()
        with self._run_dir.shared(), self._storage_errors():
            if trial := self._take_up():
                return trial
            if len(self._study.get_trials(deepcopy=False)) >= self._space.trials:
                return None
            handle = self._study.ask()
            if handle.number >= self._space.trials:  # Another machine took the last at that moment.
                handle.set_user_attr("home", self._folder_id)  # It runs if --trials is raised.
                return self._take_up()
            lock = self.lock(str(handle.number))
            assert lock is not None
            return self._start(handle, lock, min(halving.RUNGS) if self._is_halving else END)

    def _take_up(self) -> Trial | None:
        for old, until in self._due():
            if lock := self.lock(str(old.number)):
                return self._start(self._reopen(old), lock, until)
        return None

    def _due(self) -> list[tuple["FrozenTrial", int]]:
        """This folder's trials that must train further, each with the tenth to train until."""
        trials = self._study.get_trials(deepcopy=False)[: self._space.trials]
        unclaimed = None if self._space.search.storage else self._folder_id
        ours = [x for x in trials if x.user_attrs.get("home", unclaimed) == self._folder_id]
        if not self._is_halving:
            return [(x, END) for x in ours if not x.state.is_finished()]
        due = []
        for first in range(0, len(ours), halving.BRACKET):
            bracket = ours[first : first + halving.BRACKET]
            is_complete = len(bracket) == halving.BRACKET or len(trials) == self._space.trials
            due += self._halve(bracket, is_complete)
        return due

    def _halve(
        self, bracket: Sequence["FrozenTrial"], is_complete: bool
    ) -> list[tuple["FrozenTrial", int]]:
        """A bracket's part of `_due`. Its paused trials are pruned once its winner has finished.

        Until then, the next best can take the place of one that fails.
        """
        unended = {x.number: x for x in bracket if not x.state.is_finished()}
        if not unended:
            return []
        finished = [x for x in bracket if x.state == self._optuna.trial.TrialState.COMPLETE]
        measure, minimize = self.measure, self._space.search.minimize
        curves = {x.number: _curves_of(x, measure) for x in (*finished, *unended.values())}
        numbers, until = halving.leaders(curves, len(bracket), measure, minimize)
        if not is_complete and (not numbers or until > min(halving.RUNGS)):
            return []
        for number in () if numbers else unended:
            score = curves[number][measure or PER_STEP][-1]
            result = {"status": PRUNED, "score": None, "partial_score": score}
            self._tell(self._reopen(unended[number]), result)
        return [(unended[number], until) for number in numbers if number in unended]

    def _reopen(self, trial: "FrozenTrial") -> "optuna.Trial":
        """Optuna has no public way to go on with a trial that another process began."""
        return self._optuna.Trial(self._study, trial._trial_id)

    def lock(self, name: str) -> filelock.BaseFileLock | None:
        """None if a live process holds it."""
        lock = filelock.FileLock(self._folder / FOLDER / f".{name}.lock", thread_local=False)
        try:
            return lock.acquire(timeout=0).lock
        except filelock.Timeout:
            return None

    def _start(self, handle: "optuna.Trial", lock: filelock.BaseFileLock, until: int) -> Trial:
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
            if planned := space.planned(handle.number):
                texts = {name: settings.text_of(value) for name, value in planned.items()}
                self._study.sampler = samplers.PartialFixedSampler(texts, self._study.sampler)
            flags = space.round_batch_size(
                {name: _suggest(handle, r) for name, r in space.ranges.items()}
            )
        folder = self._folder / FOLDER / str(handle.number)
        handle.set_user_attr("row", {"flags": redaction.redact(flags), "run_dir": str(folder)})
        return Trial(handle.number, flags, folder, handle, lock, until)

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

    def pause(self, trial: Trial, spent: Json, curves: Curves) -> None:
        """Leave a trial at its rung, where `next` finds it. `spent` has its steps and seconds."""
        with self._run_dir.shared(), self._storage_errors():
            trial.handle.set_user_attr("row", trial.handle.user_attrs["row"] | spent)
            trial.handle.set_user_attr("curves", curves)
            trial.lock.release()

    def finish(self, trial: Trial, result: Json) -> None:
        """`result` has the trial's status, and its score if that is `finished`."""
        with self._run_dir.shared(), self._storage_errors():
            self._tell(trial.handle, result)
            trial.lock.release()
            self._due()  # This may have been the winner of a bracket.

    def _tell(self, handle: "optuna.Trial", result: Json) -> None:
        states = self._optuna.trial.TrialState
        # The sampler ignores a failed trial, but learns to avoid the region of a pruned one.
        state = {FINISHED: states.COMPLETE, CRASHED: states.FAIL}.get(result["status"])
        handle.set_user_attr("row", handle.user_attrs["row"] | result)
        self._study.tell(handle, result["score"], state or states.PRUNED)

    def curves(self) -> dict[int, Curves]:
        """Every trial's scores up to its end or its last pause, by its number."""
        with self._storage_errors():
            trials, measure = self._study.get_trials(deepcopy=False), self.measure
        return {trial.number: _curves_of(trial, measure) for trial in trials}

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


def _curves_of(trial: "FrozenTrial", measure: str | None) -> Curves:
    """Those of its last pause, and once it has ended, all that it reported of the measure."""
    curves = dict(trial.user_attrs.get("curves", {}))
    if trial.state.is_finished() and measure:
        final = {END: trial.value} if trial.state.name == "COMPLETE" else {}
        scores = trial.intermediate_values | final
        curves[measure] = [scores.get(x + 1) for x in range(max(scores, default=0))]
    return curves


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
