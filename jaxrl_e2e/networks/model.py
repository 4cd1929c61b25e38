"""A network together with the scaling of its inputs: what an agent's methods are given."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_e2e.core import sets, spaces
from jaxrl_e2e.core.types import (
    AgentState,
    Array,
    Clock,
    Inputs,
    Memory,
    Observation,
    Params,
    Prediction,
    Psum,
    Target,
)
from jaxrl_e2e.networks import modes, seats
from jaxrl_e2e.networks.heads import Head
from jaxrl_e2e.networks.images import input_divisor
from jaxrl_e2e.networks.torsos import Architecture

if TYPE_CHECKING:
    import distrax

_LINEAR_RANGE = 10.0  # In standard deviations.


class Scaler(NamedTuple):
    """Standardises one array.

    Far values grow only as their logarithm, so they neither swamp the network nor become equal.
    With a `clip`, they are cut off there instead.
    """

    shift: ArrayLike
    scale: ArrayLike
    clip: float | None

    def __call__(self, x: Array) -> Array:
        x = (x.astype(jnp.float32) - self.shift) * self.scale
        if self.clip is not None:
            return jnp.clip(x, -self.clip, self.clip)
        near = jnp.clip(x, -_LINEAR_RANGE, _LINEAR_RANGE)
        return near + jnp.sign(x) * jnp.log(1 + jnp.minimum(abs(x - near), 1e30))


class RewardScaler(NamedTuple):
    """Between the env's values and the network's, which are `(value - offset) * scale`."""

    scale: Array | float
    offset: Array | float

    def center(self, reward: Array, terminated: Array, gamma: float) -> Array:
        """The rewards whose values are those of `reward`, less the offset."""
        return reward - self.offset * jnp.where(terminated, 1.0, 1 - gamma)


@dataclasses.dataclass(frozen=True)
class Model:
    """One member's network, and all else that an agent's methods may read. It takes raw inputs.

    Attributes:
        network: The Flax module from `Agent.build_network`.
        architecture: The network settings from which that module was built.
        head: The action space's head, which makes a distribution of the module's logits.
        scalers: The normalisers, by the path of an observation's part.
        reward_scaler: The normaliser of rewards, if they are normalised.
        target: From `Agent.update_target`. It is not there in `act`.
        state: From `Agent.update_state`.
        clock: How far training has come. It is not there in `act`, nor are the next two.
        key: A random key for this member and gradient step, the same for all its samples.
        step: In a loss, the number of the gradient step within the run.
        sample_ids: In a loss, [B] numbers of the columns that do not depend on the mesh.
        sequence_length: In a loss, L.
    """

    network: Any
    architecture: Architecture
    head: Head
    scalers: dict[str, Scaler] = dataclasses.field(default_factory=dict)
    reward_scaler: RewardScaler | None = None
    target: Target = None
    state: AgentState = None
    clock: Clock | None = None
    key: Any = None
    step: Any = None
    sample_ids: Array | None = None
    sequence_length: int = 1

    @property
    def observation_space(self) -> spaces.Space:
        """Of one sample, with any parts that only the critic sees."""
        return self.architecture.observation_space

    def __call__(self, params: Params, inputs: Inputs) -> Prediction:
        """The network's prediction.

        Args:
            params: Its weights.
            inputs: Raw, of shape [T, N, ...].
        """
        return self.apply(params, inputs)

    def random(
        self, sampler: Callable[..., Array], shape: tuple[int, ...] = (), key: Array | None = None
    ) -> Array:
        """In a loss, [L, B, *shape] random numbers: each sample's own, on any mesh.

        Args:
            sampler: Called with a key and a shape, as `jax.random.normal` is.
            shape: Of one sample's numbers.
            key: By default `self.key`. For several draws, split that.
        """
        if self.sample_ids is None:
            raise ValueError("model.random is for a loss. In prepare, use shard.keys")

        def draw(sample_id: Array) -> Array:
            own = jax.random.fold_in(self.key if key is None else key, sample_id)
            return sampler(own, (self.sequence_length, *shape))

        return jax.vmap(draw, out_axes=1)(self.sample_ids)

    def policy_and_value(
        self, params: Params, inputs: Inputs
    ) -> tuple["distrax.Distribution", Array]:
        """The distribution of actions and the state values, for inputs of shape [T, N, ...].

        Args:
            params: The weights that the loss was given.
            inputs: As `batch.inputs`.
        """
        prediction = self(params, inputs)
        return self.head.distribution(prediction.logits), prediction.value

    def apply(
        self, params: Params, inputs: Inputs, *args: object, method: str | None = None
    ) -> Any:
        """Call the network, or one of its other methods, on the scaled inputs.

        Args:
            params: Its weights.
            inputs: Raw, of shape [T, N, ...].
            *args: Further arguments, such as actions.
            method: The name of the module's method. Default: `__call__`.
        """

        def network(inputs: Inputs) -> Any:
            scaled = self.scale_inputs(inputs)
            with self._mode(inputs) as keys:
                return self.network.apply(
                    {"params": params}, scaled, *args, method=method, rngs=keys
                )

        if inputs.seat is None:
            return network(inputs)
        if args or method:
            raise ValueError("with a memory for each of two seats, only `model(...)` can be called")
        return seats.unroll(network, inputs, self.initial_memory(inputs.seat.shape[1:]))

    def _mode(self, inputs: Inputs) -> AbstractContextManager[dict[str, Array]]:
        if self.sample_ids is None:
            return modes.inference()
        return modes.in_loss(self.key, self.sample_ids, jax.tree.leaves(inputs)[0].shape[:2])

    def with_batch_statistics(
        self, params: Params, inputs: Inputs, valid: Array, psum: Psum
    ) -> Params:
        """The weights, with the valid rows of these inputs in the statistics of any batch norm."""
        if not modes.has_statistics(params):
            return params
        if inputs.seat is not None:
            inputs = inputs._replace(seat=None, memory=self.initial_memory((1, valid.shape[1])))
        with modes.measuring(valid, psum):
            scaled = self.scale_inputs(inputs)
            return self.network.apply({"params": params}, scaled, mutable="params")[1]["params"]

    def init(self, key: Array, inputs: Inputs) -> Params:
        """Newly initialised weights, from a random key and raw inputs of shape [T, N, ...]."""
        with modes.initializing():
            variables = self.network.init(key, self.scale_inputs(inputs))
        if set(variables) != {"params"}:
            raise ValueError(f"a network may hold only params, not {sorted(variables)}")
        return jax.tree.map(lambda x: x.astype(jnp.float32), variables["params"])

    def scale_reward(self, reward: Array) -> Array:
        """Rewards as `--normalize_reward` scales them, if it is on.

        Args:
            reward: Of any shape, as in `trajectory.reward`.
        """
        return reward if self.reward_scaler is None else reward * self.reward_scaler.scale

    def scale_inputs(self, inputs: Inputs) -> Inputs:
        """The inputs as the network gets them: floats, normalised or one-hot."""
        observation = spaces.map_leaves(self._to_floats, self.observation_space, inputs.observation)
        return inputs._replace(
            observation=sets.map_sets(_zero_absent, self.observation_space, observation)
        )

    def _to_floats(self, path: str, space: spaces.Leaf, x: Array) -> Array:
        if isinstance(space, spaces.Discrete):
            return _one_hot(space, x)
        if path in self.scalers:
            return self.scalers[path](x)
        divisor = input_divisor(space, self.architecture.scale_float_images)
        return x.astype(jnp.float32) * np.float32(1 / divisor)

    def example_inputs(self) -> Inputs:
        """[1, 1, ...] Zeros, for finding shapes."""
        observation = spaces.map_leaves(
            lambda _, x: jnp.zeros((1, 1, *x.shape), x.stored_dtype), self.observation_space
        )
        first = jnp.ones((1, 1), bool) if self.memory_width else None
        return Inputs(observation, None, first, self.initial_memory((1, 1)))

    # ---- Memory: a pytree in training, and one vector of floats in policies and ONNX files

    def initial_memory(self, shape: tuple[int, ...]) -> Memory:
        """[*shape, ...] The memory of slots before their first step. None without memory."""
        make = getattr(self.network, "initial_memory", None) or self.architecture.initial_memory
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), make(math.prod(shape)))

    @functools.cached_property
    def _memory_shapes(self) -> Memory:
        return jax.eval_shape(lambda: self.initial_memory(()))

    @property
    def memory_width(self) -> int:
        """The elements of one slot's memory. 0 without memory."""
        return sum(x.size for x in jax.tree.leaves(self._memory_shapes))

    def flatten_memory(self, memory: Memory) -> Array:
        """[N, ...] as [N, memory_width]."""
        parts = [x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(memory)]
        return jnp.concatenate(parts, 1)

    def unflatten_memory(self, flat: Array) -> Memory:
        shapes, structure = jax.tree.flatten(self._memory_shapes)
        parts = jnp.split(flat, np.cumsum([x.size for x in shapes[:-1]]).tolist(), 1)
        pairs = zip(parts, shapes, strict=True)
        return jax.tree.unflatten(
            structure, [x.reshape(len(flat), *to.shape).astype(to.dtype) for x, to in pairs]
        )


def _zero_absent(path: str, space: spaces.Space, value: Observation) -> Observation:
    def zeroed(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(present, range(present.ndim, x.ndim)) != 0, x, 0.0)

    present = value[spaces.PRESENT]
    return jax.tree.map(zeroed, value)


def _one_hot(space: spaces.Discrete, x: Array) -> Array:
    """[T, N, size], or for a set [T, N, items, size]: the codes of all choices, end to end."""
    rows, space = x.shape[: 2 + space.in_set], cast(spaces.Discrete, sets.one_item(space))
    n = space.n.ravel()
    flat = x.reshape(*rows, n.size)
    if (n == n[0]).all():
        codes = jax.nn.one_hot(flat - space.start.ravel(), n[0], dtype=jnp.float32)
        return codes.reshape(*rows, -1)
    choice = np.repeat(np.arange(n.size), n)
    value = np.arange(space.size) - (np.cumsum(n) - n - space.start.ravel())[choice]
    return (flat[..., choice] == value).astype(jnp.float32)
