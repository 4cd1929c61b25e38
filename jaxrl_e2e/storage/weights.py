"""Weights and normalisers, as a run or an .npz file holds them, and that file's notes."""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxrl_e2e.config import demonstrations
from jaxrl_e2e.config.options import OPERATIONAL
from jaxrl_e2e.config.stored import METADATA, StoredRun
from jaxrl_e2e.core import schedules, spaces
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX, SOLE_TEAM
from jaxrl_e2e.networks.images import input_divisor
from jaxrl_e2e.storage import checkpoints, directory, file_names, metric_log, scores
from jaxrl_e2e.storage.array_names import ACTING, BEST, name_in_run, nested
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.storage.migrate import records
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.streams import warn

Weights = dict[str, np.ndarray]
OF_ONE_RUN = {*OPERATIONAL, *METADATA, "seed", "num_seeds", "init_from", "frozen_teams"}
OF_ONE_RUN |= {"demonstrations", *demonstrations.FLAGS}
_OF_A_POLICY = re.compile(r"learner\.([\w-]+\.)?(params|moments|state)\.")  # Of any team.


def of_team(weights: Weights, team: str) -> Weights:
    """A run's arrays without other teams' learners, and named as those of a sole team."""
    own = name_in_run("learner.", team)
    return {
        name.replace(own, "learner.", 1): x
        for name, x in weights.items()
        if name.startswith(own) or not name.startswith("learner.")
    }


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


def of_run(run_dir: Path, which: str | int, teams: Iterable[str] = (SOLE_TEAM,)) -> Weights:
    """Every member's floats, `step`, whether it `diverged`, and the weights of these teams."""
    of_teams = [name_in_run(name, team) for team in teams for name in ACTING]
    while True:
        present = checkpoints.steps_in(run_dir)
        notes: list[str] = []
        try:
            checkpoint = _open(run_dir, which, notes.append)
            prefixes = (f"{BEST}.",) if which == BEST else (*of_teams, "hyper.")
            arrays = checkpoint.on_host(("health.cause", *prefixes))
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
    return {name: x[number] for name, x in weights.items() if _OF_A_POLICY.match(name)}


def input_divisors(flags: Json, observation: spaces.Space) -> list[float]:
    """What a run with these flags divides each box by, unless it standardises them."""
    if flags["normalize_obs"]:
        return []
    boxes = (part for part in spaces.leaves(observation) if isinstance(part, spaces.Box))
    return [input_divisor(box, flags["scale_float_images"]) for box in boxes]


def mean_of(members: Sequence[Weights]) -> Weights:
    """Of the arrays that all have."""
    shared = set.intersection(*map(set, members))
    stacks = {name: np.stack([x[name] for x in members]).astype(np.float64) for name in shared}
    mean = {name: stack.mean(0) for name, stack in stacks.items()}
    for name in shared:  # The variance of a mixture includes the spread of its means.
        if ".moments." in name and name.endswith(".variance.high"):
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


def notes_of(run: StoredRun, team: str | None, weights: Weights, member: int) -> Json:
    """What a member's weights compute: its flags, with its own value of any that vary.

    `team` is None for the weights of all teams. If there are several, the notes have `teams`.
    """
    flags = {name: x for name, x in run.flags.items() if name not in OF_ONE_RUN}
    flags |= {"env_params": dict(flags["env_params"] or {})}
    floats = {name: metric_log.shortest(x[member]) for name, x in nested(weights, "hyper").items()}
    for name, value in schedules.from_floats(floats).items():
        owner = flags["env_params"] if name.startswith(ENV_PREFIX) else flags
        owner[name.removeprefix(ENV_PREFIX)] = value if isinstance(value, float) else str(value)
    divisors = {name: input_divisors(run.flags, x.observation) for name, x in run.teams.items()}
    if team:
        own_floats = (run.options.team_settings or {}).get(team, {})
        flags |= own_floats | {"team": team, "team_settings": None}
    return {
        "flags": directory.without_secrets(flags),
        "acts_as": run.flags["agent"] if run.own_network else run.base_agent,
        "divisors": divisors[team or run.scored_team],
        "source_files": run.source_files,
    } | ({"teams": divisors} if team is None and SOLE_TEAM not in run.teams else {})


def notes_for_breeding(run: StoredRun, weights: Weights, member: int) -> Json:
    """A member's score by the step of these weights, and its descent."""
    step = int(weights["step"][member])
    rows = [row for row in metric_log.read_rows(run.folder) if row["step"] <= step]
    rated = [scores.RATING] if rows and scores.RATING in rows[0] else []
    results = scores.of_members(rows, len(weights["step"]), step, [*rated, scores.RETURN])
    measure = scores.measure_of(results)
    return {
        "step": step,
        "measure": measure,
        "score": results[member][measure],
        "descent": run.descent or {"generation": 0, "parents": []},
    }


def write_npz(path: Path, weights: Weights, notes: Json) -> None:
    """The notes go into the archive's comment, so that every entry stays an array of floats."""
    arrays: Json = weights
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)
    stamp = {"revision": records.REVISION}
    comment = json.dumps(stamp | notes).encode()
    if len(comment) > zipfile.ZIP_MAX_COMMENT:
        warn("The run's flags are too long for the file, so `breed` cannot use it.")
        flags = {name: x for name, x in notes["flags"].items() if not name.startswith("env_")}
        comment = json.dumps(stamp | {"flags": flags}).encode()
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = comment


def read_npz(path: str | BinaryIO) -> tuple[Weights, Json]:
    """The weights and their notes, which have at least some of the `flags` that trained them."""
    with np.load(path) as file:
        weights = {name: np.asarray(file[name]) for name in file if _OF_A_POLICY.match(name)}
        comment = file.zip.comment
    return weights, records.notes(json.loads(comment) if comment.startswith(b'{"') else {})
