"""The whole program: `jit` around `shard_map` around a loop of updates."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from jaxrl_e2e import backend
from jaxrl_e2e.backend import cluster
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.core.schedules import Timeline
from jaxrl_e2e.program.initial import MemberSettings
from jaxrl_e2e.program.shapes import abstract
from jaxrl_e2e.program.state import BY_MEMBER, REPLICATED, State, partition
from jaxrl_e2e.program.update import Update

_Tree = TypeVar("_Tree")


class Chunk(NamedTuple):
    """Some consecutive updates. Its fields are scalars, so its length is data.

    Attributes:
        start: The first update.
        stop: The one after the last.
        timeline: Of the schedules.
        clears_sums: Whether the metric sums have been logged, and so start again from zero.
    """

    start: ArrayLike
    stop: ArrayLike
    timeline: Timeline
    clears_sums: ArrayLike

    @classmethod
    def of(cls, start: int, stop: int, timeline: Timeline, clears_sums: bool = False) -> "Chunk":
        return cls(np.int32(start), np.int32(stop), timeline.as_arrays(), np.bool_(clears_sums))


class ShardedProgram:
    """An `Update` on a mesh: one function makes a state, and another advances it by a chunk.

    Args:
        update: What each device runs.
        mesh: The devices.
        members: The settings of the run's members. Only their shapes count.
    """

    def __init__(self, update: Update, mesh: Mesh, members: MemberSettings):
        self.update, self.mesh, self._members = update, mesh, abstract(members)
        self.device: jax.Device = mesh.devices.flat[0]
        self.partition = partition(update.teams)
        self._init = self.shard(update.init, (BY_MEMBER, REPLICATED))
        self._executables: dict[str, jax.stages.Compiled] = {}
        self._traced: jax.stages.Traced | None = None

    @property
    def env_workers(self) -> int | None:
        """Those of this process, for one group of envs. None if the envs are on the device."""
        update, envs = self.update, self._members.seed.size * self.update.scored.agent.num_envs
        per_pool = envs // (self.mesh.size * update.env_groups)
        return update.env.host.num_workers(update.axes.local_devices, per_pool)

    def shard(
        self, f: Callable[..., State], specs: tuple[object, ...], donate: bool = False
    ) -> jax.stages.Wrapped:
        """A function that returns one device's part of a state, as a jitted one on the mesh."""
        # check_vma would reject envs and callbacks, and sum gradients a second time.
        mapped = jax.shard_map(
            with_cpu_rewrites(f),
            mesh=self.mesh,
            in_specs=specs,
            out_specs=self.partition,
            check_vma=False,
        )
        return jax.jit(
            mapped,
            in_shardings=self.shardings(specs),
            out_shardings=self.shardings(self.partition),
            donate_argnums=(0,) if donate else (),
            compiler_options=self.update.perf.compiler_options,
        )

    def shardings(self, specs: object) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def put_by_member(self, tree: _Tree) -> _Tree:
        """Arrays [M, ...] that every process knows, on the devices of their members."""
        return jax.tree.map(lambda x: cluster.put(x, self.shardings(BY_MEMBER)), tree)

    def trace_chunk(self, state: State | None = None) -> jax.stages.Traced:
        """`state` has the state's shapes, if they are already known."""
        if self._traced is None:
            chunk = self.shard(self._run_chunk, (self.partition, REPLICATED), donate=True)
            self._traced = chunk.trace(
                *abstract((state or self.state_shapes(), Chunk.of(0, 0, Timeline(1, 1))))
            )
        return self._traced

    def compile(
        self, meanwhile: Callable[[], object] = lambda: None
    ) -> dict[str, jax.stages.Compiled]:
        """Compile "init" and "chunk", once. The first compiles while the second is traced.

        Args:
            meanwhile: Called while the second compiles, which leaves Python idle.
        """
        if not self._executables:
            lowered = self._init.lower(self._members, np.int32(0))
            with concurrent.futures.ThreadPoolExecutor(2) as threads:
                init = threads.submit(self.compile_for_rare_calls, lowered)
                chunk = threads.submit(self.trace_chunk(lowered.out_info).lower().compile)
                meanwhile()
            self._executables = {"init": init.result(), "chunk": chunk.result()}
        return self._executables

    def state_shapes(self) -> State:
        return self._init.trace(self._members, np.int32(0)).out_info

    def compile_for_rare_calls(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return lowered.compile(backend.tuning_for(self.device.platform).options_for_rare_calls())

    def init(self, members: MemberSettings, update: int = 0) -> State:
        """The first state, with envs seeded for this update. All processes must call it."""
        arguments = self.compile()["init"], self.put_by_member(members), np.int32(update)
        state = cluster.together(lambda: self.update.env.host.run_checked(*arguments))
        return jax.block_until_ready(state)

    def run_chunk(self, state: State, chunk: Chunk) -> State:
        """The state after the chunk. The old one is donated. Call it through `env.host.run`."""
        return self.compile()["chunk"](state, chunk)

    def _run_chunk(self, state: State, chunk: Chunk) -> State:
        def body(update: jax.Array, state: State) -> State:
            return self.update(state, self.update.clock(update, chunk.timeline))

        return lax.fori_loop(chunk.start, chunk.stop, body, state.clear_sums(chunk.clears_sums))
