"""Between a program's state and a checkpoint's named arrays."""

import hashlib
from typing import Any

import jax
import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.program.faults import FAULTS
from jaxrl_e2e.program.state import State
from jaxrl_e2e.storage import migrate
from jaxrl_e2e.storage.array_names import Arrays, filled, storable
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn

_IF_DROPPED = {
    "actors": "The saved env states no longer fit the env, so the envs start new episodes.",
    "pending": "The saved rollout no longer fits the env or agent, so one update learns nothing.",
    "replay": "The saved replay no longer fits the env, so it starts empty.",
}


def _parts(state: State) -> dict[str, Any]:
    """The parts that are saved, by the first word of their names. Seeds come from the config."""
    members = state.members
    return {
        "learner": members.learner,
        "hyper": members.hyper,
        "health": {"cause": members.cause, "diverged_at": members.diverged_at},
        "sums": members.sums,
        "actors": state.actors,
        "pending": state.pending,
        "replay": state.replay,
    }


def arrays_of(state: State, has_envs: bool = True) -> Arrays:
    """What a checkpoint holds of a state. Without its envs' states, the actors are of no use."""
    arrays: Arrays = {}
    for prefix, part in _parts(state).items():
        arrays |= storable(part, prefix) if has_envs or prefix != "actors" else {}
    return arrays


def restore(fresh: State, checkpoint: Checkpoint, metrics: list[str], keeps_actors: bool) -> State:
    """A fresh state overlaid with every part of the checkpoint that still fits.

    The arrays that are replaced are deleted first, or a state of over half of a device's memory
    could not be resumed. With `keeps_actors`, the fresh ones of those stay usable.
    """
    parts = _parts(fresh)
    saved = migrate.SavedArrays(checkpoint, arrays_of(fresh))
    wanted: Arrays = {}
    for prefix in (prefix for prefix in parts if prefix != "sums"):
        targets = storable(parts[prefix], prefix)
        stored = {name: x for name, x in saved.layout.items() if name.startswith(f"{prefix}.")}
        layout = {name: [list(x.shape), x.dtype.name] for name, x in targets.items()}
        if prefix == "hyper" or layout == stored:  # An edited agent may have other fields.
            wanted |= {name: x for name, x in targets.items() if name in stored}
        elif prefix == "learner":
            name = min(n for n in layout.keys() | stored.keys() if layout.get(n) != stored.get(n))
            raise UsageError(
                f"The checkpoint does not fit the network: {name} was {stored.get(name)} and is "
                f"now {layout.get(name)}. Undo the change to the env or network, or use another "
                "--run_dir."
            )
        elif stored:
            warn(_IF_DROPPED[prefix])
    targets = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for name, x in wanted.items()
    }
    for name, x in wanted.items():
        if not (keeps_actors and name.startswith("actors.")):
            x.delete()
    arrays = saved.read(targets)
    before = checkpoint.progress["metrics"]  # An edited agent may have other diagnostics too.
    kept = set(before) - set(FAULTS)  # The env may have been mended.
    for name, sums in checkpoint.on_host(("sums.",)).items():
        rows = [
            sums[:, before.index(m)] if m in kept else np.zeros_like(sums[:, 0]) for m in metrics
        ]
        arrays[name] = cluster.put(np.stack(rows, 1), fresh.members.sums.high.sharding)
    new = {prefix: filled(part, prefix, arrays) for prefix, part in parts.items()}
    members = fresh.members._replace(
        learner=new["learner"], hyper=new["hyper"], sums=new["sums"], **new["health"]
    )
    return State(members, new["actors"], new["pending"], new["replay"])


def params_sha256(params: dict[str, Any], member: int) -> str:
    digest = hashlib.sha256()
    for x in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(x[member], "<f4").tobytes())
    return digest.hexdigest()
