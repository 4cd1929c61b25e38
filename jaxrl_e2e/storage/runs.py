"""Opening a run directory. What an earlier release wrote is migrated here, and nowhere else."""

from pathlib import Path
from typing import NamedTuple, cast

from jaxrl_e2e.config import trust
from jaxrl_e2e.config.stored import FORMAT, StoredRun
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import directory, files
from jaxrl_e2e.storage.file_names import CONFIG, METRICS, TRIALS
from jaxrl_e2e.storage.migrate import records
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import UsageError

_OF_RUN: dict[str, type] = dict.fromkeys(("agent", "base_agent", "env", "network"), str)
_OF_RUN |= dict.fromkeys(("spaces", "sources", "versions"), dict)
_OF_RUN |= dict.fromkeys(("seed", "num_seeds", "total_steps"), int)
_OF_SEARCH: dict[str, type] = dict.fromkeys(("search", "flags", "ranges"), dict)


class StoredSearch(NamedTuple):
    """A search, as its config.json describes it.

    Attributes:
        is_own: Whether this user started it, so that what it names is trusted by default.
        id: Tells its trials from those of other machines that share the study.
        storage: The URL of its study, without secrets. None if the study is in its folder.
        search: Its own flags.
        flags: Those of every trial.
        ranges: The text of each range, by flag.
        defaults: Values below `flags`, which keep later trials like the first.
    """

    is_own: bool = True
    id: str = ""
    storage: str | None = None
    search: Json = {}
    flags: Json = {}
    ranges: dict[str, str] = {}
    defaults: Json = {}


def open_run(path: str | Path) -> StoredRun:
    """The training run or the population at a path or URL that the user gave, or in a folder."""
    folder = directory.absolute(path) if isinstance(path, str) else path
    if isinstance(run := open_any(folder), StoredSearch):
        raise UsageError(
            f"{folder} holds a search. Name one of its runs: {TRIALS} gives each run_dir."
        )
    return run


def open_search(folder: Path) -> StoredSearch | None:
    """The search that is to be resumed in a folder, or None if a new one may start there."""
    return cast(StoredSearch, open_any(folder)) if has_run(folder, "search") else None


def open_any(folder: Path) -> StoredRun | StoredSearch:
    """The run, the population or the search in a folder."""
    record = _read(folder)
    is_search = _command_of(record) == "search"
    for key, kind in (_OF_SEARCH if is_search else _OF_RUN).items():
        if not isinstance(record.get(key), kind):
            raise damaged(folder, f"'{key}' is wrong")
    redaction.redact(record)  # It may hold secrets, which are hidden from here on.
    is_own = trust.is_signed(record) or records.was_written_here(folder, record)
    try:
        if not is_search:
            return StoredRun.of(records.run(record), folder, is_own)
        record = records.search(folder, record) | {"is_own": is_own}
        return StoredSearch(**{name: record[name] for name in StoredSearch._fields})
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(folder, str(error)) from error


def has_run(folder: Path, command: str) -> bool:
    """Whether `command` resumes in this folder. It is refused unless it can do that, or start."""
    if directory.is_empty(folder):
        return False
    if not (folder / CONFIG).exists():
        raise UsageError(
            f"{folder} is not empty and is not a run directory, so nothing is written there. "
            "Choose a new or empty --run_dir."
        )
    if (maker := _command_of(_read(folder))) != command:
        raise UsageError(
            f"{folder} was made by `{maker}`. Resume it with "
            f"`{directory.command_line(maker, 'run_dir', folder)}`, or choose another --run_dir."
        )
    return True


def write_config(folder: Path, record: Json) -> None:
    """Write the config.json of a run or a search, as this user's."""
    stamp = {"format": FORMAT, "revision": records.REVISION}
    files.write_json(folder / CONFIG, trust.signed(stamp | record | stamp))


def relabel(run_dir: directory.RunDir, label: str | None) -> None:
    """Change the name of a finished run, and nothing else of it."""
    with run_dir.writing():
        files.write_json(run_dir.path / CONFIG, _read(run_dir.path) | {"label": label})
    run_dir.publish()


def damaged(folder: Path, why: str) -> UsageError:
    return UsageError(f"{folder / CONFIG} is damaged: {why}. Restore it from a copy.")


def _command_of(record: Json) -> str:
    return record.get("command", "train")


def _read(folder: Path) -> Json:
    """The contents of config.json, if this release can read them."""
    record = files.read_json(folder / CONFIG)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        if (folder / CONFIG).exists() and any((folder / n).exists() for n in (METRICS, TRIALS)):
            raise UsageError(f"{folder / CONFIG} is damaged. Restore it from a copy.")
        why = f"has no {CONFIG} of a run" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} is not a run directory: it {why}.")
    for key, newest in (("format", FORMAT), ("revision", records.REVISION)):
        if isinstance(record.get(key), int) and record[key] > newest:
            raise UsageError(
                f"{folder} has {key} {record[key]}, which is newer than this version's {newest}. "
                "Upgrade jaxrl-e2e to open it."
            )
    return record
