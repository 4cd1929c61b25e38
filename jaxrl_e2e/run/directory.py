"""The run directory: claiming it, and its small JSON files."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxrl_e2e import usercode
from jaxrl_e2e.errors import UsageError

FORMAT = 1
CONFIG, METRICS, SUMMARY, _LOCK = "config.json", "metrics.jsonl", "summary.json", ".lock"
# What a start that was killed at once, or a file browser, may leave in a new folder.
_HARMLESS = {_LOCK, f".{CONFIG}.partial", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def plain(value: Any) -> Any:
    """A value as strict JSON holds it."""
    if (
        isinstance(value, np.ndarray | np.generic)
        or hasattr(value, "__jax_array__")
        or hasattr(value, "tolist")
    ):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, os.PathLike):
        return str(value)
    return value if isinstance(value, str | int | None) else usercode.name_of(value)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with open(partial, "r+b") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(plain(value), indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    if not isinstance(config, dict) or not isinstance(config.get("format"), int):
        if (folder / CONFIG).exists() and (folder / METRICS).exists():
            raise UsageError(f"{folder / CONFIG} is damaged. Restore it from a copy.")
        why = f"has no {CONFIG} of a run" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} is not a run directory: it {why}.")
    if config["format"] > FORMAT:
        raise UsageError(
            f"{folder} has format {config['format']}, which is newer than this version's {FORMAT}. "
            "Upgrade jaxrl-e2e to open it."
        )
    if not {"agent", "env", "spaces"} <= config.keys():
        raise UsageError(f"{folder} is not the directory of one training run.")
    return config


def stored_config(folder: Path) -> dict[str, Any] | None:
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
    return read_config(folder) if others else None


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


def claim(folder: Path) -> filelock.BaseFileLock:
    """Lock the folder. The system drops the lock with the process, so none goes stale."""
    lock = filelock.FileLock(folder / _LOCK, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(
            f"{folder} is in use by another process. Stop that one, or choose another --run_dir."
        ) from None
    except OSError as error:
        raise _unwritable(folder, error) from error
    return lock


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"The run directory {folder} cannot be written: {error.strerror}. Choose another --run_dir."
    )
