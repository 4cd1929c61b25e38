"""Writing checkpoints. Process 0 gathers the arrays and writes them, so hosts need no common disk.

orbax writes to a staging folder, which gets its step's name once every file is hashed and synced.
"""

import contextlib
import errno
import math
import os
import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from jaxrl_e2e.backend import cluster, transfer
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import checkpoints, file_names, files
from jaxrl_e2e.storage.array_names import Arrays
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.storage.file_names import CHECKPOINTS, MANIFEST
from jaxrl_e2e.system.streams import warn

_MOST_READ_BACK = 2**24  # Elements of an array that is read back to verify the first checkpoint.
_SYSTEM_ERROR = re.compile(r"OS error \d+: (?:E\w+ )?([^\]]+)")  # As tensorstore words it.


class Saver:
    """Writes one checkpoint at a time, in the background. Every process must call it alike."""

    def __init__(self, run_dir: RunDir, keep: int):
        self._run_dir, self._folder, self._keep = run_dir, Path(run_dir.path), keep
        self._staging, self._has_read_back = self._folder / file_names.STAGING, False
        self._thread: threading.Thread | None = None
        self.failure: str | None = None  # Of the latest save.

    def save(
        self, step: int, arrays: Arrays, progress: Json, sync_logs: Callable[[], None]
    ) -> None:
        """Returns once the arrays are off the devices. The logs are made durable first."""
        import orbax.checkpoint as ocp

        self.wait()
        preparations = self._run_dir.check, self._clear_staging, sync_logs
        self.failure = cluster.by_leader(lambda: self._attempt(step, *preparations))
        if self.failure:
            return
        arrays = transfer.to_leader(arrays)
        if not cluster.is_leader():
            return
        listing = {name: [list(x.shape), x.dtype.name] for name, x in arrays.items()}
        staged = Checkpoint(self._staging / str(step), progress, listing)
        while_saving = contextlib.ExitStack()
        while_saving.enter_context(checkpoints.without_orbax_logs())
        alone = ocp.options.MultiprocessingOptions(active_processes={0})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        writer = ocp.AsyncCheckpointer(handler, multiprocessing_options=alone)

        def start() -> None:
            staging = while_saving.enter_context(checkpoints.plain_path(self._staging))
            writer.save(staging / str(step), ocp.args.PyTreeSave(arrays))

        self.failure = self._attempt(step, start)

        def finish() -> None:
            tasks = (
                writer.close,
                lambda: self._commit(staged),
                lambda: buckets.upload(self._run_dir.path),
            )
            with while_saving:
                self.failure = self.failure or self._attempt(step, *tasks)
            if not self._run_dir.fault:
                shutil.rmtree(self._staging, ignore_errors=True)

        self._thread = threading.Thread(target=finish)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _attempt(self, step: int, *tasks: Callable[[], object]) -> str | None:
        try:
            for task in tasks:
                task()
        except Exception as error:  # orbax and tensorstore raise many kinds.
            system = _SYSTEM_ERROR.search(str(error))
            cause = system[1] if system else getattr(error, "strerror", None) or str(error)[:300]
            failure = f"Checkpoint {step} could not be saved: {cause}. Earlier ones are intact."
            if not self._run_dir.fault:  # That has a message of its own.
                warn(failure)
            return failure
        return None

    def _clear_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        # Where orbax itself meets a full disk, it prints a traceback for every array.
        newest = [
            self._folder / CHECKPOINTS / str(step)
            for step in checkpoints.steps_in(self._folder)[:1]
        ]
        size = sum(file.stat().st_size for folder in newest for file in folder.rglob("*"))
        if shutil.disk_usage(self._folder).free < size + 2**17:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _commit(self, staged: Checkpoint) -> None:
        self._run_dir.check()
        path, progress, listing, _ = staged
        if not self._has_read_back:
            small = [name for name, x in listing.items() if math.prod(x[0]) <= _MOST_READ_BACK]
            try:
                (path / checkpoints.ORBAX_INDEX).stat()
                staged.read(dict.fromkeys(small))
            except Exception as error:
                raise ValueError(f"it does not read back ({error})") from error
            self._has_read_back = True
        digests = {
            f.relative_to(path).as_posix(): checkpoints.hash_file(f, sync=True)
            for f in path.rglob("*")
            if f.is_file()
        }
        body = settings.to_json({"progress": progress, "arrays": listing, "files": digests})
        files.write_json(path / MANIFEST, body | {"sha256": checkpoints.hash_json(body)})
        folder = self._folder / CHECKPOINTS
        self._run_dir.check()
        folder.mkdir(exist_ok=True)
        if (folder / path.name).exists():
            files.replace(folder / path.name, self._staging / "replaced")
        files.replace(path, folder / path.name)
        files.write_json(self._folder / file_names.NEWEST, int(path.name))
        for old in checkpoints.steps_in(self._folder)[self._keep :]:
            # A rename, so that none is left half gone.
            files.replace(folder / str(old), self._staging / f"old_{old}")
