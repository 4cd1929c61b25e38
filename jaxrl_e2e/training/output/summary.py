"""The end of a run: summary.json, and the closing table."""

import dataclasses
from pathlib import Path

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.stored import FORMAT
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.program.metrics import ACHIEVEMENT, EPISODE_COST, team_column
from jaxrl_e2e.program.state import CAUSES, State
from jaxrl_e2e.storage import directory, file_names, files, metric_log, scores, snapshot
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.system.errors import RunError
from jaxrl_e2e.system.formatting import count, number, table
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training.hooks.base import Start
from jaxrl_e2e.training.output.console import Console
from jaxrl_e2e.training.output.health import MemberStatus
from jaxrl_e2e.training.verdict.headline import headline
from jaxrl_e2e.training.verdict.judge import Judge

_MOST_RANKED = 16


@dataclasses.dataclass
class Progress:
    """The host's part of a run's state. A checkpoint stores it under these names.

    Attributes:
        metrics: The names of the rows of `Members.sums`.
        update: Updates done. Python's integers count steps without overflow.
        logged: The update of the latest log point.
        seconds: Of training, over all invocations.
        compile_seconds: Of compiling, over all invocations.
        pretrained: Blocks of pretraining done.
        logs: A hash of any demonstrations.
    """

    metrics: list[str]
    update: int = 0
    logged: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    pretrained: int = 0
    logs: str | None = None


def speeds(config: Config, steps_per_second: float) -> Json:
    frames = steps_per_second * config.env.frames_per_step
    return {"steps_per_second": round(steps_per_second, 1), "frames_per_second": round(frames, 1)}


def _other_scores(config: Config) -> list[str]:
    teams = [team_column(name, scores.RETURN) for name in config.env.named_teams]
    achievements = [key for key in config.env.info_keys if key.startswith(ACHIEVEMENT)]
    others = teams + achievements + [EPISODE_COST] * config.env.counts_cost
    return [scores.WIN_RATE, scores.RATING] if config.rates_by_matches else others


def write(
    start: Start, state: State, progress: Progress, ending: Json, judge: Judge | None
) -> Json:
    """Write summary.json, and return it.

    Args:
        start: Has the run's config and its folder.
        state: After the last update.
        progress: At the same point.
        ending: The status, and any reason for it.
        judge: Gives the verdict. None for a run that gets none.
    """
    config, run_dir = start.config, start.run_dir
    params, hyper = cluster.fetch(
        ({name: x.params for name, x in state.learners.items()}, state.members.hyper)
    )
    status, steps = MemberStatus.of(state), progress.update * config.batch_size

    def write_file() -> Json:
        members = settings.to_json(config.members())
        results = scores.of_members(
            metric_log.read_rows(run_dir.path), len(members), steps, _other_scores(config)
        )
        unlogged = metric_log.rows_from(
            status.sums, progress.metrics, config.env.scored.num_agents, {}
        )
        for i, member in enumerate(members):
            member |= {"status": "diverged" if status.cause[i] else "ok", **results[i]}
            member["episodes"] += (
                unlogged[i]["episodes"] if progress.logged != progress.update else 0
            )
            member["hyper"] |= {
                name: metric_log.shortest(hyper[name][i]) for name in config.initial_hyper
            }
            member["params_sha256"] = snapshot.params_sha256(params, i)
            if status.cause[i]:
                member["diverged_step"] = int(status.diverged_at[i]) * config.batch_size
                member["cause"] = CAUSES[status.cause[i]]
        result = {"format": FORMAT, **ending, "steps": steps}
        result |= speeds(
            config, steps * len(members) / progress.seconds if progress.seconds else 0.0
        )
        result |= {
            name: round(getattr(progress, name), 3) for name in ("seconds", "compile_seconds")
        }
        result["members"] = members
        result |= judge.verdict(result) if judge else {}
        _store(result, run_dir)  # Already now, in case playing the baselines kills the process.
        if judge and judge.measure_baselines(result):
            result |= judge.verdict(result)
            _store(result, run_dir)
        return result

    return cluster.by_leader(write_file)


def _store(result: Json, run_dir: RunDir) -> None:
    try:
        run_dir.check()
        files.write_json(run_dir.path / file_names.SUMMARY, result)
        buckets.upload(run_dir.path)
    except OSError as error:
        failure = f"{file_names.SUMMARY} could not be written: {error.strerror}."
        if result["status"] != "failed":
            raise RunError(f"{failure} Run the same command again.") from error
        warn(failure)


def show(config: Config, result: Json, folder: Path, console: Console) -> None:
    if not config.num_updates and result["status"] == "finished":
        console.say(
            f"\nLearned from the demonstrations alone, in {result['seconds']:,.1f} s. For its "
            f"score: {directory.command_line('evaluate', 'run_dir', folder)} --greedy"
        )
        return
    console.say(f"\n{closing_table(config, result['members'])}\n")
    show_verdict(result, console)
    speed = f"{result['steps']:,} steps per member in {result['seconds']:,.1f} s"
    speed += f", at {count(result['steps_per_second'])} steps/s"
    if result["status"] == "finished":
        console.say(f"Finished {speed}. The run is in {folder}")
    else:
        console.say(f"Stopped by {result['reason']} and saved, after {speed}.")
        console.say(f"To resume: {directory.command_line(config.command, 'run_dir', folder)}")


def show_verdict(result: Json, console: Console) -> None:
    """Nothing for a summary without one, such as that of an earlier release."""
    if "diagnosis" in result:
        findings = [f"- {finding['text']}" for finding in result["diagnosis"]]
        console.say("\n".join([f"Verdict: {headline(result)}.", *findings, ""]))


def closing_table(config: Config, members: list[Json]) -> str:
    return (
        _by_rank(members, list(config.initial_hyper)) if config.evolution else _by_setting(members)
    )


def _score_cell(member: Json, measure: str) -> str:
    return number(member[measure]) if member["status"] == "ok" else "diverged"


def _known(members: list[Json], measure: str) -> list[float]:
    return [m[measure] for m in members if m["status"] == "ok" and m[measure] is not None]


def _iqm_of(members: list[Json], measure: str) -> str:
    known = _known(members, measure)
    return number(scores.iqm(known) if known else None)


def _by_rank(members: list[Json], varied: list[str]) -> str:
    """One line for each of a population's best members."""
    key = scores.measure_of(members)
    ranked = sorted(members, key=lambda m: (m["status"] != "ok", m[key] is None, -(m[key] or 0)))
    rows = [
        [m["member"], _score_cell(m, key), *(f"{m['hyper'][name]:.4g}" for name in varied)]
        for m in ranked[:_MOST_RANKED]
    ]
    more = f"\n... and {len(ranked) - len(rows)} more" if len(ranked) > len(rows) else ""
    return table([["member", key, *varied], *rows]) + more


def _by_setting(members: list[Json]) -> str:
    """One line for each setting of the hyperparameters."""
    swept = [n for n in members[0]["hyper"] if len({m["hyper"][n] for m in members}) > 1]
    key = scores.measure_of(members)
    groups: dict[tuple[float, ...], list[Json]] = {}
    for member in members:
        groups.setdefault(tuple(member["hyper"][name] for name in swept), []).append(member)
    shown = scores.WIN_RATE, metric_log.CRAFTER_SCORE, "team/", EPISODE_COST
    others = [name for name in members[0] if name.startswith(shown)]
    rows: list[list[object]] = [[*swept, "seeds", *others, f"{key} (IQM)", "by seed"]]
    for values, group in groups.items():
        known = _known(group, key)
        cells = [_score_cell(m, key) for m in group]
        if len(group) > 10:
            lost = cells.count("diverged")
            cells = [f"{number(min(known))} to {number(max(known))}"] if known else []
            cells += [f"({lost} diverged)"] if lost else []
        rows.append(
            [
                *(x if isinstance(x, str) else f"{x:g}" for x in values),
                len(group),
                *(_iqm_of(group, name) for name in others),
                _iqm_of(group, key),
                " ".join(cells),
            ]
        )
    return table(rows)
