"""Strict JSON files, written whole or not at all."""

import contextlib
import json
import os
import platform
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.system.errors import RunError, UsageError

_REPLACE_TRIES, _REPLACE_PAUSE_SECONDS = 50, 0.1


def sync(file: IO[bytes]) -> None:
    """Put what was written on the disk itself. On macOS, `fsync` leaves it in the drive's cache."""
    file.flush()
    os.fsync(file.fileno())
    if platform.system() == "Darwin":
        import fcntl

        with contextlib.suppress(OSError):  # A network's file system may not have it.
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined]


def replace(source: Path, target: Path) -> None:
    """`os.replace`. Windows refuses that while a reader or a virus scanner has either one open."""
    for _ in range(_REPLACE_TRIES if platform.system() == "Windows" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(_REPLACE_PAUSE_SECONDS)
    os.replace(source, target)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with open(partial, "r+b") as file:
            sync(file)
        replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(settings.to_json(value), indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def line(row: Json) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def write_lines(path: Path, rows: Iterable[Json]) -> None:
    with replacing(path) as partial, open(partial, "wb") as file:
        file.writelines(map(line, rows))


def parse_lines(path: Path, *keys: str) -> Iterator[tuple[int, Json | None]]:
    """Each line's number, and its row; None unless it is a JSON object with these keys."""
    if not path.exists():
        return
    with open(path, "rb") as file:
        for number, text in enumerate(file, 1):
            try:
                row = json.loads(text)
            except ValueError:
                row = None
            if text.strip():
                yield number, row if isinstance(row, dict) and row.keys() >= {*keys} else None


def read_lines(path: Path, *keys: str) -> Iterator[Json]:
    """The rows. The last lines may have been cut off by a crash, and are then left out."""
    bad_line = None
    for number, row in parse_lines(path, *keys):
        if row is None:
            bad_line = bad_line or number
        elif bad_line:
            raise UsageError(
                f"{path} is damaged at line {bad_line}. Restore it from a copy, or delete the line."
            )
        else:
            yield row


@contextlib.contextmanager
def output(flag: str, path: Path) -> Iterator[Path]:
    """`replacing`, for a file that a flag names."""
    try:
        with replacing(path) as partial:
            yield partial
        buckets.upload_file(path)
    except OSError as error:
        raise RunError(
            f"--{flag}={path} could not be written: {error.strerror or error}. Any earlier file "
            "there is intact."
        ) from error


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """One message for a full disk, or whatever else stops a write to a run's own files."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{folder} cannot be written: {error.strerror or error}. What it holds is intact. "
            "Fix that, and run the same command again."
        ) from error
