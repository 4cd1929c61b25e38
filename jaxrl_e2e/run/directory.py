"""The run directory: the names of its files, recognising one, and claiming it."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jaxrl_e2e.errors import UsageError
from jaxrl_e2e.run import files

FORMAT = 1
CONFIG, METRICS, SUMMARY, _LOCK = "config.json", "metrics.jsonl", "summary.json", ".lock"
TRIALS, LINEAGE, EVALUATION = "trials.jsonl", "lineage.jsonl", "evaluation.json"
NEWEST = "newest_checkpoint.json"  # Outside their folder, so that a lost checkpoint is noticed.
# What a start that was killed at once, or a file browser, may leave in a new folder.
_HARMLESS = {_LOCK, f".{CONFIG}.partial", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def check_output(flag: str, name: str, suffixes: tuple[str, ...] = ()) -> Path:
    """Refuse, before any work, a file that could not be written."""
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        raise UsageError(f"--{flag}={name} is a folder. Name a file.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise UsageError(f"--{flag}={name}: the name must end in {' or '.join(suffixes)}.")
    if path.name in (CONFIG, METRICS, SUMMARY, NEWEST) and (path.parent / METRICS).exists():
        raise UsageError(f"--{flag}={name} is one of a run's own files. Choose another name.")
    if not path.parent.is_dir():
        raise UsageError(f"--{flag}={name}: its folder does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"--{flag}={name}: its folder cannot be written. Choose another.")
    return path


def command_of(config: Mapping[str, Any]) -> str:
    """The command that made a directory."""
    return config.get("command", "train")


def read_config(folder: Path, search: bool = False) -> dict[str, Any]:
    """The config of a training run or a population; with `search`, of a search too."""
    config = files.read_json(folder / CONFIG)
    if not isinstance(config, dict) or not isinstance(config.get("format"), int):
        if (folder / CONFIG).exists() and any((folder / n).exists() for n in (METRICS, TRIALS)):
            raise UsageError(f"{folder / CONFIG} is damaged. Restore it from a copy.")
        why = f"has no {CONFIG} of a run" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} is not a run directory: it {why}.")
    if config["format"] > FORMAT:
        raise UsageError(
            f"{folder} has format {config['format']}, which is newer than this version's {FORMAT}. "
            "Upgrade jaxrl-e2e to open it."
        )
    if command_of(config) == "search":
        if not search:
            raise UsageError(
                f"{folder} holds a search. Name one of its runs: {TRIALS} gives each run_dir."
            )
    elif not {"agent", "env", "spaces"} <= config.keys():
        raise UsageError(f"{folder / CONFIG} is damaged. Restore it from a copy.")
    return config


def stored_config(folder: Path, command: str) -> dict[str, Any] | None:
    """The config of the run in this folder, or None where a new run may start."""
    try:
        others = {path.name for path in folder.iterdir()} - _HARMLESS
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unwritable(folder, error) from error
    if others and CONFIG not in others:
        raise UsageError(
            f"{folder} is not empty and is not a run directory, so nothing is written there. "
            "Choose a new or empty --run_dir."
        )
    config = read_config(folder, search=True) if others else None
    if config and command_of(config) != command:
        raise UsageError(
            f"{folder} was made by `{command_of(config)}`. Resume it with `jaxrl-e2e "
            f"{command_of(config)} --run_dir={folder}`, or choose another --run_dir."
        )
    return config


def new_folder(env: str, agent: str) -> str:
    words = (
        re.sub(r"[^\w.-]+", "_", re.split(r"[/:\\ ]", name)[-1]).strip("_") for name in (env, agent)
    )
    base = Path("runs", "_".join([*words, time.strftime("%Y%m%d-%H%M%S")])).absolute()
    for number in range(1, 10**6):
        folder = base if number == 1 else base.with_name(f"{base.name}_{number}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise _unwritable(folder, error) from error
    return str(folder)


@contextlib.contextmanager
def claimed(folder: Path, patience: float = 0) -> Iterator[None]:
    """Lock the folder. The system drops the lock with the process, so none goes stale."""
    lock = filelock.FileLock(folder / _LOCK, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=patience)
    except filelock.Timeout:
        raise UsageError(
            f"{folder} is in use by another process. Stop that one, or choose another --run_dir."
        ) from None
    except OSError as error:
        raise _unwritable(folder, error) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def shared(folder: Path) -> Iterator[None]:
    """Take a turn at writing in a folder that several processes use."""
    with claimed(folder, patience=60), files.writing(folder):
        yield


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"The run directory {folder} cannot be written: {error.strerror}. Choose another --run_dir."
    )
