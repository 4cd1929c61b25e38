"""A whole run, from what the user gave to its summary."""

import contextlib
import dataclasses
import functools
import importlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from jaxrl_e2e.backend import cluster, mesh, transfer
from jaxrl_e2e.config import resolve
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.program.learning.pretrain import num_blocks
from jaxrl_e2e.program.shapes import abstract
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.storage import checkpoints, directory, file_names, files, runs, stored_policy
from jaxrl_e2e.storage.array_names import named
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.storage.metric_log import Row
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training import build, extension, init_from, resuming, session
from jaxrl_e2e.training.demonstrations import reading
from jaxrl_e2e.training.hooks.base import Callback, MakeHook, Start
from jaxrl_e2e.training.hooks.evaluation import BestWeights, Evaluator
from jaxrl_e2e.training.hooks.self_play import SelfPlay
from jaxrl_e2e.training.hooks.wandb import WandbLog
from jaxrl_e2e.training.loop import Loop
from jaxrl_e2e.training.output import announce, dry_run, summary
from jaxrl_e2e.training.output.summary import Progress
from jaxrl_e2e.training.session import Session
from jaxrl_e2e.training.verdict.judge import Judge


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        run_dir: None after a dry run.
        summary: The contents of summary.json.
        signal: The name of the one that stopped it, if any.
    """

    run_dir: Path | None
    summary: Json
    signal: str | None = None


def train(
    request: resolve.Request, callback: Callable[[list[Row]], object] | None = None
) -> Outcome:
    """Start the run that is asked for, or resume it."""
    with session.start(request) as current:
        config = current.agree_on(functools.partial(resolve.resolve, fills_accelerator=True))
        return run(current, config, [lambda _: Callback(callback)] if callback else [])


def run(
    current: Session,
    config: Config,
    hooks: Sequence[MakeHook] = (),
    build_program: Callable[[Config, list[jax.Device]], ShardedProgram] | None = None,
) -> Outcome:
    """Train to the end, or until a stop.

    Args:
        current: The session in which it runs.
        config: Its settings.
        hooks: They come after the evaluation.
        build_program: For the trials of a search, which share programs. They get no verdict.
    """
    console, options, folder = current.console, config.options, current.folder
    current.cleanup.callback(config.env.close)
    if options.dry_run:
        dry_run.report(config, current.devices, console)
        return Outcome(None, {})
    checkpoint = resuming.find_checkpoint(folder, config) if folder and config.stored else None
    done = checkpoint.progress["update"] if checkpoint else 0
    if folder and checkpoint and done >= config.num_updates:
        result = cluster.by_leader(lambda: directory.read_summary(folder))
        # Otherwise it was cut off between its last save and its summary.
        if (result.get("status"), result.get("steps")) == ("finished", done * config.batch_size):
            if config.stored and options.label != config.stored.flags["label"]:
                run_dir = current.claim_folder(config)
                cluster.by_leader(lambda: runs.relabel(run_dir, options.label))
            announce.already_finished(config, folder, result, console)
            summary.show_verdict(result, console)
            return Outcome(folder, result)

    config = extension.extended(config, done)
    program = (build_program or build.program)(config, current.devices)
    weights = None
    if (options.init_from or options.frozen_teams) and not checkpoint:
        weights = transfer.from_leader(lambda: init_from.load(config, program.update))
    policies = _serialized_policies(config, program) if cluster.is_leader() else {}
    run_dir = current.claim_folder(config)
    announce.start(config, program, current.devices, run_dir.path, done, console)
    if not config.stored:
        cluster.by_leader(lambda: _write_config(config, program, run_dir, policies, None))
    began = time.monotonic()
    progress = Progress(**checkpoint.progress) if checkpoint else Progress([])
    progress = _for_program(progress, config, program)
    is_needed = {"pretraining": progress.pretrained < num_blocks(config.agent)}
    is_needed["chunk"] = config.num_updates > 0
    program.compile(
        [*filter(is_needed.get, is_needed)], lambda: importlib.import_module("orbax.checkpoint")
    )
    compile_seconds = time.monotonic() - began
    console.say(f"Compiled in {compile_seconds:.1f} s.")

    state = program.init(config.member_settings, done)
    if checkpoint:
        state = resuming.restored(config, state, checkpoint, program.update)
    elif weights:
        state = init_from.apply(state, program.update, weights)
    progress.compile_seconds += compile_seconds
    start = Start(config, program, abstract(state), run_dir, checkpoint, console)
    evaluator = SelfPlay if config.rates_by_matches else Evaluator if options.eval_every else None
    makers = [evaluator or BestWeights, *hooks]
    makers += [WandbLog] if options.wandb else []
    with files.writing(run_dir.path):
        made = [current.cleanup.enter_context(contextlib.closing(make(start))) for make in makers]
    if config.stored:  # Only now is it certain that the run can go on as asked.
        cluster.by_leader(lambda: _write_config(config, program, run_dir, policies, checkpoint))
    with run_dir.writing():
        loop = Loop(start, state, progress, made)
    del state  # The loop donates it.
    gets_verdict = config.num_updates and not build_program
    judge = Judge(config, program, run_dir.path, current.stopper) if gets_verdict else None
    result = loop.run(current.stopper, judge)
    summary.show(config, result, run_dir.path, console)
    return Outcome(run_dir.path, result, current.stopper.signal)


def _for_program(progress: Progress, config: Config, program: ShardedProgram) -> Progress:
    """With the program's metrics and demonstrations, either of which the user may have edited."""
    logs = program.update.scored.logs
    digest = reading.digest(named(logs.replay)) if logs else None
    cluster.require_same({"the contents of --demonstrations": digest})
    if progress.logs not in (None, digest):
        warn(
            f"{config.options.demonstrations} has changed since the run last started. What has "
            "been learned so far is from before that; a new --run_dir starts afresh."
        )
    return dataclasses.replace(progress, metrics=program.update.shapes.metrics, logs=digest)


def _serialized_policies(config: Config, program: ShardedProgram) -> dict[str, bytes]:
    """By the names of their files."""
    if not stored_policy.needs_code(config.as_stored):
        return {}
    try:
        return {
            stored_policy.file_name(team): stored_policy.serialize(
                config.for_team(team), shapes.params
            )
            for team, shapes in program.update.shapes.teams.items()
        }
    except Exception as error:
        warn(
            f"The policy cannot be stored without its code ({usercode.summarize(error)}). To load "
            "it, give load_policy the class, or trust_code=True."
        )
        return {}


def _write_config(
    config: Config,
    program: ShardedProgram,
    run_dir: RunDir,
    policies: dict[str, bytes],
    checkpoint: Checkpoint | None,
) -> None:
    """Also clears away what a resume outdates: the summary, and any damaged later checkpoints."""
    folder, device, local = run_dir.path, program.device, program.update.axes.local_devices
    hardware = {"device_kind": device.device_kind, "devices": program.mesh.size}
    used = {
        "platform": device.platform,
        "devices": local,
        "mesh": mesh.name_of(program.mesh),
        "env_workers": program.env_workers,
        "run_dir": str(folder),
        "hardware": hardware | {"processes": jax.process_count()},
    }
    with run_dir.writing():
        runs.write_config(folder, config.as_json | used | init_from.descent(config))
        for name, policy in policies.items():
            with files.replacing(folder / name) as partial:
                partial.write_bytes(policy)
        (folder / file_names.SUMMARY).unlink(missing_ok=True)
        if checkpoint is not None:
            checkpoints.set_aside_after(folder, checkpoint.step)
    run_dir.publish()
