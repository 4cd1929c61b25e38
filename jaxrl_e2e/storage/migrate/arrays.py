"""The arrays of earlier releases' checkpoints, in today's form."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.agents.parts.replay import Ring
from jaxrl_e2e.backend import cluster
from jaxrl_e2e.core.types import Trajectory
from jaxrl_e2e.program.members import map_members
from jaxrl_e2e.program.state import State
from jaxrl_e2e.program.team import Team, TeamMember
from jaxrl_e2e.storage.array_names import Arrays, filled, named
from jaxrl_e2e.storage.checkpoints import Checkpoint

_HostArrays = dict[str, np.ndarray]  # By stored name.

# Names that an earlier release wrote, and today's for the same arrays.
_EARLIER_NAMES = {
    "pending.record.logits": "pending.record.0",
    "pending.record.value": "pending.record.1",
}
_VALUES = "pending.record.1"  # The first release kept none in a small network's pending rollout.
_OUTPUT_KERNEL = r"(policy|mean|value|q|q_\d)\.kernel"  # These have moved from Muon to Adam.
_ADDED_ARRAYS = [
    re.escape(_VALUES),
    r"pending\.([\w-]+\.)?truncated",
    r"learner\.(.*\.)?moments\.(step\..*|reward\.largest)",
    r"actors\..*\.info\.fault%2F\w+",
    rf"learner\..*\.inner_states\.adam\..*\.{_OUTPUT_KERNEL}",
]
_REMOVED_ARRAYS = [
    r"replay\.(.*\.)?frames\.history",  # All zeros, where frames are not stacked.
    rf"learner\..*\.inner_states\.muon\..*\.{_OUTPUT_KERNEL}",
]


def may_be_absent(array_name: str) -> bool:
    """Whether a checkpoint may lack this array, which then starts afresh."""
    return any(re.fullmatch(pattern, array_name) for pattern in _ADDED_ARRAYS)


class SavedArrays:
    """The arrays of a checkpoint of any release, as this one would have saved them.

    Args:
        checkpoint: The checkpoint.
        fresh: The arrays of the run's first state, which show today's names and shapes.

    Attributes:
        layout: The shape and dtype of each array, by today's name.
    """

    def __init__(self, checkpoint: Checkpoint, fresh: Arrays):
        self._checkpoint = checkpoint
        self._saved_as = {
            name if name in fresh else _EARLIER_NAMES.get(name, name): name
            for name in checkpoint.arrays
            if name in fresh or not any(re.fullmatch(x, name) for x in _REMOVED_ARRAYS)
        }
        parts = {name.partition(".")[0] for name in checkpoint.arrays}
        self._made: dict[str, jax.Array | np.ndarray] = {
            name: jnp.copy(x)
            for name, x in fresh.items()
            if name not in self._saved_as and may_be_absent(name) and name.split(".")[0] in parts
        }
        for prefix, depth in _rings_of_rollouts(checkpoint, fresh).items():
            old = checkpoint.on_host((prefix,))
            self._saved_as = {new: name for new, name in self._saved_as.items() if name not in old}
            old = {name.removeprefix(prefix): x for name, x in old.items()}
            steps = _as_ring_of_steps(old, depth, checkpoint.progress["update"])
            self._made |= {prefix + name: x for name, x in steps.items()}
        self.layout = {new: checkpoint.arrays[name] for new, name in self._saved_as.items()}
        self.layout |= {name: [list(x.shape), x.dtype.name] for name, x in self._made.items()}

    def read(self, targets: Arrays) -> Arrays:
        """These arrays, each on the devices of its target."""
        names = [name for name in targets if name not in self._made]
        read = self._checkpoint.read({self._saved_as[name]: targets[name] for name in names})
        return {name: read[self._saved_as[name]] for name in names} | {
            name: cluster.put(x, targets[name].sharding) if isinstance(x, np.ndarray) else x
            for name, x in self._made.items()
            if name in targets
        }


def with_pending_values(state: State, team: Team, checkpoint: Checkpoint) -> State:
    """A restored state, with any values that its pending rollout was saved without.

    The first release computed those of a small network as it learned, from these very weights.
    """
    saved = {_EARLIER_NAMES.get(name, name) for name in checkpoint.arrays}
    missing = named(state).get(_VALUES)
    if missing is None or _VALUES in saved or "pending.valid" not in saved:
        return state

    def values(member: TeamMember, pending: Trajectory) -> jax.Array:
        return team.bind(member)[1](member.learner.params, pending.inputs).value

    def of_members(state: State) -> jax.Array:
        return map_members(values, team.members(state.lineup), state.teams[team.name].pending)

    return filled(state, "", {_VALUES: jax.jit(of_members, out_shardings=missing.sharding)(state)})


def _rings_of_rollouts(checkpoint: Checkpoint, fresh: Arrays) -> dict[str, int]:
    """The stack depth of each replay that was saved as whole rollouts, by its names' prefix.

    A replay whose observations no longer fit the env is left out.
    """
    depths, misfits = {}, set()
    for name, newest in fresh.items():
        if match := re.fullmatch(r"(replay\.(?:.*?\.)?)frames\.newest(.*)", name):
            prefix, part = match.groups()
            whole = fresh[f"{prefix}final.observation{part}"].shape[2:]
            saved = checkpoint.arrays.get(f"{prefix}inputs.observation{part}")
            depths[prefix] = math.prod(whole[1:]) // newest.shape[-1]
            if saved is None or tuple(saved[0][2:]) != whole:
                misfits.add(prefix)
    return {prefix: depth for prefix, depth in depths.items() if prefix not in misfits}


def _as_ring_of_steps(old: _HostArrays, depth: int, updates: int) -> _HostArrays:
    """Today's replay, from a ring of whole rollouts that has been written in this many updates.

    That ring's arrays are [M, rollouts * T, N, ...], but its inputs have T + 1 rows for each
    rollout, and hold whole stacks of frames.
    """
    inputs = {name: x for name, x in old.items() if name.startswith("inputs.")}
    members, old_rows, slots = old["valid"].shape
    rollouts = next(iter(inputs.values())).shape[1] - old_rows
    length, updates = old_rows // rollouts, max(updates, 1)
    rows = Ring(rollouts=rollouts, rollout_length=length, stack_depth=depth).rows
    time = np.arange(max(updates - rollouts, 0) * length, updates * length)  # Of each saved step.
    step_rows = time % old_rows
    input_rows = step_rows + step_rows // length
    first_rows, input_rows = input_rows[::length], np.append(input_rows, input_rows[-1] + 1)

    def ring_of(in_time_order: np.ndarray) -> np.ndarray:
        ring = np.zeros((members, rows, *in_time_order.shape[2:]), in_time_order.dtype)
        ring[:, (time[0] + np.arange(in_time_order.shape[1])) % rows] = in_time_order
        return ring

    new = {name: ring_of(x[:, step_rows]) for name, x in old.items() if name not in inputs}
    continues = np.ones((members, len(first_rows), slots), bool)  # From the rollout before.
    differs = np.zeros((members, len(input_rows), slots, depth), bool)  # From the oldest frame.
    for name, x in inputs.items():
        new[name.replace("inputs", "final", 1)] = x[:, input_rows[-1:]]
        is_same = x[:, first_rows[:-1] + length] == x[:, first_rows[1:]]
        continues[:, 1:] &= is_same.all(tuple(range(3, x.ndim)))
        if name == "inputs.action_mask":
            new["frames.action_mask"] = ring_of(x[:, input_rows])
            continue
        stacks = x.reshape(*x.shape[:3], depth, -1)
        newest = ring_of(stacks[:, :, :, -1][:, input_rows])
        for frame in range(depth - 1):
            newest[:, (time[0] + frame + 1 - depth) % rows] = stacks[:, input_rows[0], :, frame]
            is_new = (stacks[:, :, :, frame + 1] != stacks[:, :, :, 0]).any(-1)
            differs[..., frame + 1] |= is_new[:, input_rows]
        new[name.replace("inputs.observation", "frames.newest", 1)] = newest

    # Where the envs were restarted, the ring has no row for the inputs that came before.
    history = np.where(differs.any(-1), depth - differs.argmax(-1), 0).astype(np.int16)
    is_whole = continues.repeat(length, 1) | (history[:, :-1] <= time[:, None] % length)
    is_whole[:, length - 1 : -1 : length] &= continues[:, 1:]
    new["valid"] &= ring_of(is_whole)
    return new | ({"frames.history": ring_of(history)} if depth > 1 else {})
