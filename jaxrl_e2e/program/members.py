"""Running one member's function for all members of a device."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.core.types import ENV_PREFIX, Array, ProgramEnv, Tree
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import normalizers
from jaxrl_e2e.program.state import Member

_Tree = TypeVar("_Tree")


class Stream(enum.IntEnum):
    """What a random key is for. Stored runs depend on the numbers."""

    WEIGHTS, RESET, ENV, ACT, LEARN, SHUFFLE, LOSS, STATE, STAGGER = range(9)


def map_members(f: Callable[..., _Tree], *args: Tree, in_turn: bool = False) -> _Tree:
    """Map over the leading axis: all at once, or in turn, which keeps a member in a CPU's cache."""
    if count_of(args) == 1:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], f(*index_tree(args, 0)))
    return lax.map(lambda one: f(*one), args) if in_turn else jax.vmap(f)(*args)


def count_of(tree: Tree) -> int:
    """The length of the leading axis."""
    return len(jax.tree.leaves(tree)[0])


def by_field(by_team: Mapping[str, Tree]) -> Tree:
    """A dict of named tuples as a named tuple of dicts."""
    first, fields = next(iter(by_team.values())), zip(*by_team.values(), strict=True)
    return first._make(dict(zip(by_team, values, strict=True)) for values in fields)


def index_tree(tree: _Tree, index: Tree) -> _Tree:
    """Index the leading axis of every array."""
    return jax.tree.map(lambda x: x[index], tree)


def bind(agent: Agent, model: Model, member: Member) -> tuple[Agent, Model]:
    """The agent with one member's floats, and the model with its normalisers and other state."""
    agent, learner = agent.with_floats(member.hyper), member.learner
    model = normalizers.with_scalers(agent, model, learner.moments)
    return agent, dataclasses.replace(model, target=learner.target, state=learner.state or {})


def env_params(env: ProgramEnv, floats: dict[str, Array], num_envs: int) -> dict[str, Array]:
    """[M * num_envs] Each env's parameters, from its member's floats [M]."""
    return {name: floats[ENV_PREFIX + name].repeat(num_envs) for name in env.member_params}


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


def flatten(tree: _Tree) -> _Tree:
    """From [M, n, ...] to the one flat batch that envs see."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def unflatten(tree: _Tree, members: int) -> _Tree:
    return jax.tree.map(lambda x: x.reshape(members, len(x) // members, *x.shape[1:]), tree)


def select(condition: Array, a: _Tree, b: _Tree) -> _Tree:
    """`jnp.where` over two trees."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def select_envs(condition: Array, a: _Tree, b: _Tree) -> _Tree:
    """By a condition [envs], over arrays with one row per env or per slot."""

    def pick(x: Array, y: Array) -> Array:
        rows = condition.repeat(len(x) // len(condition)) if len(x) > len(condition) else condition
        return jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y)

    return jax.tree.map(pick, a, b)
