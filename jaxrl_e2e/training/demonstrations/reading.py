"""Logs as flat arrays by name, such as `action` and `observation.goal`, from wherever they are."""

import hashlib
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import jax
import numpy as np

from jaxrl_e2e.backend import resources
from jaxrl_e2e.config.demonstrations import MINARI, Logs, is_minari
from jaxrl_e2e.core import masks, spaces
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, require
from jaxrl_e2e.system.formatting import readable_bytes

FIELDS = "observation", "action", "reward", "terminated", "truncated", "next_observation"
_FIELDS = *FIELDS, spaces.MASK_KEY, "valid"
_UNREADABLE = OSError, ValueError, EOFError, pickle.PickleError, zipfile.BadZipFile, zlib.error
_COPIES = 3  # As they are read, as a replay, and on the devices.
_OF_ARRAYS = {"_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"}


def read(source: str, step_bytes: int) -> Logs:
    """From FILE.npz or minari/ID. `step_bytes` is the size of an observation and an action."""
    if source.startswith(usercode.IN_MEMORY):
        raise UsageError("The run's were given from Python. Give them again, as demonstrations=.")
    try:
        return of_mapping(_minari(source, step_bytes) if is_minari(source) else _npz(source))
    except UsageError:
        raise
    except _UNREADABLE as error:
        raise UsageError(
            f"They cannot be read: {error}. Give {MINARI}ID for a dataset on this machine, or a "
            "file from np.savez(FILE, **rl.rollout(policy))."
        ) from error


def of_mapping(fields: Mapping[str, object]) -> Logs:
    """From the result of `rl.rollout`, or a dict like it. Other entries are left out."""
    known = {name: fields[name] for name in fields if str(name).partition(".")[0] in _FIELDS}
    logs = dict(part for name, x in known.items() for part in _flat(name, x))
    _check_size(sum(x.nbytes for x in logs.values()))
    return logs


def digest(logs: Logs) -> str:
    """A short name for these very arrays."""
    hashed = hashlib.sha256()
    for name in sorted(logs):
        hashed.update(np.ascontiguousarray(logs[name]).data)
    return hashed.hexdigest()[:12]


def _flat(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list) and value and _has_parts(value[0]):  # One for each step.
        rows = list(map(spaces.parts_of, value))
        value = {key: [row.get(key) for row in rows] for key in rows[0]}
    if isinstance(value, Mapping | tuple):
        for key, part in spaces.parts_of(value).items():
            yield from _flat(f"{name}.{key}", part)
    elif value is not None:
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise UsageError(f"The logs' {name} must be an array of numbers, with a row per step.")
        yield name, array


def _has_parts(row: object) -> bool:
    """A tuple of numbers may also be a plain vector, and is read as one."""
    return isinstance(row, Mapping) or (isinstance(row, tuple) and any(map(np.ndim, row)))


def _check_size(size: int) -> None:
    available = resources.host_memory()
    if _COPIES * size > available:
        raise UsageError(
            f"The logs are too large for memory: they take {readable_bytes(size)}, loading needs "
            f"{_COPIES} times that, and there is {readable_bytes(available)}. Give a part of them."
        )


def _npz(path: str) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        entries = [x for x in archive.infolist() if x.filename.partition(".")[0] in _FIELDS]
        if not entries:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            raise UsageError(f"The file has the arrays {names}. Name them {', '.join(FIELDS)}.")
        _check_size(sum(entry.file_size for entry in entries))
        return {x.filename.removesuffix(".npy"): _npy(archive.open(x)) for x in entries}


def _npy(file: IO[bytes]) -> np.ndarray:
    """`np.savez` pickles None and dicts. `np.load` would either refuse those, or run any code."""
    with file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        if is_first_version and np.lib.format.read_array_header_1_0(file)[2].hasobject:
            return _ArraysOnly(file).load()
        file.seek(0)
        return np.lib.format.read_array(file)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_of_arrays = module.partition(".")[0] == "numpy" and name in _OF_ARRAYS
        if is_of_arrays or (module, name) == ("collections", "OrderedDict"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and not only NumPy's arrays")


def _minari(source: str, step_bytes: int) -> dict[str, object]:
    dataset = require("minari", "data").load_dataset(source.removeprefix(MINARI), download=False)
    _check_size(2 * dataset.total_steps * step_bytes)

    def steps_of(episode: Any) -> dict[str, object]:
        is_last = np.arange(len(episode)) == len(episode) - 1
        mask = masks.find(episode.observations, episode.infos)
        return {
            "observation": jax.tree.map(lambda x: x[:-1], episode.observations),
            "next_observation": jax.tree.map(lambda x: x[1:], episode.observations),
            spaces.MASK_KEY: jax.tree.map(lambda x: x[:-1], mask),
            "action": episode.actions,
            "reward": episode.rewards,
            "terminated": episode.terminations,
            "truncated": is_last,
        }

    episodes = [steps_of(episode) for episode in dataset.iterate_episodes()]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *episodes) if episodes else {}
