"""`evolve`: a training run whose members are a population, bred between generations."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config import resolve, resume
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import ranges, schedules, settings
from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.core.settings import Values, setting
from jaxrl_e2e.core.types import ENV_PREFIX
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.training import session, train
from jaxrl_e2e.training.population import default_ranges, selection
from jaxrl_e2e.training.population.generations import Generations

_flag = functools.partial(setting, group="Population")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evolution:
    population: int = _flag(8, "Members, each with a different seed.", low=2, high=2**16)
    generations: int = _flag(
        10, "Equal parts of --total_steps. With 1, no member is replaced.", low=1
    )
    merge: str = _flag(
        "select",
        "select: the worst copy the best. average: all go on from the mean of the best.",
        choices=("select", "average"),
    )


def evolve(
    request: resolve.Request, flags: Mapping[str, object], range_texts: Mapping[str, str]
) -> train.Outcome:
    """Start or resume a population.

    Args:
        request: The flags of its training run.
        flags: Those of `Evolution` that were given.
        range_texts: The ranges, by flag. With none, a new population gets the default ranges.
    """
    values = settings.read_all(Evolution, flags)
    with session.start(request, "evolve") as current:
        config = current.agree_on(functools.partial(_resolve, values, range_texts))
        return train.run(current, config, [Generations])


def parse_ranges(agent: type[Agent], texts: Mapping[str, str], command: type) -> dict[str, Range]:
    """Those within which a population's floats mutate. `command` has the command's own flags."""
    fields = settings.describe(agent)
    known = [*settings.describe(Options), *settings.describe(command), *fields]
    for name in texts:
        if name not in known:
            raise agents.unknown_flag(name, agent, known)
        if name not in fields or not fields[name].sweepable:
            raise UsageError(
                f"--{name} cannot vary in a population, whose members share one program. Only "
                "the agent's floats, such as --learning_rate, can. Use `jaxrl-e2e search`."
            )
    varied = ranges.parse_all(fields, texts)
    for name, allowed in varied.items():
        if any(map(schedules.is_schedule, allowed.values)):
            raise UsageError(f"A schedule cannot mutate. Give --{name} a range of numbers.")
    return varied


def _resolve(
    values: Values, texts: Mapping[str, str], given: resolve.Given, stored: StoredRun | None
) -> Config:
    """In the config's flags, one with a range holds the middle of it."""
    if "num_seeds" in given.values:
        raise UsageError("Every member has a seed of its own. Use --population, not --num_seeds.")
    fields = settings.describe(given.agent_class)
    varied, evolution = parse_ranges(given.agent_class, texts, Evolution), Evolution(**values)
    before = stored and stored.evolution
    if stored and before:
        fixed = {name: given.values[name] for name in before["ranges"] if name in given.values}
        new = fixed | values | ranges.texts_of(varied)
        resume.check_unchanged(stored.flags | before | before["ranges"], new)
        varied = ranges.parse_all(fields, before["ranges"])
        evolution = settings.make(Evolution, before)
    flags = given.values | {"num_seeds": evolution.population}
    if not varied and not stored:
        plain = resolve.resolve(given._replace(values=flags))
        with contextlib.closing(plain.env):
            varied = default_ranges.around(plain)
    middles = {name: allowed.at(0.5) for name, allowed in varied.items()}
    config = resolve.resolve(given._replace(values=flags | middles), stored)

    if swept := [name for name, floats in config.hyper.items() if len(floats) > 1]:
        is_envs = swept[0].startswith(ENV_PREFIX)
        fix = f"Give {swept[0]} a range" if is_envs else f"Write --{swept[0]}='choice(...)'"
        raise UsageError(f"A population takes no sweep. {fix}.")
    if evolution.generations > config.num_updates:
        raise UsageError(
            f"--generations={evolution.generations} is more than the run's {config.num_updates} "
            "updates. Lower it, or raise --total_steps."
        )
    span = config.num_updates // evolution.generations * config.batch_size
    if config.env.has_turns and not (
        config.rates_by_matches and (config.options.eval_every or 0) <= span
    ):
        raise UsageError("In self-play every generation needs a rating. Leave out --eval_every.")
    # Generations keep their length when a resume raises total_steps.
    updates = before["updates"] if before else config.num_updates
    random = np.random.default_rng([config.options.seed, 0])
    return dataclasses.replace(
        config,
        evolution=settings.values_of(evolution)
        | {"ranges": ranges.texts_of(varied), "updates": updates},
        initial_hyper=selection.first_values(varied, evolution.population, random),
    )
