"""`breed`: one generation of a population whose members train as separate jobs."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxrl_e2e.backend import devices
from jaxrl_e2e.config import flagfiles, resolve
from jaxrl_e2e.config.options import CODE_FLAGS, Options
from jaxrl_e2e.core import ranges, references, schedules, settings
from jaxrl_e2e.core.settings import Json, setting
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.envs.suites import foreign
from jaxrl_e2e.evaluation import evaluate, trained
from jaxrl_e2e.storage import file_names, files, metric_log, scores, weights
from jaxrl_e2e.storage.array_names import storable
from jaxrl_e2e.system import locations, redaction, usercode
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.formatting import number, table
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training import build, init_from
from jaxrl_e2e.training.population import evolve, selection, uploads
from jaxrl_e2e.training.population.uploads import Upload, usable

_flag = functools.partial(setting, group="Breeding")
_MERGE = settings.describe(evolve.Evolution)["merge"]
# From other flags, and from `--init_from`: a job does not explore as if it started from scratch.
_DERIVED = ("batch_size", "epsilon_start", "entropy_target", "noise_hold")
_NOT_COMMON = ("run_dir", "seed", "init_from", "num_seeds")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Breeding:
    out: str | None = _flag(None, "The folder for the next jobs and for lineage.jsonl.", path=True)
    population: int | None = _flag(
        None, "How many jobs to write. Default: as many as there are files.", low=1, high=2**16
    )
    merge: str = _flag("select", _MERGE.help, choices=_MERGE.choices)
    episodes: int | None = _flag(
        None,
        "Score each file here on this many episodes. Default: believe its own score.",
        low=2,
        high=2**20,
    )
    max_megabytes: int = _flag(256, "The most that a file may hold, unpacked.", low=1)


def breed(
    names: Sequence[str], flags: Breeding, request: resolve.Request, texts: Mapping[str, str]
) -> None:
    """Check and rank the files, and write the next jobs.

    Args:
        names: The uploaded files.
        flags: The command's own.
        request: Flags of `train`, for the jobs. Only these may name code.
        texts: The ranges, by flag.
    """
    out = _check_out(names, flags)
    every = [uploads.read(name, flags.max_megabytes * 10**6) for name in dict.fromkeys(names)]
    try:
        given = _server_flags(request, usable(every))
        uploads.refuse_misfits(every, settings.to_json(given.values), given.agent_class)
        varied = evolve.parse_ranges(given.agent_class, texts, Breeding)
        descents = [upload.notes["descent"] for upload in _require_some(every)]
        generation = int(str(uploads.commonest([x["generation"] for x in descents])))
        if flags.episodes:
            _score(usable(every), _common_flags(usable(every), given), flags.episodes, generation)
        _refuse_unscored(every, is_measured=bool(flags.episodes))
        ranked = sorted(_require_some(every), key=lambda upload: -(upload.score or 0))
        common = _common_flags(ranked, given)
    finally:
        for upload in every:
            if upload.refused:
                warn(f"{upload.name} is refused: {upload.refused}.")

    count, first_seed = flags.population or len(every), given.values.get("seed", 0)
    random = np.random.default_rng([first_seed, generation])
    parents, floats = _next_generation(ranked, count, flags.merge == "average", varied, random)
    with files.writing(out):
        out.mkdir(parents=True, exist_ok=True)
        for job, job_parents in enumerate(parents):
            seed = (first_seed + 2**16 * (generation + 1) + job) % 2**31
            values = common | {name: floats[name][job] for name in varied} | {"seed": seed}
            _write_job(out / str(job), job_parents, values, generation + 1)
        for stale in [path for path in _job_files(out) if int(path.stem) >= count]:
            stale.unlink()
        _write_lineage(out / file_names.LINEAGE, every, parents, generation, varied)
    rows = [
        [x.name, number(x.score), ", ".join(map(str, _jobs_of(x, parents)[:16])) or "none"]
        for x in ranked[:32]
    ]
    print(table([["file", "score", "parent of the jobs"], *rows]))
    print(f"\nGeneration {generation + 1} is in {out}: N.npz and N.flags, for N up to {count - 1}.")


def _check_out(names: Sequence[str], flags: Breeding) -> Path:
    if not names or not flags.out:
        raise UsageError("Name the files and a folder: jaxrl-e2e breed uploads/*.npz --out=next")
    locations.refuse_url(flags.out)
    out = Path(flags.out).expanduser().resolve()
    if out.is_file() or (out / file_names.CONFIG).exists():
        raise UsageError(f"--out={flags.out} is a file or a run. Name a folder of its own.")
    if inside := [name for name in names if Path(name).resolve().parent == out]:
        raise UsageError(f"The jobs could replace {inside[0]}. Name another folder as --out.")
    lineage = out / file_names.LINEAGE
    others = [path for path in _job_files(out) if not _is_job(path)]
    rows = files.parse_lines(lineage, "generation", "file", "jobs")
    if others := others + [lineage] * any(row is None for _, row in rows):
        raise UsageError(
            f"{others[0]} was not written by breed, and the jobs could replace it. Name another "
            "folder as --out."
        )
    return out


def _job_files(out: Path) -> list[Path]:
    """The files that are named as a job's are."""
    return sorted(path for path in out.glob("*") if re.fullmatch(r"\d+\.(npz|flags)", path.name))


def _is_job(path: Path) -> bool:
    """Whether it is either file of a job. Its weights are written first."""
    try:
        is_named = path.suffix == ".npz" or flagfiles.BESIDE.encode() in path.read_bytes()
        return is_named and "job" in weights.read_npz(str(path.with_suffix(".npz")))[1]
    except Exception:  # Decompression and NumPy's parser raise many kinds.
        return False


def _require_some(every: Sequence[Upload]) -> list[Upload]:
    if not usable(every):
        raise UsageError("Every file was refused, so nothing is written.")
    return usable(every)


def _names_code(value: object) -> bool:
    return usercode.is_users(str(value)) or ":" in str(value) or bool(foreign.full_name(str(value)))


def _server_flags(request: resolve.Request, some: Sequence[Upload]) -> resolve.Given:
    """Checked as those of the server's agent, or else of the files' if that is built in."""
    theirs = uploads.commonest([upload.notes["flags"]["agent"] for upload in some])
    default = {} if theirs is None or _names_code(theirs) else {"agent": theirs}
    given = resolve.read(request._replace(values=default | dict(request.values)))
    if "env" in given.values:
        env = given.values["env"]
        env = foreign.name_under_other_python(env) if given.values.get("env_python") else env
        given.values["env"] = envs.full_name(env)
    return given


def _common_flags(some: Sequence[Upload], given: resolve.Given) -> Json:
    """The flags of all jobs: the server's, over those that most files have."""
    ours = {
        name: x for name, x in given.values.items() if name not in _NOT_COMMON and x is not None
    }
    theirs = uploads.common_flags(some, {*ours, *_DERIVED})
    if "num_minibatches" in theirs:
        theirs.pop("minibatch_size", None)
    flags = resolve.without_alternatives(theirs, ours) | settings.to_json(ours)
    for name in (name for name in flags if name not in ours):
        if name in CODE_FLAGS and _names_code(flags[name]):
            raise UsageError(
                f"The files name the code {flags[name]}, and nothing that a file names is run or "
                f"passed on. Give your own copy as --{name}."
            )
        if variable := re.search(redaction.REFERENCE, settings.text_of(flags[name])):
            raise UsageError(
                f"The files refer to {variable[0]} in --{name}, and no file may have a machine's "
                "environment read. Give that flag here."
            )
        if redaction.HIDDEN in settings.text_of(flags[name]):
            raise UsageError(f"The files leave a secret out of --{name}. Give that flag here.")
    references.refuse_secrets(flags)
    resolve.read(resolve.Request(flags))
    return flags


def _score(some: Sequence[Upload], flags: Json, episodes: int, generation: int) -> None:
    """All play the same episodes, with the server's own network."""
    shared = {
        name: flags[name] for name in ("env_python", "env_workers", "platform") if name in flags
    }
    options = settings.make(Options, shared | {"env": flags["env"], "seed": generation})
    with devices.use(options) as (device, *_):
        config = resolve.resolve(resolve.read(resolve.Request(flags)))
        with contextlib.closing(config.env):
            for team, shapes in build.update(config, device.platform).shapes.teams.items():
                of_team = weights.of_team(some[0].arrays, team)
                init_from.check(some[0].name, of_team, config.for_team(team), shapes.params)
        arrays = {name: np.stack([x.arrays[name] for x in some]) for name in some[0].arrays}
        floats = schedules.at(config.member_settings.hyper, 1.0)
        arrays |= storable({name: x[:1].repeat(len(some)) for name, x in floats.items()}, "hyper")
        arrays |= {"step": np.zeros(len(some), int), "diverged": np.zeros(len(some), bool)}
        code = trained.Code(True, config.options.agent, config.agent.network)
        run = trained.from_arrays(
            config.as_stored, config.flags["team"], arrays, code, device.platform
        )
        played = evaluate.play(run, options, evaluate.Evaluation(episodes=episodes), device)
    for upload, member in zip(some, played["members"], strict=True):
        returns, claimed = member["returns"], upload.score
        upload.score = metric_log.rounded(member["mean"])
        plausible = returns.max() + returns.std() + 0.1 * abs(member["mean"])
        if upload.notes["measure"] == scores.RETURN and claimed is not None and claimed > plausible:
            upload.refused = f"it claims {number(claimed)}, but scores {number(upload.score)} here"


def _refuse_unscored(every: Sequence[Upload], is_measured: bool) -> None:
    measure = uploads.commonest([upload.notes["measure"] for upload in usable(every)])
    for upload in usable(every):
        if upload.score is None and is_measured:
            upload.refused = "its return here is not finite"
        elif not is_measured and (upload.score is None or upload.notes["measure"] != measure):
            upload.refused = f"it has no {measure}; --episodes would score it here"


def _next_generation(
    ranked: Sequence[Upload],
    count: int,
    average: bool,
    varied: Mapping[str, ranges.Range],
    random: np.random.Generator,
) -> tuple[list[list[Upload]], dict[str, list[float]]]:
    """Each job's parents and floats.

    The best files are the members. With fewer files than jobs, the rest count as diverged.
    """
    members, points = ranked[:count], np.full(count, np.nan)
    points[: len(members)] = [upload.score for upload in members]
    parent, averaged = selection.choose(points, average, random)
    floats = {}
    for name, allowed in varied.items():
        values = [_within(allowed, upload.notes["flags"].get(name)) for upload in members]
        floats[name] = selection.mutate(allowed, values, parent, random)
    sources = [np.flatnonzero(averaged) if average else [source] for source in parent]
    return [[members[int(i)] for i in source] for source in sources], floats


def _within(allowed: ranges.Range, value: object) -> float:
    """The nearest value of a range. Its middle stands in for one that is not a number."""
    if not isinstance(value, int | float) or not abs(value) < 1e38:
        return allowed.at(0.5)
    if allowed.kind == "choice":
        return allowed.at(allowed.position_of(value))
    return min(max(float(value), allowed.values[0]), allowed.values[1])


def _write_job(stem: Path, parents: Sequence[Upload], flags: Json, generation: int) -> None:
    job = {"generation": generation, "parents": [parent.id for parent in parents]}
    notes = {name: x for name, x in parents[0].notes.items() if name in ("flags", "teams")}
    with files.replacing(stem.with_suffix(".npz")) as partial:
        weights.write_npz(
            partial, weights.mean_of([x.arrays for x in parents]), notes | {"job": job}
        )
    sizes = {n: "x".join(map(str, x)) for n, x in flags.items() if n.endswith("_sizes") and x}
    lines = flagfiles.lines_of(flags | sizes | {"init_from": flagfiles.BESIDE})
    with files.replacing(stem.with_suffix(".flags")) as partial:
        partial.write_text("\n".join(lines) + "\n", "utf-8")


def _jobs_of(upload: Upload, parents: Sequence[Sequence[Upload]]) -> list[int]:
    return [job for job, job_parents in enumerate(parents) if any(x is upload for x in job_parents)]


def _write_lineage(
    path: Path,
    every: Sequence[Upload],
    parents: Sequence[Sequence[Upload]],
    generation: int,
    varied: Mapping[str, ranges.Range],
) -> None:
    """A folder that is used again keeps the rows of its other generations."""
    rows = [x for x in files.read_lines(path, "generation") if x["generation"] != generation]
    for upload in every:
        row: Json = {"generation": generation, "file": upload.name, "refused": upload.refused}
        if not upload.refused:
            hyper = {n: _within(x, upload.notes["flags"].get(n)) for n, x in varied.items()}
            row |= {"id": upload.id, "parents": upload.notes["descent"]["parents"]}
            row |= {"score": upload.score, "claimed": upload.notes["score"], "hyper": hyper}
        rows.append(row | {"jobs": _jobs_of(upload, parents)})
    files.write_lines(path, rows)
