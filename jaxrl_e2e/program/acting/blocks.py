"""Playing outside training: a Python loop calls a compiled rollout, block by block."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.backend.tuning import CompilerOptions
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.types import Array, Clock
from jaxrl_e2e.program.acting.actors import Actor
from jaxrl_e2e.program.acting.rollout import Rollout, rollout
from jaxrl_e2e.program.acting.steppers import Carry, OnDevice, stepper_for
from jaxrl_e2e.program.acting.teams import ByTeam
from jaxrl_e2e.program.members import env_params, reset_keys
from jaxrl_e2e.program.state import Lineup

BLOCK = 32  # Steps per call. Memory does not grow with the length of the play.
_Summary = TypeVar("_Summary")
# Each team's actor, given the members and the numbers of each one's envs.
MakeActors = Callable[[Lineup, Array], Mapping[str, Actor]]


class Blocks(Generic[_Summary]):
    """Plays with the weights of any lineup, and the env parameters at which any curriculum ends.

    Args:
        env: One that nothing else is stepping.
        make_actors: Called inside the compiled program.
        summarize: What to bring back of each block's rollout.
        compiler_options: For XLA.
        keeps_states: Whether the rollout's steps hold the states of on-device envs.
    """

    def __init__(
        self,
        env: ProgramEnv,
        make_actors: MakeActors,
        summarize: Callable[[Rollout[None]], _Summary],
        compiler_options: CompilerOptions | None = None,
        keeps_states: bool = False,
    ):
        self._env, self._make_actors, self._summarize = env, make_actors, summarize
        is_watched = keeps_states and not env.is_hosted
        self._stepper = OnDevice(env, keeps_states=True) if is_watched else stepper_for(env)
        self._reset, self._block = (
            jax.jit(with_cpu_rewrites(function), compiler_options=compiler_options)
            for function in (self._start, self._steps)
        )

    def play(self, lineup: Lineup, env_index: ArrayLike) -> Iterator[_Summary]:
        """Reset the envs with these numbers, and give each block's summary on the host, forever."""
        run = self._env.host.run_checked
        carry = run(self._reset, lineup, env_index)
        for block in itertools.count():
            carry, summary = run(self._block, lineup, carry, env_index, np.int32(block))
            yield jax.device_get(summary)

    def compile(self, lineup: Lineup, envs: int, device: jax.Device) -> jax.stages.Compiled:
        """Compile what `play` would run with these shapes. Returns the part that steps."""
        sharding = jax.sharding.SingleDeviceSharding(device)
        lineup, env_index, block = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            (lineup, np.zeros(envs, np.int32), np.int32(0)),
        )
        reset = self._reset.lower(lineup, env_index)
        reset.compile()
        return self._block.lower(lineup, reset.out_info, env_index, block).compile()

    def _actor(self, lineup: Lineup, env_index: Array) -> ByTeam:
        return ByTeam.of(self._env, lineup.seed, self._make_actors(lineup, env_index))

    def _start(self, lineup: Lineup, env_index: Array) -> Carry:
        params = env_params(self._env, schedules.at(lineup.hyper, 1.0), len(env_index))
        state, timestep = self._env.reset(reset_keys(lineup.seed, 0, env_index), params=params)
        return Carry(state, self._actor(lineup, env_index).start(timestep))

    def _steps(
        self, lineup: Lineup, carry: Carry, env_index: Array, block: Array
    ) -> tuple[Carry, _Summary]:
        actor = self._actor(lineup, env_index)
        randomness = actor.draw_randomness(Clock.finished(block), env_index, BLOCK)
        played: Rollout[None] = rollout(self._stepper, actor, carry, randomness)
        return played.end, self._summarize(played)
