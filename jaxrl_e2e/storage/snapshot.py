"""Between a program's state and a checkpoint's named arrays."""

import hashlib
from typing import Any

import jax
import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.program.faults import FAULTS
from jaxrl_e2e.program.state import State
from jaxrl_e2e.storage.array_names import Arrays, filled, storable
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.storage.migrate.arrays import SavedArrays
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn

ACTORS = "actors"  # The first word of the names of the envs' state and of the slots.
_IF_DROPPED = {
    ACTORS: "The saved env states no longer fit the env, so the envs start new episodes.",
    "pending": "The saved rollout no longer fits the env or agent, so one update learns nothing.",
    "replay": "The saved replay no longer fits the env, so it starts empty.",
}


def _part(name: str) -> str:
    return name.partition(".")[0]


def arrays_of(state: State, has_envs: bool = True) -> Arrays:
    """What a checkpoint holds of a state. Without its envs' states, the actors are of no use."""
    left_out = {"seed"} if has_envs else {"seed", ACTORS}  # Seeds come from the config.
    return {name: x for name, x in storable(state).items() if _part(name) not in left_out}


def restore(
    fresh: State, checkpoint: Checkpoint, metrics: list[str], keeps_actors: bool
) -> tuple[State, bool]:
    """A fresh state overlaid with all parts of the checkpoint that fit, and whether its actors do.

    The arrays that are replaced are deleted first, or a state of over half of a device's memory
    could not be resumed. With `keeps_actors`, the fresh ones of those stay usable.
    """
    current = arrays_of(fresh)
    saved = SavedArrays(checkpoint, current)
    wanted: Arrays = {}
    for part in ("learner", "hyper", "health", *_IF_DROPPED):
        ours = {name: x for name, x in current.items() if _part(name) == part}
        stored = {name: x for name, x in saved.layout.items() if _part(name) == part}
        layout = {name: [list(x.shape), x.dtype.name] for name, x in ours.items()}
        if part == "hyper" or layout == stored:  # An edited agent may have other fields.
            wanted |= {name: x for name, x in ours.items() if name in stored}
        elif part not in _IF_DROPPED:
            name = min(n for n in layout.keys() | stored.keys() if layout.get(n) != stored.get(n))
            raise UsageError(
                f"The checkpoint does not fit the network: {name} was {stored.get(name)} and is "
                f"now {layout.get(name)}. Undo the change to the env or network, or use another "
                "--run_dir."
            )
        elif stored:
            warn(_IF_DROPPED[part])
    targets = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for name, x in wanted.items()
    }
    for name, x in wanted.items():
        if not (keeps_actors and _part(name) == ACTORS):
            x.delete()
    arrays = saved.read(targets)
    before = checkpoint.progress["metrics"]  # An edited agent may have other diagnostics too.
    kept = set(before) - set(FAULTS)  # The env may have been mended.
    for name, sums in checkpoint.on_host(("sums.",)).items():
        rows = [
            sums[:, before.index(m)] if m in kept else np.zeros_like(sums[:, 0]) for m in metrics
        ]
        arrays[name] = cluster.put(np.stack(rows, 1), fresh.members.sums.high.sharding)
    return filled(fresh, "", arrays), ACTORS in map(_part, wanted)


def params_sha256(params: dict[str, Any], member: int) -> str:
    digest = hashlib.sha256()
    for x in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(x[member], "<f4").tobytes())
    return digest.hexdigest()
