"""The run directory: finding one, and claiming it."""

import contextlib
import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxrl_e2e.config.options import CODE_FLAGS
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import files
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.bucket.mirror import in_use
from jaxrl_e2e.storage.file_names import CONFIG, LOCK, METRICS, NEWEST, STAGING, SUMMARY
from jaxrl_e2e.system import locations, redaction
from jaxrl_e2e.system.errors import RunError, UsageError

_OTHER_FORMATS = ".csv .docx .eps .gif .h5 .htm .html .jpeg .jpg .json .md .mp4 .npy .npz .onnx"
_OTHER_FORMATS += " .parquet .pdf .pkl .png .pt .pth .safetensors .svg .tex .tflite .tsv .xls .xlsx"
# What a start that was killed at once, or a file browser, may leave in a new folder.
_HARMLESS = {LOCK, STAGING, f".{CONFIG}.partial", "lost+found"}
_HARMLESS |= {".DS_Store", "Thumbs.db", "desktop.ini"}


def locate(run_dir: str | os.PathLike[str]) -> Path:
    """The path that the user gave, as it holds in any working directory. No bucket is asked."""
    name = locations.absolute(run_dir)
    return buckets.of_url(name) if locations.is_in_bucket(name) else Path(name)


def absolute(run_dir: str | os.PathLike[str]) -> Path:
    """`locate`, ready to be read."""
    folder = locate(run_dir)
    buckets.download(folder)
    return folder


def command_line(command: str, flag: str, path: Path) -> str:
    """A command that a user can paste, whatever characters the path holds."""
    return f"jaxrl-e2e {command} --{flag}={shlex.quote(str(path))}"


def check_output(
    flag: str, name: str | Path, suffixes: tuple[str, ...], strict: bool = False
) -> Path:
    """Refuse, before any work, a file that could not be written or whose name would mislead.

    Args:
        flag: The flag that names the file.
        name: Its path as the user gave it, or its default place in a run directory.
        suffixes: The endings of the format that is written.
        strict: Whether it must have one of them. Otherwise only another format's is refused.
    """
    if isinstance(name, str):
        locations.refuse_url(name)
    path = locate(name) if isinstance(name, str) else name
    if path.is_dir():
        raise UsageError(f"--{flag}={name} is a folder. Name a file.")
    suffix = path.suffix.lower()
    if suffix not in suffixes and (strict or suffix in _OTHER_FORMATS.split()):
        raise UsageError(f"--{flag}={name}: the name must end in {' or '.join(suffixes)}.")
    if path.name in (CONFIG, METRICS, SUMMARY, NEWEST) and (path.parent / METRICS).exists():
        raise UsageError(f"--{flag}={name} is one of a run's own files. Choose another name.")
    if not path.parent.is_dir():
        raise UsageError(f"--{flag}={name}: its folder does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"--{flag}={name}: its folder cannot be written. Choose another.")
    return path


def without_secrets(flags: Json) -> Json:
    """Paths stay whole, since they are used again, and a secret may be a word in one."""
    sources = "init_from", "frozen_teams", "demonstrations"
    paths = flags.keys() & {*CODE_FLAGS, *sources, "run_dir", "env_python"}
    return redaction.redact(flags) | {name: flags[name] for name in paths}


def read_summary(folder: Path) -> Json:
    """Empty while a run trains, after it was killed, or if the file is damaged."""
    summary = files.read_json(folder / SUMMARY)
    return summary if isinstance(summary, dict) else {}


def is_empty(folder: Path) -> bool:
    """Whether a folder is missing, or holds nothing that a new run must leave alone."""
    try:
        return {path.name for path in folder.iterdir()} <= _HARMLESS
    except FileNotFoundError:
        return True
    except OSError as error:
        raise _unwritable(folder, error) from error


def new_folder(env: str, agent: str) -> str:
    """Make a folder under runs/, named for the env, the agent and the time."""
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


class RunDir:
    """The folder that a process writes to, for as long as its path still leads there.

    A folder may be moved, or deleted, and its path taken by a new run. So this keeps a file in it
    open, which stops the system from reusing that file's identity, and compares before each write.
    """

    def __init__(self, path: Path, is_writer: bool = True):
        self.path = path
        self._marker = open(path / LOCK, "ab") if is_writer else None  # noqa: SIM115

    @property
    def fault(self) -> str | None:
        """Why nothing more may be written, if so."""
        if lost := buckets.fault(self.path):
            return lost
        with contextlib.suppress(OSError):
            if self._marker is None or os.path.samestat(
                os.fstat(self._marker.fileno()), os.stat(self.path / LOCK)
            ):
                return None
        return (
            f"{self.path} has been moved, deleted or replaced, so nothing more is written there. "
            "If it was moved, resume it from its new place."
        )

    def check(self) -> None:
        if fault := self.fault:
            raise RunError(fault)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Check the folder first, and turn a failed write inside into a `RunError`."""
        self.check()
        with files.writing(self.path):
            yield

    def publish(self) -> None:
        """In a bucket, upload what has been written."""
        with self.writing():
            buckets.upload(self.path)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Take a turn at writing in a folder that several processes use."""
        self.check()
        with claimed(self.path, patience=60), self.writing():
            yield

    def close(self) -> None:
        if self._marker is not None:
            self._marker.close()


@contextlib.contextmanager
def claimed(folder: Path, patience: float = 0) -> Iterator[RunDir]:
    """Be the only process that writes in a folder."""
    with buckets.leased(folder), _locked(folder, patience):
        run_dir = RunDir(folder)
        with contextlib.closing(run_dir):
            yield run_dir


@contextlib.contextmanager
def _locked(folder: Path, patience: float) -> Iterator[None]:
    """The system drops the lock with the process, so none goes stale."""
    lock = filelock.FileLock(folder / LOCK, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=patience)
    except filelock.Timeout:
        raise in_use(folder) from None
    except OSError as error:
        raise _unwritable(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"The run directory {folder} cannot be written: {error.strerror}. Choose another --run_dir."
    )
