"""`search`: from what the user gave, through the trials, to the winner's second run."""

import contextlib
import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from jaxrl_e2e import backend
from jaxrl_e2e.backend import hardware
from jaxrl_e2e.config import flagfiles, trust
from jaxrl_e2e.config.options import OPERATIONAL, Options
from jaxrl_e2e.config.resolve import Request
from jaxrl_e2e.config.stored import FORMAT
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.searching import curves, importance, progress, workers
from jaxrl_e2e.searching.scheduler import Scheduler
from jaxrl_e2e.searching.space import SearchSpace, check_trials, define, reproducible
from jaxrl_e2e.searching.study import FINISHED, RUNNING, Study
from jaxrl_e2e.storage import directory, file_names, files, runs
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.system import locations, redaction
from jaxrl_e2e.system.errors import RunError, UsageError, require
from jaxrl_e2e.system.formatting import number, plural, table
from jaxrl_e2e.system.signals import Stopper
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training.output.console import Console
from jaxrl_e2e.training.train import Outcome

BEST = "best.flags"
MOST_LISTED = 12  # Trials in the closing table, unless they are a grid's.


def search(request: Request, flags: Mapping[str, object], texts: Mapping[str, str]) -> Outcome:
    """Start, resume or join a search. Takes the arguments of `define`.

    Returns:
        Its summary has only the status: finished or stopped.
    """
    options = settings.make(Options, request.values)
    folder = directory.absolute(options.run_dir) if options.run_dir else None
    stored = runs.open_search(folder) if folder else None
    if stored:
        trust.require(stored.flags, request.values, folder, options.trust_code, stored.is_own)
        trust.require(stored.ranges, texts, folder, options.trust_code, stored.is_own)
    space = define(request, flags, texts, stored)
    require("optuna", "search")
    if stored and bool(stored.storage) != bool(space.search.storage):
        where = f"{stored.storage}. Give --storage again" if stored.storage else "its folder"
        raise UsageError(f"The search in {folder} keeps its study in {where}.")
    platform, present = hardware.find_devices(options.platform)
    allocated = workers.allocate(options, space.search.workers, platform, present)[: space.trials]
    per_worker = space.search.trials_per_worker or backend.tuning_for(platform).trials_per_worker
    per_worker = min(per_worker, math.ceil(space.trials / len(allocated)))
    console = Console(silent=options.quiet)
    with Stopper(options.max_minutes) as stopper, contextlib.ExitStack() as cleanup:
        pool = cleanup.enter_context(
            contextlib.closing(workers.WorkerPool(allocated, space.objects))
        )
        for worker in range(len(allocated)):  # Their imports overlap the check.
            pool.start(worker)
        space = check_trials(space)
        if folder:
            cleanup.enter_context(buckets.leased(folder))
        run_dir, study = _open(space, folder)
        cleanup.callback(run_dir.close)
        console.say(_overview(space, len(allocated), per_worker, platform, run_dir.path))
        scheduler = Scheduler(space, study, pool, run_dir, stopper, per_worker)
        if ended := [row for row in scheduler.write_trials() if row["status"] != RUNNING]:
            console.say(
                f"Resuming: {len(ended)} trials have ended ({progress.status_counts(ended)})."
            )
        names, minimize = list(space.ranges), space.search.minimize
        progress_table = progress.ProgressTable(names, space.trials, minimize, options.quiet)
        with contextlib.closing(progress_table):
            scheduler.run(progress_table)
        status = _conclude(space, study, scheduler, run_dir, console)
        return Outcome(run_dir.path, {"status": status}, stopper.signal)


def _open(space: SearchSpace, folder: Path | None) -> tuple[RunDir, Study]:
    url, folder_id = space.search.storage, os.urandom(8).hex()
    if url:  # A wrong URL leaves no folder behind.
        Study(space, RunDir(Path(), is_writer=False), folder_id)
    folder = folder or Path(directory.new_folder(space.fixed.get("env", "grid"), "search"))
    with directory.claimed(folder, patience=60), files.writing(folder):
        run_dir = RunDir(folder)
        stored = runs.open_search(folder)  # Another machine may have been first.
        folder_id = stored.id if stored else folder_id
        config = {"command": "search", "id": folder_id} | space.config()
        config |= {"defaults": space.defaults, "storage": url and redaction.redact(url)}
        if not stored:  # First, or a kill would leave a folder that is not a run's.
            runs.write_config(folder, config)
        study = Study(space, run_dir, folder_id)
        study.check_code()
        if stored:  # Only once the study has accepted the flags.
            runs.write_config(folder, config)
        (folder / file_names.SUMMARY).unlink(missing_ok=True)
        run_dir.publish()
    return run_dir, study


def _overview(
    space: SearchSpace, num_workers: int, per_worker: int, platform: str, folder: Path
) -> str:
    flags, seeds = space.search, space.fixed.get("num_seeds", 1)
    how = "a grid" if flags.grid else f"sampler {flags.sampler}, pruner {flags.pruner}"
    measure = (
        flags.metric or "episode_return (reward_per_step if no episode ends; in self-play, rating)"
    )
    rows = [["Search", f"{space.trials} trials of {plural(seeds, 'seed')}; {how}"]]
    for name, allowed in space.ranges.items():
        around = f", around the default {space.defaults[name]}" if space.has_default_ranges else ""
        rows.append([f"--{name}", redaction.redact(str(allowed)) + around])
    rows += [["Score", f"{'lowest' if flags.minimize else 'highest'} IQM of the late {measure}"]]
    joint = f", each with up to {per_worker} trials as one run" if per_worker > 1 else ""
    return table([*rows, ["Workers", f"{num_workers}, on {platform}{joint}"], ["Run", str(folder)]])


def _conclude(
    space: SearchSpace, study: Study, scheduler: Scheduler, run_dir: RunDir, console: Console
) -> str:
    folder = run_dir.path
    rows, grid = scheduler.write_trials(), space.search.grid
    order = progress.ranked(rows, space.search.minimize)
    listed = rows if grid else order[:MOST_LISTED]
    console.say(f"\n{progress.trial_table(listed, list(space.ranges), study.measure)}")
    console.say(f"\nTrials: {progress.status_counts(rows) or 'none'}.")
    best = dict(order[0]) if order and order[0]["status"] == FINISHED else None
    if best:
        best["flags"] = study.flags_of(best["trial"])
        given = space.defaults | space.fixed | best["flags"]
        flags = {n: v for n, v in given.items() if n not in OPERATIONAL}
        flags = redaction.redact(reproducible(flags, space), only_plain=True)
        heading = f"# Trial {best['trial']}: {study.measure} {best['score']} in the search."
        with run_dir.shared(), files.replacing(folder / BEST) as partial:
            partial.write_text("\n".join([heading, *flagfiles.lines_of(flags), ""]), "utf-8")
    elsewhere = sum(row["status"] == RUNNING for row in rows)
    lock = None if elsewhere or scheduler.stopping else study.lock("winner")
    if lock is None and not scheduler.stopping:
        console.say("Other machines are still at work. The last of them runs the winner again.")
        return "finished"
    if best and lock:
        best |= _second_run(space, best, scheduler, folder, console)
        lock.release()
    status = "stopped" if scheduler.stopping else "finished" if best else "failed"
    summary: Json = {"format": FORMAT, "status": status, "measure": study.measure}
    summary["importance"] = None
    if status == "finished" and "env" not in space.ranges:
        summary["importance"] = importance.of_search(
            rows, study.curves(), space.ranges, study.measure, space.search.minimize
        )
    with run_dir.shared():
        files.write_json(folder / file_names.SUMMARY, summary | {"best": redaction.redact(best)})
    run_dir.publish()
    if scheduler.stopping:
        again = " --storage=..." if space.search.storage else ""
        console.say(f"Stopped by {scheduler.stopping} and saved.")
        console.say(f"To resume: {directory.command_line('search', 'run_dir', folder)}{again}")
    elif best is None:
        causes = [row["cause"] for row in rows if "cause" in row] or ["All were pruned."]
        raise RunError(f"No trial finished. Of the last: {causes[-1]}")
    else:
        if summary["importance"]:
            console.say(f"\n{progress.importance_table(summary['importance'])}\n")
        if space.has_default_ranges:
            console.say(_against_defaults(rows[0], best, study))
        _announce(space, best, study.measure, folder, console)
    return status


def _second_run(
    space: SearchSpace, best: Json, scheduler: Scheduler, folder: Path, console: Console
) -> Json:
    """The best of many noisy scores is too high, so the winner gets seeds that no trial had."""
    used, count = space.fixed.get("num_seeds", 1), space.search.fresh_seeds
    count, first = used if count is None else count, space.fixed.get("seed", 0) + used
    if not count or "env" in space.ranges:
        return {}
    console.say(f"Running trial {best['trial']} again on {plural(count, 'fresh seed')}.")
    run_dir = folder / "winner" / f"{best['trial']}_{count}_seeds"
    result = scheduler.run_outside_study(
        best["flags"] | {"seed": first, "num_seeds": count}, run_dir
    )
    if "cause" in result and result["status"] != "stopped":
        warn(f"On fresh seeds the winner {result['status']}. {progress.last_line(result['cause'])}")
    fresh = {"seeds": list(range(first, first + count)), "run_dir": str(run_dir)}
    return {"fresh": fresh | {"status": result["status"], "score": result["score"]}}


def _against_defaults(first: Json, best: Json, study: Study) -> str:
    """How the first trial, which has the default settings, compares with the winner."""
    text = "Trial 0 has the default settings"
    if best["trial"] == 0 or "cause" in first:
        return f"{text}, and {'won' if best['trial'] == 0 else 'failed'}."
    known = study.curves()
    tenth = curves.reached(known[0])
    measure, scores = curves.compared(
        {n: known[n] for n in (0, best["trial"])}, tenth, study.measure
    )
    ours, theirs = number(scores.get(0)), number(scores.get(best["trial"]))
    return (
        f"{text}. At {10 * tenth}% of training its {measure} was {ours}, and the winner's {theirs}."
    )


def _announce(
    space: SearchSpace, best: Json, measure: str | None, folder: Path, console: Console
) -> None:
    if "env" in space.ranges:
        report = shlex.join(["jaxrl-e2e", "report", str(folder)])
        console.say(f"Scores on different envs do not compare. See: {report}")
        return
    text = f"Best: trial {best['trial']}, {measure} {number(best['score'])} in the search"
    if "fresh" in best:
        text += f" (biased by its selection), {number(best['fresh']['score'])} on fresh seeds"
    how = directory.command_line("train", "flagfile", folder / BEST)
    if locations.is_in_bucket(folder):
        how = f"download {folder / BEST}, and run jaxrl-e2e train --flagfile={BEST}"
    console.say(f"{text}.\nTo train it: {how}")
