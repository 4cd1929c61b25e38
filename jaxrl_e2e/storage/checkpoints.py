"""Checkpoints: named arrays through orbax, under a manifest of checksums.

orbax restores a flipped bit in silence, and takes an empty folder for a checkpoint. So only one
whose files all match their manifest is read.
"""

import contextlib
import hashlib
import json
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxrl_e2e.backend import cluster, transfer
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import file_names, files
from jaxrl_e2e.storage.array_names import Arrays
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.file_names import CHECKPOINTS, MANIFEST
from jaxrl_e2e.storage.migrate.index import with_index
from jaxrl_e2e.system.errors import RunError
from jaxrl_e2e.system.streams import warn

ORBAX_INDEX = "manifest.ocdbt"  # orbax's index over the arrays of all processes.


class Checkpoint(NamedTuple):
    """A checkpoint whose files match their checksums.

    Attributes:
        path: Its folder.
        progress: The host loop's counters.
        arrays: The shape and dtype of each array, by stored name.
        is_collective: Whether all processes read it together, through process 0.
    """

    path: Path
    progress: Json
    arrays: Json
    is_collective: bool = False

    @property
    def step(self) -> int:
        return int(self.path.name)

    def read(self, targets: Arrays) -> Arrays:
        """These arrays, each on its target's devices, or on the host where the target is None."""
        if not self.is_collective or jax.process_count() == 1:
            return self._read_here(targets)
        arrays = transfer.from_leader(lambda: self._read_here(dict.fromkeys(targets)))
        return {
            name: x if targets[name] is None else cluster.put(x, targets[name].sharding)
            for name, x in arrays.items()
        }

    def _read_here(self, targets: Arrays) -> Arrays:
        import orbax.checkpoint as ocp
        from etils import epath

        if not targets:  # orbax cannot restore an empty tree.
            return {}

        def how(target: jax.ShapeDtypeStruct | None) -> ocp.RestoreArgs:
            if target is None:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=target.sharding, global_shape=target.shape)

        item = {name: jax.ShapeDtypeStruct(*self.arrays[name]) for name in targets}
        ways = {name: how(target) for name, target in targets.items()}
        arguments = ocp.args.PyTreeRestore(item, ways, partial_restore=True)
        readable = plain_path if (self.path / ORBAX_INDEX).exists() else with_index
        # A handler, unlike a checkpointer, waits for no other process.
        with without_orbax_logs(), readable(self.path.absolute()) as path:
            return ocp.PyTreeCheckpointHandler().restore(epath.Path(path), args=arguments)

    def on_host(self, prefixes: tuple[str, ...]) -> dict[str, np.ndarray]:
        return self.read({name: None for name in self.arrays if name.startswith(prefixes)})


@contextlib.contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """The folder, by a path that orbax cannot misread: it takes paths for globs and for URLs."""
    if re.fullmatch(r"([A-Z]:)?[\w/.~ -]+", folder.as_posix()) and "orbax" not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        link = Path(links, "folder")
        if sys.platform == "win32":  # There a symbolic link needs an administrator.
            import _winapi

            _winapi.CreateJunction(str(folder), str(link))
        else:
            link.symlink_to(folder)
        yield link


def steps_in(run_dir: Path) -> list[int]:
    """Newest first."""
    names = [path.name for path in (run_dir / CHECKPOINTS).glob("*")]
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def hash_file(path: Path, sync: bool = False) -> str:
    with open(path, "r+b" if sync else "rb") as file:
        if sync:
            files.sync(file)
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()


def hash_json(body: Json) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def verified(path: Path) -> Checkpoint:
    """Raises ValueError with what is wrong."""
    manifest = files.read_json(path / MANIFEST)
    if not isinstance(manifest, dict) or manifest.pop("sha256", None) != hash_json(manifest):
        raise ValueError("its manifest is missing or damaged" if path.exists() else "it is missing")
    buckets.fetch(path)
    for name, digest in manifest["files"].items():
        try:
            if hash_file(path / name) != digest:
                raise ValueError(f"{name} does not match its checksum")
        except OSError as error:
            raise ValueError(f"{name} cannot be read") from error
    return Checkpoint(Path(path), manifest["progress"], manifest["arrays"])


def newest_good(run_dir: Path, warn: Callable[[str], None] = warn) -> Checkpoint | None:
    """None only if the run has never saved."""
    last = files.read_json(run_dir / file_names.NEWEST)
    steps = sorted({*steps_in(run_dir), *([last] if isinstance(last, int) else [])}, reverse=True)
    faults = []
    for step in steps:
        try:
            checkpoint = verified(run_dir / CHECKPOINTS / str(step))
        except ValueError as error:
            faults.append(f"checkpoint {step} is damaged: {error}")
        else:
            for fault in faults:
                warn(f"In {run_dir}, {fault}. Falling back to checkpoint {step}.")
            return checkpoint
    if faults:
        raise RunError(
            f"{run_dir} has no good checkpoint ({'; '.join(faults)}). Restore one from a copy, or "
            "start anew in another --run_dir."
        )
    return None


def set_aside_after(run_dir: Path, step: int) -> None:
    """Damaged checkpoints are kept, but must not count as the newest."""
    for later in steps_in(run_dir):
        if later > step:
            kept = run_dir / file_names.DAMAGED / str(later)
            shutil.rmtree(kept, ignore_errors=True)
            kept.parent.mkdir(exist_ok=True)
            files.replace(run_dir / CHECKPOINTS / str(later), kept)
    if files.read_json(run_dir / file_names.NEWEST) != step:
        files.write_json(run_dir / file_names.NEWEST, step)


@contextlib.contextmanager
def without_orbax_logs() -> Iterator[None]:
    """We report failures ourselves. And absl would configure a root logger that has no handler."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname

    logger = logging.getLogger("absl")
    handler = (not logging.root.handlers and logging.lastResort) or logging.NullHandler()
    logger.addFilter(is_kept)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
        logging.root.removeHandler(handler)
