"""How fast a config trains here, and where its time goes."""

import concurrent.futures
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from jax import lax

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.backend.analysis import costs
from jaxrl_e2e.backend.tuning import CompilerOptions
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.program.sharded import Chunk, ShardedProgram
from jaxrl_e2e.program.state import REPLICATED, State
from jaxrl_e2e.system.errors import first_line
from jaxrl_e2e.system.streams import warn

RunChunk = Callable[[State, Chunk], State]


class Timing(NamedTuple):
    steps_per_second: float  # Of all members.
    compile_seconds: float
    flops_per_second: float
    shares: dict[str, float]  # Of wall time.
    candidates: dict[str, float | None]  # The steps per second of each. None if it failed.


def measure(
    config: Config,
    program: ShardedProgram,
    seconds: float,
    split: bool,
    trace: str | None,
    candidates: Mapping[str, CompilerOptions],
) -> Timing:
    """Train for about `seconds`, with no logs and no checkpoints.

    Args:
        config: The run.
        program: Its program, not yet compiled.
        seconds: How long to time it.
        split: Whether to time the rollouts of an on-device env apart, which compiles again.
        trace: A folder for a profiler trace of one update.
        candidates: Sets of compiler options to time too, by name.
    """
    host, began = config.env.host, time.perf_counter()
    program.compile()
    compile_seconds = time.perf_counter() - began
    state, done = program.init(config.member_settings), 0

    def run(run_chunk: RunChunk, updates: int) -> float:
        """Seconds per update. As in training, a host env gets one update per call."""
        nonlocal state, done
        start, length = time.perf_counter(), 1 if config.env.is_hosted else updates
        for first in range(done, done + updates, length):
            chunk = Chunk.of(first, first + length, config.timeline)
            state = jax.block_until_ready(
                host.run_checked(run_chunk, state, program.with_logs(chunk))
            )
        done += updates
        return (time.perf_counter() - start) / updates

    def after_warmup(run_chunk: RunChunk, seconds: float) -> float:
        run(run_chunk, 1)
        updates = int(cluster.gather_numbers([seconds / run(run_chunk, 1)]).min()) + 1
        host.take_seconds()
        return run(run_chunk, updates)

    per_update, parts = after_warmup(program.run_chunk, seconds), host.take_seconds()
    shares = {name: part / sum(parts.values()) for name, part in parts.items()}
    if trace:
        with jax.profiler.trace(trace):
            run(program.run_chunk, 1)
    if split and not shares:
        acting = min(after_warmup(_rollouts_only(program), seconds / 3) / per_update, 1.0)
        shares = {"env and act": acting, "learn": 1 - acting}
    flops = costs.of(program.trace_chunk()).flops * program.mesh.size
    steps, speeds = config.batch_size * config.num_members, {}
    for name, compiling in _compile_each(program, candidates).items():
        try:
            speeds[name] = steps / after_warmup(compiling.result(), seconds)
        except jax.errors.JaxRuntimeError as error:
            warn(f"The candidate '{name}' failed: {first_line(error)}")
            state = program.init(config.member_settings)  # The old one may have been donated.
    timed = {name: speeds.get(name) for name in candidates}
    return Timing(steps / per_update, compile_seconds, flops / per_update, shares, timed)


def _compile_each(
    program: ShardedProgram, candidates: Mapping[str, CompilerOptions]
) -> dict[str, concurrent.futures.Future[jax.stages.Compiled]]:
    """All have ended on return. Several processes must compile in the same order."""
    if not candidates:
        return {}
    lowered = program.trace_chunk().lower()
    at_once = len(candidates) if jax.process_count() == 1 else 1
    with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
        return {name: threads.submit(lowered.compile, x) for name, x in candidates.items()}


def _rollouts_only(program: ShardedProgram) -> RunChunk:
    """On a device the env and the policy are fused, so they are timed together."""

    def run_chunk(state: State, chunk: Chunk) -> State:
        def collect(update: Array, state: State) -> State:
            clock = program.update.clock(update, chunk.timeline)
            return program.update.collect(state, clock).end.store_in(state)

        return lax.fori_loop(chunk.start, chunk.stop, collect, state)

    return program.shard(run_chunk, (program.partition, REPLICATED), donate=True)
