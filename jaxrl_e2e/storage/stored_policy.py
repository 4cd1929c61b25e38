"""A policy on the user's own network, stored with `jax.export` so that it loads without that code.

JAX promises to load an exported function for only six months, so a config also names the code.
"""

import dataclasses
import hashlib
import types
from pathlib import Path
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl_e2e import backend
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config.config import Config, hyper_of
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.trees import index_tree, select
from jaxrl_e2e.core.types import SOLE_TEAM, Array, Clock, Inputs, Noise, Params, Prediction
from jaxrl_e2e.networks.heads import Head, head_for
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.networks.torsos import Architecture
from jaxrl_e2e.program.initial import state_shapes
from jaxrl_e2e.program.state import LearnerState
from jaxrl_e2e.program.statistics import normalizers
from jaxrl_e2e.program.team import Team, TeamMember
from jaxrl_e2e.storage.array_names import MOMENTS, PARAMS, STATE, filled, named, storable
from jaxrl_e2e.system import usercode

SUFFIX = ".jaxexport"  # The file has the SHA-256 of the serialised function, then the function.
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
# Agents and networks that this process was given as objects, by fingerprint. ONNX needs them.
defined_here: dict[str, object] = {}
_Decision = tuple[Array, Array, Array | None]  # The action, the value and the next memory.


def file_name(team: str) -> str:
    return f"policy.{team}{SUFFIX}" if team else f"policy{SUFFIX}"


def needs_code(run: StoredRun) -> bool:
    """Whether a run's policy is built by the user's code."""
    return run.own_network or usercode.is_users(run.flags["network"])


def serialize(config: Config, params: Params) -> bytes:
    """The contents of its file. `params` has one member's shapes."""
    agent, space = config.agent, config.env.observation_space
    for name, code in {"agent": type(agent), "network": agent.network}.items():
        if config.flags[name].startswith(usercode.IN_MEMORY):
            defined_here[config.sources[name]] = code
    model = agent.model(space, config.env.action_space, backend.PORTABLE)
    moments = normalizers.shapes(agent, space)
    hyper = dict.fromkeys(hyper_of(agent), jax.ShapeDtypeStruct((), np.float32))
    parts = {
        "hyper": hyper,
        PARAMS: params,
        MOMENTS: moments,
        STATE: state_shapes(agent, model, hyper)[1],
    }

    def decide(weights: dict[str, Array], leaves: list[Array], *rest: Any) -> _Decision:
        """For one slot: the user's network may call `len`, which a symbolic batch size breaks."""
        mask, first, memory, key_data, is_sampled = rest
        floats, *learner = (filled(x, name, weights) for name, x in parts.items())
        member = TeamMember(jnp.int32(0), floats, LearnerState.for_acting(*learner))
        bound_agent, bound_model = Team(SOLE_TEAM, 0, agent, model).bind(member)
        observation = jax.tree.unflatten(jax.tree.structure(space), leaves)
        if memory is not None:
            memory = select(first, model.initial_memory((1,)), model.unflatten_memory(memory[None]))
        inputs = jax.tree.map(lambda x: x[None, None], Inputs(observation, mask, first, None))
        inputs = inputs._replace(memory=index_tree(memory, None))
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        noise = bound_agent.noise(model.head, key, 1, Clock.finished())
        noise = jax.tree.map(lambda x: jnp.where(is_sampled, x, jnp.zeros_like(x))[:, None], noise)
        action, _, memory = bound_agent.act(bound_model, member.learner.params, inputs, noise)
        value = bound_model(member.learner.params, inputs).value.astype(jnp.float32)
        action = action.astype(model.head.space.stored_dtype)
        memory = None if memory is None else model.flatten_memory(index_tree(memory, 0))[None]
        return jax.tree.map(lambda x: x[0, 0], (action, value, memory))

    (batch,) = jax.export.symbolic_shape("batch")

    def rows(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, *shape), dtype)

    width, is_discrete = model.memory_width, spaces.choices_of(model.head.space)
    arguments = (
        jax.eval_shape(
            lambda parts: {n: x for name in parts for n, x in storable(parts[name], name).items()},
            parts,
        ),
        [rows(part.shape, part.stored_dtype) for part in spaces.leaves(space)],
        rows((model.head.size,), bool) if is_discrete else None,
        rows((), bool) if width else None,
        rows((width,), np.float32) if width else None,
        rows((2,), np.uint32),
        rows((), bool),
    )
    function = jax.jit(jax.vmap(decide, (None, *[0] * 6)))
    data = bytes(jax.export.export(function, platforms=PLATFORMS)(*arguments).serialize())
    return hashlib.sha256(data).digest() + data


def read(path: Path) -> bytes | None:
    """The serialised function, or None if its file is missing or damaged."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    return contents[32:] if hashlib.sha256(contents[32:]).digest() == contents[:32] else None


class StoredNetwork:
    """In place of a Flax module. The model's `state` has all its named arrays but the weights."""

    def __init__(self, data: bytes):
        self._function = jax.export.deserialize(bytearray(data))
        arguments, _ = jax.tree.unflatten(self._function.in_tree, self._function.in_avals)
        self.arrays, _, self._mask, _, self._memory, *_ = arguments

    def initial_memory(self, n: int) -> Array | None:
        return None if self._memory is None else jnp.zeros((n, self._memory.shape[1]), jnp.float32)

    def decide(self, model: Model, params: Params, inputs: Inputs, noise: Noise) -> _Decision:
        """The action, value and next memory for a sequence of one step."""
        (observation, mask, first, memory, _), noise = index_tree((inputs, noise), 0)
        if mask is None and self._mask is not None:
            mask = jnp.ones((len(noise[1]), model.head.size), bool)
        arrays, leaves = model.state | named(params, PARAMS), jax.tree.leaves(observation)
        call = jax.custom_batching.sequential_vmap(lambda *given: self._function.call(*given))
        return index_tree(call(arrays, leaves, mask, first, memory, *noise), None)


class StoredModel(Model):
    @classmethod
    def of(
        cls, network: StoredNetwork, observed: spaces.Space, actions: spaces.ActionSpace
    ) -> "StoredModel":
        architecture = cast(Architecture, types.SimpleNamespace(observation_space=observed))
        return cls(network, architecture, head_for(actions))

    def __call__(self, params: Params, inputs: Inputs) -> Prediction:
        shape = jax.tree.leaves(inputs.observation)[0].shape[:2]
        greedy = jnp.zeros((*shape, 2), jnp.uint32), jnp.zeros(shape, bool)
        action, value, memory = self.network.decide(self, params, inputs, greedy)
        return Prediction(action, value, memory)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredAgent(Agent):
    """Acts through a `StoredNetwork`."""

    stored_range: ClassVar[tuple[float, float] | None] = None

    @property
    def value_range(self) -> tuple[float, float] | None:
        """That of the built-in agent which the run's extends. It scales rewards, and so values."""
        return self.stored_range

    def noise(self, head: Head, key: Array, length: int, clock: Clock) -> Noise:
        return jax.random.bits(key, (length, 2), jnp.uint32), jnp.ones(length, bool)

    def act(
        self, model: Model, params: Params, inputs: Inputs, noise: Noise
    ) -> tuple[Array, None, Array | None]:
        action, _, memory = model.network.decide(model, params, inputs, noise)
        return action, None, memory
