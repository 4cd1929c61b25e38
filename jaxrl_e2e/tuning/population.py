"""`evolve`: a training run whose members are a population, bred between generations."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl_e2e import settings
from jaxrl_e2e.agents import catalog
from jaxrl_e2e.errors import UsageError
from jaxrl_e2e.run import resuming
from jaxrl_e2e.run.console import number, table
from jaxrl_e2e.run.loop import Interlude
from jaxrl_e2e.run.options import Options
from jaxrl_e2e.run.plan import Plan, find_agent
from jaxrl_e2e.run.summary import measure_of
from jaxrl_e2e.run.variant import Start, Variant
from jaxrl_e2e.settings import setting
from jaxrl_e2e.tuning import ranges, selection
from jaxrl_e2e.tuning.generations import Generations

_own = functools.partial(setting, group="Population")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evolution:
    population: int = _own(8, "Members, each with a seed of its own.", low=2, high=2**16)
    generations: int = _own(10, "Equal parts of total_steps. 1 leaves the members alone.", low=1)
    merge: str = _own(
        "select",
        "select: the worst copy the best. average: all go on from the mean of the best.",
        choices=("select", "average"),
    )


class Population(Variant):
    """`own` holds the given flags of `Evolution`, and `texts` the ranges."""

    command = "evolve"

    def __init__(self, own: Mapping[str, Any], texts: Mapping[str, str]):
        self._own, self._texts = settings.read_all(Evolution, own), dict(texts)
        self._ranges: dict[str, ranges.Range] = {}
        self._evolution = Evolution(**self._own)

    def flags(self, given: Mapping[str, Any], stored: dict[str, Any] | None) -> dict[str, Any]:
        """The flags of the training run. A flag with a range holds the middle of it."""
        if "num_seeds" in given:
            raise UsageError(
                "Every member has a seed of its own. Use --population, not --num_seeds."
            )
        _, cls, _ = find_agent(settings.read_all(Options, given), stored)
        known = settings.describe(Options) | settings.describe(Evolution) | settings.describe(cls)
        for name in self._texts:
            if name not in known:
                raise catalog.not_a_flag(name, cls, list(known))
            if name not in settings.describe(cls) or not known[name].sweepable:
                raise UsageError(
                    f"--{name} cannot vary in a population, whose members share one program. Only "
                    "the agent's floats, such as --learning_rate, can. Use `jaxrl-e2e search`."
                )
        self._ranges = ranges.parse_all(known, self._texts)
        if stored:
            before = stored["evolution"]
            old = {**before, **before["ranges"]}
            new = {**{n: given[n] for n in before["ranges"] if n in given}, **self._own}
            for name, value in (new | {n: str(r) for n, r in self._ranges.items()}).items():
                if value != old.get(name):
                    raise resuming.changed(name, old.get(name, stored.get(name)), value)
            self._ranges = ranges.parse_all(known, before["ranges"])
            self._evolution = settings.make(Evolution, before)
        middles = {name: own.at(0.5) for name, own in self._ranges.items()}
        return {**given, **middles, "num_seeds": self._evolution.population}

    def adapt(self, plan: Plan) -> Plan:
        evolution = self._evolution
        for name in (name for name, values in plan.floats.items() if len(values) > 1):
            raise UsageError(f"A population takes no sweep. Write --{name}='choice(...)'.")
        if evolution.generations > plan.updates:
            raise UsageError(
                f"--generations={evolution.generations} is more than the run's {plan.updates} "
                "updates. Lower it, or raise --total_steps."
            )
        # Generations keep their length when a resume raises total_steps.
        updates = plan.stored["evolution"]["updates"] if plan.stored else plan.updates
        texts = {name: str(own) for name, own in self._ranges.items()}
        facts = settings.values_of(evolution) | {"ranges": texts, "updates": updates}
        random = np.random.default_rng([plan.options.seed, 0])
        return dataclasses.replace(
            plan,
            flags=plan.flags | {"command": self.command, "evolution": facts},
            drawn=selection.first_values(self._ranges, evolution.population, random),
        )

    def interludes(self, start: Start) -> Iterator[Interlude]:
        yield Generations(start, self._ranges)
        yield from super().interludes(start)

    def closing_table(self, members: list[dict[str, Any]]) -> str:
        key = measure_of(members)
        ranked = sorted(
            members, key=lambda m: (m["status"] != "ok", m[key] is None, -(m[key] or 0))
        )
        rows = [
            [m["member"], number(m[key]) if m["status"] == "ok" else "diverged"]
            + [f"{m['hyper'][name]:.4g}" for name in self._ranges]
            for m in ranked
        ]
        more = f"\n... and {len(rows) - 16} more" * (len(rows) > 16)
        return table([["member", key, *self._ranges], *rows[:16]]) + more
