"""`--dry_run`: compile, and say what the run would need."""

import time

import jax

from jaxrl_e2e.backend import targets
from jaxrl_e2e.backend.analysis import costs, launches
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.evaluation import episodes, matches
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.system.formatting import count, readable_bytes, table
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training import build, memory
from jaxrl_e2e.training.hooks.evaluation import rules_of
from jaxrl_e2e.training.output import announce
from jaxrl_e2e.training.output.console import Console

_Executables = dict[str, jax.stages.Compiled]
_Rows = list[list[str]]


def report(config: Config, devices: list[jax.Device], console: Console) -> None:
    options = config.options
    devices = targets.devices(options.target) if options.target else devices
    program, began = build.program(config, devices), time.monotonic()
    console.say(table(announce.overview(config, program, devices)))
    with targets.compiling_for(options.target):
        compiled = dict(
            program.compile(["chunk", *["pretraining"] * bool(config.agent.pretrain_steps)])
        )
        if options.target or options.eval_every or config.rates_by_matches:
            lineup, teams = program.state_shapes().lineup, program.update.teams
            rules = rules_of(config, program, greedy=not config.rates_by_matches)
            player = episodes.Player(config.env, teams, rules)
            if config.rates_by_matches:
                player = matches.MatchPlayer(config.env, teams, rules, opponents=teams)
                lineup = lineup._replace(opponent=lineup)
            device = program.device if options.target else program.mesh.local_devices[0]
            compiled["evaluation"] = player.compile(lineup, options.eval_episodes, device)
    seconds = time.monotonic() - began
    rows = [*_memory(config, program, compiled), *_work(config, program)]
    if program.device.platform == "gpu":
        rows += _launches(program, compiled)
    console.say(f"\n{table(rows)}\n")
    console.say(f"Compiled for {devices[0].device_kind} in {seconds:.1f} s. Nothing was trained.")


def _memory(config: Config, program: ShardedProgram, compiled: _Executables) -> _Rows:
    def sizes(name: str) -> tuple[int, int]:
        analysis = compiled[name].memory_analysis()
        assert analysis is not None
        return analysis.output_size_in_bytes, analysis.temp_size_in_bytes

    total, state, scratch = map(readable_bytes, (sum(sizes("chunk")), *sizes("chunk")))
    others = (f"{readable_bytes(sum(sizes(n)))} for {n}" for n in compiled if n != "chunk")
    rows = [["Memory", f"{total} per device: {state} of state and {scratch} of scratch"]]
    rows += [["", ", ".join(others)]]
    if max(sum(sizes(name)) for name in compiled) > (limit := memory.available(config, program)):
        warn(
            f"That is more than the {readable_bytes(limit)} that a device offers. Use more "
            "devices, or lower --num_seeds, --num_envs or --rollout_length."
        )
    return rows


def _work(config: Config, program: ShardedProgram) -> _Rows:
    cost = costs.of(program.trace_chunk())
    per_step = cost.flops * program.mesh.size / config.batch_size / config.num_members
    envs = config.agent.num_envs * config.num_members // program.mesh.size
    inward, outward = map(readable_bytes, config.env.host.bytes_per_step(envs))
    traffic = f"{inward} in and {outward} out per step and device"
    return [
        ["FLOPs", f"{count(cost.flops)} per update and device, {count(per_step)} per env step"],
        ["All-reduce", f"{readable_bytes(cost.all_reduced_bytes)} per update and device"],
        ["Host traffic", traffic if config.env.is_hosted else "none"],
    ]


def _launches(program: ShardedProgram, compiled: _Executables) -> _Rows:
    shapes, found = (
        program.update.shapes.scored,
        {name: launches.of(x) for name, x in compiled.items()},
    )
    update, length = found["chunk"], len(shapes.trajectory.valid)
    parts = (
        f"{update.total:,} per update: {update.env_steps / length:.1f} per env step, "
        f"{update.gradient_steps / len(shapes.minibatches.indices):.1f} per gradient step"
    )
    others = f"{found['init'].total:,} for init"
    if "evaluation" in found:
        others += f", {found['evaluation'].total / episodes.BLOCK:.1f} per step of evaluation"
    waits = f"{update.waits - 1:,} per update, at branches and at loops of unknown length"
    return [["Launches", parts], ["", others], ["Host waits", waits]]  # One loop is over updates.
