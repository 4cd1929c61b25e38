"""One member's weights and normaliser, as a run or an .npz file holds them."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.networks.images import input_divisor
from jaxrl_e2e.storage import checkpoints, file_names, migrate
from jaxrl_e2e.storage.array_names import ACTING, BEST, MOMENTS
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.storage.teams import array_name
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.streams import warn

Weights = dict[str, np.ndarray]


def _open(run_dir: Path, which: str | int, warn: Callable[[str], None]) -> Checkpoint:
    steps = checkpoints.steps_in(run_dir)
    if which in ("last", BEST):
        found = checkpoints.newest_good(run_dir, warn)
        if found is None:
            raise UsageError(f"{run_dir} has no checkpoint yet. Wait for its first, or resume it.")
        if which == BEST and f"{BEST}.score" not in found.arrays:
            raise UsageError(
                f"{run_dir} has no best checkpoint: it takes an evaluation, by --eval_every. "
                f"Choose last, or a step from {steps}."
            )
        return found
    if not str(which).isdecimal() or int(which) not in steps:
        raise UsageError(
            f"{run_dir} has no checkpoint {which}. Choose last, best, or a step from {steps}."
        )
    try:
        return checkpoints.verified(run_dir / file_names.CHECKPOINTS / str(int(which)))
    except ValueError as error:
        raise RunError(f"In {run_dir}, checkpoint {which} is damaged: {error}.") from error


def of_run(
    run_dir: Path, which: str | int, only_health: bool = False, teams: Sequence[str] = ()
) -> Weights:
    """Every member's weights, normalisers and floats, with its `step` and whether it `diverged`."""
    of_teams = [array_name(name, team) for team in teams for name in ACTING]
    while True:
        present = checkpoints.steps_in(run_dir)
        notes: list[str] = []
        try:
            checkpoint = _open(run_dir, which, notes.append)
            prefixes = (f"{BEST}.",) if which == BEST else (*(of_teams or ACTING), "hyper.")
            arrays = checkpoint.on_host(("health.cause", *(() if only_health else prefixes)))
            break
        except Exception:
            buckets.download(run_dir)
            if checkpoints.steps_in(run_dir) == present:  # Else a live run has just replaced it.
                raise
    for note in notes:
        warn(note)
    cause = arrays.pop("health.cause")
    status = {"step": np.full(len(cause), checkpoint.step), "diverged": cause > 0}
    return status | {name.removeprefix(f"{BEST}."): np.asarray(x) for name, x in arrays.items()}


def split_member(source: str) -> tuple[str, str]:
    """The run and the member in DIR or DIR@MEMBER."""
    folder, at, member = source.rpartition("@")
    return (folder, member) if at and not Path(source).exists() else (source, "0")


def check_member(weights: Weights, member: int | str) -> int:
    count = len(weights["step"])
    if not str(member).isdecimal() or int(member) >= count:
        raise UsageError(f"There is no member {member}: the run has members 0 to {count - 1}.")
    return int(member)


def of_member(weights: Weights, member: int | str) -> Weights:
    """What `--init_from` takes of one member."""
    number = check_member(weights, member)
    return {name: x[number] for name, x in weights.items() if name.startswith(ACTING)}


def input_divisors(config: Json) -> list[float]:
    """What each box of an observation is divided by, if they are not standardised."""
    parts = spaces.leaves(spaces.from_json(config["spaces"]["observation"]))
    boxes = (part for part in parts if isinstance(part, spaces.Box) and not config["normalize_obs"])
    return [input_divisor(box, config["scale_float_images"]) for box in boxes]


def mean_of(members: Sequence[Weights]) -> Weights:
    """Of the arrays that all have."""
    shared = set.intersection(*map(set, members))
    stacks = {name: np.stack([x[name] for x in members]).astype(np.float64) for name in shared}
    mean = {name: stack.mean(0) for name, stack in stacks.items()}
    for name in shared:  # The variance of a mixture includes the spread of its means.
        if name.startswith(MOMENTS) and name.endswith(".variance.high"):
            mean[name] = mean[name] + stacks[name.replace(".variance.", ".mean.")].var(0)
    first = members[0]  # An agent's state may hold counts and keys, which have no mean.
    return {
        n: np.asarray(x, np.float32) if first[n].dtype.kind == "f" else first[n]
        for n, x in mean.items()
    }


def not_finite(weights: Weights) -> str | None:
    """The name of an array that holds anything but numbers that float32 can hold."""
    largest = np.finfo(np.float32).max
    bad = (
        n
        for n, x in weights.items()
        if x.dtype.kind not in "bfiu" or not (abs(x.astype(float)) <= largest).all()
    )
    return next(bad, None)


def digest(weights: Weights) -> str:
    """A short name for these very weights."""
    data = b"".join(weights[name].tobytes() for name in sorted(weights))
    return hashlib.sha256(data).hexdigest()[:12]


def write_npz(path: Path, weights: Weights, notes: Json) -> None:
    """The notes go into the archive's comment, so that every entry stays an array of floats."""
    arrays: Json = weights
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)
    comment = json.dumps(notes).encode()
    if len(comment) > zipfile.ZIP_MAX_COMMENT:
        warn("The run's flags are too long for the file, so `breed` cannot use it.")
        flags = {name: x for name, x in notes["flags"].items() if not name.startswith("env_")}
        comment = json.dumps({"revision": notes["revision"], "flags": flags}).encode()
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = comment


def read_npz(path: str | BinaryIO) -> tuple[Weights, Json]:
    """The weights and their notes, which have at least some of the `flags` that trained them."""
    with np.load(path) as file:
        weights = {name: np.asarray(file[name]) for name in file if name.startswith(ACTING)}
        comment = file.zip.comment
    return weights, migrate.notes(json.loads(comment) if comment.startswith(b'{"') else {})
