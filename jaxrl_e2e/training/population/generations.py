"""What happens between two generations: scoring, the lineage, and breeding."""

import functools

import jax
import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.core import ranges, settings
from jaxrl_e2e.program.breeding import breed
from jaxrl_e2e.program.shapes import abstract
from jaxrl_e2e.program.state import BY_MEMBER, State
from jaxrl_e2e.storage import file_names, files, metric_log
from jaxrl_e2e.storage.metric_log import Row
from jaxrl_e2e.storage.scores import PER_STEP, RATING, RETURN, WeightedMeans
from jaxrl_e2e.system.formatting import number
from jaxrl_e2e.training.hooks.base import Hook, Start, View
from jaxrl_e2e.training.population import selection

_BEGUN, _PARENT, _AVERAGED = (f"population.{name}" for name in ("begun", "parent", "averaged"))


class Generations(Hook):
    """Breeding opens a generation, so a finished run holds the members that were last scored."""

    def __init__(self, start: Start):
        config, program, count = start.config, start.program, start.config.num_members
        assert config.evolution is not None
        self._start, self._evolution = start, config.evolution
        self._ranges = ranges.parse_all(
            settings.describe(type(config.agent)), config.evolution["ranges"]
        )
        self._path = start.run_dir.path / file_names.LINEAGE
        self._averaging = config.evolution["merge"] == "average"
        self.arrays = {
            _BEGUN: np.zeros(count, np.int32),
            _PARENT: np.arange(count, dtype=np.int32),
            _AVERAGED: np.zeros(count, bool),
        }
        if start.checkpoint:
            self.arrays = start.checkpoint.on_host(("population.",))
        self._rows: list[Row] = []  # Of this generation. Only the leader has the earlier ones.
        if cluster.is_leader():
            since = self._first_step(max(self._begun - 1, 0))
            rows = metric_log.read_rows(start.run_dir.path)
            self._rows = [
                r for r in rows if r["member"] < count and since < r["step"] <= start.step
            ]
            self._lineage = [
                r for r in files.read_lines(self._path, "step") if r["step"] <= start.step
            ]
        jitted = jax.jit(
            functools.partial(breed, is_hosted=config.env.is_hosted),
            in_shardings=program.shardings(
                (start.program.partition, BY_MEMBER, BY_MEMBER, BY_MEMBER)
            ),
            out_shardings=program.shardings(start.program.partition),
            donate_argnums=0,
        )
        hyper = dict.fromkeys(self._ranges, np.zeros(count, np.float32))
        arguments = start.state, self.arrays[_PARENT], self.arrays[_AVERAGED], hyper
        self._breed = program.compile_for_rare_calls(jitted.lower(*abstract(arguments)))

    def begin(self) -> None:
        for name, allowed in self._ranges.items():
            self._start.console.say(f"Mutating --{name} within {allowed}")
        if cluster.is_leader():
            files.write_lines(self._path, self._lineage)

    @property
    def _begun(self) -> int:
        """How many generations have begun."""
        return int(self.arrays[_BEGUN][0])

    def _first_update(self, generation: int) -> int:
        return -(-generation * self._evolution["updates"] // self._evolution["generations"])

    def _first_step(self, generation: int) -> int:
        return self._first_update(generation) * self._start.config.batch_size

    def next_log_point(self, update: int) -> int:
        return self._first_update(self._begun)

    def at_log_point(self, view: View, rows: list[Row]) -> None:
        self._rows += rows
        if view.update != self._first_update(self._begun):
            return
        measure, scores = self._scores(view)
        hyper = cluster.fetch(view.state.members.hyper)
        generation, averaged = self._begun - 1, np.flatnonzero(self.arrays[_AVERAGED]).tolist()
        lineage = [
            {"generation": generation, "member": member, "parent": parent if generation else None}
            | ({"averaged": averaged} if self._averaging and generation else {})
            | {"step": view.step, "measure": measure, "score": metric_log.rounded(scores[member])}
            | {"hyper": {name: metric_log.shortest(x[member]) for name, x in hyper.items()}}
            for member, parent in enumerate(self.arrays[_PARENT].tolist())
        ]
        cluster.by_leader(lambda: self._append(lineage))
        if np.isfinite(scores).any():
            best = int(np.nanargmax(scores))
            values = "".join(f", {name} {hyper[name][best]:.3g}" for name in self._ranges)
            self._start.console.say(
                f"Generation {generation}: median {measure} {number(np.nanmedian(scores))}; best "
                f"{number(scores[best])}, member {best}{values}"
            )

    def before_chunk(self, view: View) -> State | None:
        generation, count = self._begun, self._start.config.num_members
        if view.update != self._first_update(generation):
            return None
        itself = np.arange(count)
        hyper = cluster.fetch({name: view.state.members.hyper[name] for name in self._ranges})
        if generation == 0:  # Only networks that start alike can be averaged.
            parents, source = selection.Parents(itself, (itself == 0) & self._averaging), itself
        else:
            random = np.random.default_rng([self._start.config.options.seed, generation])
            scores = self._scores(view)[1]
            parents = selection.choose(scores, self._averaging, random)
            source = np.where(self._averaging & np.isfinite(scores), itself, parents.parent)
            hyper = {
                name: selection.mutate(self._ranges[name], values.tolist(), parents.parent, random)
                for name, values in hyper.items()
            }
        self._rows = []
        self.arrays = {
            _BEGUN: np.full(count, generation + 1, np.int32),
            _PARENT: parents.parent.astype(np.int32),
            _AVERAGED: parents.averaged,
        }
        hyper = {name: np.asarray(values, np.float32) for name, values in hyper.items()}
        given = source.astype(np.int32), parents.averaged, hyper
        return self._breed(view.state, *self._start.program.put_by_member(given))

    def _scores(self, view: View) -> tuple[str, np.ndarray]:
        """The measure, and each member's value of it over the later half of this generation."""
        running = view.state.teams[self._start.config.env.scored_team].slots.episode_stats.score
        cause, running = cluster.fetch((view.state.members.cause, running))

        def score() -> tuple[str, list[float]]:
            first = self._first_step(self._begun - 1)
            late = WeightedMeans(
                self._rows, len(cause), (RETURN, PER_STEP, RATING), (first + view.step) // 2, first
            )
            if np.isfinite(ratings := late.mean_or_latest(RATING)).any():
                return RATING, ratings.tolist()
            if not any(late.episodes):
                return PER_STEP, late.for_ranking(PER_STEP).tolist()
            # Where others ended episodes and this one did not, its return so far stands in.
            so_far = running.high.mean(1, np.float64)
            return RETURN, np.where(late.episodes, late.for_ranking(RETURN), so_far).tolist()

        measure, scores = cluster.by_leader(score)
        finite = np.nan_to_num(scores, nan=-1e30, posinf=-1e30, neginf=-1e30)
        return measure, np.where(cause > 0, np.nan, finite)

    def _append(self, lineage: list[Row]) -> None:
        with self._start.run_dir.writing(), open(self._path, "ab") as file:
            file.writelines(map(files.line, lineage))
            files.sync(file)
