"""A member's normalisers: which moments it keeps, and how they scale observations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.agents.off_policy import OffPolicyAgent
from jaxrl_e2e.agents.parts.replay import ReplayReader
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core import sets, spaces
from jaxrl_e2e.core.trees import count_of, flatten, select_rows
from jaxrl_e2e.core.types import Array, Observation, Psum, Trajectory
from jaxrl_e2e.networks import images
from jaxrl_e2e.networks.model import Model, Scaler
from jaxrl_e2e.program.statistics import rewards
from jaxrl_e2e.program.statistics.moments import Moments

_MOST_LOGGED_NUMBERS = 2**22  # Of the observations from which the first moments come.


def _boxes(agent: Agent, space: spaces.Space) -> dict[str, spaces.Box]:
    """The parts of an observation that are standardised, by path."""
    return {
        path: part
        for path, part in spaces.by_path(space).items()
        if agent.normalize_obs and isinstance(part, spaces.Box)
        if not part.is_boolean or (agent.normalize_booleans and not part.in_set)
    }


def init(
    agent: Agent, space: spaces.Space, observation: Observation, psum: Psum
) -> dict[str, Moments]:
    """Moments by name, given the first observations: [N, ...]."""
    moments, valid = rewards.init(agent), jnp.ones(count_of(observation), bool)
    for path, (x, counts) in _samples(agent, space, observation, valid).items():
        kept = select_rows(counts, x, jnp.zeros_like(x)).astype(jnp.float32)
        total, n = psum((kept.sum(0), counts.sum(dtype=jnp.float32)))
        moments[path] = Moments.near(total / n)
    return moments


def _samples(
    agent: Agent, space: spaces.Space, observation: Observation, valid: Array
) -> dict[str, tuple[Array, Array]]:
    """By path, the samples of each standardised part, and which of them count.

    All items of a set share a normaliser, so each one that is present is a sample.
    """
    parts, present = spaces.by_path(space, observation), sets.presence(space, observation)

    def of_part(path: str) -> tuple[Array, Array]:
        if path not in present:
            return parts[path], valid
        both = parts[path], valid[..., None] & present[path]
        x, counts = (jax.lax.collapse(x, valid.ndim - 1, valid.ndim + 1) for x in both)
        return x, counts

    return {path: of_part(path) for path in _boxes(agent, space)}


def shapes(agent: Agent, space: spaces.Space) -> dict[str, Moments]:
    """The shapes and dtypes of one member's moments."""
    example = spaces.map_leaves(
        lambda _, x: jax.ShapeDtypeStruct((1, *x.shape), x.stored_dtype), space
    )
    return jax.eval_shape(lambda observation: init(agent, space, observation, lambda x: x), example)


def merge_observations(
    agent: Agent,
    space: spaces.Space,
    moments: dict[str, Moments],
    observation: Observation,
    valid: Array,
    *,
    psum: Psum,
) -> dict[str, Moments]:
    """The moments with the valid rows of these observations [T, N, ...] added."""
    for seen in agent.observations_to_normalize(observation):
        samples = _samples(agent, space, seen, valid).items()
        moments = moments | {path: moments[path].merge(*pair, psum) for path, pair in samples}
    return moments


def of_logs(agent: Agent, space: spaces.Space, logs: ReplayReader) -> dict[str, Moments]:
    """The first moments of a run with demonstrations."""
    alone = MeshAxes()
    count = min(int(logs.size), max(_MOST_LOGGED_NUMBERS // spaces.size(space), 64))
    age = jnp.asarray(np.linspace(0, int(logs.size) - 1, count, dtype=np.int32))[:, None]
    observation = logs.inputs(age).observation
    moments = init(agent, space, flatten(observation), alone.psum)
    moments = merge_observations(
        agent, space, moments, observation, logs.is_step(age), psum=alone.psum
    )
    return with_logged_rewards(agent, moments, logs)


def with_logged_rewards(
    agent: Agent, moments: dict[str, Moments], logs: ReplayReader | None
) -> dict[str, Moments]:
    """The moments with the rewards of any demonstrations, if the agent learns from those."""
    if logs is None or not isinstance(agent, OffPolicyAgent):
        return moments
    replay = logs.replay
    assert replay.final is not None
    steps = Trajectory(
        inputs=replay.final,  # Not read.
        action=replay.action,
        record=None,
        reward=replay.reward,
        terminated=replay.terminated,
        valid=replay.valid,
        final=replay.final,
        truncated=replay.valid & ~jnp.roll(replay.valid, -1, 0),
    )
    return rewards.merge(agent, moments, jnp.zeros(1, jnp.float32), steps, MeshAxes())[0]


def _epsilon(agent: Agent, box: spaces.Box, moments: Moments) -> Array | float:
    """What is added to each element's variance."""
    if agent.pixel_epsilon is None or not images.is_image(box):
        return agent.obs_epsilon
    of_channel = moments.variance.high.max(images.image_axes(box), keepdims=True)
    return agent.obs_epsilon + agent.pixel_epsilon * of_channel


def with_scalers(agent: Agent, model: Model, moments: dict[str, Moments]) -> Model:
    """The model with the normalisers that these moments give."""
    scalers = {
        path: Scaler(
            shift=moments[path].mean.high,
            scale=moments[path].scale(_epsilon(agent, box, moments[path])),
            clip=agent.obs_clip,
        )
        for path, box in _boxes(agent, model.observation_space).items()
    }
    return dataclasses.replace(model, scalers=scalers, reward_scaler=rewards.scaler(agent, moments))
