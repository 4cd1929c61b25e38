"""From a run's logs to a replay with one slot, in which each episode ends with its last row."""

import jax
import numpy as np

from jaxrl_e2e.agents.off_policy import OffPolicyAgent
from jaxrl_e2e.agents.parts.replay import Frames, Replay, ReplayReader
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.demonstrations import Logs
from jaxrl_e2e.core import masks, spaces
from jaxrl_e2e.core.spaces import AnyArray, Nest
from jaxrl_e2e.core.types import Inputs
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.training.demonstrations import reading
from jaxrl_e2e.training.demonstrations.checking import Fields


def load(config: Config) -> ReplayReader | None:
    """The demonstrations of the scored team, if the run has any, in NumPy's arrays."""
    if (source := config.options.demonstrations) is None:
        return None
    parts = spaces.leaves(config.env.scored.frame_space)
    step_bytes = sum(part.low.size * part.stored_dtype.itemsize for part in parts)
    try:
        logs = reading.read(source, step_bytes) if config.given_logs is None else config.given_logs
        return _reader(config, logs)
    except UsageError as error:
        raise UsageError(f"--demonstrations={source} cannot be used. {error}") from error


def _reader(config: Config, logs: Logs) -> ReplayReader:
    env, learns_values = config.env.scored, isinstance(config.agent, OffPolicyAgent)
    fields = Fields(logs, env.num_agents)
    if learns_values:
        fields.require("observation", "action", "reward", "terminated")
    has_goals = isinstance(config.agent, OffPolicyAgent) and config.agent.hindsight is not None
    if has_goals:  # An episode's last observation is a goal, even if it terminated.
        fields.require("next_observation")
    terminated = fields.flag("terminated")
    observation = _observation(config, fields, "observation", ~fields.is_real)
    has_next = fields.has("next_observation")
    following = observation
    if has_next:
        is_unused = (terminated & (not has_goals)) | ~fields.is_real
        following = _observation(config, fields, "next_observation", is_unused)
    ends = _episode_ends(fields, terminated, observation, following if has_next else None)
    action: AnyArray = fields.action(env.action_space)
    mask = _mask(fields, env.action_space, action) if env.is_masked else None

    # The last step of an episode that was cut short needs the next inputs, and so the next mask.
    is_usable = ~(ends & ~terminated & learns_values & (not has_next or env.is_masked))
    kept = np.flatnonzero(fields.is_real)
    step = kept.repeat(1 + ends[kept])  # Of each row. An episode's last step has two.
    is_final = np.append(False, step[1:] == step[:-1])
    valid = ~is_final & is_usable[step]
    if not valid.any():
        raise UsageError("They hold no whole step. Give next_observation, or longer episodes.")

    def frames(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        rows = before[step]
        rows[is_final] = after[step[is_final]]
        return rows.reshape(len(rows), -1)

    row, depth = np.arange(len(step), dtype=np.int32), config.options.frame_stack
    position: AnyArray = row - np.maximum.accumulate(row * np.append(True, ~valid[:-1]))
    replay = Replay(
        frames=Frames(
            newest=jax.tree.map(frames, observation, following),
            history=np.minimum(position, depth - 1).astype(np.int16) if depth > 1 else None,
            action_mask=None if mask is None else mask[step] | is_final[:, None],
        ),
        action=action[step],
        reward=valid * (fields.reward()[step] if learns_values else np.float32(0)),
        terminated=valid & terminated[step],
        valid=valid,
        sign=None,
        final=Inputs(_zeros(env.observation_space), None, None, None),
        position=position,
    )
    replay = jax.tree.map(lambda x: x[:, None], replay)
    return ReplayReader(replay, newest_row=len(step) - 2, size=len(step) - 1, stack_depth=depth)


def _observation(config: Config, fields: Fields, name: str, is_unused: np.ndarray) -> Nest:
    space = config.env.scored.frame_space
    if not config.options.agent_index:
        return fields.observation(name, space, is_unused)
    own = fields.observation(name, spaces.parts_of(space)["observation"], is_unused)
    index = np.arange(len(is_unused), dtype=np.int32) // fields.steps
    return {"agent_index": index, "observation": own}


def _episode_ends(
    fields: Fields, terminated: np.ndarray, observation: Nest, following: Nest
) -> np.ndarray:
    """[rows] Without `truncated`, an episode is cut short wherever its observations jump."""
    ends = terminated | fields.flag("truncated") | np.append(~fields.is_real[1:], True)
    ends[fields.steps - 1 :: fields.steps] = True
    if following is None:
        return ends
    jumps = np.zeros_like(ends)
    for before, after in zip(*map(jax.tree.leaves, (observation, following)), strict=True):
        differs = after[:-1] != before[1:]
        if before.dtype.kind == "f":
            differs &= ~np.isclose(after[:-1], before[1:], rtol=1e-4, atol=1e-6)
        jumps[:-1] |= differs.any(tuple(range(1, differs.ndim)))
    if fields.has("truncated"):
        fields.refuse(
            jumps & ~ends,
            lambda row: (
                "no episode ends, but next_observation is not the next row's observation. Set "
                "terminated or truncated there, or leave out truncated: then any jump ends one."
            ),
        )
    return ends | jumps


def _mask(fields: Fields, space: spaces.ActionSpace, action: np.ndarray) -> np.ndarray:
    choices, mask = spaces.choices_of(space), fields.mask(space.size)
    assert choices is not None
    sizes = choices.n.ravel()
    taken = action.reshape(len(action), -1)[:, : sizes.size].astype(int) + np.cumsum(sizes) - sizes
    taken = np.clip(taken, 0, space.size - 1)  # A row that is not real may hold anything.
    fields.refuse(
        ~np.take_along_axis(masks.for_head(space, mask), taken, 1),
        lambda row: f"the action is not legal by {spaces.MASK_KEY}, which is from before the step.",
    )
    return mask


def _zeros(space: spaces.Space) -> Nest:
    return spaces.map_leaves(lambda _, x: np.zeros((1, *x.shape), x.stored_dtype), space)
