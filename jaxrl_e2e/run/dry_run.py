"""`--dry_run`: compile, and say what the run would need."""

import importlib.util
import os
import time
from collections.abc import Sequence
from typing import Any

from jax.experimental import topologies

from jaxrl_e2e.envs.buffers import Buffers
from jaxrl_e2e.errors import UsageError, install_hint, readable_bytes
from jaxrl_e2e.run import announce, build, costs
from jaxrl_e2e.run.console import Console, count, table
from jaxrl_e2e.run.plan import Plan


def target_devices(target: str) -> list[Any]:
    """Stand-ins for the chips of a TPU slice, for which the real compiler can build."""
    if importlib.util.find_spec("libtpu") is None:
        raise UsageError(f"--target needs the TPU compiler. {install_hint('tpu')}")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # There is no TPU host to ask about itself.
    try:
        return list(topologies.get_topology_desc(target, "tpu").devices)
    except Exception as error:
        raise UsageError(
            f"--target={target} is not a topology that the compiler knows. Write it as v5e:2x4 or "
            f"v4:2x2x1. ({str(error).partition(chr(10))[0]})"
        ) from error


def report(plan: Plan, devices: Sequence[Any], console: Console) -> dict[str, Any]:
    devices = target_devices(plan.options.target) if plan.options.target else devices
    program, began = build.program(plan, devices), time.monotonic()
    console.say(table(announce.overview(plan, program, devices)))
    traced = build.trace_chunk(plan, program)
    memory = traced.lower().compile().memory_analysis()
    state, scratch = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    cost = costs.of(traced)
    traffic = "none"
    if (bridge := build.bridge_of(plan)) is not None:
        one = Buffers(bridge.layout, plan.agent.num_envs * plan.num_members // program.mesh.size)
        inward = readable_bytes(build.nbytes((one.observation, one.signals, one.mask)))
        traffic = f"{inward} in and {readable_bytes(4 * one.action.size)} out per step and device"
    per_step = cost.flops * program.mesh.size / plan.batch_size / plan.num_members
    rows = [
        [
            "Memory",
            f"{readable_bytes(state + scratch)} per device: {readable_bytes(state)} of state "
            f"and {readable_bytes(scratch)} of scratch",
        ],
        [
            "FLOPs",
            f"{count(cost.flops)} per update and device, {count(per_step)} per env step",
        ],
        ["All-reduce", f"{readable_bytes(cost.pooled_bytes)} per update and device"],
        ["Host traffic", traffic],
    ]
    console.say(f"\n{table(rows)}\n")
    console.say(
        f"Compiled for {devices[0].device_kind} in {time.monotonic() - began:.1f} s. Nothing "
        "was trained."
    )
    return {}
