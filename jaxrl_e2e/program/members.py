"""Running one member's function for all members of a device, and each member's random keys."""

import enum
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import count_of, flatten, index_tree
from jaxrl_e2e.core.types import ENV_PREFIX, Array, Floats

_Result = TypeVar("_Result")


class Stream(enum.IntEnum):
    """What a random key is for. Stored runs depend on the numbers."""

    WEIGHTS, RESET, ENV, ACT, LEARN, SHUFFLE, LOSS, STATE, STAGGER, PRETRAIN = range(10)


def map_members(f: Callable[..., _Result], *args: object, in_turn: bool = False) -> _Result:
    """Map over the leading axis: all at once, or in turn, which keeps a member in a CPU's cache."""
    if count_of(args) == 1:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], f(*index_tree(args, 0)))
    return lax.map(lambda one: f(*one), args) if in_turn else jax.vmap(f)(*args)


def env_params(env: ProgramEnv, floats: Floats, num_envs: int) -> dict[str, Array]:
    """[M * num_envs] Each env's parameters, as far as its member's floats [M] have them."""
    given = (name for name in env.member_params if ENV_PREFIX + name in floats)
    return {name: floats[ENV_PREFIX + name].repeat(num_envs) for name in given}


def member_key(seed: Array, stream: Stream, update: Array | int) -> Array:
    """A member's key for one purpose in one update."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(stream)), update)


def slot_keys(seed: Array, stream: Stream, update: Array | int, index: Array) -> Array:
    """A key for each env or slot, from its number within the member: no mesh can change it."""
    return jax.vmap(jax.random.fold_in, (None, 0))(member_key(seed, stream, update), index)


def reset_keys(
    seeds: Array, update: Array | int, index: Array, stream: Stream = Stream.RESET
) -> Array:
    """[M * len(index)] The keys with which these envs of every member start."""
    return flatten(jax.vmap(lambda seed: slot_keys(seed, stream, update, index))(seeds))
