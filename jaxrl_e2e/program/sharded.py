"""The whole program: `jit` around `shard_map` around a loop of updates."""

import concurrent.futures
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from jaxrl_e2e import backend
from jaxrl_e2e.agents.parts.replay import Replay
from jaxrl_e2e.backend import cluster
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.core.schedules import Timeline
from jaxrl_e2e.program.initial import MemberSettings
from jaxrl_e2e.program.shapes import abstract
from jaxrl_e2e.program.state import BY_MEMBER, REPLICATED, State, partition
from jaxrl_e2e.program.update import Update

_Tree = TypeVar("_Tree")


class Chunk(NamedTuple):
    """Some consecutive updates, or blocks of pretraining. Its length is data.

    Attributes:
        start: The first update.
        stop: The one after the last.
        timeline: Of the schedules.
        clears_sums: Whether the metric sums have been logged, and so start again from zero.
        logs: The arrays of any demonstrations, which `ShardedProgram.with_logs` adds.
    """

    start: ArrayLike
    stop: ArrayLike
    timeline: Timeline
    clears_sums: ArrayLike
    logs: Replay | None = None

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
        self._init = self.shard(self._first_state, (BY_MEMBER, REPLICATED, REPLICATED))
        self._logs = update.scored.logs.replay if update.scored.logs else None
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
            self._traced = self._trace(self._run_chunk, state or self.state_shapes())
        return self._traced

    def _trace(self, run: Callable[[State, Chunk], State], state: State) -> jax.stages.Traced:
        chunk = Chunk.of(0, 0, Timeline(1, 1))._replace(logs=self._logs)
        return self.shard(run, (self.partition, REPLICATED), donate=True).trace(
            *abstract((state, chunk))
        )

    def compile(
        self, parts: Collection[str] = ("chunk",), meanwhile: Callable[[], object] = lambda: None
    ) -> dict[str, jax.stages.Compiled]:
        """Compile "init" and these parts, once. Each compiles while the next is traced.

        Args:
            parts: Of "pretraining" and "chunk".
            meanwhile: Called while the last compiles, which leaves Python idle.
        """
        if missing := {"init", *parts} - self._executables.keys():
            lowered = self._init.lower(self._members, np.int32(0), abstract(self._logs))
            state = lowered.out_info
            with concurrent.futures.ThreadPoolExecutor(len(missing)) as threads:
                started = {}
                if "init" in missing:
                    started["init"] = threads.submit(self.compile_for_rare_calls, lowered)
                if "pretraining" in missing:
                    traced = self._trace(self._pretrain, state)
                    started["pretraining"] = threads.submit(traced.lower().compile)
                if "chunk" in missing:
                    started["chunk"] = threads.submit(self.trace_chunk(state).lower().compile)
                meanwhile()
            self._executables |= {name: future.result() for name, future in started.items()}
        return self._executables

    def state_shapes(self) -> State:
        return self._init.trace(self._members, np.int32(0), abstract(self._logs)).out_info

    def compile_for_rare_calls(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return lowered.compile(backend.tuning_for(self.device.platform).options_for_rare_calls())

    def init(self, members: MemberSettings, update: int = 0) -> State:
        """The first state, with envs seeded for this update. All processes must call it."""
        init = (self._executables or self.compile())["init"]
        arguments = self.put_by_member(members), np.int32(update), self._logs_on_devices
        state = cluster.together(lambda: self.update.env.host.run_checked(init, *arguments))
        return jax.block_until_ready(state)

    def run_chunk(self, state: State, chunk: Chunk) -> State:
        """The state after the chunk. The old one is donated. Call it through `env.host.run`."""
        return self.compile()["chunk"](state, self.with_logs(chunk))

    def pretrain(self, state: State, start: int, stop: int) -> State:
        """The state after these blocks of pretraining. The old one is donated."""
        chunk = Chunk.of(start, stop, Timeline(1, 1), clears_sums=True)
        return self.compile(["pretraining"])["pretraining"](state, self.with_logs(chunk))

    def with_logs(self, chunk: Chunk) -> Chunk:
        return chunk._replace(logs=self._logs_on_devices)

    @functools.cached_property
    def _logs_on_devices(self) -> Replay | None:
        return jax.tree.map(lambda x: cluster.put(x, self.shardings(REPLICATED)), self._logs)

    def _first_state(self, members: MemberSettings, update: jax.Array, logs: Replay) -> State:
        return self.update.with_logs(logs).init(members, update)

    def _run_chunk(self, state: State, chunk: Chunk) -> State:
        update = self.update.with_logs(chunk.logs)

        def body(number: jax.Array, state: State) -> State:
            return update(state, update.clock(number, chunk.timeline))

        return lax.fori_loop(chunk.start, chunk.stop, body, state.clear_sums(chunk.clears_sums))

    def _pretrain(self, state: State, chunk: Chunk) -> State:
        body = self.update.with_logs(chunk.logs).pretrain
        return lax.fori_loop(chunk.start, chunk.stop, body, state.clear_sums(chunk.clears_sums))
