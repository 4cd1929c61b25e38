"""What start-up tells the user."""

import os
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.backend.devices import unused_hardware
from jaxrl_e2e.backend.mesh import name_of
from jaxrl_e2e.config import flagfiles, sources
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import compiler_options
from jaxrl_e2e.core import settings, spaces
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.networks.selection import actor_space
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.storage import checkpoints, metric_log
from jaxrl_e2e.system.formatting import number, plural, table
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training import extension
from jaxrl_e2e.training.output import summary
from jaxrl_e2e.training.output.console import Console


def overview(
    config: Config, program: ShardedProgram, devices: Sequence[jax.Device]
) -> list[list[str]]:
    """The rows of the table with which a run starts."""
    flags, shapes = config.flags, program.update.shapes.scored
    network = " ".join(filter(None, [flags["network"], "x".join(map(str, flags["hidden_sizes"]))]))
    network += "" if flags["memory"] == "none" else f" + {flags['memory']}"
    network += "" if flags["precision"] == "float32" else f" in {flags['precision']}"
    agent = f"{flags['agent']}, preset {flags['preset']}, {network}, {shapes.num_weights:,} weights"
    swept = [f"{len(values)} {name}" for name, values in config.hyper.items() if len(values) > 1]
    members = " x ".join([*swept, plural(config.options.num_seeds, "seed")])
    update = (
        f"{plural(flags['num_envs'], 'env')} x {plural(flags['rollout_length'], 'step')}, "
        f"{plural(shapes.minibatches.indices.shape[0], 'gradient step')} on "
        f"{flags['minibatch_size']:,} samples, policy lag {flags['policy_lag']}"
    )
    return [
        ["Env", _describe_env(config, program)],
        *_space_rows(config),
        *_critic_rows(config),
        ["Agent", agent],
        *_titled("Preset", _preset_lines(config)),
        *_titled("Inherited", _flag_lines(config.inherited)),
        *_logs_rows(config, program),
        ["Members", f"{members}; {config.num_updates * config.batch_size:,} steps each"],
        ["Update", update],
        ["Devices", _describe_devices(config, program.mesh, devices)],
    ]


def _describe_env(config: Config, program: ShardedProgram) -> str:
    parts, workers = [config.flags["env"]], program.env_workers
    if workers is None:
        parts.append("on the device")
    else:
        parts.append(f"on the host, in {plural(workers, 'worker') if workers else 'this process'}")
    if program.update.env_groups == 2:
        parts[-1] += " for each of 2 groups" if workers else ", in 2 groups"
    options = config.options
    extras = {
        f"{config.env.num_agents} agents": config.env.num_agents > 1,
        f"actions held for {options.action_repeat} steps": options.action_repeat > 1,
        f"{options.frame_stack} frames": options.frame_stack > 1,
        "self-play in turns": config.env.has_turns,
        "staggered starts": options.stagger_starts,
    }
    params = [f"{name}={settings.text_of(x):.60}" for name, x in config.flags["env_params"].items()]
    return ", ".join([*parts, *filter(extras.get, extras), *params])


def _space_rows(config: Config) -> list[list[str]]:
    def describe(env: StandardEnv) -> str:
        masked = ", masked (--nomask_actions ignores the mask)" if env.is_masked else ""
        return f"{env.observation_space} -> {env.action_space}{masked}"

    rows, frozen = [], config.options.frozen_teams or {}
    for name, team in config.env.named_teams.items():
        notes = [f"frozen at {frozen[name]}"] if name in frozen else []
        notes += ["its return is the run's (--team)"] if name == config.env.scored_team else []
        notes += flagfiles.lines_of(config.own_floats(name))
        agents = textwrap.shorten(", ".join(team.agent_names), 60)
        rows += [["Team", "; ".join([f"{name}: {agents}", *notes])], ["", describe(team)]]
    return rows or [["Spaces", describe(config.env)]]


def _critic_rows(config: Config) -> list[list[str]]:
    if not (hidden := config.agent.critic_obs):
        return []
    space = config.env.scored.observation_space
    visible = ", ".join(spaces.part_names(actor_space(space, hidden)))
    if not config.agent.has_critic:
        return [["Sees", f"{visible}; not {', '.join(hidden)} (--critic_obs= shows all)"]]
    return [["Actor sees", visible], ["Critic sees", f"{visible}, and also {', '.join(hidden)}"]]


def _logs_rows(config: Config, program: ShardedProgram) -> list[list[str]]:
    if (logs := program.update.scored.logs) is None:
        return []
    valid, rewards = logs.replay.valid[:, 0], logs.replay.reward
    episodes = int((valid[:-1] & ~valid[1:]).sum())
    text = f"{valid.sum():,} steps in {plural(episodes, 'episode')}"
    text += (
        f", with a mean return of {number(float(rewards.sum()) / episodes)}"
        if rewards.any()
        else ""
    )
    return [["Logs", f"{text}; {config.agent.pretrain_steps:,} gradient steps on them first"]]


def _preset_lines(config: Config) -> list[str]:
    """Values that the user did not give, since `--help` shows only the defaults below them."""
    lines = []
    for i, (reason, values) in enumerate(config.choices):
        replaced = {name for later in config.choices[i + 1 :] for name in later.values}
        kept = {n: config.flags[n] for n in values if n in config.from_preset and n not in replaced}
        if kept or not values:
            lines += _flag_lines(kept, f"({reason})" if kept and reason else reason)
    return lines


def _flag_lines(values: Json, note: str = "") -> list[str]:
    text = " ".join([*flagfiles.lines_of(values), note]).strip()
    return textwrap.wrap(
        text, 90, break_long_words=False, break_on_hyphens=False, subsequent_indent="  "
    )


def _titled(title: str, lines: Sequence[str]) -> list[list[str]]:
    return [["" if i else title, line] for i, line in enumerate(lines)]


def _describe_devices(
    config: Config, mesh: jax.sharding.Mesh, devices: Sequence[jax.Device]
) -> str:
    text = f"{mesh.size} x {devices[0].device_kind}, mesh {name_of(mesh)} (member x data)"
    if jax.process_count() > 1:
        text += f", {jax.process_count()} processes"
    if idle := [f"{d.platform}:{d.id}" for d in devices if d not in set(mesh.devices.flat)]:
        text += f"; idle: {', '.join(idle[:4])}" + (
            f" and {len(idle) - 4} more" if idle[4:] else ""
        )
        text += "" if config.options.mesh else " (more seeds or envs would use them)"
    return text


def start(
    config: Config,
    program: ShardedProgram,
    devices: Sequence[jax.Device],
    folder: Path,
    done: int,
    console: Console,
) -> None:
    """`done` counts the updates that the run already has."""
    console.say(table([*overview(config, program, devices), ["Run", str(folder)]]))
    if config.original_note:
        console.say(config.original_note)
    if config.options.init_from and not done:
        names = config.options.init_from
        console.say(
            f"Starting from the {'average' if len(names) > 1 else 'weights'} of {', '.join(names)}"
        )
    if done:
        console.say(f"Resuming from step {done * config.batch_size:,}.")
    elif config.stored and config.agent.pretrain_steps and checkpoints.steps_in(folder):
        console.say("Resuming from before the first env step.")
    elif config.stored:
        console.say(
            "The run was cut off before its first checkpoint, so it starts again from step 0."
        )
    if config.env.is_hosted and not config.env.host.can_save:
        if config.num_updates:
            console.say("The env gives no get_state to save, so a resume would start new episodes.")
    elif program.device.platform == "gpu":
        console.say(_exactness_on_gpu(config))
    if not cluster.is_leader():
        return
    for note in unused_hardware(config.options, devices[0].platform):
        warn(note)
    decays = config.agent.lr_schedule in ("linear", "cosine")
    if decays and config.timeline.decay_end < config.num_updates:
        warn(
            f"The learning rate is zero after --schedule_steps={config.agent.schedule_steps}, so "
            "later steps learn nothing."
        )
    if config.stored:
        _changes(config, console)


def _exactness_on_gpu(config: Config) -> str:
    is_in_flags = re.search(
        r"xla_gpu_deterministic_ops(?!=false|=0)", os.environ.get("XLA_FLAGS", "")
    )
    if is_in_flags or compiler_options(config.options, "gpu").get("xla_gpu_deterministic_ops"):
        return "Kernels are deterministic, so a resume on the same cards is exact."
    return (
        "A resume will match an unbroken run only to rounding, as GPU kernels vary. "
        "--deterministic makes it exact, at some cost in speed."
    )


def already_finished(config: Config, folder: Path, result: Json, console: Console) -> None:
    if cluster.is_leader():
        _changed_code(config)
        if damage := metric_log.damage_of_run(folder, result):
            warn(f"{damage} Restore it from a copy.")
    console.say(f"The run in {folder} has already finished. To go on, raise --total_steps.")
    if config.num_updates:
        console.say(summary.closing_table(config, result["members"]))


def _changed_code(config: Config) -> None:
    """Warn of any of the user's code and objects that is not what the run last started with."""
    assert config.stored is not None
    for flag, hashes in config.source_files.items():
        if edited := sources.edited(config.stored.source_files, {flag: hashes}):
            what = f"The {flag}'s file has been edited ({', '.join(edited)}), so it may have"
            what = f"The {flag} has" if edited == [sources.object_name(flag)] else what
            warn(
                f"{what} changed since the run last started. What has been learned so far is from "
                "before that; a new --run_dir starts afresh."
            )


def _changes(config: Config, console: Console) -> None:
    assert config.stored is not None
    _changed_code(config)
    for name, version in config.as_stored.versions.items():
        if config.stored.versions.get(name, version) != version:
            warn(
                f"{name} was {config.stored.versions[name]} and is now {version}, so results "
                "may differ by rounding."
            )
    if note := extension.note(config):
        console.say(note)
