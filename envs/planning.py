"""An on-device env as its own model, for a tree search that must not see the real future.

That future could show in three ways. The keys of the real steps never reach the search. Random keys
in the env's state are replaced before each simulated step. Whatever else an env has drawn and not
shown can only be looked for, and is a reason to refuse it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.backend.analysis import dataflow
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.program_env import EnvModel, ProgramEnv
from jaxrl_e2e.core.trees import is_key
from jaxrl_e2e.core.types import Array, EnvState, TimeStep
from jaxrl_e2e.networks.heads import head_for
from jaxrl_e2e.system.errors import UsageError, require

MOST_ACTIONS = 2**14  # Every node of the tree has a number for each.
_TRIAL_ENVS, _TRIAL_STEPS = 64, 16
_Step = Callable[[EnvState, Array, Array], tuple[EnvState, TimeStep]]


def model_of(env: ProgramEnv, step: _Step) -> EnvModel:
    """`step` need not start a new episode where one has ended."""
    _check(env)
    require("mctx", "planning")
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1))
    state = jax.eval_shape(env.reset, keys)[0]
    action = jax.ShapeDtypeStruct((1, *env.action_space.shape), jnp.int32)
    are_keys = _find_keys(lambda state: jax.eval_shape(step, state, action, keys), state)

    def simulate(state: EnvState, action: Array, keys: Array) -> tuple[EnvState, TimeStep]:
        leaves, structure = jax.tree.flatten(state)
        for number in np.flatnonzero(are_keys).tolist():
            leaves[number] = _new_keys(leaves[number], keys, number)
        return step(jax.tree.unflatten(structure, leaves), action, keys)

    def results(values: dict[str, Array], state: EnvState, action: Array) -> object:
        after, timestep = simulate(state, action, values["keys"])
        leaves = zip(jax.tree.leaves(after), are_keys, strict=True)
        return [x for x, is_replaced in leaves if not is_replaced], timestep

    _refuse_hidden_state(env, simulate)
    return EnvModel(simulate, is_random=not dataflow.unread(results, {"keys": keys}, state, action))


def _check(env: ProgramEnv) -> None:
    space = env.action_space
    if env.is_hosted:
        raise UsageError(
            "A tree search copies the env's state, but this env runs on the host. Use one that is "
            "written in JAX, such as an rl.DeviceEnv, or do without the search."
        )
    if env.has_hidden_information:
        raise UsageError(
            "This game has hidden information, which a tree search would see in the env's state. "
            "Do without the search, with --agent=ppo and no --simulations."
        )
    if env.num_agents > 1 or env.agent_names or env.has_waits:
        raise UsageError(
            "A tree search needs an env in which one agent moves at each step: alone, or in a game "
            "of turns. Do without the search, with --agent=ppo and no --simulations."
        )
    if not isinstance(space, spaces.Discrete) or space.n.prod(dtype=float) > MOST_ACTIONS:
        raise UsageError(
            f"A tree search needs at most {MOST_ACTIONS:,} discrete actions, but the env takes "
            f"{space}. Do without the search, with --agent=ppo and no --simulations."
        )


def _find_keys(trace_step: Callable[[EnvState], object], state: EnvState) -> list[bool]:
    """Which leaves of a state are random keys.

    A key in JAX's older form is two plain integers, as a hash may be. But only a key can give way
    to a typed one, since that allows no arithmetic.
    """
    leaves, structure = jax.tree.flatten(state)

    def is_used_as_key(number: int, x: Array) -> bool:
        if x.dtype != jnp.uint32 or x.shape[1:][-1:] != (2,):
            return is_key(x)
        typed = [
            *leaves[:number],
            jax.eval_shape(jax.random.wrap_key_data, x),
            *leaves[number + 1 :],
        ]
        try:
            trace_step(jax.tree.unflatten(structure, typed))
        except (TypeError, ValueError, IndexError, NotImplementedError):
            return False
        return True

    return [is_used_as_key(number, x) for number, x in enumerate(leaves)]


def _new_keys(old: Array, keys: Array, number: int) -> Array:
    """Keys in the shape and form of `old` [envs, ...], for the leaf with this number."""
    shape = old.shape[1:] if is_key(old) else old.shape[1:-1]
    # From the top, since `fold_in(key, i)` equals part i of `split(key)`, which a step may use.
    keys = jax.vmap(jax.random.fold_in, (0, None))(keys, jnp.uint32(2**31 + number))
    new = jax.vmap(lambda key: jax.random.split(key, shape))(keys)
    return new if is_key(old) else jax.random.key_data(new)


def _refuse_hidden_state(env: ProgramEnv, simulate: _Step) -> None:
    """Envs that have shown the same so far, and get the same action and key, must go on alike."""
    seen, has_ended = _play_alike(env, simulate)
    group = np.zeros(_TRIAL_ENVS, int)  # Envs with the same history.
    for time, rows in enumerate(seen):
        live = np.flatnonzero(~has_ended[:time].any(0))
        futures = np.column_stack([group[live], rows[live]])
        after = np.unique(futures, axis=0, return_inverse=True)[1].ravel()
        if time and len(set(after)) > len(set(group[live])):
            raise UsageError(
                "The env's state holds something that was drawn at its reset, and that its "
                "observation does not show. A tree search would see that future. Draw it in the "
                "step, from that step's key, or show it in the observation."
            )
        group[live] = after


def _play_alike(env: ProgramEnv, simulate: _Step) -> tuple[np.ndarray, np.ndarray]:
    """[steps, envs, ...] All that some envs show, and where they end. Only their resets differ."""
    head = head_for(env.action_space)
    alike = functools.partial(jnp.repeat, repeats=_TRIAL_ENVS, axis=0)

    def step(before: tuple[EnvState, TimeStep], key: Array) -> tuple:
        state, timestep = before
        action_key, step_key = jax.random.split(key)
        action = head.random_action(timestep.action_mask, alike(head.noise(action_key, 1)))
        shown = jax.tree.leaves(timestep._replace(info=None))
        rows = jnp.hstack([x.reshape(_TRIAL_ENVS, -1).astype(jnp.float32) for x in shown])
        return simulate(state, head.to_env(action), alike(step_key[None])), (rows, timestep.done)

    def play(key: Array) -> tuple[Array, Array]:
        keys = jax.random.split(key, _TRIAL_ENVS + _TRIAL_STEPS)
        return jax.lax.scan(step, env.reset(keys[:_TRIAL_ENVS]), keys[_TRIAL_ENVS:])[1]

    seen, has_ended = jax.device_get(jax.jit(with_cpu_rewrites(play))(jax.random.key(0)))
    return np.nan_to_num(seen), has_ended
