"""Sets in observations: a varying number of items, in no order. NumPy only, for env workers."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.spaces import ITEMS, PRESENT, AnyArray, Box, Leaf, Nest, Space
from jaxrl_e2e.system.errors import UsageError

MOST_ITEMS = 2**16


def space_of(item: Space, max_items: int) -> dict[str, Space]:
    def of_all(_: str, part: Leaf) -> Leaf:
        return spaces.reshaped(part, lambda bound: np.stack([bound] * max_items), in_set=True)

    return spaces.map_leaves(of_all, {ITEMS: item, PRESENT: Box(0, 1, (), bool)})


def one_item(part: Leaf) -> Leaf:
    """A leaf of a set without its first axis. Any other leaf stays as it is."""
    return spaces.reshaped(part, lambda bound: bound[0], in_set=False) if part.in_set else part


def map_sets(f: Callable[[str, Any, Nest], Nest], space: Space, value: Nest) -> Nest:
    """A value with each of its sets replaced by `f(path, the set's space, the set's value)`."""

    def apply(path: str, part: Space, x: Nest) -> Nest:
        return f(path, part, x) if spaces.is_set(part) else x

    return spaces.map_leaves(apply, space, value, whole_sets=True)


def sizes(space: Space) -> list[int]:
    """The `max_items` of each set in a space."""
    found: list[int] = []
    map_sets(lambda _, part, __: found.append(part[PRESENT].size), space, space)
    return found


def presence(space: Space, observation: Nest) -> dict[str, AnyArray]:
    """[..., items] By the path of each leaf in a set, which items are there."""
    found = {}

    def note(path: str, part: Any, value: Nest) -> None:
        def of_leaf(path: str, _: Leaf) -> None:
            found[path] = value[PRESENT] != 0

        spaces.map_leaves(of_leaf, part, path=path)

    map_sets(note, space, observation)
    return found


def blank_of(part: Leaf) -> np.ndarray:
    """What an absent item holds: the value nearest to zero."""
    return np.clip(0, part.low[0], part.high[0]).astype(part.stored_dtype)


def blanked(space: Space, observation: Nest, numpy: ModuleType = np) -> Nest:
    """With blanks for absent items, where the env may have left anything. It may be a batch."""
    present = presence(space, observation)

    def blank(path: str, part: Leaf, x: AnyArray) -> AnyArray:
        if path not in present:
            return x
        is_there = present[path].reshape(*present[path].shape, *[1] * (len(part.shape) - 1))
        return numpy.where(is_there, x, blank_of(part))

    return spaces.map_leaves(blank, space, observation) if present else observation


def is_padded(value: Nest) -> bool:
    return isinstance(value, Mapping) and not spaces.has_named_parts(value)


def padded(path: str, space: Any, value: Nest, may_grow: bool = False) -> Nest:
    """One set's value, from its items as Gymnasium's `Sequence` gives them, stacked or not."""
    if is_padded(value):
        return value
    items, path = space[ITEMS], f"{path}[{ITEMS!r}]"
    is_stacked_tuple = isinstance(items, tuple) and all(isinstance(x, np.ndarray) for x in value)
    if isinstance(value, Mapping) or (is_stacked_tuple and len(value)):
        columns = spaces.map_leaves(lambda _, __, x: x, items, value, path=path)
    else:
        columns = spaces.map_leaves(lambda _, __, *each: list(each), items, *value, path=path)
    count, most = len(next(iter(spaces.by_path(items, columns).values()))), space[PRESENT].size
    if count > most and not may_grow:
        raise UsageError(
            f"Its {path} are {count}, but the limit is {most}. Raise --max_items, or the "
            "max_items of its Set."
        )

    def pad(path: str, part: Leaf, column: Nest) -> np.ndarray:
        blank = blank_of(part)
        if len(column) != count or any(np.shape(x) != blank.shape for x in column):
            raise UsageError(
                f"Its {path} must each be in {one_item(part)}, but are {column!r:.80}."
            )
        return np.array([*column, *[blank] * (most - count)])

    present = np.arange(max(most, count)) < count
    return {ITEMS: spaces.map_leaves(pad, items, columns, path=path), PRESENT: present}


def padded_batch(path: str, space: Any, values: Nest) -> Nest:
    """`padded` for a vector env, which gives a tuple of each env's `Sequence`."""
    if is_padded(values):
        return values
    each = (padded(path, space, value) for value in values)
    return spaces.map_leaves(lambda _, __, *x: np.stack(x), space, *each)
