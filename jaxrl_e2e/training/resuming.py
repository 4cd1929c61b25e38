"""From a run's newest checkpoint to the state that it goes on with."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core import masks, schedules
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import Inputs, TimeStep
from jaxrl_e2e.program.state import State, TeamState
from jaxrl_e2e.program.update import Update
from jaxrl_e2e.storage import checkpoints, file_names, files, metric_log, simulator_states, snapshot
from jaxrl_e2e.storage.array_names import nested
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.storage.migrate.arrays import with_pending_values
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.streams import warn


def restored(config: Config, fresh: State, checkpoint: Checkpoint, update: Update) -> State:
    """A run's first state, with what it has saved. Host envs that cannot go on start anew."""
    env, metrics = config.env, update.shapes.metrics
    state, has_actors = snapshot.restore(fresh, checkpoint, metrics, keeps_actors=env.is_hosted)
    state = with_pending_values(state, update.scored, checkpoint)
    if has_actors:
        teams = {name: _with_masks_in_order(config, name, x) for name, x in state.teams.items()}
        state = state._replace(teams=teams)
    if not env.is_hosted:
        return state
    if has_actors and env.host.can_save:
        cluster.together(lambda: simulator_states.restore(env.host, checkpoint))
        return state._replace(env=fresh.env)  # It has the numbers of this run's pools.
    teams = {name: x._replace(slots=fresh.teams[name].slots) for name, x in state.teams.items()}
    return state._replace(env=fresh.env, teams=teams)


def _with_masks_in_order(config: Config, name: str, team: TeamState) -> TeamState:
    """The saved masks follow the stored action space, whose keys may have had another order."""
    assert config.stored is not None
    stored, env = config.stored.teams[name].action, config.env.teams[name]
    is_same_size = stored.size == env.action_space.size
    index = masks.reordering(stored, env.action_space) if is_same_size else None
    if index is None or not env.is_masked:
        return team

    def has_mask(node: object) -> bool:
        return isinstance(node, TimeStep | Inputs)

    def reorder(node: Any) -> Any:
        return node._replace(action_mask=node.action_mask[..., index]) if has_mask(node) else node

    slots, pending = jax.tree.map(reorder, (team.slots, team.pending), is_leaf=has_mask)
    return team._replace(slots=slots, pending=pending)


def find_checkpoint(folder: Path, config: Config) -> Checkpoint | None:
    def choose() -> tuple[int, Json, Json] | None:
        try:
            found = checkpoints.newest_good(folder)
        except RunError:
            if any(checkpoints.steps_in(folder)) or files.read_json(folder / file_names.NEWEST):
                raise
            # Pretraining replaces that one, and a kill may come in between. It repeats exactly.
            warn(f"In {folder}, the checkpoint of step 0 is damaged, so the run starts again.")
            return None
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
