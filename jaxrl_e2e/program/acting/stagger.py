"""`--stagger_starts`: playing each env forward at random, to its own point in the time limit."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import flatten, select_rows
from jaxrl_e2e.core.types import Array, EnvState, TimeStep
from jaxrl_e2e.networks.heads import head_for

_Position = tuple[EnvState, TimeStep]


def advance(env: ProgramEnv, started: _Position, keys: Array, shares: Array) -> _Position:
    """The state and timestep once each env has played its share of the limit, from 0 to 1."""
    assert env.time_limit is not None
    steps = (shares * env.time_limit).astype(jnp.int32)

    def step(time: Array, before: _Position) -> _Position:
        env_keys, action_keys = jax.vmap(
            lambda key: jax.random.split(jax.random.fold_in(key, time)), out_axes=1
        )(keys)
        action, is_active = _random_action(env, before[1], action_keys), time < steps
        return select_rows(is_active, env.step_some(before[0], action, env_keys, is_active), before)

    return lax.fori_loop(0, steps.max(), step, started)


def _random_action(env: ProgramEnv, timestep: TimeStep, keys: Array) -> Array:
    """A uniform legal action for every slot, from a key for each env."""

    def of_team(team: ProgramEnv, keys: Array) -> Array:
        head, mask = head_for(team.action_space), team.take(timestep).action_mask
        noise = flatten(jax.vmap(lambda key: head.noise(key, team.num_agents))(keys))
        return team.place(head.to_env(head.random_action(mask, noise)))

    count = len(env.teams)
    each = jax.vmap(lambda key: jax.random.split(key, count), 0, 1)(keys) if count > 1 else [keys]
    return functools.reduce(jnp.add, map(of_team, env.teams.values(), each))
