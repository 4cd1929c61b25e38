"""What a search tries: fixed flags, ranges and its own settings, checked before any work."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping

import jax
import numpy as np

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.config import demonstrations, presets, resolve, resume, sources
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import CODE_FLAGS, OPERATIONAL, PER_INVOCATION, Options
from jaxrl_e2e.config.task import SHAPE_FLAGS
from jaxrl_e2e.core import ranges, references, schedules, settings
from jaxrl_e2e.core.settings import Json, Values, setting
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.envs.suites import foreign
from jaxrl_e2e.searching import halving
from jaxrl_e2e.storage.runs import StoredSearch
from jaxrl_e2e.storage.scores import MATCH_COLUMNS
from jaxrl_e2e.system import locations, redaction, usercode
from jaxrl_e2e.system.errors import UsageError, unknown
from jaxrl_e2e.training import build, effects, weight_sources
from jaxrl_e2e.training.population import default_ranges, selection

_flag = functools.partial(setting, group="Search")
MOST_TRIALS = 100_000
_FIXED = OPERATIONAL | {"seed", "num_seeds", "log_info", "init_from", "demonstrations"}
_ONE_PROGRAM = {"coordinator", "num_processes", "process_id", "distributed", "local_processes"}
_ONE_PROGRAM |= {"dry_run", "target"}
_LOCAL = ("workers", "trials_per_worker", "storage")  # Of one invocation.
_FREE = OPERATIONAL | {"fresh_seeds"}
# With the winner's second run, these make a search cost under five runs.
_WITHOUT_RANGES: Values = {"trials": halving.BRACKET, "pruner": "halving"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    trials: int = _flag(
        20,
        f"How many configurations to try. With no range: {halving.BRACKET}.",
        low=1,
        high=MOST_TRIALS,
    )
    grid: bool = _flag(False, "Run every combination of choices to the end.")
    workers: int | None = _flag(
        None, "Worker processes. Default: one per core or accelerator.", low=1, high=1024
    )
    trials_per_worker: int | None = _flag(
        None,
        "The most trials that differ only in floats and train as one run. Default: 16 on an "
        "accelerator, else 1.",
        low=1,
        high=1024,
    )
    metric: str | None = _flag(
        None, "The column to rank by. Default: the return, or else reward per step."
    )
    minimize: bool = _flag(False, "Lower is better.")
    sampler: str = _flag("tpe", "tpe learns from earlier trials.", choices=("tpe", "random"))
    pruner: str = _flag(
        "median",
        "median stops a trial that falls behind most. halving, the default with no range, pauses "
        "all and lets only the best go on.",
        choices=("median", "halving", "none"),
    )
    fresh_seeds: int | None = _flag(
        None, "Seeds for the winner's second run. Default: num_seeds.", low=0, high=2**20
    )
    storage: str | None = _flag(None, "An Optuna storage URL. Default: a file in run_dir.")
    study: str = _flag("jaxrl-e2e", "The study's name in that storage.")


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """A checked search.

    Attributes:
        search: Its own flags.
        fixed: The flags of every trial.
        ranges: The flags that vary.
        num_envs: Of a trial, where no range gives it.
        floats: Those of the ranges that are data to a trial's program.
        objects: The fixed flags that were given from Python, and of which JSON has only the names.
        trust_code: As it was given, for the runs that the trials resume or start from.
        object_files: The hashes of `objects`, from before building an env could change their state.
        defaults: Values below `fixed`, which keep later trials like the first. If the search chose
            its ranges, these are the values that they lie around.
    """

    search: Search
    fixed: Json
    ranges: dict[str, ranges.Range]
    num_envs: int = 1
    floats: frozenset[str] = frozenset()
    objects: Json = dataclasses.field(default_factory=dict)
    trust_code: bool | None = None
    object_files: sources.SourceFiles = dataclasses.field(default_factory=dict)
    defaults: Json = dataclasses.field(default_factory=dict)

    def source_files(self) -> sources.SourceFiles:
        """The hashes of the user's files, as they are now. A choice counts under its number."""
        named = {flag: (flag, self.fixed[flag]) for flag in CODE_FLAGS if flag in self.fixed}
        for flag in filter(self.ranges.get, CODE_FLAGS):
            named |= {f"{flag} {i}": (flag, x) for i, x in enumerate(self.ranges[flag].values)}
        found = {}
        for key, (flag, name) in named.items():
            is_foreign = flag == "env" and self.fixed.get("env_python")
            code = {flag: foreign.name_under_other_python(name) if is_foreign else name}
            found[key] = sources.files_of(code, {}).get(flag, {})
        return found | self.object_files

    def resolve(self, flags: Json) -> Config:
        """The config of a trial with these flags, with its env closed."""
        request = resolve.Request(flags | self.objects | {"trust_code": self.trust_code})
        config = resolve.resolve(weight_sources.read_request(request))
        config.env.close()
        return config

    @property
    def trials(self) -> int:
        sizes = (len(allowed.values) for allowed in self.ranges.values())
        return math.prod(sizes) if self.search.grid else self.search.trials

    def cell(self, number: int) -> Json:
        """One combination of a grid."""
        positions = np.unravel_index(
            number, [len(allowed.values) for allowed in self.ranges.values()]
        )
        return {n: r.values[i] for (n, r), i in zip(self.ranges.items(), positions, strict=True)}

    @property
    def has_default_ranges(self) -> bool:
        return self.ranges.keys() == self.defaults.keys()

    def planned(self, number: int) -> Json:
        """A trial's flags, unless the sampler draws them.

        With the default ranges, the first bracket has the defaults and then a Latin hypercube.
        """
        if not self.has_default_ranges or number >= halving.BRACKET:
            return {}
        random = np.random.default_rng(self.fixed.get("seed", 0))
        spread = selection.first_values(self.ranges, halving.BRACKET - 1, random)
        return {name: [self.defaults[name], *values][number] for name, values in spread.items()}

    def round_batch_size(self, drawn: Json) -> Json:
        """A batch size from an interval is rounded to whole steps of all envs."""
        if "batch_size" not in drawn or self.ranges["batch_size"].kind == "choice":
            return drawn
        envs, (low, high) = drawn.get("num_envs", self.num_envs), self.ranges["batch_size"].values
        steps = min(max(round(drawn["batch_size"] / envs), -(-low // envs)), max(high // envs, 1))
        return drawn | {"batch_size": steps * envs}

    def shape_of(self, drawn: Json) -> Json:
        """The drawn flags that decide a trial's program."""
        return {name: value for name, value in drawn.items() if name not in self.floats}

    def config(self) -> Json:
        search = {n: v for n, v in settings.values_of(self.search).items() if n not in _LOCAL}
        return {"search": search, "flags": self.fixed, "ranges": ranges.texts_of(self.ranges)}

    def identity(self) -> Json:
        """What machines must agree on to share a study. Their folders may differ."""
        config = self.config()
        flat = config["search"] | config["flags"] | config["ranges"]
        return {
            name: re.sub(r"[^(,]*[/\\](?=[^/\\,]*\.py:)", "", x) if isinstance(x, str) else x
            for name, x in flat.items()
            if name not in _FREE | {"trials", "init_from", "demonstrations"}
        }


def define(
    request: resolve.Request,
    flags: Mapping[str, object],
    texts: Mapping[str, str],
    stored: StoredSearch | None,
) -> SearchSpace:
    """Check what the user gave.

    Args:
        request: The flags of the trials.
        flags: Those of `Search` that were given.
        texts: The ranges, by flag. With none, `check_trials` chooses them.
        stored: The search that is being resumed, or None.
    """
    if refused := sorted(request.values.keys() & _ONE_PROGRAM):
        raise UsageError(
            f"--{refused[0]} belongs to `jaxrl-e2e train`. Other machines join a search by running "
            "the same command, with a shared --run_dir or --storage."
        )
    if refused := sorted(texts.keys() & {*_FIXED, *settings.describe(Search)}):
        hint = " For several seeds in each trial, use --num_seeds." if refused[0] == "seed" else ""
        raise UsageError(f"--{refused[0]} cannot vary in a search. Give it one value.{hint}")
    before = stored or StoredSearch()
    values, fixed = settings.read_all(Search, flags), settings.read_all(Options, request.values)
    all_texts, known = before.ranges | dict(texts), settings.describe(Options)
    deciding = "agent", "preset", "init_from", "frozen_teams", "trust_code"
    choices = [{name: x for name, x in (before.flags | fixed).items() if name in deciding}]
    if "agent" in all_texts:
        choices = [
            choices[0] | {"agent": name}
            for name in ranges.parse(known["agent"], all_texts["agent"]).values
        ]
    keywords = {name: x for name, x in request.values.items() if name not in known}  # The agent's.
    for choice in choices:  # Every agent must take every flag.
        given = weight_sources.read_request(request._replace(values=keywords | choice))
        known = settings.describe(Options) | settings.describe(given.agent_class)
        if refused := sorted(all_texts.keys() - known.keys()):
            raise agents.unknown_flag(refused[0], given.agent_class, list(known))
        fixed |= {name: x for name, x in given.values.items() if name not in choice}
        varied = ranges.parse_all(known, all_texts)
    references.refuse_secrets(fixed, before.flags)
    for name in (name for name in texts if str(varied[name]) != before.ranges.get(name)):
        for value in varied[name].values:
            references.refuse_secrets({name: value})
    trust_code = fixed.get("trust_code")
    objects = {name: x for name, x in fixed.items() if _is_in_memory(x)}
    fixed = _as_json(
        {n: v for n, v in fixed.items() if n not in PER_INVOCATION | {"run_dir"}}, known
    )
    if stored:
        old = stored.search | stored.flags | stored.ranges
        new = values | fixed | {name: str(varied[name]) for name in texts}
        is_replaced = redaction.replaces_secrets(old.get("env_kwargs"), new.get("env_kwargs"))
        free = {*_FREE, *_LOCAL, *["env_kwargs"] * is_replaced}
        resume.check_unchanged(old, new, free, may_rise="trials")
    floats = frozenset(
        name
        for name, allowed in varied.items()
        if known[name].sweepable and not any(map(schedules.is_schedule, allowed.values))
    )
    space = SearchSpace(
        Search(**({} if varied else _WITHOUT_RANGES) | before.search | values),
        before.flags | fixed,
        varied,
        floats=floats,
        defaults=before.defaults,
        objects=objects,
        trust_code=trust_code,
        object_files=sources.files_of({n: objects[n] for n in objects.keys() & CODE_FLAGS}, {}),
    )
    _check(space, values)
    return space


def _is_in_memory(value: object) -> bool:
    if settings.fits_json(value):
        return False
    return isinstance(value, dict | tuple) or usercode.name_of(value).startswith(usercode.IN_MEMORY)


def _as_json(fixed: Json, known: Mapping[str, settings.Setting]) -> Json:
    """With paths that hold in any working directory."""
    for name, value in fixed.items():
        if known[name].sweepable and isinstance(value, tuple):
            raise UsageError(f"A trial takes no sweep. Write --{name}='choice(...)'.")
    code: Json = {n: usercode.name_of(fixed[n]) for n in fixed.keys() & CODE_FLAGS}
    if "init_from" in fixed:
        code["init_from"] = list(map(locations.absolute, fixed["init_from"]))
    if "demonstrations" in fixed:
        code["demonstrations"] = demonstrations.absolute(fixed["demonstrations"])
    if fixed.get("total_steps") == 0:
        raise UsageError("A trial is scored by the env steps that it takes. Raise --total_steps.")
    return settings.to_json(fixed | code)


def _check(space: SearchSpace, given: Values) -> None:
    if space.search.storage == "":
        raise UsageError("--storage is empty. Give an Optuna storage URL, or leave the flag out.")
    if not space.search.grid:
        if "env" in space.ranges:
            raise UsageError("Scores on different envs do not compare. Vary --env with --grid.")
        return
    if refused := sorted(given.keys() & {"trials", "sampler", "pruner"}):
        raise UsageError(f"--grid runs every combination to the end. Leave out --{refused[0]}.")
    if not space.ranges:
        raise UsageError("--grid needs lists of values, such as --agent='choice(ppo,pqn)'.")
    if refused := [name for name, allowed in space.ranges.items() if allowed.kind != "choice"]:
        raise UsageError(f"--grid needs lists of values. Write --{refused[0]}='choice(...)'.")
    if space.trials > MOST_TRIALS:
        raise UsageError(f"The grid has {space.trials:,} cells; the limit is {MOST_TRIALS:,}.")


def check_trials(space: SearchSpace) -> SearchSpace:
    """Refuse a search of which no trial could start, and give it ranges if it has none.

    This builds an env, and compiles nothing.
    """
    for name, check in (("env", envs.full_name), ("preset", presets.load)):
        for value in space.ranges[name].values if name in space.ranges else ():
            check(value)
    random, errors = np.random.default_rng(0), []
    corners = ([x] * len(space.ranges) for x in (0.0, 1.0))
    for positions in itertools.chain(corners, random.random((10, len(space.ranges)))):
        drawn = {
            n: r.at(float(x)) for (n, r), x in zip(space.ranges.items(), positions, strict=True)
        }
        try:
            if "batch_size" in drawn and "num_envs" not in drawn:
                plain = {n: v for n, v in (space.fixed | drawn).items() if "batch" not in n}
                space = dataclasses.replace(space, num_envs=space.resolve(plain).agent.num_envs)
            config = space.resolve(space.fixed | space.round_batch_size(drawn))
            break
        except UsageError as error:
            errors.append(error)
    else:
        raise errors[0]
    if config.num_members > config.options.num_seeds:
        raise UsageError(
            "A trial takes no sweep of env parameters. Use --grid, with "
            "--env_params='choice({...},{...})'."
        )
    if config.env.has_turns and not config.rates_by_matches and space.search.metric is None:
        raise UsageError("In self-play a trial is scored by its rating. Leave out --eval_every=0.")
    if not space.ranges:
        space = _with_default_ranges(space, config)
    elif space.floats - effects.ALWAYS_READ and space.floats == space.ranges.keys():
        # With other ranges too, a float may matter in only some trials.
        effects.check_are_read(config, build.update(config, jax.default_backend()), space.floats)
    if space.search.metric is not None:
        columns = build.update(config, jax.default_backend()).shapes.metrics
        evaluated = ["eval_return"] if config.options.eval_every else []
        columns = [*columns, *(MATCH_COLUMNS if config.rates_by_matches else evaluated)]
        if space.search.metric not in columns:
            raise unknown("--metric column", space.search.metric, columns)
    return space


def _with_default_ranges(space: SearchSpace, config: Config) -> SearchSpace:
    if not (varied := default_ranges.around(config)):
        raise UsageError(
            "Every setting that a search would vary by itself has been given. Leave one out, or "
            "give a range, such as --hidden_sizes='choice(64x64,128x128)'."
        )
    defaults = {name: float(config.flags[name]) for name in varied}
    return dataclasses.replace(space, ranges=varied, floats=frozenset(varied), defaults=defaults)


def reproducible(flags: Json, space: SearchSpace) -> Json:
    """A trial's flags with its number of envs, which `train` might raise on an accelerator."""
    is_fixed = flags.get("preset", presets.AUTO) != presets.AUTO or flags.keys() & SHAPE_FLAGS
    return flags if is_fixed else flags | {"num_envs": space.resolve(flags).agent.num_envs}
