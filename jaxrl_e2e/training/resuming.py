"""From a run's newest checkpoint to the state that it goes on with."""

from pathlib import Path

import jax
import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core import masks, schedules
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import Inputs, TimeStep, Tree
from jaxrl_e2e.program.state import State
from jaxrl_e2e.storage import checkpoints, file_names, metric_log, simulator_states, snapshot
from jaxrl_e2e.storage.array_names import nested
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.system.errors import UsageError


def restored(config: Config, fresh: State, checkpoint: Checkpoint, metrics: list[str]) -> State:
    state, host = (
        snapshot.restore(fresh, checkpoint, metrics, config.env.is_hosted),
        config.env.host,
    )
    fits = jax.tree.leaves(state.actors)[0] is not jax.tree.leaves(fresh.actors)[0]
    state = _with_masks_in_order(config, state) if fits else state
    if not config.env.is_hosted:
        return state
    if not (fits and host.can_save):
        return state._replace(actors=fresh.actors)
    cluster.together(lambda: simulator_states.restore(host, checkpoint))
    return state._replace(actors=state.actors._replace(env=fresh.actors.env))  # This run's pools.


def _with_masks_in_order(config: Config, state: State) -> State:
    """The saved masks follow the stored action space, whose keys may have had another order."""
    assert config.stored is not None
    stored = config.stored.teams[config.stored.scored_team].action
    is_same_size = not config.env.teams and stored.size == config.env.action_space.size
    index = masks.reordering(stored, config.env.action_space) if is_same_size else None
    if index is None or not config.env.is_masked:
        return state

    def reorder(node: Tree) -> Tree:
        is_masked = isinstance(node, TimeStep | Inputs)
        return node._replace(action_mask=node.action_mask[..., index]) if is_masked else node

    timestep, pending = jax.tree.map(
        reorder,
        (state.actors.timestep, state.pending),
        is_leaf=lambda node: isinstance(node, TimeStep | Inputs),
    )
    return state._replace(actors=state.actors._replace(timestep=timestep), pending=pending)


def find_checkpoint(folder: Path, config: Config) -> Checkpoint | None:
    def choose() -> tuple[int, Json, Json] | None:
        found = checkpoints.newest_good(folder)
        return (found.step, found.progress, found.arrays) if found else None

    if not (chosen := cluster.by_leader(choose)):
        return None
    checkpoint = Checkpoint(
        Path(folder) / file_names.CHECKPOINTS / str(chosen[0]), *chosen[1:], is_collective=True
    )
    # Training reads its floats from the checkpoint, so an edit of config.json would be ignored.
    saved, floats = nested(checkpoint.on_host(("hyper.",)), "hyper"), config.member_settings.hyper
    for name, values in floats.items():
        trained = np.asarray(saved.get(name, values))
        may_change = name in config.initial_hyper or name in schedules.scheduled(floats)
        if not may_change and not np.array_equal(trained, values):
            then = ",".join(map(str, dict.fromkeys(map(metric_log.shortest, trained))))
            now = config.flags.get(name, values[0])
            raise UsageError(
                f"{file_names.CONFIG} has been edited: it gives {name} {now} and "
                f"{config.num_members} members, but the run has {then} and {len(trained)}. Undo "
                "the edit, or start anew in another --run_dir (--init_from keeps the weights)."
            )
    return checkpoint
