"""Playing whole episodes with frozen policies.

Episodes are played in waves. A wave resets every env with a seed of its own, and counts only the
first episode of each. So short episodes are not favoured, and the number of envs changes nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e import backend
from jaxrl_e2e.backend import resources
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.backend.tuning import CompilerOptions
from jaxrl_e2e.core import schedules, spaces
from jaxrl_e2e.core.types import Array, Clock, ProgramEnv, TimeStep, Tree
from jaxrl_e2e.program import faults
from jaxrl_e2e.program.members import env_params, flatten, index_tree, reset_keys, unflatten
from jaxrl_e2e.program.metrics import Outcomes
from jaxrl_e2e.program.rollout import Randomness, Rollout, RolloutCarry
from jaxrl_e2e.program.state import Member
from jaxrl_e2e.program.team_rollout import rollout_of
from jaxrl_e2e.storage.stored_policy import StoredAgent

BLOCK = 32  # Steps per call.
DURING_TRAINING = -1  # A seed that `evaluate` cannot take: best weights are chosen on its episodes.


class Episodes(NamedTuple):
    """[members, episodes]. A return is the scored team's mean, or the first player's."""

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray  # It had not ended at the limit.
    by_team: np.ndarray  # [members, episodes, teams] In the env's order. Without teams, one.


def most_host_envs() -> int:
    return max(4 * resources.usable_cores(), 16)


def default_width(env: ProgramEnv) -> int:
    """How many envs play at once."""
    if env.is_hosted:
        return env.envs_per_simulator if env.envs_per_simulator > 1 else most_host_envs()
    inputs = spaces.size(env.observation_space) * env.num_agents
    return min(max(2**21 // inputs, 16), 4096)


class Player:
    """Plays episodes with any members of one run.

    Args:
        env: One that nothing else is stepping.
        agent: The run's; with teams, a dict.
        model: Likewise.
        greedy: Whether to take the likeliest action in place of a sample.
        limit: The step at which an episode is cut.
        platform: On which it plays.
        compiler_options: For XLA.
        watch: Gets each block's env states and observations, as [BLOCK, ...].
    """

    def __init__(
        self,
        env: ProgramEnv,
        agent: Tree,
        model: Tree,
        greedy: bool,
        limit: int,
        platform: str = "cpu",
        compiler_options: CompilerOptions | None = None,
        watch: Callable[[Tree, Tree], None] | None = None,
    ):
        self._env, self._agent, self._model = env, agent, model
        self._greedy, self._limit, self._watch = greedy, limit, watch
        self._reset = jax.jit(with_cpu_rewrites(self._start), compiler_options=compiler_options)
        self._block = jax.jit(with_cpu_rewrites(self._steps), compiler_options=compiler_options)
        self._tuning = backend.tuning_for(platform)

    def play(
        self,
        members: Member,
        episodes: int,
        seed: int,
        width: int,
        on_progress: Callable[[int], object] = lambda count: None,
        device: jax.Device | None = None,
    ) -> Episodes:
        """`members` are on the host. `on_progress` is told how many more episodes are over."""
        members, count = with_unused_seeds(members, seed), len(members.seed)
        group, envs = _wave_shape(count, episodes, width)
        shape = math.ceil(count / group) * group, math.ceil(episodes / envs) * envs
        results = Episodes(
            np.zeros(shape),
            np.zeros(shape, np.int64),
            np.zeros(shape, bool),
            np.zeros((*shape, len(self._env.teams) or 1)),
        )
        for first in range(0, count, group):
            chosen = np.minimum(np.arange(first, first + group), count - 1)
            some = jax.device_put(index_tree(members, chosen), device)
            for begun in range(0, episodes, envs):
                wave = self._wave(some, np.arange(begun, begun + envs, dtype=np.int32))
                for whole, part in zip(results, wave, strict=True):
                    whole[first : first + group, begun : begun + envs] = part
                on_progress(min(group, count - first) * min(envs, episodes - begun))
        return Episodes(*(x[:count, :episodes] for x in results))

    def compile(
        self, members: Member, episodes: int, width: int, device: jax.Device
    ) -> jax.stages.Compiled:
        """What `play` would run, given the members' shapes. Returns the part that steps."""
        group, envs = _wave_shape(len(members.seed), episodes, width)

        def placed(shape: tuple[int, ...], dtype: Tree) -> jax.ShapeDtypeStruct:
            sharding = jax.sharding.SingleDeviceSharding(device)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        some = jax.tree.map(lambda x: placed((group, *x.shape[1:]), x.dtype), members)
        index = placed((envs,), np.int32)
        reset = self._reset.lower(some, index)
        reset.compile()
        return self._block.lower(some, reset.out_info, index, placed((), np.int32)).compile()

    def _wave(self, members: Member, index: np.ndarray) -> Episodes:
        shape = len(members.seed), len(index)
        teams: list[str | None] = [*self._env.teams] or [None]
        returns, lengths = np.zeros((*shape, len(teams))), np.zeros(shape, np.int64)
        running = np.ones(shape, bool)
        carry = self._env.host.run_checked(self._reset, members, index)
        for block in range(math.ceil(self._limit / BLOCK)):
            arguments = members, carry, index, np.int32(block)
            carry, outcomes, watched = self._env.host.run_checked(self._block, *arguments)
            outcomes = jax.device_get(outcomes)
            if self._watch:
                self._watch(*watched)
            each = [[x.reshape(shape[0], BLOCK, shape[1], -1) for x in team] for team in outcomes]
            score = np.stack([team[0].mean(-1, np.float64) for team in each], -1)
            stepped, ended, fault = (
                np.concatenate([team[field] for team in each], -1) for field in (1, 2, 3)
            )
            for step in range(min(BLOCK, self._limit - block * BLOCK)):
                if number := fault[:, step][running].max(initial=0):
                    raise faults.error(faults.FAULTS[number - 1], self._env)
                returns += np.where(running[..., None], score[:, step], 0)
                lengths += running & stepped[:, step].any(-1)
                running &= ~ended[:, step].all(-1)
            if not running.any():
                break
        scored = returns[..., teams.index(self._env.scored_team)]
        return Episodes(scored, lengths, running, returns)

    def _start(self, members: Member, index: Array) -> RolloutCarry:
        state, timestep = start(self._env, members, index)
        timestep = unflatten(self._env.first_timestep(timestep), len(members.seed))
        return RolloutCarry(state, timestep, self._first_memory(timestep))

    def _first_memory(self, timestep: Tree) -> Tree:
        return first_memory(self._model, timestep)

    def _acting(self, members: Member, index: Array, block: Array) -> tuple[Rollout, Randomness]:
        return self._policy(self._agent, self._model, members, index, block, self._greedy)

    def _policy(
        self, agent: Tree, model: Tree, members: Member, index: Array, block: Array, greedy: bool
    ) -> tuple[Rollout, Randomness]:
        """Some members' rollout, and its randomness for one block."""
        in_turn = self._tuning.evaluates_in_turn(len(index))
        in_turn |= isinstance(jax.tree.leaves(agent)[0], StoredAgent)
        agent = jax.tree.map(lambda x: x.replace(rollout_length=BLOCK), agent)
        rollout = rollout_of(self._env, agent, model, members, in_turn)
        keys, noise, _ = rollout.draw_randomness(Clock.finished(block), index)
        return rollout, Randomness(keys, jax.tree.map(jnp.zeros_like, noise) if greedy else noise)

    def _steps(self, members: Member, carry: RolloutCarry, index: Array, block: Array) -> Tree:
        env, (rollout, randomness) = self._env, self._acting(members, index, block)
        keys = randomness.env_keys

        def step(before: RolloutCarry, randomness: Randomness) -> Tree:
            after, row = rollout.step(before, randomness)
            timestep: Tree = before.timestep
            scored = timestep[env.scored_team] if env.teams else timestep
            to_watch = env.without_stock(before.env), scored.observation
            return after, (row, to_watch if self._watch else None)

        state = (
            env.with_stock(carry.env, jax.vmap(flatten)(keys))
            if env.has_costly_reset
            else carry.env
        )
        after, (steps, watched) = jax.lax.scan(step, carry._replace(env=state), randomness)
        after = after._replace(env=env.without_stock(after.env))
        outcomes: Tree = rollout.assemble(carry, after, steps).outcomes
        each = [outcomes[name] for name in env.teams] or [outcomes]
        return after, [(x.score, x.stepped, x.game_over, _fault_number(x)) for x in each], watched


def _fault_number(outcomes: Outcomes) -> Array:
    """0 in a row without a fault, and else one more than the index of one in `FAULTS`."""
    each = [x * (faults.FAULTS.index(name) + 1) for name, x in outcomes.faults.items()]
    return jnp.stack(each).max(0)


def first_memory(model: Tree, timestep: Tree) -> Tree:
    """With teams, both arguments are dicts."""
    return jax.tree.map(lambda of_team, x: of_team.initial_memory(x.reward.shape), model, timestep)


def start(env: ProgramEnv, members: Member, index: Array) -> tuple[Tree, TimeStep]:
    """These envs of every member, with the parameters at which any curriculum ends."""
    params = env_params(env, schedules.at(members.hyper, 1.0), len(index))
    return env.reset(reset_keys(members.seed, 0, index), params=params)


def with_unused_seeds(members: Member, seed: int) -> Member:
    """Training's seeds are never negative, so it has used none of these members' keys."""
    seeds = (members.seed.astype(np.int64) + 1_000_003 * seed) % 2**31
    return members._replace(seed=(~seeds).astype(np.int32))


def _wave_shape(members: int, episodes: int, width: int) -> tuple[int, int]:
    """The members that play at once, and the envs of each."""
    envs = _even_share(episodes, width)
    return _even_share(members, max(width // envs, 1)), envs


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts that cover `total`."""
    return math.ceil(total / math.ceil(total / most))
