"""A whole run, from what the user gave to its summary. Starting is resuming from nothing."""

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrl_e2e import settings
from jaxrl_e2e.errors import UsageError
from jaxrl_e2e.program.mesh import name_of
from jaxrl_e2e.run import (
    announce,
    build,
    checkpoints,
    cluster,
    directory,
    dry_run,
    files,
    hardware,
    snapshot,
    weights,
)
from jaxrl_e2e.run.checkpoints import Checkpoint
from jaxrl_e2e.run.console import Console, count, warn
from jaxrl_e2e.run.loop import Callback, Loop, Progress
from jaxrl_e2e.run.options import OPERATING, Options
from jaxrl_e2e.run.plan import Plan, resolve
from jaxrl_e2e.run.stopping import Stopper
from jaxrl_e2e.run.variant import Start, Variant

# Completes the given values once the stored run, and so the agent's class, can be known.
Completer = Callable[[dict[str, Any] | None], Mapping[str, Any]]


class Outcome(NamedTuple):
    run_dir: Path | None  # None after a dry run.
    summary: dict[str, Any]
    signal: str | None


def train(
    given: Mapping[str, Any],
    callback: Callback | None = None,
    complete: Completer | None = None,
    variant: Variant | None = None,
) -> Outcome:
    variant = variant or Variant()
    options = settings.make(Options, given)
    folder = Path(options.run_dir).expanduser().absolute() if options.run_dir else None
    with contextlib.ExitStack() as held:
        stopper = held.enter_context(Stopper(options.max_minutes))
        devices = hardware.start(options)
        console = Console(silent=options.quiet or not cluster.leads())

        def look() -> dict[str, Any] | None:
            """A live run is refused before the slow imports."""
            assert folder is not None
            if directory.stored_config(folder, variant.command) and not options.dry_run:
                held.enter_context(directory.claimed(folder))
            return directory.stored_config(folder, variant.command)

        cluster.require_same({"whether --run_dir is given": folder is not None})
        stored = cluster.by_leader(look) if folder else None
        plan = _agreed(
            lambda: variant.adapt(
                resolve({**given, **(complete(stored) if complete else {})}, stored)
            )
        )
        held.callback(plan.env.close)
        if options.dry_run:
            return Outcome(None, dry_run.report(plan, devices, console), None)

        checkpoint = _checkpoint(folder) if folder and stored else None
        done = checkpoint.progress["update"] if checkpoint else 0
        ended = folder and done >= plan.updates and _if_finished(folder, done * plan.batch_size)
        if ended:
            console.say(f"The run in {folder} has already finished. To go on, raise --total_steps.")
            console.say(variant.closing_table(ended["members"]))
            return Outcome(folder, ended, None)

        program = variant.program(plan, devices)
        start = None
        if plan.options.init_from and checkpoint is None:
            normalized = program.update.normalizes_observations
            start = weights.average(
                plan.options.init_from, program.update.shapes.params, normalized, warn
            )

        def claim() -> str:
            path = folder or Path(directory.new_folder(plan.flags["env"], plan.flags["agent"]))
            if not stored:
                held.enter_context(directory.claimed(path))
                if directory.stored_config(path, variant.command):
                    raise UsageError(f"Another process has just started a run in {path}.")
            return str(path)

        folder = Path(cluster.by_leader(claim))
        announce.start(plan, program, devices, folder, done, console)
        if not stored:
            cluster.by_leader(lambda: _write_config(plan, program, folder))
        began = time.monotonic()
        init, chunk = variant.compile(plan, program)
        compiling = time.monotonic() - began
        console.say(f"Compiled in {compiling:.1f} s.")

        state, metrics = build.first_state(plan, program, init, done), program.update.shapes.metrics
        progress = Progress(**checkpoint.progress) if checkpoint else Progress(metrics)
        if checkpoint is not None:
            state = snapshot.restore(state, checkpoint, progress.metrics == metrics, warn)
        elif start is not None:
            state = weights.start_from(state, plan.agent, start)
        progress.metrics, progress.compile_seconds = metrics, progress.compile_seconds + compiling
        if stored:  # Only now is it certain that the run can go on as asked.
            cluster.by_leader(lambda: _reopen(plan, program, folder, checkpoint))
        with files.writing(folder):
            interludes = [
                held.enter_context(contextlib.closing(interlude))
                for interlude in variant.interludes(
                    Start(plan, program, build.abstract(state), folder, checkpoint, console)
                )
            ]
            loop = Loop(plan, chunk, state, progress, folder, console, interludes)
        del state
        result = loop.run(stopper, callback)
        _close(result, folder, console, variant)
        return Outcome(folder, result, stopper.signal)


# A resume may change these, but processes must agree on them.
_SHARED = {"mesh", "log_every", "run_dir", "eval_every", "wandb"}


def _agreed(make: Callable[[], Plan]) -> Plan:
    """The plan, once every process has made the same one."""
    plans: list[Plan] = []
    cluster.together(lambda: plans.append(make()))
    flags, facts = plans[0].flags, plans[0].facts
    shared = {f"--{name}": x for name, x in flags.items() if name not in OPERATING - _SHARED}
    cluster.require_same(shared | facts["versions"] | facts["sources"])
    return plans[0]


def _if_finished(folder: Path, steps: int) -> dict[str, Any] | None:
    """The summary, unless the run was cut off between its last save and writing that."""
    result = cluster.by_leader(lambda: files.read_json(folder / directory.SUMMARY)) or {}
    return result if (result.get("status"), result.get("steps")) == ("finished", steps) else None


def _checkpoint(folder: Path) -> Checkpoint | None:
    def choose() -> Any:
        found = checkpoints.newest_good(folder, warn)
        return found and [found.path.name, found.progress, found.arrays]

    chosen = cluster.by_leader(choose)
    return chosen and Checkpoint(folder / checkpoints.FOLDER / chosen[0], *chosen[1:])


def _write_config(plan: Plan, program: Any, folder: Path) -> None:
    mesh, bridge = program.mesh, build.bridge_of(plan)
    device, local = mesh.devices.flat[0], len(mesh.local_devices)
    used = {
        "platform": device.platform,
        "devices": local,
        "mesh": name_of(mesh),
        "env_workers": bridge.workers * bridge.devices if bridge else None,
        "run_dir": str(folder),
        "hardware": {
            "device_kind": device.device_kind,
            "devices": mesh.size,
            "processes": jax.process_count(),
        },
    }
    with files.writing(folder):
        files.write_json(folder / directory.CONFIG, plan.facts | plan.flags | used)


def _reopen(plan: Plan, program: Any, folder: Path, checkpoint: Checkpoint | None) -> None:
    _write_config(plan, program, folder)
    with files.writing(folder):
        (folder / directory.SUMMARY).unlink(missing_ok=True)
        if checkpoint is not None:
            checkpoints.set_aside_after(folder, int(checkpoint.path.name))


def _close(result: dict[str, Any], folder: Path, console: Console, variant: Variant) -> None:
    console.say(f"\n{variant.closing_table(result['members'])}\n")
    speed = f"{result['steps']:,} steps per member in {result['seconds']:,.1f} s"
    speed += f", at {count(result['steps_per_second'])} steps/s"
    if result["status"] == "finished":
        console.say(f"Finished {speed}. The run is in {folder}")
    else:
        console.say(f"Stopped by {result['reason']} and saved, after {speed}.")
        console.say(f"To resume: jaxrl-e2e {variant.command} --run_dir={folder}")
