"""Many run directories as groups of seeds: one group for each setting on each env."""

import collections
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.config.options import OPERATIONAL
from jaxrl_e2e.config.sources import digest
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import schedules, settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX
from jaxrl_e2e.program.metrics import EPISODE_COST
from jaxrl_e2e.storage import directory, file_names, metric_log, weights
from jaxrl_e2e.storage.runs import open_run
from jaxrl_e2e.storage.scores import (
    MATCH_COLUMNS,
    PER_STEP,
    RATING,
    RETURN,
    WeightedMeans,
    is_by_episode,
    late_start,
)
from jaxrl_e2e.system import redaction, usercode
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.streams import warn

POINTS = 200  # Of a curve, at most.
_NOT_SETTINGS = {*OPERATIONAL, "seed", "num_seeds", "env", "log_info"}
_PREFERRED_LABELS = ("agent", "merge", "preset", "network", "learning_rate")


@dataclasses.dataclass(eq=False)
class LoggedRun:
    """One run directory."""

    folder: Path
    stored: StoredRun
    summary: Json
    columns: dict[str, np.ndarray]  # [member, log point]
    late: WeightedMeans
    members: list[Json]  # Each has its seed, floats and status.

    @property
    def steps(self) -> np.ndarray:
        return self.columns["step"][0]

    @functools.cached_property
    def filled(self) -> Callable[[str], np.ndarray]:
        """A column, with the value before it wherever no episode ended in a span."""
        return functools.cache(self._filled)

    def _filled(self, column: str) -> np.ndarray:
        x = self.columns.get(column, np.full(self.columns["step"].shape, np.nan))
        if not (is_by_episode(column) or column in ("eval_return", "eval_cost", *MATCH_COLUMNS)):
            return x
        latest = np.maximum.accumulate(np.where(np.isnan(x), 0, np.arange(x.shape[1])), 1)
        return np.take_along_axis(x, latest, 1)


class Seed(NamedTuple):
    run: LoggedRun
    number: int

    @property
    def member(self) -> Json:
        return self.run.members[self.number]


@dataclasses.dataclass(eq=False)
class SeedGroup:
    env: str
    flags: dict[str, str]
    seeds: list[Seed]
    label: str = ""
    measure: str = RETURN
    env_name: str = ""  # Without any path.

    @property
    def independent(self) -> bool:
        """A population's members copy each other, so no interval over them is honest."""
        return "merge" not in self.flags

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The log points that every seed has reached."""
        steps = min((seed.run.steps for seed in self.seeds), key=lambda x: x[-1])
        return steps[np.unique(np.linspace(0, len(steps) - 1, POINTS).round().astype(int))]

    def curves(self, column: str, steps: np.ndarray | None = None) -> np.ndarray:
        """[seeds, points]"""
        at = functools.cache(
            lambda run: np.minimum(
                np.searchsorted(run.steps, self.steps if steps is None else steps),
                len(run.steps) - 1,
            )
        )
        return np.array([run.filled(column)[number, at(run)] for run, number in self.seeds])

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """Each seed's, over the last tenth of its steps; NaN if it never had one."""
        return self.late(self.measure)

    def late(self, column: str) -> np.ndarray:
        late = functools.cache(lambda run: run.late.mean_or_latest(column))
        return np.array([late(run)[number] for run, number in self.seeds])


def read_all(folders: Sequence[Path]) -> list[LoggedRun]:
    """All but those that took no env steps, and so have no curves."""
    flags = {folder: open_run(folder).flags for folder in folders}
    offline = [f for f, x in flags.items() if x.get("demonstrations") and not x["total_steps"]]
    for folder in offline:
        note = f"{folder} learned from logs alone, so it has no curves. `evaluate` gives its score."
        if len(offline) == len(folders):
            raise UsageError(note)
        warn(note)
    return [read(folder) for folder in folders if folder not in offline]


def read(folder: Path) -> LoggedRun:
    stored = open_run(folder)
    summary = directory.read_summary(folder)
    if not summary and (folder / file_names.SUMMARY).exists():
        raise UsageError(
            f"{folder / file_names.SUMMARY} is damaged. Resuming the run writes it again."
        )
    rows = list(metric_log.read_rows(folder))
    if damage := metric_log.damage_of_run(folder, summary):
        raise UsageError(
            f"{damage} Restore it from a copy, or leave this run out. Training it further, with a "
            "higher --total_steps, also drops the damaged rows."
        )
    if not rows and summary.get("status") != "finished":
        raise UsageError(f"{folder} has logged nothing yet. Let it train, or resume it.")
    try:
        columns = metric_log.to_columns(rows)
        count, last = len(columns["step"]), int(columns["step"][0, -1])
        late = WeightedMeans(
            rows, count, (RETURN, PER_STEP, RATING, EPISODE_COST), late_start(last)
        )
        members = summary.get("members") or _members_so_far(stored, count)
    except (LookupError, ValueError) as error:
        raise UsageError(
            f"{folder} has no whole log point yet. Let it train, or resume it."
        ) from error
    return LoggedRun(folder, stored, summary, columns, late, members)


def _members_so_far(run: StoredRun, count: int) -> list[Json]:
    """Of a run that is training or was killed, and so has no summary."""
    try:
        diverged = weights.of_run(run.folder, "last", teams=())["diverged"]
    except (UsageError, RunError):
        diverged = np.zeros(count, bool)
    flags = run.flags | {ENV_PREFIX + n: run.flags["env_params"][n] for n in run.swept_params}
    swept = {
        name: values
        for name, values in flags.items()
        if isinstance(values, list) and len(values) > 1
        if isinstance(values[0], float) or schedules.is_schedule(values[0])
    }
    shape = [*map(len, swept.values()), flags["num_seeds"]]
    return [
        {"seed": flags["seed"] + int(position[-1]), "status": "diverged" if lost else "ok"}
        | {"hyper": {name: swept[name][i] for name, i in zip(swept, position, strict=False)}}
        for position, lost in zip(np.ndindex(*shape), diverged, strict=True)
    ]


def _text(name: str, value: object) -> str:
    if value is None:
        return "none"
    if name == "hidden_sizes" and isinstance(value, list):
        return "x".join(map(str, value))
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, ensure_ascii=False)
    return f"{value:.9g}" if isinstance(value, float) else settings.text_of(value)


def settings_of(run: LoggedRun, only_plain: bool = False) -> list[Json]:
    """Each member's flags that shape learning, with secrets hidden as by `redact`."""
    stored = run.stored
    kept = {name: x for name, x in stored.flags.items() if name not in _NOT_SETTINGS}
    kept |= {ENV_PREFIX + name: x for name, x in (kept.pop("env_params") or {}).items()}
    kept |= {f"{flag} version": digest(hashes) for flag, hashes in stored.source_files.items()}
    if stored.earlier_sources:
        kept["edited from"] = stored.earlier_sources
    if stored.extended_timeline and kept["lr_schedule"] in ("linear", "cosine"):
        kept["extended at"] = stored.extended_timeline["start"] * kept["batch_size"]
    common = redaction.redact(kept, only_plain)
    if evolution := stored.evolution:
        population = {name: evolution[name] for name in ("merge", "population", "generations")}
        return [common | population | evolution["ranges"]] * len(run.members)
    return [common | member["hyper"] for member in run.members]


def without_paths(texts: Iterable[str]) -> dict[str, str]:
    """A short form of each text, which still tells it from the others."""

    def shortened(text: str) -> str:
        text = re.sub(r'(?:^|(?<=[,"]))(?:\w+:/|[A-Z]:)?[/\\][^,"]*[/\\]', "", text)
        return re.sub(r"^[\w. -]+:(?=[A-Za-z_])", "", text).replace(usercode.IN_MEMORY, "")

    names = {text: shortened(text) for text in texts}
    counts, seen = collections.Counter(names.values()), collections.Counter[str]()
    for text, name in names.items():
        seen[name] += 1
        names[text] = f"{name} ({seen[name]})" if counts[name] > 1 else name
    return names


def groups_of(logged_runs: Sequence[LoggedRun], labels: Mapping[Path, str]) -> list[SeedGroup]:
    """Runs that differ only in their seeds, or in how they were run, are pooled.

    A group is named by its `--label`, and by the flags that tell it from others with that label.
    """
    found: dict[object, SeedGroup] = {}
    for run in logged_runs:
        env, label = run.stored.flags["env"], run.stored.flags["label"] or ""
        both = zip(settings_of(run), settings_of(run, only_plain=True), strict=True)
        for number, (shown, values) in enumerate(both):
            flags = {name: _text(name, x) for name, x in shown.items()}
            key = env, label, frozenset((name, _text(name, x)) for name, x in values.items())
            found.setdefault(key, SeedGroup(env, flags, [], label)).seeds.append(Seed(run, number))
    groups = list(found.values())
    _number_lookalikes(groups)
    played = {s.stored.flags["env"] for s in logged_runs if any(s.late.episodes)}
    rated = {run.stored.flags["env"] for run in logged_runs if RATING in run.columns}
    env_names = without_paths(group.env for group in groups)
    alike = collections.defaultdict(list)
    for group in groups:
        group.measure = (
            RATING if group.env in rated else RETURN if group.env in played else PER_STEP
        )
        group.env_name = env_names[group.env]
        alike[group.label].append(group)
    for label, same in alike.items():
        names = _distinguishing(same)
        short = {
            n: without_paths(g.flags[n] for g in same if n in g.flags) for n in (*names, "agent")
        }
        for group in same:
            parts = [f"{n}={short[n][group.flags[n]]}" for n in names if n in group.flags]
            trial = labels.get(group.seeds[0].run.folder)
            parts = [*filter(None, [label]), *([trial] if trial else parts)]
            group.label = ", ".join(parts) or short["agent"][group.flags["agent"]]
    return groups


def _number_lookalikes(groups: Sequence[SeedGroup]) -> None:
    """Groups that differ only in values which may be secrets get a flag to tell them apart."""
    alike = collections.defaultdict(list)
    for group in groups:
        alike[group.env, group.label, frozenset(group.flags.items())].append(group)
    for same in alike.values():
        for number, group in enumerate(same if len(same) > 1 else (), 1):
            group.flags["hidden values"] = str(number)


def by_env(groups: Sequence[SeedGroup]) -> dict[str, list[SeedGroup]]:
    found = collections.defaultdict(list)
    for group in groups:
        found[group.env].append(group)
    return found


def differing(groups: Sequence[SeedGroup]) -> list[str]:
    """The flags that have more than one value among these."""
    names = dict.fromkeys([*_PREFERRED_LABELS, *(name for group in groups for name in group.flags)])
    return [name for name in names if len({group.flags.get(name) for group in groups}) > 1]


def _distinguishing(groups: Sequence[SeedGroup]) -> list[str]:
    """Few flags that tell the groups of each env apart.

    Presets differ between envs, so a setting is known across them by these alone.
    """
    chosen: list[str] = []

    def told_apart(names: list[str]) -> int:
        return len({(group.env, *map(group.flags.get, names)) for group in groups})

    for name in differing(groups):
        if told_apart([*chosen, name]) > told_apart(chosen):
            chosen.append(name)
    return chosen
