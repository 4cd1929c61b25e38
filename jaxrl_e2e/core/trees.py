"""Reshaping and choosing within pytrees whose arrays share their leading axes."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

_Tree = TypeVar("_Tree")


def count_of(tree: object) -> int:
    """The length of the leading axis."""
    return len(jax.tree.leaves(tree)[0])


def is_key(x: Any) -> bool:
    """Whether an array, or its shape and dtype, is of typed random keys."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def index_tree(tree: _Tree, index: Any) -> _Tree:
    """Index every array."""
    return jax.tree.map(lambda x: x[index], tree)


def flatten(tree: _Tree) -> _Tree:
    """From [M, n, ...] to [M * n, ...], the one flat batch that envs see."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def unflatten(tree: _Tree, count: int) -> _Tree:
    """From [count * n, ...] to [count, n, ...]."""
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), tree)


def split_groups(tree: _Tree) -> _Tree:
    """From [M, n, ...] to [2, M, n / 2, ...]."""
    return jax.tree.map(lambda x: jnp.stack(jnp.split(x, 2, 1)), tree)


def join_groups(*groups: _Tree) -> _Tree:
    """Several trees of [M, n, ...] as one, along the second axis."""
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *groups)


def select(condition: jax.Array, a: _Tree, b: _Tree) -> _Tree:
    """`jnp.where` over two trees."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def select_rows(condition: jax.Array, a: _Tree, b: _Tree) -> _Tree:
    """`select` by a condition for each row. One for each env also serves arrays of its slots."""

    def pick(x: jax.Array, y: jax.Array) -> jax.Array:
        rows = condition.repeat(len(x) // len(condition)) if len(x) > len(condition) else condition
        return jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y)

    return jax.tree.map(pick, a, b)
