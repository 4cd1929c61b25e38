"""The memory that a run needs: a lower bound from shapes alone, known before any compiling."""

from typing import NamedTuple

from jaxrl_e2e.backend import resources, targets
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.program.shapes import TeamShapes, nbytes
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.program.update import Update
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.formatting import readable_bytes

_LOGS = "copy of the demonstrations on each device"


class _Part(NamedTuple):
    size: float  # In bytes, for all members on all devices.
    name: str
    flags: str  # Those that make it smaller.


def available(config: Config, program: ShardedProgram) -> float:
    """The bytes that one device offers."""
    if config.options.target:
        return targets.memory_per_device(config.options.target)
    return resources.memory_per_device(program.mesh.local_devices)


def share(config: Config, program: ShardedProgram) -> float:
    """The fraction of a device's memory that the run needs at least."""
    needed = sum(part.size for part in _parts(config, program)) / program.mesh.size
    return needed / available(config, program)


def check(config: Config, program: ShardedProgram) -> None:
    if share(config, program) > 1:
        size, name, flags = max(_parts(config, program))
        members = 1 if name == _LOGS else config.num_members
        total = readable_bytes(available(config, program) * len(program.mesh.local_devices))
        raise UsageError(
            f"The {name} is too large for memory: it needs {readable_bytes(size)}"
            + (f" for {members} members" if members > 1 else "")
            + f", and this process's devices have {total}. Lower {flags}"
            + (", or --num_seeds." if members > 1 else ".")
        )


def _parts(config: Config, program: ShardedProgram) -> list[_Part]:
    update = program.update
    logs = nbytes(update.scored.logs and update.scored.logs.replay) * program.mesh.size
    return [
        _Part(logs, _LOGS, "--devices, or give fewer --demonstrations"),
        *(part for x in update.shapes.teams.values() for part in _of_team(config, update, x)),
    ]


def _of_team(config: Config, update: Update, shapes: TeamShapes) -> list[_Part]:
    perf, axes = update.perf, update.axes
    members, minibatches = config.num_members, shapes.minibatches
    rollouts = nbytes(shapes.trajectory) * (2 + config.agent.policy_lag)
    sampled = nbytes(minibatches if shapes.replay else minibatches.indices)
    weights = nbytes(shapes.params) * 6 * axes.data
    sliced = max(perf.slice_samples, shapes.sequence_length) * axes.data
    samples = min(shapes.minibatch_samples, sliced) * (
        axes.member if perf.learn_in_turn else members
    )
    return [
        _Part(rollouts * members, "rollout", "--num_envs or --rollout_length"),
        _Part(
            sampled * members,
            "list of minibatches",
            "--gradient_steps" if shapes.replay else "--num_epochs",
        ),
        _Part(nbytes(shapes.replay) * members, "replay buffer", "--replay_size"),
        _Part(weights * members, "network with its optimiser", "--hidden_sizes"),
        _Part(
            samples * shapes.sample_bytes / 2,
            "set of activations in a gradient step",
            "--rollout_length or --hidden_sizes",
        ),
    ]
