"""The host loop: run a chunk of updates, write logs, perhaps save, perhaps stop."""

import dataclasses
import time
from collections.abc import Sequence

import jax

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.program.learning import pretrain
from jaxrl_e2e.program.sharded import Chunk
from jaxrl_e2e.program.state import State
from jaxrl_e2e.storage import metric_log, simulator_states, snapshot
from jaxrl_e2e.storage.metric_log import MetricLog, Row
from jaxrl_e2e.storage.saver import Saver
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import RunError
from jaxrl_e2e.system.signals import Stopper
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training.hooks.base import Hook, Start, View
from jaxrl_e2e.training.output import summary
from jaxrl_e2e.training.output.health import HealthCheck, MemberStatus
from jaxrl_e2e.training.output.summary import Progress
from jaxrl_e2e.training.verdict.judge import Judge

CHUNK_SECONDS = 1.0


class _AgreedError(Exception):
    """Carries an error that every process raises at the same point, so that all can still save."""


def _length(done: int, seconds: float) -> float:
    """That of the next chunk, given that of the last and the time that it took."""
    return min(max(CHUNK_SECONDS * done / seconds, 1), 2**20)


class Loop:
    """Owns the state from the first update of an invocation to its summary."""

    def __init__(self, start: Start, state: State, progress: Progress, hooks: Sequence[Hook]):
        self._config, self._program, self._host = start.config, start.program, start.config.env.host
        self._start, self._run_dir, self._console = start, start.run_dir, start.console
        self._state, self._progress, self._hooks = state, progress, hooks
        self._saver = Saver(start.run_dir, start.config.options.keep_checkpoints)
        self._saved = self._point if any(self._point) else None  # That of the latest checkpoint.
        self._saved_at = time.monotonic()
        self._log: MetricLog | None = None
        if cluster.is_leader():
            logged = progress.logged * start.config.batch_size
            self._log = MetricLog(start.run_dir, start.config.num_members, start.step, logged)
        for hook in hooks:
            hook.begin()
        self._hook_reason: str | None = None
        self._hook_error: BaseException | None = None
        self._last_point = progress.seconds, start.step
        self._status = MemberStatus.of(state)
        self._health = HealthCheck(start.config, progress.metrics, self._status)

    @property
    def _point(self) -> tuple[int, int]:
        """How far the run has come. All checkpoints of its pretraining are those of step 0."""
        return self._progress.pretrained, self._progress.update

    @property
    def _view(self) -> View:
        update = self._progress.update
        return View(update, update * self._config.batch_size, self._state)

    def run(self, stopper: Stopper, judge: Judge | None) -> Json:
        """Train until the end or a stop, then save. Returns the summary, or raises after it."""
        reason, error = None, None
        try:
            reason = self._pretrain(stopper) or self._train(stopper)
        except _AgreedError as agreed:
            error = agreed.args[0]
        except BaseException as unexpected:
            is_urgent = isinstance(unexpected, KeyboardInterrupt) and stopper.signal == "SIGINT"
            if is_urgent or jax.process_count() > 1:  # The other processes would not join a save.
                raise
            error = unexpected
        finally:
            self._console.close()
        try:
            return self._finish(reason, error, judge)
        except Exception as failure:
            if error is None or failure is error:
                raise
            if str(failure) != str(error):
                warn(f"The run could not be saved: {failure}")
            raise error from error.__cause__

    def _between_chunks(self, stopper: Stopper, length: float) -> tuple[str | None, float]:
        """Save if that is due. Returns any reason to stop, and the length that all agree on."""
        reason = self._hook_reason or stopper.reason
        is_due = time.monotonic() - self._saved_at >= self._config.options.checkpoint_secs
        votes = [bool(reason), is_due, bool(self._fault()), length]
        stops, saves, has_fault, length = cluster.gather_numbers(votes).max(0)
        self._raise_faults(has_fault)
        if stops:
            return reason or "another process's stop", length
        if saves and any(self._point) and self._point != self._saved:
            self._save()
        return None, length

    def _pretrain(self, stopper: Stopper) -> str | None:
        """Returns the reason for an early stop."""
        progress, steps = self._progress, self._config.agent.pretrain_steps or 0
        length, blocks = 1.0, pretrain.num_blocks(self._config.agent)
        while progress.pretrained < blocks:
            reason, length = self._between_chunks(stopper, length)
            if reason:
                return reason
            start, began = progress.pretrained, time.monotonic()
            stop = min(start + int(length), blocks)
            self._state = self._program.pretrain(self._state, start, stop)
            progress.pretrained, self._status = stop, MemberStatus.of(self._state)
            seconds = time.monotonic() - began
            progress.seconds, length = progress.seconds + seconds, _length(stop - start, seconds)
            losses = [row["loss"] for row in self._rows({})]
            self._console.pretraining(min(stop * pretrain.BLOCK, steps), steps, losses)
        self._last_point = progress.seconds, self._view.step
        self._raise_faults(False)
        return None

    def _train(self, stopper: Stopper) -> str | None:
        """Returns the reason for an early stop."""
        config, progress = self._config, self._progress
        length, first_step = 1.0, self._view.step  # `length` is the next chunk's, in updates.
        timed_until = began = time.monotonic()
        self._host.take_seconds()
        while progress.update < config.num_updates:
            reason, length = self._between_chunks(stopper, length)
            if reason:
                return reason
            log_point = self._prepare_chunk()
            start, stop = progress.update, min(progress.update + int(length), log_point)
            chunk_began = time.monotonic()
            self._run_chunk(start, stop, stopper)
            now = time.monotonic()
            progress.seconds, timed_until = progress.seconds + now - timed_until, now
            if progress.update == start:
                continue
            if not config.env.is_hosted:  # Host envs keep one update per chunk, to lose no more.
                length = _length(stop - start, now - chunk_began)
            if stop == log_point:
                timed_until += self._write_rows()
            step, total = self._view.step, config.num_updates * config.batch_size
            rate = (step - first_step) / (now - began)
            self._console.progress(
                step, total, rate, config.num_members, config.env.frames_per_step
            )
        self._raise_faults(cluster.gather_numbers([self._hook_error is not None]).max())
        return None

    def _fault(self) -> str | None:
        """What keeps this process from going on."""
        if self._hook_error is not None:
            return f"The callback failed in one process: {self._hook_error!r}"
        return self._run_dir.fault or self._host.fault

    def _raise_faults(self, any_process_has_one: bool) -> None:
        if any_process_has_one:
            first = next(filter(None, cluster.gather(self._fault())))
            raise _AgreedError(self._hook_error or RunError(first))
        if error := self._health.find_fault(self._status):
            raise _AgreedError(error)

    def _prepare_chunk(self) -> int:
        """Let the hooks change the state. Returns the update of the next log point."""
        for hook in self._hooks:
            if (state := hook.before_chunk(self._view)) is not None:
                self._state, self._status = state, MemberStatus.of(state)
                self._health.forget_divergence(self._status)
        update = self._progress.update
        regular = self._config.next_multiple(update, self._config.options.log_every or 1)
        return min([regular, *(hook.next_log_point(update) for hook in self._hooks)])

    def _run_chunk(self, start: int, stop: int, stopper: Stopper) -> None:
        """If a host env cuts the chunk short, it does not count."""
        progress = self._progress
        chunk = Chunk.of(start, stop, self._config.timeline, progress.logged == start)
        self._state = self._host.run(
            lambda: self._program.run_chunk(self._state, chunk), lambda: stopper.reason
        )
        if self._config.env.is_hosted and cluster.gather_numbers([self._host.halted]).any():
            progress.logged = min(progress.logged, start - 1)  # The sums have been cleared.
        else:  # At once, so that any exception leaves a state that can be saved.
            progress.update = stop
        self._status = MemberStatus.of(self._state)

    def _write_rows(self) -> float:
        """Returns the seconds that hooks took before the write, which are not training time."""
        progress, view = self._progress, self._view
        rows = self._rows(
            {"step": view.step, "seconds": round(progress.seconds, 3), **self._timings()}
        )
        progress.logged, self._last_point = progress.update, (progress.seconds, view.step)
        began = time.monotonic()
        try:
            for hook in self._hooks:
                hook.at_log_point(view, rows)
            hook_seconds = time.monotonic() - began
        except RunError as error:
            raise _AgreedError(error) from error
        finally:
            if self._log is not None:
                self._log.write(rows)
        self._host.take_seconds()
        self._console.note_rows(rows)
        try:
            self._hook_reason = next(filter(None, [h.stop_reason(rows) for h in self._hooks]), None)
        except (Exception, SystemExit) as error:  # Raised once all processes can save together.
            self._hook_error = error
        return hook_seconds

    def _rows(self, common: Row) -> list[Row]:
        sums, agents = self._status.sums, self._config.env.scored.num_agents
        return metric_log.rows_from(sums, self._progress.metrics, agents, common)

    def _timings(self) -> Row:
        """With a host env: the speed since the last log point, and where the time went."""
        if not (parts := self._host.take_seconds()):
            return {}
        seconds, step = self._last_point
        rate = (
            (self._view.step - step) * self._config.num_members / (self._progress.seconds - seconds)
        )
        return {f"{part}_seconds": round(x, 4) for part, x in parts.items()} | summary.speeds(
            self._config, rate
        )

    def _save(self) -> None:
        arrays = simulator_states.arrays_of(self._host, self._config.num_members)
        arrays |= snapshot.arrays_of(self._state, bool(arrays) or not self._config.env.is_hosted)
        if not self._progress.update:  # The replay is empty, and may be large.
            arrays = {name: x for name, x in arrays.items() if not name.startswith("replay.")}
        for hook in self._hooks:
            arrays |= hook.arrays
        sync_logs = self._log.flush if self._log is not None else lambda: None
        self._saver.save(self._view.step, arrays, dataclasses.asdict(self._progress), sync_logs)
        self._saved, self._saved_at = self._point, time.monotonic()

    def _failed_save(self) -> str | None:
        self._saver.wait()
        return next(filter(None, cluster.gather(self._saver.failure)), None)

    def _finish(self, reason: str | None, error: BaseException | None, judge: Judge | None) -> Json:
        """Save, and write the summary. Then return it, or raise the error."""
        self._saver.wait()
        cluster.by_leader(self._run_dir.check)
        if self._saved != self._point or self._failed_save():
            self._save()
        if failure := self._failed_save():
            error = error or RunError(f"{failure} Fix that, and run the same command again.")
        if error:
            ending = {"status": "failed", "reason": redaction.redact(str(error) or repr(error))}
        elif self._point < (pretrain.num_blocks(self._config.agent), self._config.num_updates):
            ending = {"status": "stopped", "reason": reason}
        else:
            ending = {"status": "finished"}
        result = summary.write(self._start, self._state, self._progress, ending, judge)
        if error:
            if result.get("diagnosis"):
                summary.show_verdict(result, self._console)
            raise error
        return result
