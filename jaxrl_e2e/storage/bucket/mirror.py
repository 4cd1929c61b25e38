"""The local copy of a folder in a bucket.

A bucket cannot append or rename. So a run reads and writes local files, and uploads what has
changed at each checkpoint. A file goes up only after those that it refers to, so the bucket holds
a valid run directory whenever the upload is killed.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import filelock

from jaxrl_e2e.backend import resources
from jaxrl_e2e.storage.bucket.lease import Lease, Taken
from jaxrl_e2e.storage.bucket.objects import Objects, for_each
from jaxrl_e2e.storage.file_names import (
    CHECKPOINTS,
    CONFIG,
    MANIFEST,
    NEWEST,
    STUDY,
    SUMMARY,
    TRIALS,
)
from jaxrl_e2e.system.errors import RunError, UsageError

# The order of uploads. Any other file has rank 1. Those after a manifest are read before the rest,
# since a search's workers write on meanwhile.
_RANKS = {CONFIG: 0, MANIFEST: 2, NEWEST: 3, STUDY: 4, TRIALS: 5, SUMMARY: 5}
# These are downloaded at once. Any other file stays empty until it is fetched.
_SMALL = (".json", ".jsonl", ".flags", ".log", ".jaxexport", "wandb/id")
_LISTINGS = 5  # Attempts to download between two checkpoints of a live run.
_Signature = tuple[int, int, int]


class Mirror:
    """Nothing is requested before `download` or `leased`.

    Attributes:
        url: Of the folder.
        root: The local folder.
    """

    def __init__(self, url: str):
        self.url, self._temporary = url, tempfile.mkdtemp(prefix="jaxrl_e2e_")
        weakref.finalize(self, shutil.rmtree, self._temporary, ignore_errors=True)
        self.root = Path(self._temporary, "files")
        self._lease: Lease | None = None
        self._uploaded: dict[str, _Signature | None] = {}  # What the bucket holds.
        self._empty: set[str] = set()

    @functools.cached_property
    def objects(self) -> Objects:
        return Objects(self.url)

    @property
    def fault(self) -> str | None:
        if self._lease is None or not self._lease.is_lost:
            return None
        return f"{self.url} has been deleted or taken by another run, so this one stops writing."

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Be the only writer. The copy then lies in the cache, where the next start clears it."""
        if self._lease is not None:
            yield
            return
        home = resources.cache_folder() / "buckets" / hashlib.sha256(self.url.encode()).hexdigest()
        with contextlib.ExitStack() as cleanup:
            try:
                with self._refusals("written"):
                    home.mkdir(parents=True, exist_ok=True)
                    cleanup.enter_context(filelock.FileLock(home / "lock", timeout=0))
                    lease = Lease(self.objects, home / "token")
            except (filelock.Timeout, Taken):
                raise in_use(self.url) from None
            cleanup.callback(lease.close)
            shutil.rmtree(self._temporary, ignore_errors=True)
            self.root = home / "files"
            cleanup.callback(shutil.rmtree, self.root, ignore_errors=True)
            self.download()
            self._lease = lease
            yield

    def download(self) -> None:
        """Make the copy anew. A writer's is the newer one, and stays."""
        if self._lease is not None:
            return
        with self._refusals("read"):
            names = self._names()
            for _ in range(_LISTINGS):
                self._copy(names)
                if (now := self._names()) == names:
                    break
                names = now

    def fetch(self, folder: PurePosixPath) -> None:
        """Download the files in a folder that are still empty."""
        wanted = [name for name in self._empty if PurePosixPath(name).is_relative_to(folder)]
        try:
            for_each(self._fetch, wanted)
        except OSError as error:
            raise RunError(f"{self.url}/{folder} cannot be read: {error.strerror}.") from error

    def upload(self) -> None:
        """Make the bucket's folder equal the local one. Raises `OSError` if that fails."""
        late = {
            name: (signature, (self.root / name).read_bytes())
            for name, signature in self._local_files().items()
            if _rank(name) > _RANKS[MANIFEST] and signature != self._uploaded.get(name)
        }
        files = self._local_files()
        changed = [
            n for n in files if _rank(n) <= _RANKS[MANIFEST] and files[n] != self._uploaded.get(n)
        ]
        gone = sorted(self._uploaded.keys() - files.keys())

        def put(name: str) -> None:
            if name in late:
                self.objects.write(name, late[name][1])
            elif _checkpoint_of(name):
                self.objects.upload(name, self.root / name)
            else:  # It may be growing.
                self.objects.write(name, (self.root / name).read_bytes())
            self._uploaded[name] = late[name][0] if name in late else files[name]

        def delete(name: str) -> None:
            self.objects.delete(name)
            del self._uploaded[name]

        stages = [(delete, [name for name in gone if _rank(name) > _RANKS[MANIFEST]])]
        for rank in range(max(_RANKS.values()) + 1):
            stages.append((put, [name for name in (*changed, *late) if _rank(name) == rank]))
        for rank in range(_RANKS[MANIFEST], -1, -1):
            stages.append((delete, [name for name in gone if _rank(name) == rank]))
        for action, names in stages:
            if names and not (self._lease and self._lease.is_held()):
                raise RunError(self.fault)
            for_each(action, names)

    def _names(self) -> list[str]:
        """A part that starts with a dot is a lock, or could lead out of the folder."""
        names = self.objects.names()
        return sorted(n for n in names if all(part[:1] not in ("", ".") for part in n.split("/")))

    def _copy(self, names: list[str]) -> None:
        """A checkpoint with no manifest is an upload that was killed. A writer later deletes it."""
        shutil.rmtree(self.root, ignore_errors=True)
        self._uploaded = dict.fromkeys(names)
        self._empty = {
            name
            for name in names
            if not (folder := _checkpoint_of(name)) or f"{folder}/{MANIFEST}" in self._uploaded
        }
        for name in self._empty:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).touch()
            self._uploaded[name] = _signature(self.root / name)
        for_each(self._fetch, [name for name in self._empty if name.endswith(_SMALL)])

    def _fetch(self, name: str) -> None:
        path = self.root / name
        if path.exists() and _signature(path) == self._uploaded[name]:
            with contextlib.suppress(FileNotFoundError):  # A live run has removed it.
                self.objects.download(name, path)
            self._uploaded[name] = _signature(path)
        self._empty.remove(name)

    def _local_files(self) -> dict[str, _Signature]:
        def walk(folder: Path) -> Iterator[Path]:
            for path in folder.iterdir():
                if not path.name.startswith(".") and not path.is_symlink():
                    yield from walk(path) if path.is_dir() else [path]

        return {x.relative_to(self.root).as_posix(): _signature(x) for x in walk(self.root)}

    @contextlib.contextmanager
    def _refusals(self, verb: str) -> Iterator[None]:
        try:
            yield
        except filelock.Timeout:
            raise
        except OSError as error:
            raise UsageError(
                f"{self.url} cannot be {verb}: {error.strerror}. Check the bucket's name, the "
                "credentials and the network."
            ) from error


def in_use(folder: object) -> UsageError:
    return UsageError(
        f"{folder} is in use by another process. Stop that one, or choose another --run_dir."
    )


def _rank(name: str) -> int:
    return _RANKS.get(name.rpartition("/")[2], 1)


def _checkpoint_of(name: str) -> str | None:
    """The folder of the checkpoint to which a file belongs."""
    found = re.match(rf"(?:.*/)?{CHECKPOINTS}/\d+(?=/)", name)
    return found[0] if found else None


def _signature(path: Path) -> _Signature:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns
