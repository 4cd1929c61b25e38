"""One trial, as a worker runs it: an ordinary training run, with scores along the way."""

import collections
import dataclasses
import json
import traceback
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jaxrl_e2e.config import resolve
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.searching import together
from jaxrl_e2e.searching.curves import END, Curves
from jaxrl_e2e.searching.study import CRASHED, DIVERGED, FINISHED, INVALID, PRUNED, TOGETHER
from jaxrl_e2e.storage import directory, metric_log
from jaxrl_e2e.storage.metric_log import Row
from jaxrl_e2e.storage.scores import RATING, WeightedMeans, iqm, late_start
from jaxrl_e2e.system import redaction, usercode
from jaxrl_e2e.system.errors import RunError, Stopped, UsageError
from jaxrl_e2e.training import build, session, train, weight_sources
from jaxrl_e2e.training.hooks.base import CALLBACK, Hook, MakeHook, Start

CACHED_PROGRAMS = 16
# Like the floats, these shape no program.
_DATA = ("seed", "total_steps", "schedule_steps", "run_dir", "log_every")


@dataclasses.dataclass
class _Cached:
    env: StandardEnv  # A host env's callbacks are part of the executable.
    program: ShardedProgram | None = None

    def build(self, config: Config, devices: list[jax.Device]) -> ShardedProgram:
        self.program = self.program or build.program(config, devices)
        return self.program


class _Pruning(Hook):
    """Reports the scores at each tenth of the trial, and stops it if the search says so."""

    def __init__(self, start: Start, measures: list[str], should_prune: Callable[[Curves], bool]):
        self._config, self._measures, self._should_prune = start.config, measures, should_prune
        self._rows = [
            row for row in metric_log.read_rows(start.run_dir.path) if row["step"] <= start.step
        ]
        self._reported = 0

    def stop_reason(self, rows: list[Row]) -> str | None:
        self._rows += rows
        before, self._reported = self._reported, _tenths(self._config, rows[0]["step"])
        is_due = before < self._reported < 10
        if is_due and self._should_prune(_curves(self._config, self._rows, self._measures)):
            return CALLBACK
        return None


class _Pause(Hook):
    """Saves and stops the run at a tenth of its steps, unless it ends there anyway."""

    def __init__(self, start: Start, tenth: int):
        config = start.config
        self._update = -(-config.options.total_steps * tenth // (END * config.batch_size))
        self._last, self._batch_size = config.num_updates, config.batch_size

    def next_log_point(self, update: int) -> int:
        return max(self._update, update + 1)

    def stop_reason(self, rows: list[Row]) -> str | None:
        is_due = self._update <= rows[0]["step"] // self._batch_size < self._last
        return CALLBACK if is_due else None


class TrialRunner:
    """Runs trials in turn. Those of one shape share a compilation.

    Attributes:
        config: Of the trial under way.
        objects: Flags whose values JSON cannot hold.
    """

    def __init__(self, objects: Json | None = None):
        self.objects = objects or {}
        self.config: Config | None = None
        self._compile_cache: collections.OrderedDict[str, _Cached] = collections.OrderedDict()

    def run(
        self, flags: Json, measures: list[str], should_prune: Callable[[Curves], bool], until: int
    ) -> Json:
        """The trial's status, `stopped` if a signal cut it short, and its cause or its scores.

        It trains for `until` tenths of its steps. Before the last, its status is then `pruned`.
        """
        self.config, folder = None, Path(flags["run_dir"])
        try:
            with session.start(resolve.Request(flags | self.objects)) as current:
                config = resolve.resolve(current.read_request(), current.stored)
                summary = self._train(
                    current,
                    config,
                    lambda x: _Pruning(x, measures, should_prune),
                    lambda x: _Pause(x, until),
                )
        except Stopped:
            return {"status": "stopped"}
        except UsageError as error:
            return {"status": INVALID, "cause": str(error)}
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            summary = directory.read_summary(folder)
            if not summary or any(m["status"] == "ok" for m in summary["members"]):
                cause = str(error) if isinstance(error, RunError) else usercode.summarize(error)
                return {"status": CRASHED, "cause": redaction.redact(cause)}
        return _result(config, summary, folder, measures)

    def run_together(
        self, trials: list[Json], measures: list[str], folder: Path, until: int
    ) -> Json:
        """As `run`, for trials that differ only in floats. Pruning one would save nothing.

        If all goes well the status is `together`, and `results` has each trial's.
        """
        self.config = None
        request = resolve.Request(trials[0] | self.objects | {"run_dir": str(folder)})
        try:
            with session.start(request) as current:
                first = resolve.resolve(weight_sources.read_request(request))
                config = together.joint_config(first, trials, current.stored)
                if _is_interrupted(self._train(current, config, lambda x: _Pause(x, until))):
                    return {"status": "stopped"}
                together.separate(folder, config, trials)
        except Stopped:
            return {"status": "stopped"}
        except (Exception, SystemExit):
            traceback.print_exc()
            return {"status": CRASHED}
        folders = [Path(flags["run_dir"]) for flags in trials]
        results = [_result(first, directory.read_summary(own), own, measures) for own in folders]
        return {"status": TOGETHER, "results": results}

    def _train(self, current: session.Session, config: Config, *hooks: MakeHook) -> Json:
        """Train on the env and program of any earlier trial of this shape, and give the summary."""
        shape = {n: v for n, v in config.flags.items() if n not in (*_DATA, *config.hyper)}
        key = json.dumps(
            [shape, list(config.member_settings.hyper), config.num_members], sort_keys=True
        )
        cached = self._compile_cache.setdefault(key, _Cached(config.env))
        self._compile_cache.move_to_end(key)
        if len(self._compile_cache) > CACHED_PROGRAMS:
            self._compile_cache.popitem(last=False)
        self.config = dataclasses.replace(config, env=cached.env)
        return train.run(current, self.config, hooks, cached.build).summary


def _is_interrupted(summary: Json) -> bool:
    return summary["status"] == "stopped" and summary["reason"] != CALLBACK


def _result(config: Config, summary: Json, folder: Path, measures: list[str]) -> Json:
    spent = {name: summary[name] for name in ("steps", "seconds", "compile_seconds")}
    if _is_interrupted(summary):
        return {"status": "stopped"}
    if causes := [member["cause"] for member in summary["members"] if member["status"] != "ok"]:
        return {"status": DIVERGED, "cause": f"Its {causes[0]} was not finite.", **spent}
    rows = list(metric_log.read_rows(folder))
    late = WeightedMeans(rows, config.num_members, measures, late_start(summary["steps"]))
    return {
        "status": FINISHED if summary["status"] == "finished" else PRUNED,
        "curves": _curves(config, rows, measures),
        "scores": {name: _score(late, name) for name in measures},
        "steps_per_env": summary["steps"] // config.agent.num_envs,
        "time_limit": config.env.time_limit,
        **spent,
    }


def _tenths(config: Config, step: int) -> int:
    return min(10 * step // config.options.total_steps, 10)


def _curves(config: Config, rows: list[Row], measures: list[str]) -> Curves:
    """Each tenth is scored at the first row that reaches it."""
    measures = [name for name in measures if name != RATING or config.rates_by_matches]
    curves: dict[str, list[float | None]] = {name: [] for name in measures}
    for tenth in range(1, _tenths(config, rows[-1]["step"]) + 1):
        end = next(row["step"] for row in rows if _tenths(config, row["step"]) >= tenth)
        so_far = (row for row in rows if row["step"] <= end)
        since = end - config.options.total_steps // 10
        means = WeightedMeans(so_far, config.num_members, measures, since)
        for name in measures:
            curves[name].append(_score(means, name))
    return curves


def _score(means: WeightedMeans, measure: str) -> float | None:
    """The IQM over seeds, if every seed has a value."""
    values = means.for_ranking(measure)
    return None if np.isnan(values).any() else metric_log.rounded(iqm(values))
