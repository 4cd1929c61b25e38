"""`--stagger_starts`: playing each env forward at random, to its own point in the time limit."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.core.types import Array, ProgramEnv, TimeStep, Tree
from jaxrl_e2e.networks.heads import head_for
from jaxrl_e2e.program.members import flatten, select_envs


def advance(
    env: ProgramEnv, started: tuple[Tree, TimeStep], keys: Array, shares: Array
) -> tuple[Tree, TimeStep]:
    """The state and timestep once each env has played its share of the limit, from 0 to 1."""
    assert env.time_limit is not None
    steps = (shares * env.time_limit).astype(jnp.int32)

    def step(time: Array, carry: tuple[Tree, TimeStep]) -> tuple[Tree, TimeStep]:
        env_keys, action_keys = jax.vmap(
            lambda key: jax.random.split(jax.random.fold_in(key, time)), out_axes=1
        )(keys)
        action, is_active = random_action(env, carry[1], action_keys), time < steps
        return select_envs(is_active, env.step_some(carry[0], action, env_keys, is_active), carry)

    return lax.fori_loop(0, steps.max(), step, started)


def random_action(env: ProgramEnv, timestep: TimeStep, keys: Array) -> Array:
    """A uniform legal action for every slot, from a key for each env."""
    if env.teams:
        each = jax.vmap(lambda key: jax.random.split(key, len(env.teams)), out_axes=1)(keys)
        pairs = zip(env.teams.items(), each, strict=True)
        return env.join({name: random_action(x, x.take(timestep), k) for (name, x), k in pairs})
    head = head_for(env.action_space)
    noise = flatten(jax.vmap(lambda key: head.noise(key, env.num_agents))(keys))
    return head.to_env(head.random_action(timestep.action_mask, noise))
