"""The runs and searches that some paths stand for."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching import study
from jaxrl_e2e.storage import directory, file_names, files, metric_log
from jaxrl_e2e.storage.runs import StoredSearch, open_any
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import UsageError

Searches = dict[Path, tuple[StoredSearch, list[Json]]]  # Each with its trials.


class Sources(NamedTuple):
    """What was found.

    Attributes:
        folders: Of runs and of searches.
        searches: The searches among those folders.
        run_dirs: Of all runs, with the searches' trials.
        labels: For the trials that are known by their numbers.
        bred: The folders that `breed` has written.
    """

    folders: list[Path]
    searches: Searches
    run_dirs: list[Path]
    labels: dict[Path, str]
    bred: list[Path]


def find(names: Sequence[str]) -> Sources:
    if not names:
        raise UsageError("Name one or more run directories, such as runs/a and runs/b.")
    folders = list(dict.fromkeys(f.resolve() for name in names for f in _folders(name)))
    searches, run_dirs = {}, []
    bred = list(filter(_is_bred, folders))
    for folder in (folder for folder in folders if folder not in bred):
        if isinstance(stored := open_any(folder), StoredSearch):
            searches[folder] = stored, _trials(folder)
            run_dirs += _runs_of(folder, *searches[folder])
        else:
            run_dirs.append(folder)
    labels = {
        run: f"{folder.name + ' ' if len(folders) > 1 else ''}trial {run.name}"
        for folder, (stored, _) in searches.items()
        for run in (folder / study.FOLDER).glob("*")
        if not stored.search["grid"]
    }
    return Sources(folders, searches, list(dict.fromkeys(run_dirs)), labels, bred)


def _is_bred(folder: Path) -> bool:
    return (folder / file_names.LINEAGE).exists() and not (folder / file_names.CONFIG).exists()


def _folders(name: str) -> list[Path]:
    """A folder of runs stands for all of them."""
    folder = directory.absolute(name)
    names = file_names.CONFIG, file_names.LINEAGE
    if any((folder / name).exists() for name in names):
        return [folder]
    return sorted({path.parent for name in names for path in folder.glob(f"*/{name}")}) or [folder]


def _trials(folder: Path) -> list[Json]:
    rows = files.read_lines(folder / file_names.TRIALS, "trial", "status", "flags")
    trials = redaction.redact(list(rows))
    if not trials:
        raise UsageError(
            f"No trial of the search in {folder} has ended yet. Let it run, or resume it."
        )
    return trials


def _runs_of(folder: Path, stored: StoredSearch, trials: list[Json]) -> list[Path]:
    """Every cell of a grid that trained at all, but only the finished trials of a search."""
    wanted = (study.FINISHED, study.DIVERGED) if stored.search["grid"] else (study.FINISHED,)
    trained = (folder / study.FOLDER / str(t["trial"]) for t in trials if t["status"] in wanted)
    return [run for run in trained if next(metric_log.read_rows(run), None)]
