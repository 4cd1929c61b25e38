"""The program's side of a host env: callbacks that send actions and receive timesteps."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_e2e import backend
from jaxrl_e2e.backend.cpu import LARGEST_CALLBACK_ARGUMENT
from jaxrl_e2e.backend.tuning import HostFunction
from jaxrl_e2e.core.program_env import HostedEnv
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.host.buffers import Buffers, Column, Layout
from jaxrl_e2e.envs.host.handle import DEPENDENCY_BIT, OpenPool, SimulatorHost
from jaxrl_e2e.envs.options import EnvOptions


class HostState(NamedTuple):
    """All that the device knows of a host env.

    Attributes:
        pool: [envs] The number of their pool. Each callback passes it on, which orders them.
        halted: [envs] The host has failed or is stopping, so the timestep is not real.
        frames: [envs, ...] On Atari, the stack of the latest frames.
    """

    pool: Array
    halted: Array
    frames: Array | None = None


class HostBridge(HostedEnv):
    """An env whose simulators are in one pool for each device and group.

    Args:
        layout: Of the pools' buffers.
        open_pool: Starts the simulators of one pool.
        options: The workers, the timeout and the platform.

    Attributes:
        sample: If it is a Python env with goals, a closed instance that can still compare them.
    """

    host: SimulatorHost
    sample: object = None

    def __init__(self, layout: Layout, open_pool: OpenPool, options: EnvOptions):
        self.observation_space, self.action_space = layout.observation_space, layout.action_space
        self.num_agents, self.info_keys = layout.num_agents, layout.info_keys
        self.agent_names, self.padding = tuple(map(str, layout.agents or ())), layout.padding
        self.envs_per_simulator = layout.vector_size or 1
        self.host = SimulatorHost(layout, open_pool, options)
        self._layout, self._tuning = layout, backend.tuning_for(options.platform)

    def reset(
        self,
        keys: Array,
        index: Array | None = None,
        num_pools: int = 1,
        params: Mapping[str, Array] | None = None,
    ) -> tuple[HostState, TimeStep]:
        index = (jnp.arange(len(keys)) if index is None else index).astype(jnp.int32)
        seeds = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(keys) >> 1
        reset = functools.partial(self.host.reset, num_pools)
        (pool,) = self._call(reset, [index], index, seeds.astype(jnp.int32))
        return self._receive(HostState(pool, jnp.zeros(len(keys), bool)), self.host.recv, pool)

    def send(self, state: HostState, action: Array, keys: Array) -> HostState:
        (number,) = self._call(self.host.send, [state.pool[:1]], *self._pack(state, action))
        return state._replace(pool=jnp.broadcast_to(number, state.pool.shape))

    def recv(self, state: HostState) -> tuple[HostState, TimeStep]:
        return self._receive(state, self.host.recv, state.pool)

    def step(self, state: HostState, action: Array, keys: Array) -> tuple[HostState, TimeStep]:
        """One callback both sends and receives."""
        return self._receive(state, self.host.step, *self._pack(state, action))

    def step_some(
        self, state: HostState, action: Array, keys: Array, is_active: Array
    ) -> tuple[HostState, TimeStep]:
        return self._receive(state, self.host.step_some, is_active, *self._pack(state, action))

    def exchange(
        self, state: HostState, action: Array, keys: Array, other: HostState
    ) -> tuple[HostState, HostState, TimeStep]:
        """One callback sends to one group and receives from the other."""
        other, timestep = self._receive(
            other, self.host.exchange, *self._pack(state, action, other)
        )
        return state._replace(pool=state.pool + self.zero_after(other)), other, timestep

    def order_after(self, state: HostState, dependency: Array) -> HostState:
        return state._replace(pool=state.pool | jnp.isnan(dependency) * jnp.int32(DEPENDENCY_BIT))

    def zero_after(self, state: HostState) -> Array:
        return state.pool[0] < 0  # Always false.

    def is_halted(self, state: HostState) -> Array:
        return state.halted.any()

    def frames(self, states: list[HostState]) -> list[np.ndarray] | None:
        recorded = self.host.recorded
        return recorded if recorded and np.ndim(recorded[0]) == 3 else None

    def close(self) -> None:
        self.host.close()

    def _pack(self, state: HostState, action: Array, *others: HostState) -> list[Array]:
        """Pools' numbers and the actions in few int32 arrays: each argument costs a transfer."""
        bits = lax.bitcast_convert_type(action.astype(self._layout.sent_dtype), jnp.int32)
        words = jnp.concatenate([*(x.pool[:1] for x in (*others, state)), bits.ravel()])
        return jnp.array_split(words, math.ceil(words.size * 4 / LARGEST_CALLBACK_ARGUMENT))

    def _receive(
        self, state: HostState, receive: HostFunction, *arguments: Array
    ) -> tuple[HostState, TimeStep]:
        envs = len(state.pool)
        examples, structure = jax.tree.flatten(Buffers(self._layout, envs).results)
        receive = functools.partial(receive, envs)
        status, *flat = self._call(receive, [np.zeros(2, np.int32), *examples], *arguments)
        pool, halted = (jnp.full(envs, x) for x in status)
        results = [x.reshape(example.shape) for x, example in zip(flat, examples, strict=True)]
        observation, scalars, mask = jax.tree.unflatten(structure, results)
        return state._replace(pool=pool, halted=halted > 0), TimeStep(
            observation=observation,
            reward=scalars[:, Column.REWARD],
            terminated=scalars[:, Column.TERMINATED] > 0,
            truncated=scalars[:, Column.TRUNCATED] > 0,
            first=scalars[:, Column.FIRST] > 0,
            action_mask=mask,
            score=scalars[:, Column.SCORE],
            game_over=scalars[:, Column.GAME_OVER] > 0,
            info={key: scalars[:, self._layout.column_of(key)] for key in self._layout.info_keys},
            player=scalars[:, -1] > 0 if self._layout.has_turns else None,
            waiting=scalars[:, -1] > 0 if self._layout.has_waits else None,
        )

    def _call(self, function: HostFunction, examples: list[Any], *arguments: Array) -> list[Array]:
        """Run `function` on the host. Its results are vectors: on TPU all must have one rank."""
        shapes = [jax.ShapeDtypeStruct((x.size,), x.dtype) for x in examples]
        return self._tuning.call_host(function, shapes, *arguments)
