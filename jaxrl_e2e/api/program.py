"""Training as pure functions."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.api import requests
from jaxrl_e2e.backend import devices
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.config import resolve
from jaxrl_e2e.config.options import OPERATIONAL
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.evaluation import trained
from jaxrl_e2e.evaluation.policy import Policy
from jaxrl_e2e.program.faults import FAULTS
from jaxrl_e2e.program.learning import pretrain
from jaxrl_e2e.storage.array_names import storable
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.training import build, init_from, weight_sources

_Result = TypeVar("_Result")
ProgramState: TypeAlias = Any  # The updates done, and a `State`. Its layout is not public.
_NOT_FOR_PROGRAM = {*OPERATIONAL, "seed"} - {
    "env_workers",
    "env_timeout",
    "env_groups",
}


class Program:
    """Training as `init` and `update`, to jit, vmap or scan. It has no mesh, and writes no files.

    Only on-device envs can be vmapped. With a host env, call `close` at the end.

    Args:
        env: As for `train`.
        agent: As for `train`.
        env_params: As for `train`.
        **flags: Those of `train` that shape learning. `total_steps` sets the schedules.

    Attributes:
        steps_per_update: Env steps of one member in one update.
        num_updates: The updates that make `total_steps`.
    """

    def __init__(
        self, env: object, agent: object = None, *, env_params: object = None, **flags: object
    ):
        if refused := sorted(flags.keys() & _NOT_FOR_PROGRAM):
            fix = "Pass the seed to init()" if refused[0] == "seed" else "Use rl.train"
            raise UsageError(f"A Program does not take {refused[0]}. {fix}.")
        request = requests.of(env=env, agent=agent, env_params=env_params, **flags)
        devices.reserve_cores()
        self._config = resolve.resolve(weight_sources.read_request(request))
        self._update = build.update(self._config, jax.default_backend())
        self.steps_per_update, self.num_updates = self._config.batch_size, self._config.num_updates
        self._start = init_from.load(self._config, self._update)
        self._jitted_init = jax.jit(with_cpu_rewrites(self._init))
        self._jitted_update = jax.jit(with_cpu_rewrites(self._step))

    def init(self, seed: int | Array = 0) -> ProgramState:
        """The state before any update. Pass it to `update` or `policy`; its layout may change.

        Args:
            seed: The first member's seed, as an integer. It may be traced.
        """
        if jnp.ndim(seed) or not jnp.issubdtype(jnp.result_type(seed), jnp.integer):
            raise UsageError(
                "Program.init takes one integer seed. For many, vmap it over jnp.arange(n)."
            )
        return self._call(self._jitted_init, jnp.int32(seed))

    def update(self, state: ProgramState) -> tuple[ProgramState, dict[str, Array]]:
        """One rollout and its learning.

        Args:
            state: From `init`, or from an earlier `update`.

        Returns:
            The next state, and this update's metrics: scalars, or [members] with several seeds or
            a sweep. One with nothing to average, such as `episode_return` when no episode ended,
            is NaN. `env_fault` is True where `train` would stop for a mistake of the env.
        """
        return self._call(self._jitted_update, state)

    def policy(self, state: ProgramState, member: int = 0, team: str | None = None) -> Policy:
        """The policy in a state.

        Args:
            state: From `init` or `update`, outside `jit`. Of vmapped states, take one first.
            member: Which of the seeds and sweeps that the program was given.
            team: Which team, if there are several.
        """
        (done, state), members = state, state[1].members
        if isinstance(done, jax.core.Tracer):
            raise UsageError("Call program.policy outside jit. Inside, use policy.apply.")
        if jnp.ndim(done):
            raise UsageError(
                "This state has a batch axis. Take one with jax.tree.map(lambda x: x[0], state)."
            )
        config, arrays = self._config, jax.device_get(storable(state.lineup))
        del arrays["seed"]
        arrays["diverged"] = np.asarray(members.cause) > 0
        arrays["step"] = np.full(config.num_members, int(done) * config.batch_size)
        env = None if isinstance(config.options.env, str) else config.options.env
        code = trained.Code(True, type(config.agent), config.agent.network, env)
        stored = StoredRun.of(config.as_json | {"seed": int(members.seed[0])})
        with devices.on_cpu():
            return Policy(trained.from_arrays(stored, team, arrays, code, "cpu"), member)

    def close(self) -> None:
        """End a host env's simulators."""
        self._config.env.close()

    def _call(self, function: Callable[[Any], _Result], argument: object) -> _Result:
        """Outside the user's own `jit`, a host env in this process runs on this thread."""
        host = self._config.env.host
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(argument))
        return (
            function(argument)
            if is_traced or host.has_workers
            else host.run_checked(function, argument)
        )

    def _init(self, seed: Array) -> ProgramState:
        members, done = jax.tree.map(jnp.asarray, self._config.member_settings), jnp.int32(0)
        state = self._update.init(members._replace(seed=members.seed + seed), done)
        if self._start:
            state = state.with_learners(init_from.start_from(self._update, state, self._start))
        if blocks := pretrain.num_blocks(self._config.agent):
            state = jax.lax.fori_loop(0, blocks, self._update.pretrain, state)
        return done, state

    def _step(self, pair: ProgramState) -> tuple[ProgramState, dict[str, Array]]:
        (done, state), update, config = pair, self._update, self._config
        state = update(state.clear_sums(), update.clock(done, config.timeline.as_arrays()))
        table = jnp.moveaxis(state.members.sums.high, 0, 2)  # [metrics, 2, members]
        sums = dict(zip(update.shapes.metrics, table, strict=True))
        metrics = {name: x / weight for name, (x, weight) in sums.items() if name not in FAULTS}
        metrics["episodes"] = jnp.int32(sums["episode_return"][1] // config.env.scored.num_agents)
        metrics["env_fault"] = jnp.asarray(sum(sums[x][0] for x in FAULTS if x in sums)) > 0
        metrics["diverged"] = state.members.cause > 0
        if config.num_members == 1:
            metrics = {name: x[0] for name, x in metrics.items()}
        return (done + 1, state), metrics
