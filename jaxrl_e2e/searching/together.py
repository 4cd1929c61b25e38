"""Trials that differ only in floats, trained as the members of one run.

When that run has ended, each trial gets a run directory of its own, as if it had trained alone.
"""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import (
    checkpoints,
    directory,
    file_names,
    files,
    metric_log,
    runs,
    stored_policy,
)
from jaxrl_e2e.storage.saver import Saver
from jaxrl_e2e.system.errors import RunError


def joint_config(first: Config, trials: Sequence[Json], stored: StoredRun | None) -> Config:
    """The first trial's config, with the seeds of every trial as members."""
    seeds = first.options.num_seeds
    by_member = {
        name: [flags.get(name, value) for flags in trials for _ in range(seeds)]
        for name, (value,) in first.hyper.items()
        if not schedules.is_schedule(value)
    }
    # One float is swept to make the members. `initial_hyper` then gives each its values.
    swept = next(iter(by_member))
    agent = first.agent.replace(**{swept: tuple(by_member[swept][::seeds])})
    return dataclasses.replace(first, agent=agent, initial_hyper=by_member, stored=stored)


def separate(joint: Path, config: Config, trials: Sequence[Json]) -> None:
    """Write each trial's run directory from the joint run, which must have ended."""
    checkpoint, seeds = checkpoints.newest_good(joint), config.options.num_seeds
    assert checkpoint is not None
    arrays, rows = checkpoint.on_host(("",)), list(metric_log.read_rows(joint))
    stored, summary = runs.open_run(joint).record, directory.read_summary(joint)
    for number, flags in enumerate(trials):
        own, folder = slice(number * seeds, (number + 1) * seeds), Path(flags["run_dir"])
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)

        def renumbered(entries: list[Json], own: slice = own) -> list[Json]:
            kept = (x for x in entries if own.start <= x["member"] < own.stop)
            return [x | {"member": x["member"] - own.start} for x in kept]

        with directory.claimed(partial) as run_dir, run_dir.writing():
            changes = {name: flags[name] for name in flags.keys() & {*config.hyper, "run_dir"}}
            runs.write_config(partial, stored | changes)
            for policy in joint.glob(f"*{stored_policy.SUFFIX}"):
                shutil.copy(policy, partial)
            log = metric_log.MetricLog(run_dir, seeds, 0, 0)
            log.write(renumbered(rows))
            saver, sliced = Saver(run_dir, 1), {name: x[own] for name, x in arrays.items()}
            saver.save(checkpoint.step, sliced, checkpoint.progress, log.flush)
            saver.wait()
            if saver.failure:
                raise RunError(saver.failure)
            speeds = {name: x / len(trials) for name, x in summary.items() if "per_second" in name}
            members = {"members": renumbered(summary["members"])}
            files.write_json(partial / file_names.SUMMARY, summary | speeds | members)
        with files.writing(folder):
            files.replace(partial, folder)
